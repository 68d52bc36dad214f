"""Global sites whose entries arrive over time, such as one effect for each group.

An entry that no data has reached has no posterior of its own. An independent Normal stands in for
it, so it cannot sway its parents. When data arrives, its prior in the model takes that place.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from ..core.model import Shape
from ..core.posterior import Diagonal, Posterior
from ..core.priors import PosteriorAsPrior, on_support, unconstrained_event_dim
from ..errors import InputError
from .reach import Reach, by_entry
from .survey import SetLatents, Survey, centre_and_spread, corner, unconstrained_draws


class Entries(NamedTuple):
    """Masks over a site's plates: what earlier batches reached, and what this one is first to."""

    known: Tensor
    new: Tensor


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
            plates = known[: len(known) - unconstrained_event_dim(own)]
            if any(-f.dim <= len(plates) and f.size > plates[f.dim] for f in frames):
                raise InputError(
                    f"{name!r} has the shape {tuple(own.shape())} here, and {known} in the "
                    "posterior. To predict for groups that have no data, declare them in the "
                    "plate when you call observe."
                )
        super()._pyro_sample(msg)


class GrowingPrior(PosteriorAsPrior):
    """The posterior as the prior, but the model's own for the `new` entries of some sites."""

    def __init__(self, posterior: Posterior, new: Mapping[str, Tensor]) -> None:
        super().__init__(posterior)
        self.new = new

    def _pyro_sample(self, msg: Message) -> None:
        name, own, weight = msg["name"], msg["fn"], msg["scale"]
        super()._pyro_sample(msg)
        if (is_new := self.new.get(name)) is None:
            return
        loc, scale = self.posterior[name].marginal(name)
        stand_in = on_support(dist.Normal(loc, scale).to_event(loc.ndim - is_new.ndim), own)

        def correction(value: Tensor) -> Tensor:
            return (weight * own.log_prob(value) - stand_in.log_prob(value)).where(is_new, 0)

        msg["fn"] = _Corrected(msg["fn"], correction)


class _Corrected(dist.MaskedDistribution):
    """The base distribution, with a term added to its log-density."""

    def __init__(self, base: dist.Distribution, correction: Callable[[Tensor], Tensor]) -> None:
        super().__init__(base, True)
        self.correction = correction

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "_Corrected":
        return _Corrected(self.base_dist.expand(batch_shape), self.correction)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist.log_prob(value) + self.correction(value)
