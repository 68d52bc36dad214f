"""A task's label column: its classes, or the scale of its numbers."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ...predictions import ClassPrediction, RealPrediction
from .scaling import fit_scaling


@dataclass(frozen=True)
class Target:
    """What one task predicts. The command line and the estimators both encode labels with it.

    Attributes:
        classes: Each class's key and its first spelling, in the order of the head's outputs.
        scaling: For regression, the offset and scale of the first batch. Only a network uses them.
        is_count: Whether it is a count, which a likelihood needs as it is.
        weight: The column of each row's weight, if there is one.
    """

    label: str
    classes: dict[Any, Any] = field(default_factory=dict)
    scaling: tuple[float, float] | None = None
    is_count: bool = False
    weight: str | None = None

    @property
    def columns(self) -> list[str]:
        return [self.label, *filter(None, [self.weight])]

    def with_classes(self, names: Mapping[Any, Any]) -> "Target":
        """With outputs for those of these classes that are new, in this order."""
        return replace(self, classes={**self.classes, **names} | self.classes)

    def class_numbers(self, keys: Sequence[Hashable]) -> np.ndarray:
        numbers = {key: number for number, key in enumerate(self.classes)}
        return np.array([numbers[key] for key in keys])

    def scaled_to(self, values: np.ndarray) -> "Target":
        """This target with a scaling, which the first batch sets."""
        if self.scaling:
            return self
        return replace(self, scaling=(0.0, 1.0) if self.is_count else fit_scaling(values)[:2])

    def standardised(self, y: np.ndarray) -> np.ndarray:
        """As a network learns it."""
        return (y - self.scaling[0]) / self.scaling[1] if self.scaling else y

    def decoded(self, raw: Any) -> ClassPrediction | RealPrediction:
        """A network's prediction: on the CPU, in the label's units, for the known classes."""
        if self.scaling:
            offset, scale = self.scaling
            mean, stddev, epistemic = (t.cpu().double() * scale for t in vars(raw).values())
            return type(raw)(mean + offset, stddev, epistemic)
        if len(self.classes) == 1:  # a head has at least two outputs
            return ClassPrediction(torch.ones(len(raw.probs), 1), torch.zeros(len(raw.probs)))
        return ClassPrediction(raw.probs.cpu(), raw.mutual_information.cpu())
