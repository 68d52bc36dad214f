"""A task's label column: its classes, or the scale of its numbers."""

import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ...errors import InputError, listing
from ...predictions import ClassPrediction, RealPrediction
from ..readers.cells import Cells
from ..readers.table import MAX_CLASSES, Table, name_key
from .features import is_nearly_unique, name_identities, number_identities
from .scaling import fit_scaling

MIN_ROWS_TO_SPOT_AN_OUTLIER, WILD = 30, 100
LEAST_WEIGHT = 1e-100  # below it, a square would underflow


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

    def usable_rows(self, table: Table, cells: Cells, regression: bool) -> Table:
        """Those that have a label, and a weight above zero."""
        if regression:
            is_missing = np.isnan(self._numbers(table, cells))
        else:
            codes, keys, _ = cells.names(table, *table.select([self.label]))
            is_missing = np.array([not key for key in keys])[codes]
        why = "Empty cells, NA, NaN and null count as missing."
        if table.path.is_dir():
            why = "An image's label is the subfolder that it is in."
        if is_missing.all():
            raise InputError(f"No row of {table.path} has a label in {self.label!r}. {why}")
        if count := int(is_missing.sum()):
            warnings.warn(
                f"Skipped {count:,} of {len(table):,} rows of {table.path} for having no label, "
                f"from row {table.rows[is_missing][0]}. {why}",
                stacklevel=2,
            )
            table = table.take(~is_missing)
        if not (weights := self.read_weights(table, cells)).any():
            raise InputError(f"Every weight in {table.path} is zero. Check --weight.")
        return table if weights.all() else table.take(weights > 0)

    def read_weights(self, table: Table, cells: Cells) -> np.ndarray:
        if self.weight is None:
            return np.ones(len(table))
        table.require([self.weight], " The model takes its weights from it, so add it.")
        if name_key(self.weight) == name_key(self.label):
            raise InputError(f"{self.label!r} is the label. Give --weight another column.")
        cells.infer_decimal_mark(table, [self.weight])
        [column] = table.select([self.weight])
        weights = cells.numbers(table, self.weight, column, "Correct it.")
        if (is_wrong := ~(weights >= 0)).any():
            problem = "a weight must be a number, zero or above. Correct it, or delete the row."
            raise table.error(int(is_wrong.argmax()), self.weight, problem)
        return np.where(weights > LEAST_WEIGHT, weights, 0)

    def _numbers(self, table: Table, cells: Cells) -> np.ndarray:
        [column] = table.select([self.label])
        cells.infer_decimal_mark(table, [self.label])
        return cells.numbers(table, self.label, column, "Correct it, or learn it as a class.")

    def read_classes(self, table: Table, cells: Cells) -> tuple["Target", np.ndarray, np.ndarray]:
        """This target with the table's new classes, each row's class, and its identity."""
        [column] = table.select([self.label])
        codes, keys, spellings = cells.names(table, column)
        first: dict[str, str] = {}
        for key, spelling in zip(keys, spellings, strict=True):
            # One gap turns a column of whole numbers into floats.
            first.setdefault(key, spelling.removesuffix(".0" * (column.dtype != object)))
        new = {key: first[key] for key in sorted(first, key=_natural) if key not in self.classes}
        target = self.with_classes(new)
        if is_nearly_unique(len(new), len(table)) or len(target.classes) > MAX_CLASSES:
            raise InputError(
                f"{table.path}, column {self.label!r}: {len(new):,} new classes in rows "
                f"{table.rows[0]} to {table.rows[-1]} are too many to learn (the limit is "
                f"{MAX_CLASSES:,}, and rows must share them). For a quantity, start a model with "
                "--regression; otherwise check --label."
            )
        self._warn_of_mistakes(keys, spellings, len(table))
        return target, target.class_numbers(keys)[codes], name_identities(keys)[codes]

    def read_numbers(self, table: Table, cells: Cells) -> tuple["Target", np.ndarray, np.ndarray]:
        """This target with a scaling, each row's value, and its identity."""
        values = self._numbers(table, cells)
        if self.is_count and (is_wrong := (values < 0) | (values != values.round())).any():
            problem = "a count must be a whole number from 0. Correct it, or drop --likelihood."
            raise table.error(int(is_wrong.argmax()), self.label, problem)
        self._warn_of_outlier(table, values)
        return self.scaled_to(values), values, number_identities(values)

    def _warn_of_outlier(self, table: Table, values: np.ndarray) -> None:
        gaps = np.abs(values - np.median(values))
        usual = np.quantile(gaps, 0.99, method="lower")
        if len(values) >= MIN_ROWS_TO_SPOT_AN_OUTLIER and 0 < WILD * usual < gaps.max():
            row, label = table.rows[gaps.argmax()], values[gaps.argmax()]
            warnings.warn(
                f"{table.path}, row {row}: the label {label:g} is far from all the rest, and will "
                "sway the model. If it is a mistake, correct it, and `restore` the model.",
                stacklevel=2,
            )

    def _warn_of_mistakes(self, keys: list[str], spellings: list[str], rows: int) -> None:
        written: dict[str, set[str]] = {}
        for key, spelling in zip(keys, spellings, strict=True):
            written.setdefault(key, set()).add(re.sub(r"[.,]0+$", "", spelling))
        are_numbers = [_natural(key)[0] == 0 for key in written]
        for (_, ways), is_number in zip(written.items(), are_numbers, strict=True):
            if is_number and len(ways) > 1:
                warnings.warn(
                    f"The labels {listing(sorted(ways))} count as one number.", stacklevel=2
                )
        if not self.classes and all(are_numbers) and len(written) > max(10, rows / 4):
            warnings.warn(
                f"{self.label!r} has {len(written)} different numbers, each learned as a class. "
                "If it is a quantity, start a model with --regression.",
                stacklevel=2,
            )


def _natural(key: str) -> tuple[int, float, str]:
    """Numbers in their order, then names in theirs."""
    try:
        return 0, float(key), key
    except ValueError:
        return 1, 0.0, key
