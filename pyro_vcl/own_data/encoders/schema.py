"""How a model turns a table's columns into inputs.

A network's `Schema` is fixed by its first batch. The exact head has a `GrowingSchema`.
"""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from ...errors import InputError, listing
from ...exact.inputs import Input
from ..pretrained.embedder import Encoder
from ..readers.cells import Cells, Habits
from ..readers.columns import blank_column
from ..readers.images import ImageShape, as_paths, is_image_file
from ..readers.request import Dialect
from ..readers.sources import holds_images
from ..readers.table import MAX_COLUMNS, Table, name_key
from .calendar import repeats_a_date
from .embedded import Embedded
from .features import Feature, is_empty, is_nearly_unique
from .parsing import Columns, blank_feature, parse_columns

MIN_ROWS_TO_SPOT_A_GAP = 5
MIN_IMAGE_SIDE = 7
IMAGE_SAMPLE = 1000
MIN_EXTRA_LIKENESS = 0.15
MAX_VECTOR_INPUTS = 6144  # the exact head's time grows with their cube
MAX_NETWORK_CELLS = 400_000_000  # a network holds all of a batch's inputs at once


@dataclass(frozen=True)
class Schema:
    """The input columns, which all of a model's tasks share.

    Attributes:
        pixel_row: If some columns are pixels, how many of them make a row of the image.
        awaited: Columns that have had no value yet.
    """

    grows: ClassVar[bool] = False

    features: list[Feature]
    regression: bool
    ignored: list[str] = field(default_factory=list)
    images: ImageShape | None = None
    pixel_row: int = 0
    awaited: list[str] = field(default_factory=list)
    habits: Habits = field(default_factory=Habits)

    @cached_property
    def inputs(self) -> list[Input]:
        return [source for inputs in self.inputs_by_feature for source in inputs]

    @cached_property
    def inputs_by_feature(self) -> list[list[Input]]:
        pixels = sorted((f.name for f in self.features if f.is_pixel), key=_natural_order)
        width = self.pixel_row
        places = {
            name: ((at // width + 0.5) * width / len(pixels), (at % width + 0.5) / width)
            for at, name in enumerate(pixels)
        }
        return [list(feature.inputs(places.get(feature.name))) for feature in self.features]

    @property
    def embedded(self) -> list[Embedded]:
        return [feature for feature in self.features if isinstance(feature, Embedded)]

    @property
    def encoders(self) -> list[Encoder]:
        return [feature.encoder for feature in self.embedded if feature.encoder]

    @property
    def late_columns(self) -> list[str]:
        return [feature.name for feature in self.features if feature.is_late]

    def images_in(self, path: Path) -> ImageShape | None:
        """How to read `path`, if as images. A model of encoded images alone also takes tables."""
        if len(self.features) == len(self.embedded) == 1 and self.embedded[0].is_image:
            is_images = holds_images(path) or is_image_file(path)
            return as_paths(self.embedded[0].name) if is_images else None
        return self.images

    def read(self, table: Table, cells: Cells, allow_missing: bool = False) -> Columns:
        """Parse the input columns. With `allow_missing`, one that the table lacks is empty."""
        names, keys = [f.name for f in self.features], set(map(name_key, table.names))
        absent = [name for name in names if name_key(name) not in keys]
        if len(absent) < len(names):  # a file with none of the columns is surely the wrong one
            if allow_missing:
                blanks = [blank_column(len(table))] * len(absent)
                table = replace(table, names=table.names + absent, columns=table.columns + blanks)
            table.require(names, " If it has gone for good, add --allow-missing.")
        columns = parse_columns(self.features, table, cells)
        if len(table) >= MIN_ROWS_TO_SPOT_A_GAP:
            for name in (f.name for f in self.features if f.categories is None):
                if name not in absent and is_empty(columns[name]):
                    warnings.warn(f"Column {name!r} of {table.path} is empty.", stacklevel=1)
        return columns

    def grown(self, columns: Columns, is_learning: bool = True) -> Self:
        """For later rows. An input that was never learned adds to a prediction's uncertainty."""
        for feature in () if is_learning and self.grows else self.features:
            if feature.has_unknown_categories(columns[feature.name]):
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
        """Add a feature for each column in `new`, whose kind is inferred if none is given."""
        # Sorted, so that the order of the columns changes nothing.
        names = list(new) if table.is_ordered else sorted(new, key=name_key)
        kinds = {
            name: new[name] or blank_feature(table, name, column, cells)
            for name, column in zip(names, table.select(names), strict=True)
        }
        blanks = [replace(f, is_late=bool(self.features)) for f in kinds.values() if f]
        columns = parse_columns(blanks, table, cells, are_new=True)
        repeats = _repeated_date_parts(blanks, columns)
        features = [f.fitted(columns[f.name]) for f in blanks if f.name not in repeats]
        for name in (f.name for f in features if f.categories is not None):
            distinct = len(set(columns[name][1]) - {""})
            if is_nearly_unique(distinct, len(table)):
                problem = (
                    f"{table.path}, column {name!r}: {distinct:,} different names in "
                    f"{len(table):,} rows look like an id or free text, not categories."
                )
                if not self.grows:  # a network would learn such a column by heart
                    raise InputError(f"{problem} List the column in --ignore or in --text.")
                remedy = "If so, start again with it in --ignore or in --text."
                warnings.warn(f"{problem} {remedy}", stacklevel=1)
        ignored, awaited = self.ignored + repeats, [n for n in self.awaited if n not in columns]
        if empty := [name for name in names if not kinds[name] and name not in self.awaited]:
            use = "not used until a batch has one" if self.grows else "not used"
            warnings.warn(f"No row has a value for {listing(empty)}, so it is {use}.", stacklevel=1)
            (awaited if self.grows else ignored).extend(empty)
        schema = replace(self, features=self.features + features, ignored=ignored, awaited=awaited)
        if not schema.features:
            raise InputError(f"{table.path} has no columns to learn from, besides the label.")
        return schema if self.features else schema.with_pixels(columns, table.pixel_row), columns

    def with_pixels(self, columns: Columns, pixel_row: int) -> Self:
        """Pixels share one scale, or a corner that is nearly blank at first would be magnified."""
        names = sorted((f.name for f in self.features if f.is_numeric), key=_natural_order)
        values = [columns[name] for name in names]
        if not pixel_row and len(names) == len(self.features):
            sample = np.stack([column[:: len(column) // IMAGE_SAMPLE + 1] for column in values], 1)
            pixel_row = _find_pixel_row(sample)
        if not names or not pixel_row:
            return self
        low, high = float(min(map(np.nanmin, values))), float(max(map(np.nanmax, values)))
        scale = high - low or abs(low) or 1.0
        features = [
            replace(f, offset=low, scale=scale, is_constant=False, is_pixel=True)
            if f.is_numeric
            else f
            for f in self.features
        ]
        return replace(self, features=features, pixel_row=pixel_row)

    def require_room(self, table: Table) -> None:
        """Refuse a batch that is too large for the learner."""
        if len(self.inputs) > MAX_COLUMNS:
            raise InputError(
                f"The columns of {table.path} make {len(self.inputs):,} inputs, above the limit of "
                f"{MAX_COLUMNS:,}. Start a new model, and {self._how_to_shrink()}."
            )
        vectors = sum(feature.width for feature in self.embedded)
        if self.grows and vectors > MAX_VECTOR_INPUTS:
            raise InputError(
                f"The text and images of {table.path} make {vectors:,} inputs, above the limit of "
                f"{MAX_VECTOR_INPUTS:,}. Join some columns of text, or choose a smaller encoder."
            )
        if not self.grows and len(table) * len(self.inputs) > MAX_NETWORK_CELLS:
            raise InputError(
                f"{table.path} has {len(table):,} rows of {len(self.inputs):,} inputs, above a "
                f"network's limit of {MAX_NETWORK_CELLS:,} in one batch. Split it, or "
                f"{self._how_to_shrink()}."
            )

    def _how_to_shrink(self) -> str:
        sizes = zip(self.features, map(len, self.inputs_by_feature), strict=True)
        widest = [f.name for f, size in sorted(sizes, key=lambda pair: -pair[1]) if size > 2]
        return f"list some of {listing(widest)} in --ignore" if widest else "keep fewer columns"

    def unused(self, table: Table, *expected: str) -> list[str]:
        """The table's columns that this schema has never met, and that are not `expected`."""
        known = (*(f.name for f in self.features), *self.ignored, *self.awaited, *expected)
        keys = {"", *map(name_key, known)}
        return [name for name in table.names if name_key(name) not in keys]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        def feature(own: Any) -> Feature:
            if "width" not in own:
                return Feature(**own)
            return Embedded(**own | {"encoder": own["encoder"] and Encoder(**own["encoder"])})

        habits = Habits(**stored["habits"] | {"dialect": Dialect(**stored["habits"]["dialect"])})
        features, images = list(map(feature, stored["features"])), stored["images"]
        parts = {"features": features, "habits": habits, "images": images and ImageShape(**images)}
        return cls(**{**stored, **parts})


class GrowingSchema(Schema):
    """The exact head's. Any batch may add inputs: categories, flags for gaps, whole columns."""

    grows = True


def _repeated_date_parts(features: Sequence[Feature], columns: Columns) -> list[str]:
    """Columns such as `month`. As numbers they would fit chance events, and spoil a forecast."""
    dates = [columns[feature.name] for feature in features if feature.clock == "date"]
    numbers = [feature.name for feature in features if feature.is_numeric]
    repeats = [n for n in numbers if any(repeats_a_date(n, columns[n], days) for days in dates)]
    if repeats:
        warnings.warn(f"Ignoring {listing(repeats)}: a date column says the same.", stacklevel=2)
    return repeats


def _find_pixel_row(values: np.ndarray) -> int:
    """If these rows are square images, in grey or in colour, the columns in a row of one. Else 0.

    The columns must share one range, and each must resemble both the next and the one below it
    far more than it resembles distant ones.
    """
    count = values.shape[1]
    depth = next((d for d in (1, 3) if d * math.isqrt(count // d) ** 2 == count), None)
    if depth is None:
        return 0
    side = math.isqrt(count // depth)
    if side < MIN_IMAGE_SIDE or len(values) < 10 or not np.isfinite(values).all():
        return 0
    low, highs = values.min(), values.max(0)
    varies = values.std(0) > 0
    if not varies.any() or np.median(highs[varies] - low) < (highs.max() - low) / 2:
        return 0
    centred = values - values.mean(0)

    def likeness(gap: int) -> float:
        return float(np.mean(centred[:, gap:] * centred[:, :-gap]) / np.mean(centred**2))

    # Colours come as three planes, or side by side. Half a row along is far in either layout.
    for step in (depth, 1):
        far = max(likeness(step * (side // 2)), 0)
        if min(likeness(step), likeness(step * side)) > far + MIN_EXTRA_LIKENESS:
            return step * side
    return 0


def _natural_order(name: str) -> list[str]:
    """A key that sorts `pixel2` before `pixel10`."""
    return [part.zfill(20) for part in re.split(r"(\d+)", name_key(name))]
