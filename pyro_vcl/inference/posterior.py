"""A posterior as a value: Gaussian factors over named sites, which nothing mutates."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import InputError
from .priors import Shape


def _own_tensors(factor: "Factor") -> None:
    """Guides' tensors alias their parameters, and further training would move a mere view."""
    for name, value in vars(factor).items():
        if isinstance(value, Tensor):
            owned = value.detach().clone(memory_format=torch.contiguous_format)
            object.__setattr__(factor, name, owned)


def _noise(like: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.empty_like(like).normal_(generator=generator)


@dataclass(frozen=True, eq=False)
class Diagonal:
    """Independent Normals over one site. `loc` and `scale` have the site's shape."""

    site: str
    loc: Tensor = field(repr=False)
    scale: Tensor = field(repr=False)

    def __post_init__(self) -> None:
        if self.loc.ndim != 2 or self.loc.shape != self.scale.shape:
            raise InputError(f"The loc and scale of {self.site} must be matrices of one shape.")
        _own_tensors(self)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {self.site: (self.loc.shape[0], self.loc.shape[1])}

    def marginal(self, site: str) -> tuple[Tensor, Tensor]:
        return self.loc, self.scale

    def draw(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        return {self.site: torch.addcmul(self.loc, self.scale, _noise(self.loc, generator))}

    def widened(self, site: str, loc: Tensor, scale: Tensor) -> "Diagonal":
        return Diagonal(site, torch.cat([self.loc, loc], 1), torch.cat([self.scale, scale], 1))


@dataclass(frozen=True, eq=False)
class Joint:
    """One Gaussian over several sites, flattened and concatenated in the order of `shapes`.

    Its covariance is `factor @ factor.T + diag(scale²)`. Without a `scale`, `factor` must be
    the covariance's lower Cholesky factor.
    """

    shapes: dict[str, Shape]
    loc: Tensor = field(repr=False)
    factor: Tensor = field(repr=False)
    scale: Tensor | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        size = sum(map(math.prod, self.shapes.values()))
        rank = size if self.scale is None else self.factor.shape[-1]
        vectors = [self.loc] if self.scale is None else [self.loc, self.scale]
        if self.factor.shape != (size, rank) or any(v.shape != (size,) for v in vectors):
            raise InputError(f"A joint factor over {size} weights needs {size} rows throughout.")
        _own_tensors(self)

    def span(self, site: str) -> slice:
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        index = list(self.shapes).index(site)
        return slice(sum(sizes[:index]), sum(sizes[: index + 1]))

    def distribution(self) -> dist.Distribution:
        if self.scale is None:
            return dist.MultivariateNormal(self.loc, scale_tril=self.factor)
        return dist.LowRankMultivariateNormal(self.loc, self.factor, self.scale.square())

    def marginal(self, site: str) -> tuple[Tensor, Tensor]:
        span, shape = self.span(site), self.shapes[site]
        variance = self.factor[span].square().sum(1)
        if self.scale is not None:
            variance += self.scale[span].square()
        return self.loc[span].view(shape), variance.sqrt().view(shape)

    def draw(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        flat = torch.addmv(self.loc, self.factor, _noise(self.factor[0], generator))
        if self.scale is not None:
            flat.addcmul_(self.scale, _noise(flat, generator))
        return {site: flat[self.span(site)].view(shape) for site, shape in self.shapes.items()}

    def widened(self, site: str, loc: Tensor, scale: Tensor) -> "Joint":
        span, (rows, columns) = self.span(site), self.shapes[site]
        size = len(self.loc) + loc.numel()
        is_new = self.loc.new_zeros(size, dtype=torch.bool)
        is_new[span.start : span.stop + loc.numel()].view(rows, -1)[:, columns:] = True
        old, new = (~is_new).nonzero()[:, 0], is_new.nonzero()[:, 0]

        def merge(kept: Tensor, added: Tensor) -> Tensor:
            return kept.new_empty(size).index_copy(0, old, kept).index_copy(0, new, added.flatten())

        shapes = {**self.shapes, site: (rows, columns + loc.shape[1])}
        if self.scale is None:  # the old weights keep their order, so the factor stays triangular
            factor = self.factor.new_zeros(size, size)
            factor[old[:, None], old], factor[new, new] = self.factor, scale.flatten()
            return Joint(shapes, merge(self.loc, loc), factor)
        factor = self.factor.new_zeros(size, self.factor.shape[1]).index_copy(0, old, self.factor)
        return Joint(shapes, merge(self.loc, loc), factor, merge(self.scale, scale))


Factor = Diagonal | Joint


@dataclass(frozen=True, eq=False)
class Posterior:
    """A product of independent Gaussian factors. Iterating gives the names of its sites.

    Attributes:
        factors: Each site is in exactly one.
        bases: For some dense layers, an orthogonal matrix Q. Such a site's factor describes
            the rotated weights Qᵀw; `mean` and `stddev` rotate them back.
    """

    factors: Collection[Factor] = ()
    bases: Mapping[str, Tensor] = field(default_factory=dict, repr=False)

    @cached_property
    def _by_site(self) -> dict[str, Factor]:
        return {site: factor for factor in self.factors for site in factor.shapes}

    def __contains__(self, site: object) -> bool:
        return site in self._by_site

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_site)

    def __getitem__(self, site: str) -> Factor:
        """The factor that covers `site`."""
        return self._by_site[site]

    def mean(self, site: str) -> Tensor:
        loc, _ = self[site].marginal(site)
        return self.bases[site] @ loc if site in self.bases else loc.clone()

    def stddev(self, site: str) -> Tensor:
        factor = self[site]
        _, scale = factor.marginal(site)
        if site not in self.bases:
            return scale.clone()
        basis = self.bases[site]
        if isinstance(factor, Diagonal):
            return (basis.square() @ scale.square()).sqrt()
        rows = factor.factor[factor.span(site)].view(len(basis), -1)
        variance = (basis @ rows).view(*scale.shape, -1).square().sum(-1)
        if factor.scale is not None:
            variance += basis.square() @ factor.scale[factor.span(site)].view_as(scale).square()
        return variance.sqrt()

    def covering(self, sites: Iterable[str]) -> "Posterior":
        """Only the factors that involve `sites`."""
        factors = tuple(dict.fromkeys(self[site] for site in sites if site in self))
        kept = {site for factor in factors for site in factor.shapes}
        return Posterior(factors, {s: basis for s, basis in self.bases.items() if s in kept})

    def updated(self, newer: "Posterior") -> "Posterior":
        """`newer`, with this posterior's factors for every other site, and its other bases."""
        kept = [f for f in self.factors if not any(site in newer for site in f.shapes)]
        return Posterior((*kept, *newer.factors), {**self.bases, **newer.bases})

    def widened(self, site: str, loc: Tensor, scale: Tensor) -> "Posterior":
        """With new, independent columns for `site`, given in the site's own basis."""
        factors = [f.widened(site, loc, scale) if site in f.shapes else f for f in self.factors]
        return replace(self, factors=tuple(factors))

    def is_finite(self) -> bool:
        scales = [f.scale for f in self.factors if f.scale is not None]
        tensors = [v for f in self.factors for v in vars(f).values() if isinstance(v, Tensor)]
        return all(t.isfinite().all() for t in tensors) and all((s > 0).all() for s in scales)
