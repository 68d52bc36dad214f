"""From a labelled table to a batch: its inputs, targets and weights."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...errors import InputError, listing
from ..readers.cells import Cells
from ..readers.images import FILE_COLUMN, LABEL_COLUMN, ImageShape, choose_shape
from ..readers.sources import read_chunks
from ..readers.table import Table, joined, name_key
from .features import is_empty
from .schema import Columns, Schema, column_list, warn_of_nameless
from .targets import Target

USUAL_LABELS = ("label", "labels", "class", "target", "y")


@dataclass(frozen=True)
class Reading:
    """How to read a batch. A model remembers the label, the weight and the kinds of columns."""

    task: str | None = None
    label: str | None = None
    regression: bool = False
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    decimal: str | None = None
    weight: str | None = None
    add_columns: bool = False
    allow_missing: bool = False


@dataclass(frozen=True)
class Batch:
    """Rows as a learner takes them, and how they were encoded.

    Attributes:
        y: Class numbers, or quantities in the label's own units.
        target: With any classes that this batch is the first to have.
        fingerprint: The same for the same rows, in any order, format or dialect.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    schema: Schema
    target: Target
    fingerprint: str = ""


def read_first(path: Path, label: str | None) -> tuple[Table, ImageShape | None]:
    """A first batch, and the shape that its images take."""
    images = choose_shape(path) if path.is_dir() else None
    return joined(read_chunks(path, [label] if label else USUAL_LABELS, images)), images


def find_label(table: Table, label: str | None, images: ImageShape | None) -> str:
    if images:
        return LABEL_COLUMN
    if label is None:
        usual = [name for name in table.names if name_key(name) in USUAL_LABELS]
        if len(usual) != 1:
            raise InputError(
                f"Name the label column of {table.path} with --label: {listing(table.names, 12)}."
            )
        [label] = usual
    table.require([label])
    return next(name for name in table.names if name_key(name) == name_key(label))


def first_schema(
    table: Table, blank: Schema, target: Target, reading: Reading, cells: Cells
) -> tuple[Schema, Columns]:
    """`blank`, with a feature for every column of `table` that has no other use."""
    ignored = [*column_list(reading.ignore, table), *[FILE_COLUMN] * bool(blank.images)]
    table.require([*column_list(reading.categorical, table), *ignored])
    warn_of_nameless(table)
    schema = replace(blank, ignored=ignored)
    new = _kinds(schema.unused(table, *target.columns), table, reading)
    return schema.with_columns(table, new, cells)


def later_schema(
    table: Table, schema: Schema, spoken_for: Sequence[str], reading: Reading, cells: Cells
) -> tuple[Schema, Columns]:
    """`schema`, grown by a later batch. Columns that are `spoken_for` are labels or weights."""
    ignore = column_list(reading.ignore, table)
    fresh = [name for name in ignore if name_key(name) not in map(name_key, schema.ignored)]
    table.require(fresh)
    schema.require_unchanged(ignore, column_list(reading.categorical, table))
    if reading.add_columns and not schema.grows:
        raise InputError(
            "A network's inputs are fixed by its first batch. Drop --add-columns, or start a new "
            "model with no network options."
        )
    columns = schema.read(table, cells, reading.allow_missing)
    schema = schema.grown(columns)
    if schema.grows:
        schema = replace(schema, ignored=schema.ignored + fresh)
    taken = set(map(name_key, (*spoken_for, *ignore)))
    present = set(map(name_key, table.names)) - taken
    new = [name for name in schema.awaited if name_key(name) in present]
    if unused := schema.unused(table, *taken):
        if reading.add_columns:
            new += unused
        else:
            remedy = " To learn from it, add --add-columns." * schema.grows
            message = f"Ignoring {listing(unused)}: the model has no such column.{remedy}"
            warnings.warn(message, stacklevel=2)
    if not new:
        return schema, columns
    schema, added = schema.with_columns(table, _kinds(new, table, reading), cells)
    return schema, columns | added


def _kinds(names: Sequence[str], table: Table, reading: Reading) -> dict[str, bool]:
    forced = set(map(name_key, column_list(reading.categorical, table)))
    return {name: name_key(name) in forced for name in names}


def to_batch(table: Table, schema: Schema, columns: Columns, target: Target, cells: Cells) -> Batch:
    """`table` holds only rows that `Target.usable_rows` kept."""
    inputs = {name_key(feature.name) for feature in schema.features}
    if clashing := [name for name in target.columns if name_key(name) in inputs]:
        raise InputError(
            f"{clashing[0]!r} is one of the model's inputs, so it cannot be a label or a weight. "
            "Start a new model that lists it in --ignore."
        )
    schema.require_room(table)
    read = target.read_numbers if schema.regression else target.read_classes
    target, y, labels = read(table, cells)
    x, weights = schema.encode(columns, len(table)), target.read_weights(table, cells)
    return Batch(x, y, weights, schema, target, _fingerprint(schema, columns, labels))


def _fingerprint(schema: Schema, columns: Columns, labels: np.ndarray) -> str:
    # A column that arrived later must not make an old batch look new, so empty ones are left out.
    identities = {
        place: feature.identities(columns[feature.name])
        for place, feature in enumerate(schema.features)
        if not (schema.grows and is_empty(columns[feature.name]))
    }
    rows = np.ascontiguousarray(np.vstack([*identities.values(), labels]).T, dtype="<u4")
    digest = hashlib.sha256(np.sort(rows.view(f"V{rows[0].nbytes}")[:, 0]).tobytes())
    if schema.grows:
        digest.update(str(list(identities)).encode())
    return digest.hexdigest()
