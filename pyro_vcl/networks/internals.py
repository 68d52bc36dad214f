"""What the layers above need of a `VCL` learner, beyond its public API."""

import copy
from dataclasses import fields, replace
from typing import Any

import torch

from ..core.history import Progress
from ..core.paired_losses import has_clearly_fallen, row_nlls
from ..core.priors import moments
from ..core.schedule import Schedule
from ..core.tempering import tempered
from ..storage.container import ModelFile, Notes
from .coresets import TaskRows
from .layers.latents import TypicalLatents
from .learner import VCL
from .methods.base import Problem
from .rows.batches import group_by_head
from .state import Spec

STRONG_KL_FACTOR, STRONG_LR = 0.05, 0.02  # of a refinement that must bring classes back
HOLD_OUT_ONE_IN = 3


def serialise(learner: VCL, notes: Notes) -> bytes:
    return learner._serialise(notes)


def from_file(file: ModelFile, device: str | torch.device, **parts: Any) -> VCL:
    return VCL._from_file(file, device, parts)


def spec_of(learner: VCL) -> Spec:
    return learner._spec.resolved()


def fresh_copy(learner: VCL) -> VCL:
    """A learner with the same settings, which has seen no data."""
    settings = {field.name: getattr(learner._spec, field.name) for field in fields(Spec)}
    return VCL(**settings, device=learner.device)


def for_scaled_rows(learner: VCL) -> VCL:
    """A copy that takes rows on any scale, for a caller that has standardised them itself."""
    learner = copy.copy(learner)
    learner._checks_scale = False
    return learner


def may_forget(learner: VCL) -> bool:
    """Whether, under its method, learning a task can cost what earlier tasks taught."""
    return learner._spec.method.forgets


def with_forgetting(learner: VCL, rate: float, head: str) -> VCL:
    """A copy that keeps this share of the evidence about the trunk and about `head`."""
    state, architecture = learner._state, learner._state.architecture
    if rate >= 1 or not state.memory:
        return copy.copy(learner)
    sites = architecture.sites([head] if head in architecture.heads else [])
    with learner._isolated("forget"):
        latents = TypicalLatents(learner.device, state.posterior)
        first_prior = {}
        for name, site in sites.items():
            mean, variance = moments(architecture.initial_prior(name, site, latents), name)
            bases = state.posterior.bases_of(name)
            first_prior[name] = bases.turn(mean), bases.squared().turn(variance)
    posterior = tempered(state.posterior, first_prior, rate)
    return learner._with_state(replace(state, posterior=posterior))


def refine_for_absent_classes(
    learner: VCL, head: str, newest: Any | None, progress: Progress | None
) -> None:
    """Refine `head`. If its newest batch lacked some classes, try a stronger refinement too.

    Such a batch can teach the posterior that they never occur, and only the coreset can undo that.
    `newest` are its labels. Without them, those of its kept rows stand in.
    """
    twin = copy.copy(learner)
    twin.refinement = _best_refinement(learner, head, newest, progress)
    learner._refined[head] = twin.refine(head, progress=progress)


def _best_refinement(
    learner: VCL, head: str, newest: Any | None, progress: Progress | None
) -> Schedule:
    usual = learner.refinement
    kept = [rows for rows in learner._state.memory if rows.head == head and len(rows.y)]
    if sum(len(rows.y) for rows in kept) <= HOLD_OUT_ONE_IN:  # a standard error needs two rows
        return usual
    coreset = TaskRows(head, *group_by_head(kept)[head])
    present = kept[-1].y if newest is None else coreset.y.new_tensor(newest)
    if torch.isin(coreset.y, present).all():
        return usual
    kl_weight, lr = STRONG_KL_FACTOR * usual.kl_weight, max(usual.lr, STRONG_LR)
    strong = replace(usual, kl_weight=kl_weight, lr=lr)
    usual_losses = _held_out_losses(learner, coreset, usual, progress)
    strong_losses = _held_out_losses(learner, coreset, strong, progress)
    # The rows are few, and a strong refinement can overfit them, so it must win clearly.
    return strong if has_clearly_fallen(usual_losses, strong_losses) else usual


def _held_out_losses(
    learner: VCL, rows: TaskRows, refinement: Schedule, progress: Progress | None
) -> torch.Tensor:
    """The NLLs of some of a coreset's `rows`, after a refinement on the others."""
    is_held = torch.arange(len(rows.y), device=rows.y.device) % HOLD_OUT_ONE_IN == 0
    trial = learner._with_state(replace(learner._state, memory=(rows.take(~is_held),)))
    trial.refinement = refinement
    trial.refine(rows.head, progress=progress)
    held = rows.take(is_held)
    return row_nlls(trial.predict(held.x, rows.head).probs, held.y)


def check_task(learner: VCL, x: Any, y: Any, head: str, classes: int | None) -> None:
    """Raise what `observe` would raise before its first step, and learn nothing."""
    with learner._isolated("check"):
        state, task, outputs = learner._checked_task(x, y, head, classes)
        network = state.architecture.with_heads({head: outputs})
        problem = Problem(network, learner.posterior, group_by_head([task]), learner.schedule)
        learner._spec.method.check(problem)
