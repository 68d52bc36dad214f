"""The schedules of a learner's fits, as they really run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..catalogue import guide_entry
from ..core.schedule import Schedule, with_defaults
from .coresets import TaskRows
from .methods.projection import PLAIN_ELBOS

START_EPOCHS = 3
REFINEMENT_EPOCHS, SHARED_REFINEMENT_STEPS = 20, 300


def as_run(schedule: Schedule, guide: Any, loss: Any, optim: Any) -> Schedule:
    """`schedule` with the guide's defaults, and an update of the variances that its parts allow."""
    entry = guide_entry(guide)
    if optim is not None or not (loss is None or isinstance(loss, PLAIN_ELBOS)):
        schedule = with_defaults(schedule, {**entry.defaults, "variances": "adam"})
        return replace(schedule, variances="adam")
    # A schedule that names only its start was written for Adam's steps.
    is_plain = schedule.variances == "natural"
    schedule = with_defaults(schedule, entry.declared_defaults if is_plain else entry.defaults)
    if schedule.variances == "natural" and not entry.is_mean_field:
        return replace(schedule, variances=entry.declared_defaults["variances"])
    return schedule


def default_init_epochs(schedule: Schedule, guide: Any, centre_prior: bool) -> int:
    """Adam needs the maximum-likelihood means to start from, and so does a centred prior."""
    if centre_prior:
        return START_EPOCHS
    usual = START_EPOCHS if schedule.variances == "adam" else 0
    return guide_entry(guide).defaults.get("init_epochs", usual)


def refinement_for(schedule: Schedule, kept: Sequence[TaskRows]) -> Schedule:
    """`schedule`, for a head with these rows from each of its tasks."""
    if schedule.start == "restart":  # that would throw away the variances that are to be refined
        return replace(schedule, start="posterior")
    if schedule.epochs or schedule.variances == "adam":
        return schedule
    # A head of its own needs only a nudge. A shared one has moved away from its older tasks.
    steps = SHARED_REFINEMENT_STEPS if len(kept) > 1 else 0
    batches = schedule.batches(sum(len(rows.y) for rows in kept))
    return replace(schedule, epochs=max(REFINEMENT_EPOCHS, math.ceil(steps / batches)))
