"""A task's label column: its classes, or the scale of its numbers."""

import re
import warnings
from dataclasses import dataclass, field, replace

import numpy as np

from ..errors import InputError, listing
from ..scaling import fit_scaling
from .cells import Cells
from .features import is_nearly_unique, name_identities, number_identities
from .table import MAX_CLASSES, Table


@dataclass(frozen=True)
class Target:
    """What one task predicts.

    Attributes:
        classes: Each class's key and its first spelling, in the order of the head's outputs.
        scaling: For regression, the offset and scale that standardised the first batch.
    """

    label: str
    classes: dict[str, str] = field(default_factory=dict)
    scaling: tuple[float, float] | None = None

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
        classes = self.classes | new
        if is_nearly_unique(len(new), len(table)) or len(classes) > MAX_CLASSES:
            raise InputError(
                f"{table.path}, column {self.label!r}: {len(new):,} new classes in rows "
                f"{table.rows[0]} to {table.rows[-1]} are too many to learn (the limit is "
                f"{MAX_CLASSES:,}, and rows must share them). For a quantity, start a model with "
                "--regression; otherwise check --label."
            )
        self._warn_of_mistakes(keys, spellings, len(table))
        numbers = {key: number for number, key in enumerate(classes)}
        y = np.array([numbers[key] for key in keys])[codes]
        return replace(self, classes=classes), y, name_identities(keys)[codes]

    def read_numbers(self, table: Table, cells: Cells) -> tuple["Target", np.ndarray, np.ndarray]:
        """This target with a scaling, each row's standardised value, and its identity."""
        [column] = table.select([self.label])
        cells.settle(table, [self.label])
        values = cells.numbers(table, self.label, column, "Regression needs one in every row.")
        if np.isnan(values).any():
            raise self._missing(table, np.isnan(values))
        offset, scale = self.scaling or (float(v[0]) for v in fit_scaling(values[:, None]))
        target = replace(self, scaling=(offset, scale))
        return target, (values - offset) / scale, number_identities(values)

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
