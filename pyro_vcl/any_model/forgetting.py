"""Forgetting before a batch: its prior is q^rate · p^(1 − rate), for the model's own prior p.

Tempering needs a Gaussian, so it uses independent Normals like p. The batch's model then swaps
their share for p itself, which keeps a hierarchy, a correlation or a heavy tail exactly.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from ..core.posterior import Posterior
from ..core.priors import normal_parameters
from ..core.tempering import tempered
from .entries import Entries, Swap
from .survey import SetLatents, Survey, centre_and_spread, unconstrained_draws

PRIOR_DRAWS = 200


@torch.no_grad()
def forget(
    posterior: Posterior,
    rate: float,
    carried: Collection[str],
    arriving: Mapping[str, Entries],
    run: Callable[[SetLatents], Any],
    sites: Survey,
) -> tuple[Posterior, dict[str, Swap]]:
    """Discount the evidence about the `carried` sites that this batch reaches."""
    names = [name for name in sites.globals if name in carried]
    if rate == 1 or not names:
        return posterior, {}
    reached = posterior.covering(names)
    # A site that is only tied to those is drawn towards itself, and so keeps its evidence.
    normals = {name: reached[name].marginal(name) for name in reached}

    def at_mean(site: Message) -> Tensor:
        name, latent = site["name"], sites.latents.get(site["name"])
        if latent is None:
            return site["fn"].sample()
        if name not in names or latent.is_subsampled:
            return latent.transform(unconstrained_draws(site["fn"], latent, 1)[0])
        mean, deviation = normals[name]
        if (own := normal_parameters(site["fn"])) is None:
            loc, scale = centre_and_spread(unconstrained_draws(site["fn"], latent, PRIOR_DRAWS))
            # Far out in a heavy tail, a narrow Normal's density would swamp the rest in rounding.
            own = loc, scale.maximum(deviation).maximum((mean - loc).abs())
        normals[name] = own[0].expand(mean.shape), own[1].expand(mean.shape)
        return latent.transform(mean)

    run(SetLatents(at_mean))
    moments = {name: (loc, scale.square()) for name, (loc, scale) in normals.items()}
    known = {name: entries.known for name, entries in arriving.items()}
    swaps = {name: Swap(known.get(name), 1 - rate, *normals[name]) for name in names}
    return posterior.updated(tempered(reached, moments, rate)), swaps
