"""A guide of the user's own for the local sites, such as a VAE's encoder."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoCallable, AutoGuide, AutoGuideList
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor, nn

from ..core.guides import GuideFactory

LocalGuide = Callable[..., Any]


class _SharedPlates(Messenger):
    """Several guides may declare one plate. The first to do so chooses its subsample."""

    def __init__(self) -> None:
        super().__init__()
        self.subsamples: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.subsamples:
            msg.update(value=self.subsamples[msg["name"]], stop=True)

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            self.subsamples[msg["name"]] = msg["value"]


def in_turn(guides: Sequence[Callable[..., Any]]) -> LocalGuide:
    def whole(*args: Any, **kwargs: Any) -> None:
        with _SharedPlates():
            for guide in guides:
                guide(*args, **kwargs)

    return whole


def own_parts(guide: Any) -> list[LocalGuide]:
    """Take the plain functions and modules out of an `AutoGuideList`, and return them."""
    if not isinstance(guide, AutoGuideList) or hasattr(guide, "to_posterior"):
        return []
    found: list[LocalGuide] = []
    for number, part in reversed(list(enumerate(guide))):
        if isinstance(part, AutoCallable) and not hasattr(part, "to_posterior"):
            found.insert(0, part._guide)  # noqa: SLF001 (Pyro has no other way to it)
            nn.ModuleList.__delitem__(guide, number)
    return found


def for_globals(factory: GuideFactory, model: Any) -> AutoGuide:
    """The rest of the guide. Pyro's autoguides refuse a model with no site, but a list takes it."""
    if not model.active:
        return AutoGuideList(model)
    guide = factory(model)
    own_parts(guide)
    return guide


@torch.no_grad()
def sites_and_params(
    guide: LocalGuide, args: Any, kwargs: Mapping[str, Any]
) -> tuple[set[str], set[str]]:
    """The names of the model's sites that `guide` draws, and of its parameters."""
    trace = prune_subsample_sites(poutine.trace(guide).get_trace(*args, **kwargs))
    drawn = trace.iter_stochastic_nodes()
    sites = {name for name, site in drawn if not site["infer"].get("is_auxiliary")}
    return sites, set(trace.param_nodes)
