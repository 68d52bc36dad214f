"""The exact update of a linear head on fixed features, which needs no projection."""

import torch
import torch.nn.functional as F

from ..devices import require_memory
from ..errors import DivergenceError, InputError
from .batches import Data, chunks
from .kronecker import EIGH_FLOATS, eigenvectors
from .likelihoods import Gaussian, OneHot
from .model import MultiHead
from .posterior import Diagonal, Posterior
from .priors import normal_parameters


def check_exact(model: MultiHead) -> float:
    """Refuse a model that has no exact update, and return its noise deviation."""
    likelihood = model.likelihood
    if not isinstance(likelihood, Gaussian | OneHot) or likelihood.noise is None:
        raise InputError("The exact guide needs the likelihood OneHot(), or Gaussian(noise=...).")
    if model.sites(()) or model.head_widths:
        raise InputError(
            "The exact guide needs a frozen trunk and one-layer heads, as in random_features()."
        )
    floats = EIGH_FLOATS * (model.width + 1) ** 2
    require_memory(floats, torch.device("cpu"), "The exact guide", "Use fewer features.")
    return likelihood.noise


@torch.no_grad()
def exact_update(model: MultiHead, prior: Posterior, data: Data) -> Posterior:
    """Bayesian linear regression: Λ₁ = Λ₀ + ΦᵀΦ/σ², and Λ₁m₁ = Λ₀m₀ + ΦᵀY/σ².

    All outputs share Λ, so the posterior is diagonal in its eigenbasis. The result does not
    depend on how the rows were divided into tasks: nothing is forgotten.
    """
    noise = check_exact(model)
    posterior = prior
    for head, rows in data.items():
        site = model.output_site(head)
        model.set_prior(prior, [head])
        normal = normal_parameters(model.priors[site])
        if normal is None or not (normal[1] == normal[1][:, :1]).all():
            raise InputError("The exact guide needs a Normal prior, the same for every output.")
        loc, scale = (tensor.cpu().double() for tensor in normal)
        basis = prior.bases.get(site, torch.eye(len(loc), device="cpu")).cpu().double()
        weighted = basis / scale[:, 0].square()
        precision, shift = weighted @ basis.T, weighted @ loc
        for _, x, y in chunks({head: rows}, max(model.chunk_rows, 2048)):
            features = F.pad(model.features(model.stem(x)), (0, 1), value=1.0).cpu().double()
            targets = F.one_hot(y, loc.shape[1]) if isinstance(model.likelihood, OneHot) else y
            precision.addmm_(features.T, features, alpha=noise**-2)
            shift.addmm_(features.T, targets.cpu().double(), alpha=noise**-2)
        if not precision.isfinite().all():
            raise DivergenceError("overflowed. Scale the inputs.")
        values, vectors = eigenvectors(precision)
        values = values.clamp_min(scale.max() ** -2)[:, None]  # rounding must not add variance
        mean, stddev = vectors.T @ shift / values, values.rsqrt().expand_as(loc)
        factor = Diagonal(site, mean.to(normal[0]), stddev.to(normal[0]))
        posterior = posterior.updated(Posterior([factor], {site: vectors.to(normal[0])}))
    return posterior
