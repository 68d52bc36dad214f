"""The exact update of a linear head on fixed features, which needs no projection."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from pyro.optim import PyroOptim
from threadpoolctl import threadpool_limits
from torch import Tensor

from ...core.history import History
from ...core.posterior import Diagonal, Posterior
from ...core.priors import moments, normal_parameters
from ...core.projection import Loss
from ...devices import for_doubles, require_memory
from ...errors import DivergenceError, InputError
from ...exact.solver import Solution
from ...exact.sums import Sums
from ..likelihoods.classes import CalibratedOneHot, OneHot
from ..likelihoods.gaussian import Gaussian
from ..model.architecture import Architecture
from ..model.multi_head import MultiHead
from ..rows.batches import Rows, chunks
from ..rows.weights import weigh_roots
from .base import Method, Problem, new_columns
from .basis import EIGH_FLOATS
from .calibration import CalibrationRows

GRAM_ROWS = 2048  # with fewer at a time, adding to the Gram matrix costs more than the product


class Conjugate(Method):
    """Bayesian linear regression: Λ₁ = Λ₀ + w ΦᵀΦ, and Λ₁m₁ = Λ₀m₀ + w ΦᵀY.

    With noise σ and the KL weight β, a row's weight w is 1 / (βσ²). All outputs share Λ, so the
    posterior is diagonal in its eigenbasis. It does not depend on how the rows were
    divided into tasks, so nothing is forgotten.
    """

    default_likelihood = OneHot()
    coreset_use = "refine"
    forgets = takes_steps = False

    def __init__(self, point_scale: float, loss: Loss | None, optim: PyroOptim | None) -> None:
        if loss is not None or optim is not None:
            raise InputError(
                "The exact guide runs no SVI, so it takes no loss or optim. Drop them."
            )

    def check(self, problem: Problem) -> None:
        _row_weight(problem)

    @torch.no_grad()
    def update(self, problem: Problem, *_: object, **__: object) -> tuple[Posterior, History]:
        weight, posterior = _row_weight(problem), problem.prior
        for head in problem.data:
            posterior = posterior.updated(_updated_head(problem, head, weight))
        return posterior, History(converged=True)

    def grow(
        self, architecture: Architecture, posterior: Posterior, head: str, start_scale: float
    ) -> tuple[Posterior, Posterior]:
        """Every earlier row had the target 0 for a new class, and that evidence counts.

        So its column has the others' covariance, and the prior's pull on its mean has shrunk.
        """
        site = architecture.output_site(head)
        loc, variance = new_columns(architecture, posterior, head)
        scale = posterior[site].marginal(site)[1][:, :1].expand_as(loc)
        pull = loc / variance
        if site in posterior.bases:
            pull = posterior.bases[site].T @ pull
        prior = posterior.widened(site, scale.square() * pull, scale)
        return prior, prior


def _updated_head(problem: Problem, head: str, weight: float) -> Posterior:
    """The posterior of one head's output layer, where a row that counts once has this `weight`."""
    architecture, prior, rows = problem.architecture, problem.prior, problem.data[head]
    own = problem.row_weights.get(head)
    model, site = MultiHead(architecture, prior, [head]), architecture.output_site(head)
    normal = None if model.hierarchical else normal_parameters(model.priors[site])
    is_tied = site in model.correlated or site in prior.output_bases
    if normal is None or (normal[1] != normal[1][:, :1]).any() or is_tied:
        raise InputError(
            "The exact guide needs a Normal prior with a fixed scale, the same for every output."
        )
    loc, scale = normal
    device = for_doubles(architecture.device)
    sums = _prior_as_sums(loc, scale[:, 0], prior.bases.get(site), device)

    calibrates = isinstance(model.likelihood, CalibratedOneHot) and weight > 0
    sample = CalibrationRows(rows[1].cpu(), loc.shape[1], own) if calibrates else None
    for features, y, weights in _chunks(model, head, rows, own, device):
        if sample:
            sample.take_from(features)
        features = weigh_roots(F.pad(features, (1, 0), value=1.0), weights)
        targets = F.one_hot(y, loc.shape[1]) if model.likelihood.has_classes else y
        sums.gram.add_(_gram(features), alpha=weight)
        sums.cross.addmm_(features.T, weigh_roots(targets.double(), weights), alpha=weight)
    if not sums.gram.isfinite().all():
        raise DivergenceError("overflowed. Scale the inputs.")

    solution = _solve(sums, _initial_variances(architecture, head))
    intercept = solution.mean(solution.weights.new_zeros(1, len(solution.weights)))
    mean = torch.cat([solution.weights, intercept])

    # As a `Posterior` holds it: diagonal in the eigenbasis of Λ, and with the bias last.
    precisions, basis = _eigh(sums.gram)
    basis = basis.roll(-1, 0)
    precisions = precisions.clamp_min(float(scale.max()) ** -2)  # rounding must not add variance
    stddev = precisions.rsqrt()[:, None].expand_as(mean)
    factor = Diagonal(site, (basis.T @ mean.to(basis)).to(loc), stddev.to(loc))
    statistics = {}
    if sample:
        found = sample.statistics(solution, weight, prior.statistics, site)
        statistics = {name: tensor.to(loc) for name, tensor in found.items()}
    return Posterior([factor], {site: basis.to(loc)}, statistics=statistics)


