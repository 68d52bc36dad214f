"""The guide of a `Continual` that was given none: the most correlations that its size affords."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

from pyro import poutine
from pyro.infer.autoguide import (
    AutoGuide,
    AutoGuideList,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormal,
)
from pyro.poutine.runtime import Message
from torch import Tensor

from ..core.factors import Diagonal, Joint
from ..core.guides import GuideFactory
from ..core.posterior import Posterior
from .survey import Survey, value_at

MAX_FULL_SIZE = 200  # in latent values
# Dropping the correlations of a model that has grown would make it overconfident all at once.
MAX_GROWN_SIZE, RANK = 1000, 16


def default_guide(sites: Survey, prior: Posterior) -> GuideFactory:
    factors = prior.covering(sites.latents).factors
    return partial(_by_size, sites.local, any(isinstance(factor, Joint) for factor in factors))


def _by_size(local: Collection[str], has_correlations: bool, model: Any) -> AutoGuide:
    """A joint guide over all sites, or over the global ones, and `AutoNormal` for any others."""

    def size(names: Collection[str]) -> int:
        return sum(math.prod(model.active[name].shape) for name in names)

    joined = [name for name, site in model.active.items() if not site.is_subsampled]
    if size(joined) > MAX_FULL_SIZE:
        joined = [name for name in joined if name not in local]
    dtypes = {model.active[name].prototype.dtype for name in joined}  # one vector has only one
    if len(dtypes) != 1 or (size(joined) > MAX_FULL_SIZE and not has_correlations):
        return AutoNormal(model)
    kind = partial(AutoMultivariateNormal, init_loc_fn=_origin)
    if size(joined) > MAX_GROWN_SIZE:
        kind = partial(AutoLowRankMultivariateNormal, init_loc_fn=_origin, rank=RANK)
    if len(joined) == len(model.active):
        return kind(model)
    guide = AutoGuideList(model)
    guide.append(kind(poutine.block(model, expose=joined)))
    guide.append(AutoNormal(poutine.block(model, hide=joined)))
    return guide


def _origin(site: Message) -> Tensor:
    """A placeholder, as the fit sets the start. A vague prior's own median may underflow."""
    return value_at(0.0, site)


def detach_subsampled(sites: Survey, posterior: Posterior) -> Posterior:
    """Give each subsampled site a factor of its own, as only `AutoNormal` can draw part of one."""
    names = [name for name, site in sites.globals.items() if site.is_subsampled]
    apart = [Diagonal(n, *posterior[n].marginal(n)) for n in names if n in posterior]
    return posterior.updated(Posterior(apart)) if apart else posterior
