"""Forgetting on purpose, and refusing a batch that would cause it by accident."""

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
from .model.past import COUNTS, LEAST_SHARE, absent_classes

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
    brings_classes = batch[before == 0].sum() >= LEAST_SHARE * batch.sum()
    if brings_classes and not _is_measured.get() and (absent := absent_classes(before, batch)):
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
