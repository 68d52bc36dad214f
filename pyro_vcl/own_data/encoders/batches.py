"""From a labelled table to a batch: its inputs, targets and weights."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ...errors import InputError, listing
from ..readers.cells import Cells
from ..readers.images import FILE_COLUMN, LABEL_COLUMN, ImageShape, choose_shape, require_one_split
from ..readers.request import Dialect, Request
from ..readers.sources import holds_images, read_chunks
from ..readers.table import Table, joined, name_key
from .features import Values
from .fingerprints import Fingerprint
from .labels import Labelled
from .matrix import Encoded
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
    dialect: Dialect = field(default_factory=Dialect)
    weight: str | None = None
    add_columns: bool = False
    allow_missing: bool = False

    def request(self, expected: Sequence[str], verbatim: Sequence[str]) -> Request:
        verbatim = [*verbatim, *_each_name(self.categorical)]
        expected = [*expected, *filter(None, [self.weight])]
        return Request(expected, verbatim, _each_name(self.ignore), self.dialect)


def _each_name(flags: Sequence[str]) -> list[str]:
    """Before the header is known, a flag may be one name or several."""
    return [name for flag in flags for name in (flag, *flag.split(",")) if name.strip()]


@dataclass(frozen=True)
class Batch:
    """Rows as a learner takes them. `y`, `labels` and `target` are as in `Labelled`."""

    schema: Schema
    columns: Columns
    target: Target
    y: np.ndarray
    labels: Values
    weights: np.ndarray

    @cached_property
    def x(self) -> Encoded:
        return Encoded(self.schema, self.columns, len(self.y))

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.schema, self.columns, self.labels, self.weights)


def read_first(path: Path, reading: Reading) -> tuple[Table, ImageShape | None]:
    """A first batch, and the shape that its images take."""
    images = None
    if holds_images(path):
        require_one_split(path)
        images = choose_shape(path)
    labels = [reading.label] if reading.label else USUAL_LABELS
    request = reading.request(labels, () if reading.regression else labels)
    return joined(read_chunks(path, request, images)), images


def read_later(
    path: Path, schema: Schema, reading: Reading, label: str | None = None, ids: Sequence[str] = ()
) -> Iterator[Table]:
    """A file for a model that knows its columns. With no `label`, it is only to be predicted."""
    if label and schema.images and path.is_dir():
        require_one_split(path)
    labels = [label] if label else []
    texts = [feature.name for feature in schema.features if not feature.is_numeric]
    texts += [*ids, *(() if schema.regression else labels)]
    request = reading.request([*(f.name for f in schema.features), *labels, *ids], texts)
    request = replace(
        request,
        skipped=[*request.skipped, *schema.ignored],
        dialect=reading.dialect.over(schema.habits.dialect),
        is_batch=bool(label),
    )
    return read_chunks(path, request, schema.images)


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


def require_not_an_input(target: Target, schema: Schema) -> None:
    inputs = {name_key(feature.name) for feature in schema.features}
    if clashing := [name for name in target.columns if name_key(name) in inputs]:
        raise InputError(
            f"{clashing[0]!r} is one of the model's inputs, so it cannot be a label or a weight. "
            "Start a new model that lists it in --ignore."
        )


def to_batch(rows: Labelled, schema: Schema, columns: Columns, cells: Cells) -> Batch:
    schema.require_room(rows.table)
    schema = replace(schema, habits=cells.habits)
    return Batch(schema, columns, rows.target, rows.y, rows.labels, rows.weights)
