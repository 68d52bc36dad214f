"""The basis of each layer's inputs, which the eigenbasis and Kronecker guides share."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.posterior import Diagonal, Posterior
from ...core.priors import moments
from ...devices import as_doubles, require_memory
from ..model.multi_head import MultiHead
from .curvature import weight_sites

EIGH_FLOATS = 12  # for each entry of a matrix: its copies and workspace, in double precision


def rotatable_sites(model: MultiHead, guide: str) -> list[str]:
    """The layers' sites, once it is known that their priors have variances and their bases fit."""
    sites = weight_sites(model, guide)
    for site in sites:
        moments(model.priors[site], site)
    floats = EIGH_FLOATS * sum(model.active[site].shape[0] ** 2 for site in sites)
    require_memory(floats, model.device, f"The {guide} guide", "Use narrower layers.")
    return sites


def eigenvectors(matrix: Tensor) -> Tensor:
    """Of a symmetric matrix, as columns. They are found in double precision."""
    vectors = torch.linalg.eigh(as_doubles(matrix))[1].to(matrix)
    # Rounding error in place of a zero would give subnormal products, which slow some CPUs.
    return F.hardshrink(vectors, torch.finfo(matrix.dtype).eps / 100)


def in_new_bases(
    fitted: Posterior,
    prior: Posterior,
    rotations: Mapping[str, Tensor],
    scales: Mapping[str, Tensor],
) -> Posterior:
    """`fitted`, whose means are in the prior's bases, with each of those turned by its rotation.

    The `scales` are in the new bases already.
    """
    factors, bases = [], {}
    for site, rotation in rotations.items():
        factors.append(Diagonal(site, rotation.T @ fitted[site].loc, scales[site]))
        is_rotated = site in prior.bases
        bases[site] = prior.bases[site] @ rotation if is_rotated else rotation.contiguous()
    return fitted.updated(Posterior(factors, bases))
