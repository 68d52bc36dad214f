"""Finding where a small model's posterior lies, and how wide it is, before SVI refines it.

Adam must be told the problem's scale, and is slow in narrow valleys. L-BFGS has neither fault,
but needs a deterministic objective. So it maximises a mean-field ELBO with fixed noise, as in
deterministic ADVI (Giordano, Ingram and Broderick, 2024). That optimum exists even in the funnel
of a hierarchical model, where the posterior has no mode. The Hessian there gives the correlations.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoMultivariateNormal
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.autograd.functional import jacobian

from ..core.factors import Diagonal, Joint, unflatten
from ..core.guides import Fit, parts, sites_of
from ..core.posterior import Posterior
from ..devices import seeded
from .comparison import LOSS_DRAWS, has_worsened
from .survey import SetLatents, centre_and_spread, unconstrained_draws

PRIOR_DRAWS = 15
INITIAL_SCALE = 0.1  # for a new site: this share of its prior's spread, and no more than this
NOISE_PAIRS = 2
MAX_SEARCH_SIZE, MAX_HESSIAN_SIZE = 5000, 400  # in latent values; larger models skip that step
SEARCH_ROUNDS, ITERATIONS_IN_A_ROUND = 8, 40
MIN_GAIN = 0.1  # nats: a round that gains less may end the search
KRYLOV_BLOCKS = 3
OVERFLOW_LOSS = 100.0  # stands in for a loss that is not finite, so that the line search backs off


def warm_start(
    fit: Fit, guide: Any, params: Iterable[Tensor], start: Posterior, spreads: Mapping[str, Tensor]
) -> Posterior:
    """Where `guide` should start, searching from what `start_from_prior` gives.

    The search also moves the model's own `params`, in place.
    """
    if fit.model.amortised:  # the search would need a value for each of those sites
        return start
    energy = _Energy(fit, params, start)
    is_subsampled = any(site.is_subsampled for site in fit.model.active.values())
    if is_subsampled or energy.size + sum(p.numel() for p in energy.params) > MAX_SEARCH_SIZE:
        return start
    loc = energy.flatten({name: start.mean(name) for name in start})
    scale = energy.flatten({name: start.stddev(name) for name in start})
    loc, scale = _search(energy, loc, scale, unit=energy.flatten(spreads))
    mean_field = energy.mean_field(loc, scale)
    try:
        if energy.size <= MAX_HESSIAN_SIZE:
            joints = _in_family_of(guide, energy, loc, _hessian(energy, loc, scale))
        elif not (joints := _near_carried_directions(guide, energy, loc, scale, fit.prior)):
            return mean_field
    except torch.linalg.LinAlgError:  # the log-density is not concave there
        return mean_field
    laplace = mean_field.updated(Posterior(joints))
    is_worse = has_worsened(energy.losses(mean_field), energy.losses(laplace))
    return mean_field if is_worse else laplace


def start_from_prior(fit: Fit) -> tuple[Posterior, dict[str, Tensor]]:
    """The last posterior, with each new site at its prior's median; and every prior's spread."""
    carried = fit.prior.covering(fit.model.active)
    spreads = {name: carried[name].marginal(name)[1] for name in carried}
    new_sites = []

    def median(site: Message) -> Tensor:
        name, prior = site["name"], site["fn"]
        if name not in fit.model.active:
            return prior.sample()
        latent = fit.model.active[name]
        loc, spread = centre_and_spread(unconstrained_draws(prior, latent, PRIOR_DRAWS))
        value = latent.transform(loc)
        if name not in carried:
            if latent.is_subsampled:  # only some entries were drawn, so all share one start
                loc = loc.median().expand(latent.shape)
                spread = spread.median().expand(latent.shape)
            spreads[name] = spread
            new_sites.append(Diagonal(name, loc, INITIAL_SCALE * spread.clamp_max(1)))
        return value

    with torch.no_grad():
        SetLatents(median)(fit.model)(*fit.example, **fit.keywords)
    return carried.updated(Posterior(new_sites)), spreads


class _Energy:
    """−log p(data, latents), as a function of all unconstrained latents in one vector."""

    def __init__(self, fit: Fit, params: Iterable[Tensor], start: Posterior) -> None:
        self.fit = fit
        self.params = [param for param in dict.fromkeys(params) if param.requires_grad]
        self.shapes = {name: site.shape for name, site in fit.model.active.items()}
        self.size = sum(map(math.prod, self.shapes.values()))
        self._elbo = fit.model.default_loss()
        self._prototypes = {name: start.mean(name) for name in self.shapes}

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """One vector of doubles on the CPU, where the search runs."""
        return torch.cat([tensors[name].flatten().cpu().double() for name in self.shapes])

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Each site's part of the vector, in that site's shape, dtype and device."""
        pieces = unflatten(self.shapes, flat)
        return {name: piece.to(self._prototypes[name]) for name, piece in pieces.items()}

    def rows(self, sites: Iterable[str]) -> Tensor:
        """Where the entries of `sites` lie in the vector."""
        rows = unflatten(self.shapes, torch.arange(self.size, device="cpu"))
        return torch.cat([rows[name].flatten() for name in sites])

    def mean_field(self, loc: Tensor, scale: Tensor) -> Posterior:
        locs, scales = self.unflatten(loc), self.unflatten(scale)
        return Posterior([Diagonal(name, locs[name], scales[name]) for name in self.shapes])

    def __call__(self, flat: Tensor) -> Tensor:
        fit = self.fit
        values, log_jacobian = {}, 0
        for name, unconstrained in self.unflatten(flat).items():
            transform = fit.model.active[name].transform
            values[name] = transform(unconstrained)
            log_jacobian += transform.log_abs_det_jacobian(unconstrained, values[name]).sum()
        # With an empty guide, the loss is the negative log joint, with discrete sites summed out.
        model = poutine.condition(fit.model, values)
        evaluate = self._elbo.differentiable_loss if flat.requires_grad else self._elbo.loss
        try:
            with seeded(0, fit.model.device):  # the same subsample of rows each time
                loss = evaluate(model, lambda *_, **__: None, *fit.example, **fit.keywords)
        except torch.linalg.LinAlgError:
            return flat.sum() * math.nan
        return (loss - log_jacobian).cpu().double()

    @torch.no_grad()
    def losses(self, q: Posterior) -> Tensor:
        """Draws of log q + energy, whose mean is the negative ELBO."""
        losses = []
        for _ in range(LOSS_DRAWS):
            draws = {site: value for factor in q.factors for site, value in factor.draw().items()}
            log_q = sum(float(factor.log_prob(draws)) for factor in q.factors)
            losses.append(log_q + self(self.flatten(draws)))
        return torch.stack(losses)


