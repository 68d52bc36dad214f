"""A task's label column: its classes, or the scale of its numbers."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ...errors import listing
from ...predictions import ClassPrediction, RealPrediction
from .features import fit_scaling

TablePrediction = ClassPrediction | RealPrediction


@dataclass(frozen=True)
class Target:
    """What one task predicts. The command line and the estimators both encode labels with it.

    Attributes:
        classes: Each class's key and its first spelling, in the order of the head's outputs.
        scaling: For regression, the offset and scale of the first batch. Only a network uses them.
        is_count: Whether it is a count, which a likelihood needs as it is.
        weight: The column of each row's weight, if there is one.
        is_categorical: Whether the labels are known to be names. Letter case then tells them apart,
            and numbers are not suspected of being a quantity.
    """

    label: str
    classes: dict[str, str] = field(default_factory=dict)
    scaling: tuple[float, float] | None = None
    is_count: bool = False
    weight: str | None = None
    is_categorical: bool = True

    @property
    def columns(self) -> list[str]:
        return [self.label, self.weight] if self.weight else [self.label]

    def with_classes(self, names: Mapping[str, str]) -> "Target":
        """Add those of these classes that are new, in this order."""
        new = {key: name for key, name in names.items() if key not in self.classes}
        spellings = Counter(key.casefold() for key in self.classes | new)
        if alike := [name for key, name in new.items() if spellings[key.casefold()] > 1]:
            warnings.warn(
                f"Letter case alone makes {listing(alike)} a separate class.", stacklevel=2
            )
        return replace(self, classes=self.classes | new)

    def scaled_to(self, values: np.ndarray) -> "Target":
        """This target with a scaling, which the first batch sets."""
        if self.scaling:
            return self
        return replace(self, scaling=(0.0, 1.0) if self.is_count else fit_scaling(values)[:2])
