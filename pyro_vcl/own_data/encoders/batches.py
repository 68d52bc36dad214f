"""From a labelled table to a batch: its inputs, targets and weights."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ...errors import InputError, listing
from ..pretrained.embedder import Embedder, Encoder
from ..pretrained.hub import RECOMMENDED, Kind
from ..readers.cells import Cells
from ..readers.columns import as_text
from ..readers.frames import from_frame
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
from .features import Feature
from .fingerprints import Fingerprint
from .labels import Labelled
from .matrix import Encoded
from .parsing import Columns
from .schema import Schema
from .targets import Target

Data: TypeAlias = pd.DataFrame | str | PathLike[str]
USUAL_LABELS = ("label", "labels", "class", "target", "y")
NGRAM_INPUTS, LEAST_NGRAM_INPUTS = 2048, 256  # the columns of text share them


@dataclass(frozen=True)
class Reading:
    """How to read a batch. A model remembers the label, the weight and the kinds of columns.

    Users' pickles hold this class's path and its fields' names.

    Attributes:
        keeps_case: Whether `categorical` keeps letter cases apart.
    """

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
    keeps_case: bool = True

    def request(self, expected: Sequence[str], verbatim: Sequence[str]) -> Request:
        verbatim = [*verbatim, *_each_name([*self.categorical, *self.text, *self.image])]
        expected = [*expected, self.weight] if self.weight else expected
        return Request(expected, verbatim, _each_name(self.ignore), self.dialect)

    def is_categorical(self, name: str) -> bool:
        return name_key(name) in map(name_key, _each_name(self.categorical))

    def flags_by_column(self, table: Table) -> dict[str, str]:
        """The flag, such as `text`, that names each of some columns, by the columns' keys."""
        flags: dict[str, str] = {}
        for flag in ("image", "text", "categorical", "ignore"):
            for name in _column_names(getattr(self, flag), table):
                earlier = flags.get(name_key(name))
                if earlier in ("image", "text") and earlier != flag:
                    raise InputError(f"{name!r} is in both --{earlier} and --{flag}. Keep one.")
                flags[name_key(name)] = flag
        return flags


def _column_names(values: Sequence[str], table: Table) -> list[str]:
    """Names from flags, each of which is one column's name or several separated by commas."""
    keys = set(map(name_key, table.names))
    parts = (part for v in values for part in ([v] if name_key(v) in keys else v.split(",")))
    return [name.strip() for name in parts if name.strip()]


def _each_name(flags: Sequence[str]) -> list[str]:
    """Before the header is known, a flag may be one name or several."""
    return [name for flag in flags for name in (flag, *flag.split(",")) if name.strip()]


@dataclass(frozen=True)
class Batch:
    """Rows as a learner takes them. `y` and `target` are as in `Labelled`."""

    source: Path
    schema: Schema
    columns: Columns
    target: Target
    y: np.ndarray
    weights: np.ndarray
    rows: np.ndarray
    """Their numbers in the source."""
    fingerprint: Fingerprint

    def take(self, is_kept: np.ndarray, rescales: bool = False) -> "Batch":
        """Some of its rows. They keep the fingerprint of the whole, which is what a user has."""
        y, weights, rows = self.y[is_kept], self.weights[is_kept], self.rows[is_kept]
        target = replace(self.target, scaling=None).scaled_to(y) if rescales else self.target
        kept = replace(self, target=target, y=y, weights=weights, rows=rows)
        vars(kept).update(x=self.x.take(is_kept), hashes=self.hashes[is_kept])
        return kept

    @property
    def photos(self) -> list[Path]:
        """The files that its columns of images name."""
        return [path for f in self.schema.embedded for path in self.columns[f.name].files]

    @property
    def has_measurements(self) -> bool:
        """Whether dates or fractions tell its rows apart, so that chance hardly repeats one."""
        numbers = [(f.clock, self.columns[f.name]) for f in self.schema.features]
        return any(
            (clock or (values % 1 > 0).any()) and len(np.unique(values)) == len(values)
            for clock, values in [*numbers, (None, self.y)]
            if isinstance(values, np.ndarray)
        )

    @cached_property
    def hashes(self) -> np.ndarray:
        return self.fingerprint.of_each_row()

    @cached_property
    def x(self) -> Encoded:
        return Encoded(self.schema, self.columns, len(self.y))


def read_first(data: Data, reading: Reading, advice: str = "") -> tuple[Table, ImageShape | None]:
    """A first batch, and the shape that its images take. `advice` is for large images."""
    if not isinstance(data, str | PathLike):
        return from_frame(data), None
    path, images = Path(data), None
    if holds_images(path):
        require_one_split(path)
        images = as_paths(IMAGE_COLUMN) if reading.embedder.names else choose_shape(path, advice)
    labels = [reading.label] if reading.label else USUAL_LABELS
    request = reading.request(labels, () if reading.regression else labels)
    return joined(read_chunks(path, request, images)), images


def read_later(
    data: Data, schema: Schema, reading: Reading, label: str | None = None, ids: Sequence[str] = ()
) -> Iterator[Table]:
    """Rows for a model that knows its columns. With no `label`, they are only to be predicted."""
    if not isinstance(data, str | PathLike):
        return iter([from_frame(data)])
    path = Path(data)
    images = schema.images_in(path)
    if images and label and path.is_dir():
        require_one_split(path)
    labels = [label] if label else []
    texts = [feature.name for feature in schema.features if not feature.is_numeric]
    texts += ids if schema.regression else [*ids, *labels]
    request = reading.request([*(f.name for f in schema.features), *labels, *ids], texts)
    request = replace(
        request,
        skipped=[*request.skipped, *schema.ignored],
        dialect=reading.dialect.over(schema.habits.dialect),
        is_batch=bool(label),
    )
    chunks = read_chunks(path, request, images)
    if label and images and not schema.images:
        return (_with_table_names(chunk, label, images) for chunk in chunks)
    return chunks


