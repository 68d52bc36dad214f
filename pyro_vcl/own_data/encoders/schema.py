"""How a model reads data: its features, fixed by the first batch, and each task's target."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, listing
from ..readers.cells import Cells
from ..readers.images import FILE_COLUMN, LABEL_COLUMN, ImageShape, choose_shape
from ..readers.sources import read_chunks
from ..readers.table import Table, as_text, joined, name_key
from .features import Feature, encode, fit_features
from .targets import Target

USUAL_LABELS = ("label", "labels", "class", "target", "y")


@dataclass(frozen=True)
class Batch:
    x: np.ndarray
    y: np.ndarray
    target: Target
    """With any classes that this batch is the first to have."""
    fingerprint: str
    """The same for the same rows, in any order, format or dialect."""


@dataclass(frozen=True)
class Schema:
    features: list[Feature]
    regression: bool
    ignored: list[str] = field(default_factory=list)
    images: ImageShape | None = None

    @property
    def inputs(self) -> int:
        return sum(feature.inputs for feature in self.features)

    def chunks(self, path: Path, *also: str) -> Iterator[Table]:
        return read_chunks(path, [*(f.name for f in self.features), *also], self.images)

    def batch(self, table: Table, target: Target, cells: Cells) -> Batch:
        if name_key(target.label) in {name_key(feature.name) for feature in self.features}:
            raise InputError(
                f"{target.label!r} is one of the model's inputs, so it cannot be a label. "
                "Start a new model that lists it in --ignore."
            )
        x, identities = encode(table, self.features, cells)
        read = target.read_numbers if self.regression else target.read_classes
        target, y, labels = read(table, cells)
        rows = np.ascontiguousarray(np.vstack([identities, labels]).T, dtype="<u4")
        ordered = np.sort(rows.view(f"V{rows[0].nbytes}")[:, 0])
        return Batch(x, y, target, hashlib.sha256(ordered.tobytes()).hexdigest())

    def require_unchanged(self, ignore: Sequence[str], categorical: Sequence[str]) -> None:
        dropped, named = set(map(name_key, ignore)), set(map(name_key, categorical))
        for feature in self.features:
            key = name_key(feature.name)
            if key in dropped or (key in named and feature.categories is None):
                raise InputError(
                    f"The first batch fixed how {feature.name!r} is used. Drop --ignore and "
                    "--categorical, or start a new model."
                )

    def warn_of_unused(self, table: Table, *expected: str) -> None:
        known = {"", *map(name_key, (*(f.name for f in self.features), *self.ignored, *expected))}
        if extra := [name for name in table.names if name_key(name) not in known]:
            warnings.warn(
                f"Ignoring {listing(extra)}: the first batch had no such column.", stacklevel=2
            )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Schema":
        features = [Feature(**feature) for feature in stored["features"]]
        images = stored["images"] and ImageShape(**stored["images"])
        return cls(features, stored["regression"], stored["ignored"], images)


def column_list(values: Sequence[str], table: Table) -> list[str]:
    """Names from flags, each of which is one column's name or several separated by commas."""
    keys = set(map(name_key, table.names))
    parts = (part for v in values for part in ([v] if name_key(v) in keys else v.split(",")))
    return [name.strip() for name in parts if name.strip()]


def read_first(path: Path, label: str | None) -> tuple[Table, str, ImageShape | None]:
    """A first batch, the name of its label column, and the shape that its images take."""
    images = choose_shape(path) if path.is_dir() else None
    table = joined(read_chunks(path, [label] if label else USUAL_LABELS, images))
    if images:
        return table, LABEL_COLUMN, images
    if label is None:
        usual = [name for name in table.names if name_key(name) in USUAL_LABELS]
        if len(usual) != 1:
            raise InputError(
                f"Name the label column of {path} with --label: {listing(table.names, 12)}."
            )
        [label] = usual
    table.require([label])
    return table, next(name for name in table.names if name_key(name) == name_key(label)), None


def fit_schema(
    table: Table,
    label: str,
    images: ImageShape | None,
    cells: Cells,
    *,
    regression: bool = False,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
) -> Schema:
    ignored = [*column_list(ignore, table), *[FILE_COLUMN] * bool(images)]
    forced = column_list(categorical, table)
    table.require([*forced, *ignored])
    left_out = {"", *map(name_key, (label, *ignored))}
    columns = zip(table.names, table.columns, strict=True)
    if any(not name and "".join(as_text(column)).strip() for name, column in columns):
        warnings.warn(f"Ignoring a column of {table.path} that has no name.", stacklevel=2)
    # Sorted, so that the order of the columns changes nothing, in the first batch either.
    names = sorted((name for name in table.names if name_key(name) not in left_out), key=name_key)
    is_forced = [name_key(name) in map(name_key, forced) for name in names]
    features = fit_features(table, names, is_forced, cells)
    used = {feature.name for feature in features}
    return Schema(features, regression, ignored + [n for n in names if n not in used], images)