def _prior_as_sums(loc: Tensor, scale: Tensor, basis: Tensor | None, device: torch.device) -> Sums:
    """Λ and Λm, from the means and each input's deviation in `basis`. Sums put the bias first."""
    loc, scale = loc.to(device).double(), scale.to(device).double()
    if basis is None:
        gram, cross = (scale**-2).roll(1).diag(), (loc / scale[:, None].square()).roll(1, 0)
    else:
        root = (basis.to(device).double() / scale).roll(1, 0)
        gram, cross = _gram(root.T), root @ (loc / scale[:, None])
    return Sums(0, 0.0, gram, cross, cross.new_zeros(cross.shape[1]))


def _initial_variances(architecture: Architecture, head: str) -> Tensor:
    """Of the weights from each feature, before any data."""
    site = architecture.output_site(head)
    _, variance = moments(
        architecture.initial_prior(site, architecture.head_sites(head)[site]), site
    )
    return variance[:-1, 0].cpu().double()


def _solve(sums: Sums, variances: Tensor) -> Solution:
    """The solver adds the weights' first prior itself. The bias's stays in the sums, as a row."""
    gram, cross, squares = sums.gram.cpu(), sums.cross.cpu(), sums.squares.cpu()
    in_own_units = Sums(0, float(gram[0, 0]), gram, cross, squares)
    data = in_own_units.centred(slice(1, None), slice(None))
    data.gram.diagonal().sub_(1 / variances)
    return Solution(data, variances, sums.gram.device)


def _chunks(
    model: MultiHead, head: str, rows: Rows, weights: Tensor | None, device: torch.device
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """The rows' features in double precision, their targets and their weights."""
    chunk_rows = model.architecture.chunk_rows
    size = max(chunk_rows, GRAM_ROWS)
    own = iter(() if weights is None else weights.split(size))
    for _, x, y in chunks({head: rows}, size):
        features = torch.cat([model.encode(head, part) for part in x.split(chunk_rows)])
        yield features.to(device).double(), y.to(device), next(own, None)


def _gram(rows: Tensor) -> Tensor:
    if not rows.is_cpu:
        return rows.T @ rows
    with _numpy_like_torch():
        return torch.from_numpy(rows.numpy().T @ rows.numpy())


def _eigh(gram: Tensor) -> tuple[Tensor, Tensor]:
    if not gram.is_cpu:
        return torch.linalg.eigh(gram)
    with _numpy_like_torch():
        values, vectors = np.linalg.eigh(gram.numpy())
    return torch.from_numpy(values), torch.from_numpy(vectors)


@contextmanager
def _numpy_like_torch() -> Iterator[None]:
    """With torch's count of threads, and silent on overflow.

    NumPy exploits the symmetry of XᵀX, and on an AMD CPU its `eigh` takes half of torch's time.
    """
    with threadpool_limits(torch.get_num_threads(), "blas"), np.errstate(all="ignore"):
        yield


def _row_weight(problem: Problem) -> float:
    """Refuses a model or an objective that has no exact update."""
    architecture, likelihood = problem.architecture, problem.architecture.likelihood
    data_weight, kl_weight = problem.schedule.weights
    if problem.terms:
        raise InputError("The exact guide has a closed form for the ELBO alone. Drop terms.")
    if not isinstance(likelihood, Gaussian | OneHot) or likelihood.noise is None:
        raise InputError("The exact guide needs the likelihood OneHot(), or Gaussian(noise=...).")
    if architecture.trunk.sites or architecture.trunk.norms or architecture.head_widths:
        raise InputError(
            "The exact guide needs a frozen trunk and one-layer heads, as in random_features() or "
            'Network(trunk, frozen=[""]).'
        )
    if architecture.augment:
        raise InputError(
            "The exact guide sees each row once, so it cannot augment. Drop --augment."
        )
    if not kl_weight:
        raise InputError(
            "The likelihood alone has no posterior for the exact guide to find. Use the "
            "objective 'elbo', with a small KL weight if you like."
        )
    features = architecture.traits.features
    floats, what = (
        EIGH_FLOATS * (features + 1) ** 2,
        f"The exact guide, at a width of {features:,},",
    )
    require_memory(floats, for_doubles(architecture.device), what, "Use fewer features.")
    return likelihood.noise**-2 * data_weight / kl_weight
