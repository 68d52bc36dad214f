"""Finding where a small model's posterior lies, and how wide it is, before SVI refines it.

Adam needs to be told the problem's scale, and crawls along narrow valleys. L-BFGS needs neither,
but needs a deterministic objective. So it maximises a mean-field ELBO whose noise is fixed, as
in deterministic ADVI (Giordano, Ingram and Broderick, 2024). Unlike the posterior's mode, that
optimum exists in a hierarchical model's funnel. The curvature there then gives the correlations.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoMultivariateNormal
from pyro.poutine.runtime import Message
from torch import Tensor

from ..core.guides import Fit, parts, sites_of
from ..core.posterior import Diagonal, Factor, Joint, Posterior
from ..devices import seeded
from .comparison import is_harm
from .survey import SetLatents

PRIOR_DRAWS = 15
NARROW = 0.1  # a new site's first scale, at most, and as a share of its prior's
NOISE_PAIRS = 2
MAX_SEARCH_SIZE, MAX_CURVATURE_SIZE = 5000, 400  # in latent numbers
SEARCH_ROUNDS, ROUND_ITERATIONS, ROUND_GAIN = 8, 40, 0.1
COMPARISON_DRAWS = 24


def warm_start(fit: Fit, guide: Any, params: Iterable[Tensor]) -> Posterior:
    """Where `guide` should start, for every active site of a `BatchModel`.

    The search also moves the model's own `params`, in place.
    """
    start, spreads = _at_the_prior(fit)
    energy = _Energy(fit, params, start)
    is_subsampled = any(site.is_subsampled for site in fit.model.active.values())
    if is_subsampled or energy.size + sum(p.numel() for p in energy.params) > MAX_SEARCH_SIZE:
        return start
    loc = energy.joined({name: start.mean(name) for name in start})
    scale = energy.joined({name: start.stddev(name) for name in start})
    loc, scale = _search(energy, loc, scale, unit=energy.joined(spreads))
    independent = Posterior(list(energy.diagonals(loc, scale)))
    if energy.size > MAX_CURVATURE_SIZE:
        return independent
    try:
        shaped = _shaped_for(guide, energy, loc, _precision(energy, loc, scale))
    except torch.linalg.LinAlgError:  # the log-density is not concave there
        return independent
    return independent if is_harm(energy.losses(independent), energy.losses(shaped)) else shaped


def _at_the_prior(fit: Fit) -> tuple[Posterior, dict[str, Tensor]]:
    """The last posterior, with each new site near its prior's median; and each site's spread."""
    carried = fit.prior.covering(fit.model.active)
    spreads = {name: carried[name].marginal(name)[1] for name in carried}
    new = []

    def median(site: Message) -> Tensor:
        name, prior = site["name"], site["fn"]
        if name not in fit.model.active:
            return prior.sample()
        latent = fit.model.active[name]
        try:
            draws = latent.transform.inv(prior.sample((PRIOR_DRAWS,)))
        except NotImplementedError:  # an improper prior
            shape = latent.transform.inverse_shape(prior.shape())
            draws = torch.randn(PRIOR_DRAWS, *shape, device=fit.model.device)
        loc = draws.median(0).values
        spread = 1.5 * (draws - loc).abs().median(0).values
        is_usable = loc.isfinite() & spread.isfinite() & (spread > 0)  # vague priors underflow
        loc, spread = loc.where(is_usable, 0), spread.where(is_usable, 1)
        if name not in carried:
            pair = (
                t.median().expand(latent.shape) if latent.is_subsampled else t
                for t in (loc, spread)
            )
            centre, spreads[name] = pair
            new.append(Diagonal(name, centre, NARROW * spreads[name].clamp_max(1)))
        return latent.transform(loc)

    with torch.no_grad():
        SetLatents(median)(fit.model)(*fit.example, **fit.keywords)
    return carried.updated(Posterior(new)), spreads


class _Energy:
    """−log p(data, latents), as a function of all unconstrained latents in one vector."""

    def __init__(self, fit: Fit, params: Iterable[Tensor], start: Posterior) -> None:
        self.fit, self.params = fit, [p for p in dict.fromkeys(params) if p.requires_grad]
        self.shapes = {name: site.shape for name, site in fit.model.active.items()}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        self._elbo = fit.model.default_loss()
        self._types = [start.mean(name).new_zeros(()) for name in self.shapes]

    def joined(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """One vector of doubles on the CPU, where the search runs."""
        return torch.cat([tensors[name].flatten().cpu().double() for name in self.shapes])

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = zip(self.shapes.items(), flat.split(self.sizes), self._types, strict=True)
        return {name: piece.view(shape).to(like) for (name, shape), piece, like in pieces}

    def diagonals(self, loc: Tensor, scale: Tensor) -> Iterator[Diagonal]:
        scales = self.split(scale)
        return (Diagonal(name, part, scales[name]) for name, part in self.split(loc).items())

    def __call__(self, flat: Tensor) -> Tensor:
        fit, values, log_jacobian = self.fit, {}, 0
        for name, free in self.split(flat).items():
            transform = fit.model.active[name].transform
            values[name] = transform(free)
            log_jacobian += transform.log_abs_det_jacobian(free, values[name]).sum()
        model = poutine.condition(fit.model, values)
        evaluate = self._elbo.differentiable_loss if flat.requires_grad else self._elbo.loss
        try:
            with seeded(0, fit.model.device):  # the same subsample of rows each time
                loss = evaluate(model, lambda *_, **__: None, *fit.example, **fit.keywords)
        except torch.linalg.LinAlgError:
            return flat.sum() * math.nan
        return (loss - log_jacobian).cpu().double()

    def gradient(self, flat: Tensor) -> Tensor:
        flat = flat.detach().requires_grad_()
        return torch.autograd.grad(self(flat), flat)[0]

    @torch.no_grad()
    def losses(self, q: Posterior) -> Tensor:
        """Draws of log q + energy, whose mean is the negative ELBO."""
        losses = []
        for _ in range(COMPARISON_DRAWS):
            draws = {site: value for factor in q.factors for site, value in factor.draw().items()}
            log_q = sum(float(factor.log_prob(draws)) for factor in q.factors)
            losses.append(log_q + self(self.joined(draws)))
        return torch.stack(losses)


def _search(energy: _Energy, loc: Tensor, scale: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds of L-BFGS. After the first, each measures the means in the scales found so far."""
    noise = torch.randn(NOISE_PAIRS, energy.size, dtype=torch.float64, device="cpu")
    noise /= noise.square().mean(0).sqrt()
    noise = torch.cat([noise, -noise])
    for _ in range(SEARCH_ROUNDS):
        loc, scale, gain = _search_round(energy, loc, scale, unit, noise)
        if gain < ROUND_GAIN and unit.allclose(scale, rtol=0.9, atol=0):
            break
        unit = scale
    return loc, scale


