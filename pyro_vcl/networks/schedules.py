"""The schedules of a learner's fits, where its user chose none."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pyro.infer.autoguide import AutoNormal

from ..core.mean_field import AutoMeanField
from ..core.schedule import Schedule
from .coresets import TaskRows
from .methods.projection import PLAIN_ELBOS

START_EPOCHS = 3
REFINEMENT_EPOCHS, SHARED_REFINEMENT_STEPS = 20, 300


class Defaults(NamedTuple):
    schedule: Schedule
    refinement: Schedule
    init_epochs: int


def default_schedules(guide: Any, loss: Any, optim: Any, schedule: Schedule | None) -> Defaults:
    """Natural steps where the guide, the loss and the optimizer allow them, and else Adam's."""
    is_mean_field = getattr(guide, "func", guide) in (AutoMeanField, AutoNormal, "normal")
    is_plain_elbo = loss is None or isinstance(loss, PLAIN_ELBOS)
    allows_natural = is_mean_field and is_plain_elbo and optim is None
    schedule = schedule or Schedule(variances="natural" if allows_natural else "adam")
    if allows_natural and schedule.variances == "natural" and schedule.objective == "elbo":
        return Defaults(schedule, default_refinement(schedule), init_epochs=0)
    refinement = default_refinement(replace(schedule, variances="adam"))
    return Defaults(schedule, refinement, START_EPOCHS)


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
    steps = SHARED_REFINEMENT_STEPS if len(kept) > 1 else 0
    batches = schedule.batches(sum(len(rows.y) for rows in kept))
    return replace(schedule, epochs=max(REFINEMENT_EPOCHS, math.ceil(steps / batches)))
