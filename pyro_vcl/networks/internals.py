"""What the layers above need of a `VCL` learner, beyond its public API."""

import copy
from dataclasses import fields
from typing import Any

import torch

from ..storage.container import ModelFile, Notes
from .learner import VCL
from .methods.base import Problem
from .rows.batches import group_by_head
from .state import Spec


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


def check_task(learner: VCL, x: Any, y: Any, head: str, classes: int | None) -> None:
    """Raise what `observe` would raise before its first step, and learn nothing."""
    with learner._isolated("check"):
        state, task, outputs = learner._checked_task(x, y, head, classes)
        network = state.architecture.with_heads({head: outputs})
        problem = Problem(network, learner.posterior, group_by_head([task]), learner.schedule)
        learner._spec.method.check(problem)