def _search_round(
    energy: _Energy, loc: Tensor, scale: Tensor, unit: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, float]:
    from scipy.optimize import minimize  # slow to import

    params, sizes = energy.params, [len(loc), len(loc), *(p.numel() for p in energy.params)]
    before = [param.detach().clone() for param in params]

    def moved(steps: Tensor) -> tuple[Tensor, Tensor]:
        shift, growth, *changes = steps.split(sizes)
        for param, old, change in zip(params, before, changes, strict=True):
            param.data.copy_(old + change.detach().view_as(old).to(old))
        return loc + unit * shift, scale * growth.exp()

    def loss(steps: Tensor) -> Tensor:
        new_loc, new_scale = moved(steps)
        expected = sum(energy(new_loc + new_scale * draw) for draw in noise) / len(noise)
        return expected - new_scale.log().sum()

    def rise_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        steps = torch.tensor(point, device="cpu", requires_grad=True)
        rise = loss(steps) - first
        # A step too far can overflow. The line search copes once such losses are compressed.
        rise = rise.log1p() if rise > 0 else rise
        ours, *theirs = torch.autograd.grad(rise, [steps, *params], materialize_grads=True)
        gradient = torch.cat([ours[: 2 * len(loc)], *(g.flatten().to(ours) for g in theirs)])
        if rise.isfinite() and gradient.isfinite().all():
            return rise.item(), gradient.detach().numpy()
        return 100.0, np.zeros_like(point)

    origin = loc.new_zeros(sum(sizes))
    first = loss(origin).item()
    if not math.isfinite(first):  # perhaps the noise reaches where the model overflows
        return loc, scale * NARROW**2, math.inf
    options = {"maxiter": ROUND_ITERATIONS, "maxcor": 30, "ftol": 1e-7, "gtol": 1e-2}
    found = minimize(
        rise_and_gradient, origin.numpy(), jac=True, method="L-BFGS-B", options=options
    )
    return *moved(torch.from_numpy(found.x)), -found.fun


def _precision(energy: _Energy, loc: Tensor, scale: Tensor) -> Tensor:
    """The energy's Hessian by central differences, a deviation wide so as to smooth any kinks."""
    rows = [energy.gradient(loc + step) - energy.gradient(loc - step) for step in scale.diag()]
    hessian = torch.stack(rows) / (2 * scale[:, None])
    hessian = (hessian + hessian.T) / 2
    torch.linalg.cholesky(hessian)  # raises unless it is positive definite
    return hessian


def _shaped_for(guide: Any, energy: _Energy, loc: Tensor, precision: Tensor) -> Posterior:
    """The member of the guide's family that is nearest to N(loc, precision⁻¹), or about."""
    scale = precision.diagonal().rsqrt()
    independent = Posterior(list(energy.diagonals(loc, scale)))
    places = dict(
        zip(energy.shapes, torch.arange(len(loc), device="cpu").split(energy.sizes), strict=True)
    )
    joints: list[Factor] = []
    for part in parts(guide):
        if not isinstance(part, AutoMultivariateNormal | AutoLowRankMultivariateNormal):
            continue
        shapes = {name: energy.shapes[name] for name in sites_of(part)}
        rows = torch.cat([places[name] for name in shapes])
        unit = scale[rows, None]
        values, vectors = torch.linalg.eigh(precision[rows][:, rows] * unit * unit.T)
        if isinstance(part, AutoMultivariateNormal):
            tensors = [unit * torch.linalg.cholesky(vectors / values @ vectors.T)]
        else:  # the widest directions, which independent Normals miss the most
            excess = (1 / values[: part.rank] - 1).clamp_min(NARROW**2)
            tensors = [unit * vectors[:, : part.rank] * excess.sqrt(), unit[:, 0]]
        joints.append(Joint(shapes, *(t.to(part.loc) for t in (loc[rows], *tensors))))
    return independent.updated(Posterior(joints))
