"""Which entries of a model's latent sites a batch's data depends on."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.runtime import Message
from torch import Tensor

from .survey import Latent, SetLatents, Survey, centre_and_spread, unconstrained_draws

POINTS, POINT_SCALE = 6, 0.5
MODEL_ERRORS = (RuntimeError, ValueError, IndexError)  # at values that the model does not expect


@dataclass(frozen=True)
class Reach:
    """It leaves out sites that are single numbers or are subsampled.

    Attributes:
        is_reached: For each site, a mask over its unconstrained values. In doubt, it is true.
        hierarchical: The sites whose priors depend on other latent sites.
        doubtful: The sites with entries that had no gradient, but that the data may depend on.
    """

    is_reached: dict[str, Tensor] = field(default_factory=dict)
    hierarchical: set[str] = field(default_factory=set)
    doubtful: set[str] = field(default_factory=set)


def by_entry(mask: Tensor, site: Latent) -> Tensor:
    """From a mask over a site's values to one over its plates."""
    return mask.reshape(*site.plates, -1).any(-1)


def find_reach(
    model: Callable[..., Any], sites: Survey, args: Any, kwargs: Mapping[str, Any]
) -> Reach:
    """An entry is reached if the data's density, or a reached entry's, has a gradient in it.

    A gradient also vanishes where the model is merely flat. So the rest count as unreached only if
    a NaN in their place spreads to neither density.
    """

    def run(choose: Callable[[Message, Latent], Tensor]) -> Trace:
        def value(site: Message) -> Tensor:
            latent = sites.latents.get(site["name"])
            return site["fn"].sample() if latent is None else latent.transform(choose(site, latent))

        trace = poutine.trace(SetLatents(value)(model)).get_trace(*args, **kwargs)
        trace.compute_log_prob()
        return trace

    reach = Reach()
    for number in range(POINTS):
        with suppress(*MODEL_ERRORS):
            point = _RandomPoint(follows_prior=number % 2 == 1)
            _add_reached(reach, sites, run(point), point.leaves)
    for name, is_reached in reach.is_reached.items():  # children come before their parents
        if not is_reached.all() and not _ignores_rest(name, reach, sites, run):
            if not by_entry(is_reached, sites.latents[name]).all():
                reach.doubtful.add(name)
            is_reached.fill_(True)
    return reach


class _RandomPoint:
    """Unconstrained values near zero, or near the prior's own. It keeps them as `leaves`."""

    def __init__(self, follows_prior: bool) -> None:
        self.follows_prior = follows_prior
        self.leaves: dict[str, Tensor] = {}

    def __call__(self, site: Message, latent: Latent) -> Tensor:
        shape = latent.transform.inverse_shape(site["fn"].shape())
        point = latent.prototype.new_empty(shape).normal_(0, POINT_SCALE)
        if self.follows_prior:
            centre, spread = centre_and_spread(unconstrained_draws(site["fn"], latent, 5))
            point = centre + spread * point
        self.leaves[site["name"]] = point.requires_grad_()
        return point


def _add_reached(reach: Reach, sites: Survey, trace: Trace, leaves: Mapping[str, Tensor]) -> None:
    evidence: Any = sum(trace.nodes[name]["log_prob_sum"] for name in sites.observed)
    for name, leaf in reversed(list(leaves.items())):
        density, site = trace.nodes[name]["log_prob"], sites.latents[name]
        if leaf.numel() > 1 and not site.is_subsampled:
            known = reach.is_reached.setdefault(name, torch.zeros_like(leaf, dtype=torch.bool))
            if (gradient := _gradients(evidence, [leaf])[0]) is not None:
                known |= gradient.nan_to_num(0) != 0
            others = [other for other in leaves.values() if other is not leaf]
            if any(each is not None for each in _gradients(density.sum(), others)):
                reach.hierarchical.add(name)
            density = density.where(by_entry(known, site), 0)
        evidence = evidence + density.sum()


def _gradients(total: Tensor, leaves: list[Tensor]) -> list[Tensor | None]:
    if not leaves or not total.requires_grad:
        return [None] * len(leaves)
    return list(torch.autograd.grad(total, leaves, retain_graph=True, allow_unused=True))


@torch.no_grad()
def _ignores_rest(name: str, reach: Reach, sites: Survey, run: Callable[..., Trace]) -> bool:
    """Whether it is certain that nothing depends on the values of `name` that had no gradient."""

    def spoilt(site: Message, latent: Latent) -> Tensor:
        point = latent.prototype.new_zeros(latent.transform.inverse_shape(site["fn"].shape()))
        return point.where(reach.is_reached[name], torch.nan) if site["name"] == name else point

    try:
        nodes = run(spoilt).nodes
    except MODEL_ERRORS:
        return False
    drawn = {each: nodes[each] for each in (*sites.observed, *sites.latents) if each != name}
    frames = (frame for site in drawn.values() for frame in site["cond_indep_stack"])
    if sites.enumerated or any((frame.full_size or frame.size) != frame.size for frame in frames):
        return False  # another draw of the discrete sites or of the subsample might reach them
    for each, site in drawn.items():
        is_spoilt = site["log_prob"].isnan()
        if each in reach.is_reached:
            is_spoilt &= by_entry(reach.is_reached[each], sites.latents[each])
        if is_spoilt.any():
            return False
    return True
