"""Which entries of a model's latent sites a batch's data depends on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.runtime import Message
from torch import Tensor

from .survey import Latent, SetLatents, Survey

POINTS, POINT_SCALE = 4, 0.5


@dataclass(frozen=True)
class Reach:
    """It leaves out single numbers, and every site of a model that gradients cannot judge.

    Attributes:
        is_reached: For each site, a mask over its unconstrained values.
        hierarchical: The sites whose priors depend on other latent sites.
    """

    is_reached: dict[str, Tensor]
    hierarchical: set[str]


def find_reach(
    model: Callable[..., Any], sites: Survey, args: Any, kwargs: Mapping[str, Any]
) -> Reach:
    """An entry is reached if the data's density, or a reached entry's, has a gradient in it."""
    reach = Reach({}, set())
    for _ in range(POINTS):
        try:
            trace, leaves = _at_random_point(model, sites, args, kwargs)
        except torch.linalg.LinAlgError:
            return Reach({}, set())
        if sites.enumerated or any(map(_hides_gradients, trace.nodes.values())):
            break
        _add_reached(reach, sites, trace, leaves)
    return reach


def by_entry(mask: Tensor, site: Latent) -> Tensor:
    """From a mask over a site's values to one over its plates."""
    return mask.reshape(*site.plates, -1).any(-1)


def _at_random_point(
    model: Callable[..., Any], sites: Survey, args: Any, kwargs: Mapping[str, Any]
) -> tuple[Trace, dict[str, Tensor]]:
    leaves = {}

    def value(site: Message) -> Tensor:
        if site["name"] not in sites.latents:
            return site["fn"].sample()
        latent = sites.latents[site["name"]]
        point = latent.prototype.new_empty(latent.transform.inverse_shape(site["fn"].shape()))
        leaves[site["name"]] = point.normal_(0, POINT_SCALE).requires_grad_()
        return latent.transform(point)

    trace = poutine.trace(SetLatents(value)(model)).get_trace(*args, **kwargs)
    trace.compute_log_prob()
    return trace, leaves


def _hides_gradients(site: Message) -> bool:
    """A subsample misses rows, and the gradient in a mixture's far component underflows."""
    if site["type"] != "sample":
        return False
    is_subsampled = any((f.full_size or f.size) != f.size for f in site["cond_indep_stack"])
    return is_subsampled or isinstance(site["fn"], dist.MixtureSameFamily)


def _add_reached(reach: Reach, sites: Survey, trace: Trace, leaves: Mapping[str, Tensor]) -> None:
    evidence = sum(trace.nodes[name]["log_prob_sum"] for name in sites.observed)
    for name, leaf in reversed(list(leaves.items())):  # children come after their parents
        density = trace.nodes[name]["log_prob"]
        if leaf.numel() > 1:
            [gradient] = _gradients(evidence, [leaf])
            is_reached = (
                torch.zeros_like(leaf, dtype=torch.bool) if gradient is None else gradient != 0
            )
            reach.is_reached[name] = is_reached | reach.is_reached.get(name, False)
            others = [other for other in leaves.values() if other is not leaf]
            if any(each is not None for each in _gradients(density.sum(), others)):
                reach.hierarchical.add(name)
            density = density * by_entry(reach.is_reached[name], sites.latents[name])
        evidence = evidence + density.sum()


def _gradients(total: Tensor, leaves: list[Tensor]) -> list[Tensor | None]:
    if not leaves or not total.requires_grad:
        return [None] * len(leaves)
    return list(torch.autograd.grad(total, leaves, retain_graph=True, allow_unused=True))
