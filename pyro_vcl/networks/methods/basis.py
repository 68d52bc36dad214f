"""The bases of each layer's inputs and outputs, which the eigenbasis and Kronecker guides share."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.bases import Bases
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
    floats = EIGH_FLOATS * sum(size**2 for site in sites for size in model.active[site].shape)
    widest = max(
        (
            size - bias
            for site in sites
            for size, bias in zip(model.active[site].shape, (1, 0), strict=True)
        ),
        default=0,
    )
    require_memory(
        floats,
        model.device,
        f"The {guide} guide, at a width of {widest:,},",
        "Use narrower layers.",
    )
    return sites


class Moments(NamedTuple):
    """Σₙ Jₙ Jₙᵀ and Σₙ Jₙᵀ Jₙ over a layer's gradients Jₙ = aₙ gₙᵀ, added to the prior's."""

    inputs: Tensor
    outputs: Tensor

    @classmethod
    def of(cls, precision: Tensor) -> "Moments":
        return cls(precision.sum(1).diag(), precision.sum(0).diag())

    def in_bases(self, bases: Bases) -> "Moments":
        return Moments(*(Bases(b, b).turn(sums) for b, sums in zip(bases, self, strict=True)))

    def add(self, a: Tensor, g: Tensor, weight: float) -> None:
        self.inputs.addmm_(a.T, a * g.square().sum(1, keepdim=True), alpha=weight)
        self.outputs.addmm_(g.T, g * a.square().sum(1, keepdim=True), alpha=weight)

    def bases(self) -> Bases:
        return Bases(eigenvectors(self.inputs), eigenvectors(self.outputs))


def eigenvectors(matrix: Tensor) -> Tensor:
    """Of a symmetric matrix, as columns. They are found in double precision."""
    vectors = torch.linalg.eigh(as_doubles(matrix))[1].to(matrix)
    # Rounding error in place of a zero would give subnormal products, which slow some CPUs.
    return F.hardshrink(vectors, torch.finfo(matrix.dtype).eps / 100)


def in_new_bases(
    fitted: Posterior,
    prior: Posterior,
    rotations: Mapping[str, Bases],
    scales: Mapping[str, Tensor],
) -> Posterior:
    """`fitted`, whose means are in the prior's bases, with each of those turned by its rotation.

    The `scales` are in the new bases already.
    """
    factors, inputs, outputs = [], {}, {}
    for site, rotation in rotations.items():
        factors.append(Diagonal(site, rotation.turn(fitted[site].loc), scales[site]))
        inputs[site], outputs[site] = prior.bases_of(site).then(rotation)
    bases, output_bases = (
        {site: basis.contiguous() for site, basis in each.items() if basis is not None}
        for each in (inputs, outputs)
    )
    return fitted.updated(Posterior(factors, bases, output_bases=output_bases))