def _search(energy: _Energy, loc: Tensor, scale: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    """The mean-field optimum, by rounds of L-BFGS in which the means move in steps of `unit`.

    Each round's scales are the next round's units, which makes the problem well conditioned.
    """
    noise = torch.randn(NOISE_PAIRS, energy.size, dtype=torch.float64, device="cpu")
    noise /= noise.square().mean(0).sqrt()
    noise = torch.cat([noise, -noise])  # so each entry has a mean of exactly 0, and a variance of 1
    for _ in range(SEARCH_ROUNDS):
        loc, scale, gain = _search_round(energy, loc, scale, unit, noise)
        if gain < MIN_GAIN and unit.allclose(scale, rtol=0.9, atol=0):
            break
        unit = scale
    return loc, scale


def _search_round(
    energy: _Energy, loc: Tensor, scale: Tensor, unit: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, float]:
    """The new `loc` and `scale`, and the gain in the ELBO.

    L-BFGS searches over one vector of changes: to the means, to the log scales, and to the params.
    """
    from scipy.optimize import minimize  # slow to import

    params = energy.params
    sizes = [len(loc), len(scale), *(param.numel() for param in params)]
    old_params = [param.detach().clone() for param in params]

    def apply(changes: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_growth, *param_changes = changes.split(sizes)
        for param, old, change in zip(params, old_params, param_changes, strict=True):
            param.data.copy_(old + change.detach().view_as(old).to(old))
        return loc + unit * shift, scale * log_growth.exp()

    def loss(changes: Tensor) -> Tensor:
        new_loc, new_scale = apply(changes)
        mean_energy = sum(energy(new_loc + new_scale * draw) for draw in noise) / len(noise)
        return mean_energy - new_scale.log().sum()

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        """The rise in the loss since the start of the round, and its gradient."""
        changes = torch.tensor(point, device="cpu", requires_grad=True)
        rise = loss(changes) - first_loss
        if rise > 0:  # too long a step gives a huge loss, which would derail the line search
            rise = rise.log1p()
        by_change, *by_param = torch.autograd.grad(rise, [changes, *params], materialize_grads=True)
        by_guide = by_change[: len(loc) + len(scale)]
        gradient = torch.cat([by_guide, *(part.flatten().to(by_guide) for part in by_param)])
        if rise.isfinite() and gradient.isfinite().all():
            return rise.item(), gradient.detach().numpy()
        return OVERFLOW_LOSS, np.zeros_like(point)

    origin = loc.new_zeros(sum(sizes))
    first_loss = loss(origin).item()
    if not math.isfinite(first_loss):  # perhaps the noise reaches where the model overflows
        return loc, scale * INITIAL_SCALE**2, math.inf
    options = {"maxiter": ITERATIONS_IN_A_ROUND, "maxcor": 30, "ftol": 1e-7, "gtol": 1e-2}
    found = minimize(objective, origin.numpy(), jac=True, method="L-BFGS-B", options=options)
    return *apply(torch.from_numpy(found.x)), -found.fun


def _curvatures(energy: _Energy, loc: Tensor, steps: Tensor) -> Tensor:
    """The Hessian times each row of `steps`. Differences over a deviation smooth any kinks."""
    rows = [jacobian(energy, loc + step) - jacobian(energy, loc - step) for step in steps]
    return torch.stack(rows) / 2


def _hessian(energy: _Energy, loc: Tensor, scale: Tensor) -> Tensor:
    hessian = _curvatures(energy, loc, scale.diag()) / scale[:, None]
    hessian = (hessian + hessian.T) / 2
    torch.linalg.cholesky(hessian)  # raises unless it is positive definite
    return hessian


def _in_family_of(guide: Any, energy: _Energy, loc: Tensor, precision: Tensor) -> list[Joint]:
    """Approximations to N(loc, precision⁻¹) with the correlations that `guide` can hold."""
    scale, joints = precision.diagonal().rsqrt(), []
    for part in parts(guide):
        if not isinstance(part, AutoMultivariateNormal | AutoLowRankMultivariateNormal):
            continue
        rows = energy.rows(sites_of(part))
        unit = scale[rows, None]  # gives the precision a diagonal of ones, for stability
        values, vectors = torch.linalg.eigh(precision[rows][:, rows] * unit * unit.T)
        joints.append(_joint(part, energy, loc[rows], unit, values, vectors))
    return joints


def _near_carried_directions(
    guide: Any, energy: _Energy, loc: Tensor, scale: Tensor, prior: Posterior
) -> list[Joint]:
    """For a low-rank guide, with no whole Hessian: search from where `prior` is widest.

    The curvature along those directions leads to the entries that are new in this batch.
    """
    joints = []
    for part in parts(guide):
        if not isinstance(part, AutoLowRankMultivariateNormal):
            continue
        carried = [f for f in prior.covering(sites_of(part)).factors if isinstance(f, Joint)]
        if not carried:
            continue
        widest, rows = max(carried, key=lambda f: len(f.loc)), energy.rows(sites_of(part))
        columns = loc.new_zeros(widest.factor.shape[1], len(loc))
        columns[:, energy.rows(widest.shapes)] = widest.factor.T.cpu().double()
        block = torch.linalg.svd((columns / scale)[:, rows], full_matrices=False).Vh[: part.rank]
        basis, images = block[:0], block[:0]
        for _ in range(min(KRYLOV_BLOCKS, max(len(rows) // len(block), 1))):
            block = torch.linalg.qr(torch.cat([basis, block]).T).Q.T[len(basis) :]
            steps = loc.new_zeros(len(block), len(loc)).index_copy(1, rows, block) * scale
            image = (_curvatures(energy, loc, steps) * scale)[:, rows]
            basis, images, block = torch.cat([basis, block]), torch.cat([images, image]), image
        values, vectors = torch.linalg.eigh((basis @ images.T + images @ basis.T) / 2)
        joints.append(_joint(part, energy, loc[rows], scale[rows, None], values, basis.T @ vectors))
    return joints


def _joint(
    guide: Any, energy: _Energy, loc: Tensor, unit: Tensor, values: Tensor, vectors: Tensor
) -> Joint:
    """From eigenvalues and eigenvectors of the precision, in `unit`s that make its diagonal one."""
    if isinstance(guide, AutoMultivariateNormal):
        covariance = [unit * torch.linalg.cholesky(vectors / values @ vectors.T)]
    else:  # keep the widest directions, whose variance independent Normals miss the most
        missed = (1 / values[: guide.rank] - 1).clamp_min(INITIAL_SCALE**2)
        covariance = [unit * vectors[:, : guide.rank] * missed.sqrt(), unit[:, 0]]
    shapes = {name: energy.shapes[name] for name in sites_of(guide)}
    return Joint(shapes, *(tensor.to(guide.loc) for tensor in (loc, *covariance)))
