"""A posterior as a value: Gaussian factors over named sites, which nothing mutates."""

import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import as_doubles
from ..errors import InputError
from .bases import Bases
from .model import Shape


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
        """The log-density of this factor's site in `values`."""
        return dist.Normal(self.loc, self.scale).log_prob(values[self.site]).sum()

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
        """The log-density of this factor's sites in `values`."""
        return self._gaussian.log_prob(torch.cat([values[site].flatten() for site in self.shapes]))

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
        return {site: flat[self.span(site)].view(shape) for site, shape in self.shapes.items()}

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


@dataclass(frozen=True, eq=False)
class Posterior:
    """A product of independent Gaussian factors. Iterating gives the names of its sites.

    It is Gaussian in unconstrained space: for a positive site, it describes the logarithm.

    Args:
        factors: `Diagonal` and `Joint` factors. Each site is in exactly one.
        bases: For some matrix-valued sites, an orthogonal matrix A. Such a site's factor
            describes the rotated value Aᵀw; `mean` and `stddev` rotate it back.
        output_bases: Likewise a matrix G for the columns, so that the factor describes AᵀwG.
        statistics: What is measured beside the posterior, under a site's name or `site/part`. A
            batch norm has the means and variances of its inputs, as two rows. An output layer
            under `CalibratedOneHot` has its calibration. Entries under `trunk/`, such as the
            buffers that layers update, belong to the whole network.

    Example:
        >>> posterior = vcl.Posterior([vcl.Diagonal("slope", torch.ones(2), torch.full((2,), 0.5))])
        >>> list(posterior), posterior.stddev("slope")
        (['slope'], tensor([0.5000, 0.5000]))
    """

    factors: Collection[Factor] = ()
    bases: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    output_bases: Mapping[str, Tensor] = field(default_factory=dict, repr=False, kw_only=True)
    statistics: Mapping[str, Tensor] = field(default_factory=dict, repr=False, kw_only=True)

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

    def bases_of(self, site: str) -> Bases:
        """Both bases of `site`, either of which may be `None`."""
        return Bases(self.bases.get(site), self.output_bases.get(site))

    def mean(self, site: str) -> Tensor:
        """The mean of `site`, in unconstrained space."""
        loc, _ = self[site].marginal(site)
        return self.bases_of(site).turn_back(loc.clone())

    def stddev(self, site: str) -> Tensor:
        """The standard deviation of each entry of `site`, in unconstrained space."""
        factor, bases = self[site], self.bases_of(site)
        _, scale = factor.marginal(site)
        if site not in self.bases:
            return scale.clone()
        if isinstance(factor, Diagonal):
            return bases.squared().turn_back(scale.square()).sqrt()
        directions = factor.factor[factor.span(site)].T.reshape(-1, *scale.shape)
        variance = bases.turn_back(directions).square().sum(0)
        if factor.scale is not None:
            own = factor.scale[factor.span(site)].view_as(scale)
            variance += bases.squared().turn_back(own.square())
        return variance.sqrt()

    def covering(self, sites: Iterable[str]) -> "Posterior":
        """Only the factors that involve `sites`."""
        factors = tuple(dict.fromkeys(self[site] for site in sites if site in self))
        return self._with_only(factors)

    def updated(self, newer: "Posterior") -> "Posterior":
        """`newer`, with this posterior's marginal for every other site, and its other bases."""
        return Posterior(
            (*self.without(newer).factors, *newer.factors),
            {**self.bases, **newer.bases},
            output_bases={**self.output_bases, **newer.output_bases},
            statistics={**self.statistics, **newer.statistics},
        )

    def without(self, sites: Container[str]) -> "Posterior":
        """The marginal distribution of every site that is not in `sites`."""
        kept = {site for site in self if site not in sites}
        factors = (f.marginalised(kept) for f in self.factors if kept.intersection(f.shapes))
        return self._with_only(tuple(factors))

    def _with_only(self, factors: Collection[Factor]) -> "Posterior":
        kept = {site for factor in factors for site in factor.shapes}
        bases, output_bases = (
            {site: basis for site, basis in each.items() if site in kept}
            for each in (self.bases, self.output_bases)
        )
        statistics = {
            name: tensor
            for name, tensor in self.statistics.items()
            if name in kept or name.rpartition("/")[0] in kept or name.startswith("trunk/")
        }
        return Posterior(factors, bases, output_bases=output_bases, statistics=statistics)

    def capped(self, scale: float) -> "Posterior":
        """With no standard deviation above `scale`, and the same correlations."""
        return replace(self, factors=tuple(factor.capped(scale) for factor in self.factors))

    def widened(self, site: str, loc: Tensor, scale: Tensor) -> "Posterior":
        """With new, independent columns `loc` and `scale` for `site`, in the site's own basis."""
        factors = [f.widened(site, loc, scale) if site in f.shapes else f for f in self.factors]
        output_bases = dict(self.output_bases)
        if site in output_bases:
            output_bases[site] = torch.block_diag(output_bases[site], *loc.new_ones(loc.shape[1]))
        return replace(self, factors=tuple(factors), output_bases=output_bases)

    def is_finite(self) -> bool:
        """Whether every number is finite, and every scale positive."""
        scales = [f.scale for f in self.factors if f.scale is not None]
        tensors = [v for f in self.factors for v in vars(f).values() if isinstance(v, Tensor)]
        tensors += self.statistics.values()
        return all(t.isfinite().all() for t in tensors) and all((s > 0).all() for s in scales)
