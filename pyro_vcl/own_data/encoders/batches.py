"""From a labelled table to a batch: its inputs, targets and weights."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from ...errors import InputError, listing
from ..pretrained.embedder import Embedder, Encoder
from ..pretrained.hub import RECOMMENDED, Kind
from ..readers.cells import Cells
from ..readers.images import (
    FILE_COLUMN,
    IMAGE_COLUMN,
    LABEL_COLUMN,
    ImageShape,
    as_paths,
    choose_shape,
    require_one_split,
)
from ..readers.request import Dialect, Request
from ..readers.sources import holds_images, read_chunks
from ..readers.table import Table, joined, name_key
from .embedded import Embedded
from .features import Feature, Values
from .fingerprints import Fingerprint
from .labels import Labelled
from .matrix import Encoded
from .schema import Columns, Schema, column_list, warn_of_nameless
from .targets import Target

USUAL_LABELS = ("label", "labels", "class", "target", "y")
NGRAM_INPUTS, LEAST_NGRAM_INPUTS = 2048, 256  # the columns of text share them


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
    text: Sequence[str] = ()
    image: Sequence[str] = ()
    embedder: Embedder = field(default_factory=Embedder)

    def request(self, expected: Sequence[str], verbatim: Sequence[str]) -> Request:
        verbatim = [*verbatim, *_each_name([*self.categorical, *self.text, *self.image])]
        expected = [*expected, *filter(None, [self.weight])]
        return Request(expected, verbatim, _each_name(self.ignore), self.dialect)

    def uses(self, table: Table) -> dict[str, str]:
        """The flag that names each of some columns, by the columns' keys."""
        uses: dict[str, str] = {}
        for flag in ("image", "text", "categorical", "ignore"):
            for name in column_list(getattr(self, flag), table):
                if (other := uses.get(name_key(name))) in ("image", "text") and other != flag:
                    raise InputError(f"{name!r} is in both --{other} and --{flag}. Keep one.")
                uses[name_key(name)] = flag
        return uses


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


def read_first(path: Path, reading: Reading, advice: str = "") -> tuple[Table, ImageShape | None]:
    """A first batch, and the shape that its images take. `advice` is for large images."""
    images = None
    if holds_images(path):
        require_one_split(path)
        images = as_paths(IMAGE_COLUMN) if reading.embedder.names else choose_shape(path, advice)
    labels = [reading.label] if reading.label else USUAL_LABELS
    request = reading.request(labels, () if reading.regression else labels)
    return joined(read_chunks(path, request, images)), images


def read_later(
    path: Path, schema: Schema, reading: Reading, label: str | None = None, ids: Sequence[str] = ()
) -> Iterator[Table]:
    """A file for a model that knows its columns. With no `label`, it is only to be predicted."""
    if (images := schema.images_in(path)) and label and path.is_dir():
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
    chunks = read_chunks(path, request, images)
    if label and images and not schema.images:  # a folder, for a model that began with a table
        tables = (chunk.without([FILE_COLUMN] * (images.column != FILE_COLUMN)) for chunk in chunks)
        return (replace(t, names=[*t.names[:-2], label, t.names[-1]]) for t in tables)
    return chunks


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
    if blank.images and blank.images.column:
        reading = replace(reading, image=[blank.images.column])
    table.require(
        [*column_list([*reading.categorical, *reading.text, *reading.image], table), *ignored]
    )
    warn_of_nameless(table)
    schema = replace(blank, ignored=ignored)
    new = _kinds(schema.unused(table, *target.columns), table, reading, schema)
    return schema.with_columns(table, new, cells)


def later_schema(
    table: Table, schema: Schema, spoken_for: Sequence[str], reading: Reading, cells: Cells
) -> tuple[Schema, Columns]:
    """`schema`, grown by a later batch. Columns that are `spoken_for` are labels or weights."""
    ignore = column_list(reading.ignore, table)
    fresh = [name for name in ignore if name_key(name) not in map(name_key, schema.ignored)]
    table.require(fresh)
    schema.require_unchanged(reading.uses(table))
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
    schema, added = schema.with_columns(table, _kinds(new, table, reading, schema), cells)
    return schema, columns | added


def _kinds(
    names: Sequence[str], table: Table, reading: Reading, schema: Schema
) -> dict[str, Feature | None]:
    """The features that flags ask for. A new column takes the model's encoder, if none is given."""
    uses = reading.uses(table)
    flags = {name: uses.get(name_key(name)) for name in names}

    @cache
    def encoder_of(kind: Kind) -> Encoder | None:
        return reading.embedder.chosen(kind) or next(
            (e for e in schema.encoders if e.kind == kind), None
        )

    def feature(name: str, flag: str | None) -> Feature | None:
        if flag not in ("text", "image"):
            return Feature(name, [], is_verbatim=True) if flag == "categorical" else None
        if encoder := encoder_of(flag):
            return Embedded(name, width=encoder.width, encoder=encoder)
        if flag == "image":
            raise InputError(
                f"The images of {table.path} need an encoder of images. Add --encoder "
                f"{RECOMMENDED['image']}."
            )
        sharers = [*flags.values()].count("text") + 3 * len(schema.embedded)
        return Embedded(name, width=max(NGRAM_INPUTS // sharers, LEAST_NGRAM_INPUTS))

    return {name: feature(name, flag) for name, flag in flags.items()}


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
