"""What a run's rules `plain_columns` and `drops_totals` do. A run's folder stores no schema."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..readers.cells import Cells
from ..readers.columns import Text
from ..readers.images import ImageShape, choose_shape
from ..readers.numbers import Amounts
from ..readers.sources import holds_images, read_chunks
from ..readers.table import Table, joined
from ..readers.totals import end_rows, find_sums, says_total
from .batches import USUAL_LABELS, Reading, first_schema
from .features import Feature
from .parsing import Columns
from .schema import Schema
from .targets import Target

MAX_CATEGORIES, MIN_SHARED_COLUMNS = 1000, 32


def read_plainly(path: Path, reading: Reading) -> tuple[Table, ImageShape | None]:
    images = replace(choose_shape(path), levels=None) if holds_images(path) else None
    labels = [reading.label] if reading.label else USUAL_LABELS
    return joined(read_chunks(path, reading.request(labels, labels), images)), images


def drop_totals(table: Table) -> Table:
    """Without a first or last row that says it is a total, and adds up exactly."""
    for index in end_rows(table):
        if says_total(table, index) and set(find_sums(table, index, 1e-12)) == {True}:
            return table.take(np.arange(len(table)) != index)
    return table


def plain_schema(
    table: Table, blank: Schema, target: Target, reading: Reading, cells: Cells
) -> tuple[Schema, Columns]:
    """Dates and numbers with units are categories, and there is another rule for pixels."""
    pairs = zip(table.names, table.columns, strict=True)
    names = [name for name, column in pairs if name and _is_categorical(column, cells)]
    reading = replace(reading, categorical=[*reading.categorical, *names])
    with warnings.catch_warnings(action="ignore"):
        schema, _ = first_schema(table, blank, target, reading, cells)
    kinds = [Feature(f.name, None if f.categories is None else []) for f in schema.features]
    columns = replace(schema, features=kinds).read(table, cells)
    features, numbers = {}, {}
    for feature in kinds:
        name, values = feature.name, columns[feature.name]
        features[name] = feature.fitted(values)
        if not isinstance(values, tuple):
            numbers[name] = values
        elif len(set(values[1])) <= MAX_CATEGORIES:
            features[name] = Feature(name, sorted(set(values[1])))
    if numbers:  # many non-negative columns that reach one maximum share a scale
        low = float(min(map(np.nanmin, numbers.values())))
        highs = np.array([np.nanmax(values) for values in numbers.values()])
        is_shared = len(highs) >= MIN_SHARED_COLUMNS and low >= 0
        is_shared &= bool(np.mean(highs >= 0.98 * highs.max()) > 0.2)
        if (table.pixel_row or is_shared) and highs.max() > low:
            shared: Any = {"offset": low, "scale": highs.max() - low, "is_constant": False}
            features |= {name: replace(features[name], **shared) for name in numbers}
    return replace(schema, features=list(features.values())), columns


def _is_categorical(column: Any, cells: Cells) -> bool:
    """Whether fewer than half of its cells are plain numbers."""
    if not isinstance(column, Text):
        return False
    amounts = Amounts(column)
    counts = column.counts * ~cells.is_gap(amounts.cells)
    return 2 * counts[amounts.is_number & (amounts.units == "")].sum() < counts.sum()
