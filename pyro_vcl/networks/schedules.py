"""The schedules of a learner's fits, where its user chose none."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyro.infer.autoguide import AutoNormal

from ..core.mean_field import AutoMeanField
from ..core.schedule import Schedule
from .coresets import TaskRows
from .methods.projection import PLAIN_ELBOS

START_EPOCHS = 3
REFINEMENT_EPOCHS, SHARED_REFINEMENT_STEPS = 20, 300


def usual_fits(
    guide: Any, loss: Any, optim: Any, schedule: Schedule | None
) -> tuple[Schedule, Schedule, int]:
    """The task's schedule, the refinement's, and the epochs of maximum likelihood."""
    is_plain = getattr(guide, "func", guide) in (AutoMeanField, AutoNormal, "normal")
    is_plain &= optim is None and (loss is None or isinstance(loss, PLAIN_ELBOS))
    schedule = schedule or Schedule(variances="natural" if is_plain else "adam")
    if is_plain and schedule.variances == "natural" and all(schedule.weights):
        return schedule, default_refinement(schedule), 0
    return schedule, default_refinement(replace(schedule, variances="adam")), START_EPOCHS


def default_refinement(schedule: Schedule) -> Schedule:
    """The task's objective, from the posterior rather than from new means."""
    if schedule.variances == "natural":
        return replace(schedule, epochs=None, lr=schedule.lr / 2, start="posterior")
    start = "posterior" if schedule.start in ("random", "restart") else schedule.start
    return replace(schedule, epochs=100, lr=schedule.lr / 2, start=start)


def refinement_for(schedule: Schedule, kept: Sequence[TaskRows]) -> Schedule:
    """`schedule`, for a head with these rows from each of its tasks."""
    if schedule.start == "restart":  # that would throw away the variances that are to be refined
        return replace(schedule, start="posterior")
    if schedule.epochs or schedule.variances != "natural":
        return schedule
    # A head of its own needs only a nudge. A shared one has moved away from its older tasks.
    steps = SHARED_REFINEMENT_STEPS * (len(kept) > 1)
    batches = schedule.batches(sum(len(rows.y) for rows in kept))
    return replace(schedule, epochs=max(REFINEMENT_EPOCHS, math.ceil(steps / batches)))
