"""The exact update of a linear head on fixed features, which needs no projection."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from pyro.optim import PyroOptim
from threadpoolctl import threadpool_limits
from torch import Tensor

from ...core.history import History
from ...core.posterior import Diagonal, Posterior
from ...core.priors import normal_parameters
from ...core.projection import Loss, OnStep
from ...core.schedule import Schedule
from ...devices import require_memory
from ...errors import DivergenceError, InputError
from ..likelihoods.classes import CalibratedOneHot, OneHot
from ..likelihoods.gaussian import Gaussian
from ..model.architecture import Architecture
from ..model.multi_head import MultiHead
from ..rows.batches import Data, chunks
from .base import Method, OnRecord, new_columns
from .kronecker import EIGH_FLOATS
from .sharpness import Sample


class Conjugate(Method):
    """Bayesian linear regression: Λ₁ = Λ₀ + w ΦᵀΦ, and Λ₁m₁ = Λ₀m₀ + w ΦᵀY.

    With noise σ and the KL weight β, a row's weight w is 1 / (βσ²). All outputs share Λ, so the
    posterior is diagonal in its eigenbasis. It does not depend on how the rows were
    divided into tasks, so nothing is forgotten.
    """

    default_likelihood = OneHot()
    forgets = False

    def __init__(self, point_scale: float, loss: Loss | None, optim: PyroOptim | None) -> None:
        if loss is not None or optim is not None:
            raise InputError(
                "The exact guide runs no SVI, so it takes no loss or optim. Drop them."
            )

    def check(
        self, architecture: Architecture, prior: Posterior, data: Data, schedule: Schedule
    ) -> None:
        _row_weight(architecture, schedule)

    @torch.no_grad()
    def update(
        self,
        architecture: Architecture,
        prior: Posterior,
        data: Data,
        schedule: Schedule,
        start: Posterior | None = None,
        on_step: OnStep | None = None,
        on_record: OnRecord | None = None,
    ) -> tuple[Posterior, History]:
        weight, posterior = _row_weight(architecture, schedule), prior
        for head, rows in data.items():
            model, site = MultiHead(architecture, prior, [head]), architecture.output_site(head)
            normal = normal_parameters(model.priors[site])
            is_shared = normal and (normal[1] == normal[1][:, :1]).all()
            if normal is None or not is_shared or site in model.correlated:
                raise InputError("The exact guide needs a Normal prior, the same for every output.")
            loc, scale = (tensor.cpu().double() for tensor in normal)
            precision, shift = _natural_parameters(loc, scale[:, 0], prior.bases.get(site))
            sample = None
            if isinstance(model.likelihood, CalibratedOneHot):
                sample = Sample(len(rows[1]), model.likelihood.sharpness)
            for _, x, y in chunks({head: rows}, max(architecture.chunk_rows, 2048)):
                features = _features(model, head, x)
                if sample:
                    sample.add(features, y)
                targets = F.one_hot(y, loc.shape[1]) if model.likelihood.has_classes else y
                precision.add_(_gram(features), alpha=weight)
                shift.addmm_(features.T, targets.cpu().double(), alpha=weight)
            if not precision.isfinite().all():
                raise DivergenceError("overflowed. Scale the inputs.")
            with _numpy_like_torch():
                values, vectors = map(torch.from_numpy, np.linalg.eigh(precision.numpy()))
            values = values.clamp_min(scale.max() ** -2)[:, None]  # rounding must not add variance
            mean, stddev = vectors.T @ shift / values, values.rsqrt().expand_as(loc)
            factor = Diagonal(site, mean.to(normal[0]), stddev.to(normal[0]))
            fitted = Posterior([factor], {site: vectors.to(normal[0])})
            if sample:
                found = sample.updated(prior.statistics.get(site), mean, stddev, vectors, weight)
                fitted = replace(fitted, statistics={site: found.to(normal[0])})
            posterior = posterior.updated(fitted)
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


def _natural_parameters(loc: Tensor, scale: Tensor, basis: Tensor | None) -> tuple[Tensor, Tensor]:
    """Λ and Λm, from the means and each input's deviation in `basis`."""
    if basis is None:
        return torch.diag(scale**-2), loc / scale[:, None].square()
    root = basis.cpu().double() / scale
    return _gram(root.T), root @ (loc / scale[:, None])


def _gram(rows: Tensor) -> Tensor:
    with _numpy_like_torch():
        return torch.from_numpy((array := rows.numpy()).T @ array)


@contextmanager
def _numpy_like_torch() -> Iterator[None]:
    """With torch's count of threads, and silent on overflow.

    NumPy exploits the symmetry of XᵀX, and on an AMD CPU its `eigh` takes half of torch's time.
    """
    with threadpool_limits(torch.get_num_threads(), "blas"), np.errstate(all="ignore"):
        yield


def _features(model: MultiHead, head: str, x: Tensor) -> Tensor:
    parts = [model.encode(head, part) for part in x.split(model.architecture.chunk_rows)]
    return F.pad(torch.cat(parts), (0, 1), value=1.0).cpu().double()


def _row_weight(architecture: Architecture, schedule: Schedule) -> float:
    """Refuses a model or an objective that has no exact update."""
    likelihood, (data_weight, kl_weight) = architecture.likelihood, schedule.weights
    if not isinstance(likelihood, Gaussian | OneHot) or likelihood.noise is None:
        raise InputError("The exact guide needs the likelihood OneHot(), or Gaussian(noise=...).")
    if architecture.trunk.sites or architecture.trunk.norms or architecture.head_widths:
        raise InputError(
            "The exact guide needs a frozen trunk and one-layer heads, as in random_features()."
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
    floats = EIGH_FLOATS * (architecture.findings.features + 1) ** 2
    require_memory(floats, torch.device("cpu"), "The exact guide", "Use fewer features.")
    return likelihood.noise**-2 * data_weight / kl_weight
