"""How a model reads its input columns, and how that grows from batch to batch."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...errors import InputError, listing
from ...exact.inputs import Input
from ..pretrained.embedder import Encoder
from ..readers.cells import Cells, Habits
from ..readers.columns import as_text, blank_column
from ..readers.images import ImageShape, as_paths, is_image_file
from ..readers.sources import holds_images
from ..readers.table import MAX_COLUMNS, Table, name_key
from .calendar import repeats_a_date
from .embedded import Embedded
from .features import Feature, Values, is_empty, is_nearly_unique, merged_numbers
from .kinds import blank_feature
from .scaling import IMAGE_SAMPLE, find_pixel_row

MIN_ROWS_TO_SPOT_A_GAP = 5
MAX_VECTOR_INPUTS = 6144  # the exact head's time grows with their cube
MAX_NETWORK_CELLS = 400_000_000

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
    habits: Habits = field(default_factory=Habits)

    @cached_property
    def inputs(self) -> list[Input]:
        return [source for inputs in self.inputs_by_feature for source in inputs]

    @cached_property
    def inputs_by_feature(self) -> list[list[Input]]:
        pixels = sorted((f.name for f in self.features if f.is_pixel), key=_with_numbers_in_order)
        row = self.pixel_row
        places = {
            name: ((at // row + 0.5) * row / len(pixels), (at % row + 0.5) / row)
            for at, name in enumerate(pixels)
        }
        return [list(feature.inputs(places.get(feature.name))) for feature in self.features]

    @property
    def embedded(self) -> list[Embedded]:
        return [feature for feature in self.features if isinstance(feature, Embedded)]

    @property
    def encoders(self) -> list[Encoder]:
        return [feature.encoder for feature in self.embedded if feature.encoder]

    def images_in(self, path: Path) -> ImageShape | None:
        """How to read `path`, if as images. A model of encoded images alone also takes tables."""
        if len(self.features) == len(self.embedded) == 1 and self.embedded[0].is_image:
            is_images = holds_images(path) or is_image_file(path)
            return as_paths(self.embedded[0].name) if is_images else None
        return self.images

    @property
    def late_columns(self) -> list[str]:
        return [feature.name for feature in self.features if feature.is_late]

    def read(self, table: Table, cells: Cells, allow_missing: bool = False) -> Columns:
        """With `allow_missing`, a column that the table lacks counts as empty."""
        names, keys = [f.name for f in self.features], set(map(name_key, table.names))
        absent = [name for name in names if name_key(name) not in keys]
        if len(absent) < len(names):  # or this is surely the wrong file
            if allow_missing:
                blanks = [blank_column(len(table))] * len(absent)
                table = replace(table, names=table.names + absent, columns=table.columns + blanks)
            table.require(names, " If it has gone for good, add --allow-missing.")
        columns = _read(self.features, table, cells, "Correct it, or empty the cell.")
        for feature in self.features:
            is_gap = len(table) >= MIN_ROWS_TO_SPOT_A_GAP and feature.categories is None
            if is_gap and feature.name not in absent and is_empty(columns[feature.name]):
                warnings.warn(f"Column {feature.name!r} of {table.path} is empty.", stacklevel=1)
        return columns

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
        features = [feature.grown(columns[feature.name]) for feature in self.features]
        return self if features == self.features else replace(self, features=features)

    def with_columns(
        self, table: Table, new: Mapping[str, Feature | None], cells: Cells
    ) -> tuple[Self, Columns]:
        """With a feature for each column in `new`, whose kind is inferred if none is given."""
        # Sorted, so that the order of the columns changes nothing.
        names = list(new) if table.is_ordered else sorted(new, key=name_key)
        kinds = {
            name: new[name] or blank_feature(table, name, column, cells)
            for name, column in zip(names, table.select(names), strict=True)
        }
        blanks = [replace(f, is_late=bool(self.features)) for f in kinds.values() if f]
        remedy = "Correct it, or list the column in --ignore or --categorical."
        columns = _read(blanks, table, cells, remedy, are_new=True)
        repeats = _calendar_repeats(blanks, columns)
        features = [f.fitted(columns[f.name]) for f in blanks if f.name not in repeats]
        for name, values in columns.items():
            if isinstance(values, tuple) and not isinstance(kinds[name], Embedded):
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
        if is_nearly_unique(distinct, len(table)):
            message = (
                f"{table.path}, column {name!r}: {distinct:,} different names in {len(table):,} "
                "rows look like an id or free text, not categories."
            )
            if not self.grows:  # a network would learn them by heart
                raise InputError(f"{message} List the column in --ignore or in --text.")
            warnings.warn(
                f"{message} If so, start again with it in --ignore or in --text.", stacklevel=2
            )

    def with_shared_scale(self, columns: Columns, pixel_row: int) -> Self:
        """Pixels share one, or a corner that is nearly blank at first would later be magnified."""
        names = sorted((f.name for f in self.features if f.is_numeric), key=_with_numbers_in_order)
        if not names or not (pixel_row or len(names) == len(self.features)):
            return self
        values: list[Any] = [columns[name] for name in names]
        sample = np.stack([column[:: len(column) // IMAGE_SAMPLE + 1] for column in values], 1)
        if not (pixel_row := pixel_row or find_pixel_row(sample)):
            return self
        low, high = float(min(map(np.nanmin, values))), float(max(map(np.nanmax, values)))
        shared: Any = {"offset": low, "scale": high - low or abs(low) or 1.0, "is_constant": False}
        features = [
            replace(f, **shared, is_pixel=True) if f.is_numeric else f for f in self.features
        ]
        return replace(self, features=features, pixel_row=pixel_row)

    def require_room(self, table: Table) -> None:
        """A network holds all of a batch's inputs at once. The exact head does not."""
        width = len(self.inputs)
        if self.grows and (vectors := sum(f.width for f in self.embedded)) > MAX_VECTOR_INPUTS:
            raise InputError(
                f"The text and images of {table.path} make {vectors:,} inputs, above the limit of "
                f"{MAX_VECTOR_INPUTS:,}. Join some columns of text, or choose a smaller encoder."
            )
        if width <= MAX_COLUMNS and (self.grows or len(table) * width <= MAX_NETWORK_CELLS):
            return
        sizes = zip(self.features, self.inputs_by_feature, strict=True)
        widest = [f.name for f, inputs in sorted(sizes, key=lambda s: -len(s[1])) if inputs[2:]]
        fewer = f"list some of {listing(widest)} in --ignore" if widest else "keep fewer columns"
        if width > MAX_COLUMNS:
            raise InputError(
                f"The columns of {table.path} make {width:,} inputs, above the limit of "
                f"{MAX_COLUMNS:,}. Start a new model, and {fewer}."
            )
        raise InputError(
            f"{table.path} has {len(table):,} rows of {width:,} inputs, above a network's limit of "
            f"{MAX_NETWORK_CELLS:,} in one batch. Split it, or {fewer}."
        )

    def require_unchanged(self, uses: Mapping[str, str]) -> None:
        """`uses` has the flag that names each of some columns, by the columns' keys."""
        for feature in self.features:
            own = "categorical" * (feature.categories is not None)
            if isinstance(feature, Embedded):
                own = "image" if feature.is_image else "text"
            if (flag := uses.get(name_key(feature.name), own)) != own:
                raise InputError(
                    f"The first batch fixed how {feature.name!r} is used. Drop --{flag}, or start "
                    "a new model."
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
        features = [
            Embedded.from_json(f) if "width" in f else Feature(**f) for f in stored["features"]
        ]
        images = stored["images"] and ImageShape.from_json(stored["images"])
        habits = Habits.from_json(stored["habits"]) if "habits" in stored else Habits()
        return cls(**{**stored, "features": features, "images": images, "habits": habits})


def _read(
    features: Sequence[Feature], table: Table, cells: Cells, remedy: str, are_new: bool = False
) -> Columns:
    pairs = list(zip(features, table.select([f.name for f in features]), strict=True))
    numbers = {feature.name: column for feature, column in pairs if feature.is_numeric}
    columns: Columns = {**cells.numbers(table, numbers, remedy, are_new)}
    columns |= cells.days(table, {f.name: (column, f.clock) for f, column in pairs if f.clock})
    for feature, column in pairs:
        if isinstance(feature, Embedded):
            columns[feature.name] = feature.read(table, column, cells)  # type: ignore[assignment]
        elif feature.categories is not None:
            codes, keys, spellings = cells.names(table, column, feature.is_verbatim)
            columns[feature.name] = codes, [key.casefold() for key in keys]
            if are_new and not feature.is_verbatim and (ways := merged_numbers(keys, spellings)):
                warnings.warn(
                    f"In column {feature.name!r}, {listing(ways)} count as one number. To keep "
                    "them apart, start again with it in --categorical.",
                    stacklevel=2,
                )
    return columns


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
    if any(
        not name and "".join(as_text(column[:1000]).distinct()).strip() for name, column in columns
    ):
        warnings.warn(f"Ignoring a column of {table.path} that has no name.", stacklevel=2)