def _with_table_names(folder: Table, label: str, images: ImageShape) -> Table:
    """A folder of images, with the columns' names of the table that the model began with."""
    if images.column != FILE_COLUMN:
        folder = folder.without([FILE_COLUMN])
    *others, _, image = folder.names
    return replace(folder, names=[*others, label, image])


def find_label(table: Table, label: str | None, images: ImageShape | None) -> str:
    if images:
        return LABEL_COLUMN
    if label is not None:
        table.require([label])
        return next(name for name in table.names if name_key(name) == name_key(label))
    usual = [name for name in table.names if name_key(name) in USUAL_LABELS]
    if len(usual) != 1:
        raise InputError(
            f"Name the label column of {table.path} with --label: {listing(table.names, 12)}."
        )
    return usual[0]


def first_schema(
    table: Table, blank: Schema, target: Target, reading: Reading, cells: Cells
) -> tuple[Schema, Columns]:
    """Give `blank` a feature for every column of `table` that has no other use."""
    ignored = _column_names(reading.ignore, table)
    if blank.images:
        ignored.append(FILE_COLUMN)
        if blank.images.column:
            reading = replace(reading, image=[blank.images.column])
    named = _column_names([*reading.categorical, *reading.text, *reading.image], table)
    table.require([*named, *ignored])
    for name, column in zip(table.names, table.columns, strict=True):
        if not name and any(cell.strip() for cell in as_text(column[:1000]).distinct()):
            warnings.warn(f"Ignoring a column of {table.path} that has no name.", stacklevel=2)
            break
    schema = replace(blank, ignored=ignored)
    new = _requested_features(schema.unused(table, *target.columns), table, reading, schema)
    return schema.with_columns(table, new, cells)


def later_schema(
    table: Table, schema: Schema, not_inputs: Sequence[str], reading: Reading, cells: Cells
) -> tuple[Schema, Columns]:
    """Grow `schema` by a later batch. `not_inputs` are the tasks' labels and weights."""
    ignore = _column_names(reading.ignore, table)
    newly_ignored = [name for name in ignore if name_key(name) not in map(name_key, schema.ignored)]
    table.require(newly_ignored)
    flags = reading.flags_by_column(table)
    for feature in schema.features:
        flag = flags.get(name_key(feature.name))
        if flag and flag != feature.flag:
            raise InputError(
                f"The first batch fixed how {feature.name!r} is used. Drop --{flag}, or start "
                "a new model."
            )
    columns = schema.read(table, cells, reading.allow_missing)
    schema = schema.grown(columns)
    if newly_ignored:  # a copy would have to describe its inputs again
        schema = replace(schema, ignored=schema.ignored + newly_ignored)
    usable = set(map(name_key, table.names)) - set(map(name_key, (*not_inputs, *ignore)))
    new = [name for name in schema.awaited if name_key(name) in usable]
    unknown = schema.unused(table, *not_inputs)
    if reading.add_columns and not schema.grows:
        raise InputError(
            "A network's inputs are fixed by its first batch. Drop --add-columns, or start a "
            "new model with no network options."
        )
    if reading.add_columns:
        new += unknown
    elif unknown:
        remedy = " To learn from it, add --add-columns." if schema.grows else ""
        message = f"Ignoring {listing(unknown)}: the model has no such column.{remedy}"
        warnings.warn(message, stacklevel=2)
    if not new:
        return schema, columns
    requested = _requested_features(new, table, reading, schema)
    schema, added = schema.with_columns(table, requested, cells)
    return schema, columns | added


def _requested_features(
    names: Sequence[str], table: Table, reading: Reading, schema: Schema
) -> dict[str, Feature | None]:
    """The feature that a flag asks for, for each of the new columns `names`, or else `None`."""
    by_key = reading.flags_by_column(table)
    flags = {name: by_key.get(name_key(name)) for name in names}

    @cache
    def encoder_of(kind: Kind) -> Encoder | None:
        in_use = (encoder for encoder in schema.encoders if encoder.kind == kind)
        return reading.embedder.chosen(kind) or next(in_use, None)

    def feature(name: str, flag: Any) -> Feature | None:
        if flag == "categorical":
            return Feature(name, [], is_verbatim=True, keeps_case=reading.keeps_case)
        if flag not in ("text", "image"):
            return None
        if encoder := encoder_of(flag):
            return Embedded(name, width=encoder.width, encoder=encoder)
        if flag == "image":
            raise InputError(
                f"The images of {table.path} need an encoder of images. Add --encoder "
                f"{RECOMMENDED['image']}."
            )
        # A column that comes late gets few inputs, since the earlier ones keep theirs.
        shares = [*flags.values()].count("text") + 3 * len(schema.embedded)
        return Embedded(name, width=max(NGRAM_INPUTS // shares, LEAST_NGRAM_INPUTS))

    return {name: feature(name, flag) for name, flag in flags.items()}


def input_among(targets: Iterable[Target], schema: Schema) -> str | None:
    """The first label or weight of these `targets` that is also one of the inputs."""
    inputs = {name_key(feature.name) for feature in schema.features}
    names = (name for target in targets for name in target.columns)
    return next((name for name in names if name_key(name) in inputs), None)


def to_batch(rows: Labelled, schema: Schema, columns: Columns, cells: Cells) -> Batch:
    schema.require_room(rows.table)
    schema = replace(schema, habits=cells.habits)
    table, fingerprint = rows.table, Fingerprint(schema, columns, rows.labels, rows.weights)
    return Batch(
        table.path, schema, columns, rows.target, rows.y, rows.weights, table.rows, fingerprint
    )
