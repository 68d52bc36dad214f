"""What the layers above need of a `VCL` learner, beyond its public API."""

import copy
from dataclasses import fields, replace
from typing import Any

import torch

from ..core.history import Progress
from ..core.priors import moments
from ..core.tempering import tempered
from ..storage.container import ModelFile, Note
from .layers.latents import TypicalLatents
from .learner import VCL
from .rows.batches import group_by_head
from .state import Spec

LEAST_TRUST, MOST_REFINE_LR = 1e-3, 0.02


def serialise(learner: VCL, note: Note | None = None) -> bytes:
    return learner._serialise(note)


def from_file(file: ModelFile, device: str | torch.device, **parts: Any) -> VCL:
    return VCL._from_file(file, device, parts)


def spec_of(learner: VCL) -> Spec:
    return learner._spec


def fresh_copy(learner: VCL) -> VCL:
    """A learner with the same settings, which has seen no data."""
    settings = {field.name: getattr(learner._spec, field.name) for field in fields(Spec)}
    return VCL(**settings, device=learner.device)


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
        first_prior = {
            name: moments(architecture.initial_prior(name, site, latents), name)
            for name, site in sites.items()
        }
    posterior = tempered(state.posterior, first_prior, rate)
    return learner._with_state(replace(state, posterior=posterior))


def refine_for_absent_classes(
    learner: VCL, head: str, newest: Any | None, progress: Progress | None
) -> None:
    """Refine `head` further, the more classes its newest batch lacked.

    Such a batch teaches the posterior that they never occur, and only the coreset can undo that.
    `newest` are its labels. Without them, those of its kept rows stand in.
    """
    kept = [rows.y for rows in learner._state.memory if rows.head == head and len(rows.y)]
    if not kept:
        return
    classes = kept[-1] if newest is None else kept[-1].new_tensor(newest)
    present = torch.isin(torch.cat(kept), classes).double().mean().item()
    trust, usual = max(present**2, LEAST_TRUST), learner.refinement
    lr = max(usual.lr, min(usual.lr / trust, MOST_REFINE_LR))
    twin = copy.copy(learner)
    twin.refinement = replace(usual, kl_weight=usual.kl_weight * trust, lr=lr)
    learner._refined[head] = twin.refine(head, progress=progress)


def check_task(learner: VCL, x: Any, y: Any, head: str, classes: int | None) -> None:
    """Raise what `observe` would raise before its first step, and learn nothing."""
    with learner._isolated("check"):
        spec = learner._spec
        state, task, outputs = learner._checked_task(x, y, head, classes)
        network = state.architecture.with_heads({head: outputs})
        spec.method.check(network, learner.posterior, group_by_head([task]), spec.schedule)
