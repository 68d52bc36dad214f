"""Forgetting on purpose, and refusing a batch that would cause it by accident."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from ..core.posterior import Posterior
from ..core.priors import moments
from ..core.tempering import tempered
from ..errors import ForgettingError, listing
from .layers.latents import TypicalLatents
from .model.architecture import Architecture
from .model.past import COUNTS

LEAST_SHARE = 0.1  # of the batch in new classes, and of the old rows in classes that it lacks
BY_CHANCE = 1e-6

_is_measured = ContextVar("forgetting_is_measured", default=False)


@contextmanager
def measuring_forgetting() -> Iterator[None]:
    """A block in which no batch is refused, whatever object wraps the learner."""
    token = _is_measured.set(True)
    try:
        yield
    finally:
        _is_measured.reset(token)


def refuse_late_classes(before: Tensor, batch: Tensor, head: str) -> None:
    """From the counts of each class's rows, in the earlier batches and in this one."""
    before = F.pad(before, (0, len(batch) - len(before)))
    is_absent = (before > 0) & (batch == 0)
    old, new, lost = float(before.sum()), float(batch.sum()), float(before[is_absent].sum())
    if not lost or _is_measured.get():
        return
    # If the rows came in random order, this bounds the chance that any such classes are absent.
    log_chance = int((before > 0).sum()) * math.log(2) - lost * math.log1p(new / old)
    is_large = min(lost / old, float(batch[before == 0].sum()) / new) >= LEAST_SHARE
    if is_large and log_chance < math.log(BY_CHANCE):
        absent = is_absent.nonzero()[:, 0].tolist()
        raise ForgettingError(
            f"This batch brings new classes and has no rows of {listing(absent)}, so the head "
            f"{head!r} would forget those. Start a learner with a coreset, such as "
            'coreset=Coreset("random", budget=1000), or give each task a head of its own. To go '
            "on anyway, pass allow_forgetting=True.",
            absent,
        )


def discounted(
    architecture: Architecture, posterior: Posterior, rate: float, head: str
) -> Posterior:
    """With only this share of the evidence about the trunk and about `head`."""
    if rate == 1 or not architecture.heads:
        return posterior
    sites = architecture.sites([head] if head in architecture.heads else [])
    latents, first_prior = TypicalLatents(architecture.device, posterior), {}
    for name, site in sites.items():
        mean, variance = moments(architecture.initial_prior(name, site, latents), name)
        bases = posterior.bases_of(name)
        first_prior[name] = bases.turn(mean), bases.squared().turn(variance)
    counts = posterior.statistics.keys() & {name + COUNTS for name in sites}
    statistics = {name: rate * posterior.statistics[name] for name in counts}
    posterior = tempered(posterior, first_prior, rate)
    return replace(posterior, statistics={**posterior.statistics, **statistics})
