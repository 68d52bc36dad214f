"""Global sites whose entries arrive over time, such as one effect for each group.

An entry that no data has reached has no posterior of its own. An independent Normal stands in for
it, so it cannot sway its parents. When data arrives, its prior in the model takes that place.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.util import sum_rightmost
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import biject_to

from ..core.factors import Diagonal, Joint
from ..core.gaussians import whitening
from ..core.model import Shape
from ..core.posterior import Posterior
from ..core.priors import PosteriorAsPrior, on_support, unconstrained_event_dim
from ..devices import as_doubles
from ..errors import InputError
from .reach import Reach, by_entry
from .survey import SetLatents, Survey, centre_and_spread, corner, entrywise, unconstrained_draws


class Entries(NamedTuple):
    """What earlier batches reached, and what this one is first to.

    They are masks over a site's plates, or over all its growing axes if another of those grew.
    """

    known: Tensor
    new: Tensor


class Swap(NamedTuple):
    """This `share` of a prior is independent Normals, in place of which the model's own belongs.

    `where` is a mask like those of `Entries`, or `None` for the whole site.
    """

    where: Tensor | None
    share: float
    loc: Tensor
    scale: Tensor


def arriving_entries(
    sites: Survey, reach: Reach, posterior: Posterior, unreached: Mapping[str, Tensor]
) -> dict[str, Entries]:
    """For each global site that is neither all known nor all new."""
    arriving = {}
    for name, site in sites.globals.items():
        known = site.prototype.new_zeros(site.plates, dtype=torch.bool)
        if name in posterior:
            before = posterior[name].shapes[name][: len(site.plates)]
            known[corner(before)] = ~unreached[name] if name in unreached else True
        # With no parents to sway, an entry can keep its prior as its posterior.
        new = by_entry(reach.is_reached[name], site) if name in reach.hierarchical else ~known
        if name in posterior:
            before, axes = tuple(posterior[name].shapes[name]), site.shape[: site.growing_axes]
            if before[len(site.plates) :] != site.shape[len(site.plates) :]:
                was_there = known.new_zeros(axes)
                was_there[corner(before[: len(axes)])] = True
                known, new = _by_value(known, axes) & was_there, _by_value(known | new, axes)
        if not known.all() and (name in posterior or not new.all()):
            arriving[name] = Entries(known, new & ~known)
    return arriving


@torch.no_grad()
def with_stand_ins(
    posterior: Posterior,
    known: Mapping[str, Tensor],
    run: Callable[[SetLatents], Any],
    sites: Survey,
    draws: int,
) -> Posterior:
    """`posterior`, where each entry that is not `known` is a Normal like the model's own draws.

    `run` calls the model under a handler.
    """
    if not known:
        return posterior
    kept = {name: _by_value(mask, sites.latents[name].shape) for name, mask in known.items()}
    found = [_one_draw(posterior, kept, run, sites) for _ in range(draws)]
    for name, is_kept in kept.items():
        loc, scale = centre_and_spread(torch.stack([draw[name] for draw in found]))
        if name in posterior:
            factor = posterior[name].selected(name, is_kept[corner(posterior[name].shapes[name])])
            factor = factor.padded(name, ~is_kept, loc[~is_kept], scale[~is_kept])
        else:
            factor = Diagonal(name, loc, scale)
        posterior = posterior.updated(Posterior([factor]))
    return posterior


def _by_value(mask: Tensor, shape: Shape) -> Tensor:
    return mask.view([*mask.shape, *(1 for _ in shape[mask.ndim :])]).expand(shape)


def _one_draw(
    posterior: Posterior,
    kept: Mapping[str, Tensor],
    run: Callable[[SetLatents], Any],
    sites: Survey,
) -> dict[str, Tensor]:
    """Unconstrained values: from `posterior` where it knows them, or else from the model."""
    factors = posterior.covering(sites.latents).factors
    values = {site: value for factor in factors for site, value in factor.draw().items()}

    def choose(site: Message) -> Tensor:
        name, latent = site["name"], sites.latents.get(site["name"])
        if latent is None or latent.is_subsampled:
            return site["fn"].sample()
        if name in kept or name not in values:
            [fresh] = unconstrained_draws(site["fn"], latent, 1)
            if name in values:
                old = corner(values[name].shape)
                fresh[old] = values[name].where(kept[name][old], fresh[old])
            values[name] = fresh
        return latent.transform(values[name])

    run(SetLatents(choose))
    return values


class FixedPrior(PosteriorAsPrior):
    """The posterior as the prior, outside a fit, where no site can grow."""

    def _pyro_sample(self, msg: Message) -> None:
        name, frames = msg["name"], [frame for frame in msg["cond_indep_stack"] if frame.vectorized]
        if name in self.posterior and not msg["is_observed"]:
            known, own = self.posterior[name].shapes[name], msg["fn"]
            events = unconstrained_event_dim(own)
            plates, now = (
                known[: len(known) - events],
                biject_to(own.support).inverse_shape(own.shape()),
            )
            has_grown = any(-f.dim <= len(plates) and f.size > plates[f.dim] for f in frames)
            if has_grown or now[len(now) - events :] != known[len(plates) :]:
                raise InputError(
                    f"{name!r} has the shape {tuple(own.shape())} here, and {known} in the "
                    "posterior. To predict for groups or steps that have no data, declare them "
                    "when you call observe."
                )
        super()._pyro_sample(msg)


class BatchPrior(PosteriorAsPrior):
    """The posterior as the prior, but the model's own in place of each site's `swaps`."""

    def __init__(self, posterior: Posterior, swaps: Mapping[str, Sequence[Swap]]) -> None:
        super().__init__(posterior)
        self.swaps = swaps
        self._whitenings: dict[Joint, Tensor] = {}

    def _pyro_sample(self, msg: Message) -> None:
        own, weight = msg["fn"], msg["scale"] * (msg["mask"] is not False)
        super()._pyro_sample(msg)
        for swap in self.swaps.get(msg["name"], ()):
            if msg["scale"] != 1:  # a subsampled plate
                events = unconstrained_event_dim(own)
                loc, scale = (pyro.subsample(m, event_dim=events) for m in (swap.loc, swap.scale))
                swap = swap._replace(loc=loc, scale=scale)
            correction = partial(_correction, swap, own, weight / msg["scale"])
            msg["fn"] = _Corrected(msg["fn"], correction)

    def _log_density(self, joint: Joint, rows: Tensor) -> Tensor:
        """Under vmap, a product shares one matrix among the draws, where a solve would copy it."""
        if joint.scale is not None:
            return super()._log_density(joint, rows)
        if joint not in self._whitenings:
            self._whitenings[joint] = whitening(as_doubles(joint.factor)).T.to(joint.factor)
        white = (rows - joint.loc) @ self._whitenings[joint]
        return -((white.square() + math.log(2 * math.pi)) / 2 + joint.factor.diagonal().log()).sum(
            1
        )


def _correction(swap: Swap, own: dist.Distribution, weight: Any, value: Tensor) -> Tensor:
    plates = swap.loc.ndim - unconstrained_event_dim(own)
    axes = plates if swap.where is None else swap.where.ndim
    own = own if axes == plates else entrywise(own, value)
    normal = on_support(dist.Normal(swap.loc, swap.scale).to_event(swap.loc.ndim - axes), own)

    def total(density: Tensor) -> Tensor:
        density = density if swap.where is None else density.where(swap.where, 0)
        return sum_rightmost(density, axes - plates)

    return swap.share * (weight * total(own.log_prob(value)) - total(normal.log_prob(value)))


class _Corrected(dist.MaskedDistribution):
    """The base distribution, with a term added to its log-density."""

    def __init__(self, base: dist.Distribution, correction: Callable[[Tensor], Tensor]) -> None:
        super().__init__(base, True)
        self.correction = correction

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "_Corrected":
        return _Corrected(self.base_dist.expand(batch_shape), self.correction)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist.log_prob(value) + self.correction(value)
