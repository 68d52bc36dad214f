"""Where a network's fit starts."""

import math
from collections.abc import Collection

import torch

from ...core.posterior import Diagonal, Posterior
from ...core.schedule import Schedule
from ..model.multi_head import MultiHead
from ..model.trunk import first_means

RANDOM_START_SCALE = 0.1


def starting_point(
    model: MultiHead, warm: Posterior, schedule: Schedule, natural_sites: Collection[str]
) -> Posterior:
    start = warm.covering(() if schedule.start == "random" else model.active)
    if schedule.start == "capped":
        start = start.capped(schedule.start_scale)
    new, pretrained = [], model.architecture.pretrained
    for name, site in model.active.items():
        if name not in start:
            loc = first_means(site, model.device)
            if schedule.start == "random":
                loc = torch.randn_like(loc) * RANDOM_START_SCALE
            scale = min(schedule.start_scale, pretrained.get(name, math.inf))
            new.append(Diagonal(name, loc, torch.full_like(loc, scale)))
        elif schedule.start == "restart" and name in natural_sites:
            # Under the prior's wide variances, noise would drown what an unused unit could learn.
            new.append(Diagonal(name, *start[name].marginal(name)).capped(schedule.start_scale))
    return start.updated(Posterior(new))
