"""The Gaussian factors that a posterior is a product of. Nothing mutates one."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import as_doubles
from ..errors import InputError
from .model import Shape


def flatten(shapes: Mapping[str, Shape], values: Mapping[str, Tensor]) -> Tensor:
    """The sites' entries side by side. Any axes before a site's shape stay, and broadcast."""
    rows = [
        values[site].reshape(
            *values[site].shape[: values[site].ndim - len(shape)], math.prod(shape)
        )
        for site, shape in shapes.items()
    ]
    draws = torch.broadcast_shapes(*(row.shape[:-1] for row in rows))
    return torch.cat([row.expand(*draws, -1) for row in rows], -1)


def unflatten(shapes: Mapping[str, Shape], flat: Tensor) -> dict[str, Tensor]:
    pieces = flat.split([math.prod(shape) for shape in shapes.values()], -1)
    named = zip(shapes.items(), pieces, strict=True)
    return {site: piece.reshape((*flat.shape[:-1], *shape)) for (site, shape), piece in named}


def _own_tensors(factor: "Factor") -> None:
    """Guides' tensors alias their parameters, and further training would move a mere view."""
    for name, value in vars(factor).items():
        if isinstance(value, Tensor):
            owned = value.detach().clone(memory_format=torch.contiguous_format)
            object.__setattr__(factor, name, owned)


