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
from ..readers.table import MAX_CLASSES, Table
from .features import is_nearly_unique, name_identities, number_identities
from .scaling import fit_scaling


@dataclass(frozen=True)
class Target:
    """What one task predicts. The command line and the estimators both encode labels with it.

    Attributes:
        classes: Each class's key and its first spelling, in the order of the head's outputs.
        scaling: For regression, the offset and scale that standardised the first batch.
        is_count: Whether it is a count, which a likelihood needs as it is.
    """

    label: str
    classes: dict[Any, Any] = field(default_factory=dict)
    scaling: tuple[float, float] | None = None
    is_count: bool = False

    def with_classes(self, names: Mapping[Any, Any]) -> "Target":
        """With outputs for those of these classes that are new, in this order."""
        return replace(self, classes={**self.classes, **names} | self.classes)

    def class_numbers(self, keys: Sequence[Hashable]) -> np.ndarray:
        numbers = {key: number for number, key in enumerate(self.classes)}
        return np.array([numbers[key] for key in keys])

    def standardised(self, values: np.ndarray) -> tuple["Target", np.ndarray]:
        """This target with a scaling, which the first batch sets, and `values` under it."""
        if self.scaling or self.is_count:
            offset, scale = self.scaling or (0.0, 1.0)
        else:
            offset, scale = (float(v[0]) for v in fit_scaling(values[:, None]))
        return replace(self, scaling=(offset, scale)), (values - offset) / scale

    def decoded(self, raw: Any) -> ClassPrediction | RealPrediction:
        """On the CPU, in the label's own units, with one probability for each known class."""
        if self.scaling:
            offset, scale = self.scaling
            mean, stddev, epistemic = (t.cpu().double() * scale for t in vars(raw).values())
            return type(raw)(mean + offset, stddev, epistemic)
        if len(self.classes) == 1:  # a head has at least two outputs
            return ClassPrediction(torch.ones(len(raw.probs), 1), torch.zeros(len(raw.probs)))
        return ClassPrediction(raw.probs.cpu(), raw.mutual_information.cpu())

    def read_classes(self, table: Table, cells: Cells) -> tuple["Target", np.ndarray, np.ndarray]:
        """This target with the table's new classes, each row's class, and its identity."""
        [column] = table.select([self.label])
        codes, keys, spellings = cells.names(table, column)
        if "" in keys:
            raise self._missing(table, codes == keys.index(""))
        first: dict[str, str] = {}
        for key, spelling in zip(keys, spellings, strict=True):
            first.setdefault(key, spelling)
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
        """This target with a scaling, each row's standardised value, and its identity."""
        [column] = table.select([self.label])
        cells.infer_decimal_mark(table, [self.label])
        values = cells.numbers(table, self.label, column, "Regression needs one in every row.")
        if np.isnan(values).any():
            raise self._missing(table, np.isnan(values))
        if self.is_count and (is_wrong := (values < 0) | (values != values.round())).any():
            problem = "a count must be a whole number from 0. Correct it, or drop --likelihood."
            raise table.error(int(is_wrong.argmax()), self.label, problem)
        return *self.standardised(values), number_identities(values)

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

    def _missing(self, table: Table, is_missing: np.ndarray) -> InputError:
        remedy = "Fill it in, or delete the row. NA, NaN and null count as missing, too."
        if table.path.is_dir():
            remedy = "Move the image into its class's subfolder."
        return table.error(int(is_missing.argmax()), self.label, f"the label is missing. {remedy}")


def _natural(key: str) -> tuple[int, float, str]:
    """Numbers in their order, then names in theirs."""
    try:
        return 0, float(key), key
    except ValueError:
        return 1, 0.0, key
