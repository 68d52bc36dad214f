"""How a model reads its input columns, and how that grows from batch to batch."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...errors import InputError, listing
from ...exact.inputs import Input
from ..readers.cells import Cells
from ..readers.dates import looks_like_a_date
from ..readers.images import ImageShape
from ..readers.sources import read_chunks
from ..readers.table import Table, as_text, name_key, require_cells, require_width
from .calendar import repeats_a_date
from .features import Feature, Values, blank_feature, is_empty, is_nearly_unique
from .scaling import find_pixel_row, squashed

MIN_ROWS_TO_SPOT_A_GAP = 5
MAX_DEVIATIONS = 1e9  # so that sums of squares stay finite

Columns = dict[str, Values]
"""A table's parsed columns, by their features' names."""


@dataclass(frozen=True)
class Schema:
    """The input columns, which all of a model's tasks share.

    Attributes:
        grows: Whether later batches may add inputs. A network's are fixed by its first batch.
        pixel_row: If some columns are pixels, how many of them make a row of the image.
        awaited: Columns that have had no value yet.
    """

    features: list[Feature]
    regression: bool
    ignored: list[str] = field(default_factory=list)
    images: ImageShape | None = None
    grows: bool = False
    pixel_row: int = 0
    awaited: list[str] = field(default_factory=list)

    @cached_property
    def inputs(self) -> list[Input]:
        return [source for inputs in self._inputs_by_feature for source in inputs]

    @cached_property
    def _inputs_by_feature(self) -> list[list[Input]]:
        pixels = sorted((f.name for f in self.features if f.is_pixel), key=_with_numbers_in_order)
        row = self.pixel_row
        places = {
            name: ((at // row + 0.5) * row / len(pixels), (at % row + 0.5) / row)
            for at, name in enumerate(pixels)
        }
        return [list(feature.inputs(places.get(feature.name))) for feature in self.features]

    def chunks(self, path: Path, *also: str) -> Iterator[Table]:
        return read_chunks(path, [*(f.name for f in self.features), *also], self.images)

    def read(self, table: Table, cells: Cells, allow_missing: bool = False) -> Columns:
        """With `allow_missing`, a column that the table lacks counts as empty."""
        names, keys = [f.name for f in self.features], set(map(name_key, table.names))
        absent = [name for name in names if name_key(name) not in keys]
        if len(absent) < len(names):  # or this is surely the wrong file
            if allow_missing:
                blanks = [np.full(len(table), np.nan)] * len(absent)
                table = replace(table, names=table.names + absent, columns=table.columns + blanks)
            table.require(names, " If it has gone for good, add --allow-missing.")
        columns = _read(self.features, table, cells, "Correct it, or empty the cell.")
        for feature in self.features:
            is_gap = len(table) >= MIN_ROWS_TO_SPOT_A_GAP and feature.categories is None
            if is_gap and feature.name not in absent and is_empty(columns[feature.name]):
                warnings.warn(f"Column {feature.name!r} of {table.path} is empty.", stacklevel=1)
        return columns

    def encode(self, columns: Columns, rows: int) -> np.ndarray:
        x = np.zeros((len(self.inputs), rows), np.float32)
        ends = list(accumulate(map(len, self._inputs_by_feature)))
        for feature, start, end in zip(self.features, [0, *ends], ends, strict=False):
            feature.encode(columns[feature.name], x[start:end])
        x = np.ascontiguousarray(x.T)
        return x.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=x) if self.grows else squashed(x)

    def grown(self, columns: Columns, to_learn: bool = True) -> Self:
        """With a batch's new categories, gaps and scales. In a prediction, they add uncertainty."""
        for feature in self.features:
            if not (to_learn and self.grows) and feature.lacks_some_of(columns[feature.name]):
                warnings.warn(
                    f"Column {feature.name!r} has categories that the model has not learned. "
                    "They count as none of the known ones.",
                    stacklevel=1,
                )
        if not self.grows:
            return self
        return replace(self, features=[f.grown(columns[f.name]) for f in self.features])

    def with_columns(
        self, table: Table, new: Mapping[str, bool], cells: Cells
    ) -> tuple[Self, Columns]:
        """With a feature for each column in `new`, whose value says if it is categorical."""
        # Sorted, so that the order of the columns changes nothing.
        names = sorted(new, key=name_key)
        kinds = {
            name: Feature(name, []) if new[name] else blank_feature(name, column)
            for name, column in zip(names, table.select(names), strict=True)
        }
        blanks = [replace(f, is_late=bool(self.features)) for f in kinds.values() if f]
        remedy = "Correct it, remove its unit, or list the column in --ignore or --categorical."
        columns = _read(blanks, table, cells, remedy)
        repeats = _calendar_repeats(blanks, columns)
        features = [f.fitted(columns[f.name]) for f in blanks if f.name not in repeats]
        for name, values in columns.items():
            if isinstance(values, tuple):
                self._check_names(table, name, set(values[1]) - {""})

        empty = [name for name, feature in kinds.items() if not feature]
        if unannounced := [name for name in empty if name not in self.awaited]:
            until = " until a batch has one" * self.grows
            message = f"No row has a value for {listing(unannounced)}, so it is not used{until}."
            warnings.warn(message, stacklevel=2)
        awaited = [name for name in self.awaited if name not in columns]
        schema = replace(self, features=self.features + features, ignored=self.ignored + repeats)
        if not schema.features:
            raise InputError(f"{table.path} has no columns to learn from, besides the label.")
        if not self.features:
            schema = schema.with_shared_scale(columns, table.pixel_row)
        if self.grows:
            return replace(schema, awaited=awaited + unannounced), columns
        return replace(schema, ignored=schema.ignored + empty), columns

    def _check_names(self, table: Table, name: str, keys: set[str]) -> None:
        distinct = len(keys)
        if keys and all(map(looks_like_a_date, keys)):
            warnings.warn(
                f"Column {name!r} is read as categories. If it holds dates, write them as "
                "2024-01-31 or 2024-01-31 14:30, and start again.",
                stacklevel=2,
            )
        elif is_nearly_unique(distinct, len(table)):
            message = (
                f"{table.path}, column {name!r}: {distinct:,} different names in {len(table):,} "
                "rows look like an id or free text, not categories."
            )
            if not self.grows:  # a network would learn them by heart
                raise InputError(f"{message} List the column in --ignore.")
            warnings.warn(f"{message} If so, start again with it in --ignore.", stacklevel=2)

    def with_shared_scale(self, columns: Columns, pixel_row: int) -> Self:
        """Pixels share one, or a corner that is nearly blank at first would later be magnified."""
        names = sorted((f.name for f in self.features if f.is_numeric), key=_with_numbers_in_order)
        if not names or not (pixel_row or len(names) == len(self.features)):
            return self
        values = np.stack([columns[name] for name in names], 1)  # type: ignore[misc]
        if not (pixel_row := pixel_row or find_pixel_row(values)):
            return self
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        shared: Any = {"offset": low, "scale": high - low or abs(low) or 1.0, "is_constant": False}
        features = [
            replace(f, **shared, is_pixel=True) if f.is_numeric else f for f in self.features
        ]
        return replace(self, features=features, pixel_row=pixel_row)

    def require_room(self, table: Table) -> None:
        require_width(table.path, len(self.inputs))
        require_cells(table.path, len(table) * len(self.inputs) // 4)

    def require_unchanged(self, ignore: Sequence[str], categorical: Sequence[str]) -> None:
        dropped, named = set(map(name_key, ignore)), set(map(name_key, categorical))
        for feature in self.features:
            key = name_key(feature.name)
            if key in dropped or (key in named and feature.categories is None):
                raise InputError(
                    f"The first batch fixed how {feature.name!r} is used. Drop --ignore and "
                    "--categorical, or start a new model."
                )

    def unused(self, table: Table, *expected: str) -> list[str]:
        """The table's columns that this schema has never met."""
        known = (*(f.name for f in self.features), *self.ignored, *self.awaited, *expected)
        keys = {"", *map(name_key, known)}
        return [name for name in table.names if name_key(name) not in keys]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        features = [Feature(**feature) for feature in stored["features"]]
        images = stored["images"] and ImageShape(**stored["images"])
        return cls(**{**stored, "features": features, "images": images})


def _read(features: Sequence[Feature], table: Table, cells: Cells, remedy: str) -> Columns:
    columns = table.select([feature.name for feature in features])
    cells.infer_decimal_mark(table, [feature.name for feature in features if feature.is_numeric])
    pairs = zip(features, columns, strict=True)
    return {feature.name: feature.read(table, column, cells, remedy) for feature, column in pairs}


def _calendar_repeats(features: Sequence[Feature], columns: Any) -> list[str]:
    """As plain numbers they would fit each day's chance events, and spoil a forecast."""
    dates = [columns[feature.name] for feature in features if feature.clock == "date"]
    numbers = [feature.name for feature in features if feature.is_numeric]
    repeats = [n for n in numbers if any(repeats_a_date(n, columns[n], days) for days in dates)]
    if repeats:
        warnings.warn(f"Ignoring {listing(repeats)}: a date column says the same.", stacklevel=2)
    return repeats


def _with_numbers_in_order(name: str) -> list[str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", name_key(name))]


def column_list(values: Sequence[str], table: Table) -> list[str]:
    """Names from flags, each of which is one column's name or several separated by commas."""
    keys = set(map(name_key, table.names))
    parts = (part for v in values for part in ([v] if name_key(v) in keys else v.split(",")))
    return [name.strip() for name in parts if name.strip()]


def warn_of_nameless(table: Table) -> None:
    columns = zip(table.names, table.columns, strict=True)
    if any(not name and "".join(as_text(column)).strip() for name, column in columns):
        warnings.warn(f"Ignoring a column of {table.path} that has no name.", stacklevel=2)