def _noise(like: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.empty_like(like).normal_(generator=generator)


def _merged(is_new: Tensor, old: Tensor, new: Tensor) -> Tensor:
    return old.new_empty(is_new.shape).masked_scatter(~is_new, old).masked_scatter(is_new, new)


@dataclass(frozen=True, eq=False)
class Diagonal:
    """Independent Normals over one site, in unconstrained space.

    Args:
        site: The name of the sample site.
        loc: The means, in the shape of the site's unconstrained value.
        scale: The standard deviations, in the same shape.
    """

    site: str
    loc: Tensor = field(repr=False)
    scale: Tensor = field(repr=False)

    def __post_init__(self) -> None:
        if self.loc.shape != self.scale.shape:
            raise InputError(f"The loc and scale of {self.site} must have the same shape.")
        _own_tensors(self)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {self.site: tuple(self.loc.shape)}

    def marginal(self, site: str) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each entry of `site`."""
        return self.loc, self.scale

    def draw(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """A value for each site, from `generator` or else torch's own."""
        return {self.site: torch.addcmul(self.loc, self.scale, _noise(self.loc, generator))}

    def log_prob(self, values: Mapping[str, Tensor]) -> Tensor:
        """The log-density of this factor's site in `values`, for each of any draws."""
        normal = dist.Normal(self.loc, self.scale).to_event(self.loc.ndim)
        return normal.log_prob(values[self.site])

    def marginalised(self, sites: Collection[str]) -> "Diagonal":
        """The distribution of `sites` alone, which must include this one."""
        return self

    def capped(self, scale: float) -> "Diagonal":
        """With no standard deviation above `scale`."""
        return Diagonal(self.site, self.loc, self.scale.clamp_max(scale))

    def widened(self, site: str, loc: Tensor, scale: Tensor) -> "Diagonal":
        """With new, independent columns for `site`, of means `loc` and deviations `scale`."""
        return Diagonal(site, torch.cat([self.loc, loc], -1), torch.cat([self.scale, scale], -1))

    def selected(self, site: str, is_kept: Tensor) -> "Diagonal":
        """With only the entries of `site` that `is_kept` marks, as a vector."""
        return Diagonal(site, self.loc[is_kept], self.scale[is_kept])

    def padded(self, site: str, is_new: Tensor, loc: Tensor, scale: Tensor) -> "Diagonal":
        """With independent entries `loc` and `scale` where `is_new`, whose shape `site` takes."""
        return Diagonal(site, _merged(is_new, self.loc, loc), _merged(is_new, self.scale, scale))


@dataclass(frozen=True, eq=False)
class Joint:
    """One Gaussian over several sites, with the covariance `factor @ factor.T + diag(scale²)`.

    Args:
        shapes: Each site's unconstrained shape. Sites are flattened and joined in this order.
        loc: The mean, as one vector.
        factor: The low-rank part. Without a `scale`, the covariance's lower Cholesky factor.
        scale: The standard deviations of the diagonal part.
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
        """Where `site` lies in `loc`."""
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        index = list(self.shapes).index(site)
        return slice(sum(sizes[:index]), sum(sizes[: index + 1]))

    def rows(self, sites: Iterable[str]) -> Tensor:
        """The indices of the entries of `sites` in `loc`."""
        numbers = torch.arange(len(self.loc), device=self.loc.device)
        return torch.cat([numbers[self.span(site)] for site in sites])

    def distribution(self) -> dist.Distribution:
        """The Gaussian over all the sites, as one vector."""
        return self._gaussian

    @cached_property
    def _gaussian(self) -> dist.Distribution:
        if self.scale is None:
            return dist.MultivariateNormal(self.loc, scale_tril=self.factor)
        return dist.LowRankMultivariateNormal(self.loc, self.factor, self.scale.square())

    def log_prob(self, values: Mapping[str, Tensor]) -> Tensor:
        """The log-density of this factor's sites in `values`, for each of any draws."""
        return self._gaussian.log_prob(flatten(self.shapes, values))

    def marginalised(self, sites: Collection[str]) -> "Joint":
        """The distribution of `sites` alone, with the correlations among them."""
        shapes = {site: shape for site, shape in self.shapes.items() if site in sites}
        return self if shapes == self.shapes else self._of_rows(self.rows(shapes), shapes)

    def selected(self, site: str, is_kept: Tensor) -> "Joint":
        """With only the entries of `site` that `is_kept` marks, as a vector."""
        rows = torch.ones_like(self.loc, dtype=torch.bool)
        rows[self.span(site)] = is_kept.flatten()
        return self._of_rows(rows, {**self.shapes, site: (int(is_kept.sum()),)})

    def _of_rows(self, rows: Tensor, shapes: dict[str, Shape]) -> "Joint":
        if self.scale is not None:
            return Joint(shapes, self.loc[rows], self.factor[rows], self.scale[rows])
        upper = torch.linalg.qr(as_doubles(self.factor[rows].T), "r").R
        return Joint(shapes, self.loc[rows], (upper.T * upper.diagonal().sign()).to(self.loc))

    def capped(self, scale: float) -> "Joint":
        """With no standard deviation above `scale`, and the same correlations."""
        deviations = torch.cat([self.marginal(site)[1].flatten() for site in self.shapes])
        shrink = (scale / deviations).clamp_max(1)
        diagonal = None if self.scale is None else self.scale * shrink
        return Joint(self.shapes, self.loc, self.factor * shrink[:, None], diagonal)

    def marginal(self, site: str) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each entry of `site`."""
        span, shape = self.span(site), self.shapes[site]
        variance = self.factor[span].square().sum(1)
        if self.scale is not None:
            variance += self.scale[span].square()
        return self.loc[span].view(shape), variance.sqrt().view(shape)

    def draw(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """A value for each site, from `generator` or else torch's own."""
        flat = torch.addmv(self.loc, self.factor, _noise(self.factor[0], generator))
        if self.scale is not None:
            flat.addcmul_(self.scale, _noise(flat, generator))
        return unflatten(self.shapes, flat)

    def widened(self, site: str, loc: Tensor, scale: Tensor) -> "Joint":
        """With new, independent columns for `site`, of means `loc` and deviations `scale`."""
        *outer, columns = self.shapes[site]
        is_new = self.loc.new_ones(*outer, columns + loc.shape[-1], dtype=torch.bool)
        is_new[..., :columns] = False
        return self.padded(site, is_new, loc, scale)

    def padded(self, site: str, is_new: Tensor, loc: Tensor, scale: Tensor) -> "Joint":
        """With independent entries `loc` and `scale` where `is_new`, whose shape `site` takes."""
        span, shapes = self.span(site), {**self.shapes, site: tuple(is_new.shape)}
        is_new = F.pad(is_new.flatten(), (span.start, len(self.loc) - span.stop))
        old, new, size = (~is_new).nonzero()[:, 0], is_new.nonzero()[:, 0], len(is_new)
        mean = _merged(is_new, self.loc, loc)
        if self.scale is None:  # the old entries keep their order, so the factor stays triangular
            factor = self.factor.new_zeros(size, size)
            factor[old[:, None], old], factor[new, new] = self.factor, scale.flatten()
            return Joint(shapes, mean, factor)
        factor = self.factor.new_zeros(size, self.factor.shape[1]).index_copy(0, old, self.factor)
        return Joint(shapes, mean, factor, _merged(is_new, self.scale, scale))


Factor = Diagonal | Joint
