"""A posterior as a value: Gaussian factors over named sites, which nothing mutates."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import torch
from torch import Tensor

from ..devices import derive_seed
from ..errors import InputError, require_count, unknown
from . import gaussians
from .bases import Bases
from .factors import Diagonal, Factor, Joint

__all__ = ["Diagonal", "Factor", "Joint", "Posterior"]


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
        if all(basis is None for basis in bases):
            return factor.marginal(site)[1].clone()
        diagonal, directions = gaussians.covariance_parts(factor, site)
        variance = bases.turn_back(directions).square().sum(0)
        return (variance + bases.squared().turn_back(diagonal)).sqrt()

    def covariance(self, site: str) -> Tensor:
        """The covariance matrix of the flattened entries of `site`, in unconstrained space."""
        self._require([site])
        return gaussians.covariance(self[site], site, self.bases_of(site))

    def sample(self, draws: int | None = None, *, seed: int | None = None) -> dict[str, Tensor]:
        """A value for each site, in unconstrained space.

        Args:
            draws: If given, each site has this many values, along a new first axis.
            seed: Fixes the values. By default they come from torch's random state.
        """
        if draws is not None:
            require_count("draws", draws)
        generator = None
        if seed is not None:
            require_count("seed", seed, least=0)
            generator = torch.Generator().manual_seed(derive_seed(int(seed)))
        return {
            site: self.bases_of(site).turn_back(values if draws else values[0])
            for factor in self.factors
            for site, values in gaussians.sample(factor, draws or 1, generator).items()
        }

    def log_prob(self, values: Mapping[str, Tensor]) -> Tensor:
        """The log-density of unconstrained `values`, with any other site marginalised out.

        Each value has its site's shape, after any axes of draws. The result has those axes.
        """
        if not isinstance(values, Mapping) or not values:
            raise InputError("log_prob takes a value for each site by name, as sample returns.")
        self._require(values)
        turned = {}
        for site, given in values.items():
            value = torch.as_tensor(given).to(self[site].loc)
            shape = tuple(self[site].shapes[site])
            if value.shape[max(value.ndim - len(shape), 0) :] != shape:
                raise InputError(
                    f"A value of {site!r} must end in its unconstrained shape, {shape}, but has "
                    f"the shape {tuple(value.shape)}."
                )
            turned[site] = self.bases_of(site).turn(value)
        factors = self.without(set(self) - set(values)).factors
        return reduce(torch.add, (factor.log_prob(turned) for factor in factors))

    def kl(self, other: "Posterior") -> float:
        """KL(self ‖ other) in nats, over the sites that both have. Their bases may differ."""
        if not isinstance(other, Posterior):
            raise InputError("kl takes another Posterior, such as a learner's `posterior`.")
        shared = [site for site in self if site in other]
        if not shared:
            raise InputError("These posteriors share no site. Compare two of the same model.")
        for site in shared:
            ours, theirs = (tuple(each[site].shapes[site]) for each in (self, other))
            if ours != theirs:
                raise InputError(
                    f"{site!r} has the shape {ours} in one posterior, and {theirs} in the other. "
                    f"Leave it out, with posterior.without([{site!r}])."
                )
        unshared = set(self) ^ set(other)
        q, p = (
            gaussians.Turned(each.without(unshared).factors, each.bases_of)
            for each in (self, other)
        )
        return gaussians.kl(q, p)

    def _require(self, sites: Iterable[str]) -> None:
        for site in sites:
            if site not in self:
                raise unknown("site", site, self)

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
