"""Turning columns into a network's inputs. The first batch fixes how."""

import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ...errors import InputError, listing
from ..readers.cells import MISSING_NUMBER, Cells, looks_numeric
from ..readers.table import MAX_CATEGORIES, Table, require_width
from .scaling import fit_scaling, scaled

MIN_ROWS_TO_SPOT_AN_ID = 30
MIN_ROWS_TO_SPOT_A_GAP = 5
TYPE_SAMPLE = 2000


@dataclass(frozen=True)
class Feature:
    """A numeric column, or with `categories` one that is one-hot encoded."""

    name: str
    categories: list[str] | None = None
    offset: float = 0.0
    scale: float = 1.0
    flags_missing: bool = False
    """Whether a second input says that the value is missing, as some were in the first batch."""

    @property
    def inputs(self) -> int:
        return 1 + self.flags_missing if self.categories is None else len(self.categories)


def is_nearly_unique(distinct: int, rows: int) -> bool:
    return rows >= MIN_ROWS_TO_SPOT_AN_ID and distinct > 0.9 * rows


def _is_numeric(column: np.ndarray) -> bool | None:
    """By a majority, so that a typo is an error and not a change of type. `None` if empty."""
    if column.dtype != object:
        return True if (column == column).any() else None
    codes, cells = pd.factorize(column)
    present = np.array([cell.strip().casefold() not in MISSING_NUMBER for cell in cells])
    sample = codes[present[codes]]
    if not len(sample):
        return None
    chosen, counts = np.unique(sample[:: len(sample) // TYPE_SAMPLE + 1], return_counts=True)
    return bool(2 * counts[[looks_numeric(cells[code]) for code in chosen]].sum() >= counts.sum())


def fit_features(
    table: Table, names: Sequence[str], categorical: Sequence[bool], cells: Cells
) -> list[Feature]:
    columns = table.select(names)
    kinds = [
        False if forced else _is_numeric(c) for c, forced in zip(columns, categorical, strict=True)
    ]
    if empty := [name for name, kind in zip(names, kinds, strict=True) if kind is None]:
        warnings.warn(f"The model will not use {listing(empty)}: no row has a value.", stacklevel=2)
    cells.infer_decimal_mark(table, [name for name, kind in zip(names, kinds, strict=True) if kind])

    features, numbers = {}, {}
    for name, column, kind in zip(names, columns, kinds, strict=True):
        if kind:
            remedy = "Correct it, remove its unit, or list the column in --ignore or --categorical."
            numbers[name] = cells.numbers(table, name, column, remedy)
            features[name] = Feature(name, flags_missing=bool(np.isnan(numbers[name]).any()))
        elif kind is not None:
            categories = sorted({key.casefold() for key in cells.names(table, column)[1]})
            if len(categories) > MAX_CATEGORIES or is_nearly_unique(len(categories), len(table)):
                raise InputError(
                    f"{table.path}, column {name!r}: {len(categories):,} different names in "
                    f"{len(table):,} rows are an id or free text, not categories (the limit is "
                    f"{MAX_CATEGORIES:,}). List the column in --ignore."
                )
            features[name] = Feature(name, categories)
    if not features:
        raise InputError(f"{table.path} has no columns to learn from, besides the label.")
    if numbers:
        offsets, scales = fit_scaling(np.stack(list(numbers.values()), 1), table.is_pixels)
        for name, offset, scale in zip(numbers, offsets, scales, strict=True):
            features[name] = replace(features[name], offset=float(offset), scale=float(scale))
    require_width(table.path, sum(feature.inputs for feature in features.values()))
    return list(features.values())


def encode(
    table: Table, features: Sequence[Feature], cells: Cells
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs, and 32 bits for each cell that identify its value however it was written."""
    columns = table.select([feature.name for feature in features])
    cells.infer_decimal_mark(
        table, [feature.name for feature in features if feature.categories is None]
    )
    x = np.zeros((sum(feature.inputs for feature in features), len(table)), np.float32)
    identities = np.empty((len(features), len(table)), np.uint32)
    at = 0
    for feature, column, identity in zip(features, columns, identities, strict=True):
        if feature.categories is None:
            values = cells.numbers(table, feature.name, column, "Correct it, or empty the cell.")
            if len(values) >= MIN_ROWS_TO_SPOT_A_GAP and np.isnan(values).all():
                warnings.warn(f"Column {feature.name!r} of {table.path} is empty.", stacklevel=1)
            x[at] = scaled(values, feature.offset, feature.scale)
            if feature.flags_missing:
                x[at + 1] = np.isnan(values)
            identity[:] = number_identities(values)
        else:
            codes, keys, _ = cells.names(table, column)
            keys = [key.casefold() for key in keys]
            places = pd.Index(feature.categories).get_indexer(keys)[codes]
            x[at + places[places >= 0], np.flatnonzero(places >= 0)] = 1
            identity[:] = name_identities(keys)[codes]
            if any(key and key not in feature.categories for key in keys):
                warnings.warn(
                    f"Column {feature.name!r} has categories that the first batch lacked. "
                    "They count as none of the known ones.",
                    stacklevel=1,
                )
        at += feature.inputs
    return np.ascontiguousarray(x.T), identities


def number_identities(values: np.ndarray) -> np.ndarray:
    """At single precision, which survives a spreadsheet. Adding zero turns −0 into 0."""
    return (np.nan_to_num(values, nan=np.inf).astype(np.float32) + 0).view(np.uint32)


def name_identities(keys: Sequence[str]) -> np.ndarray:
    return np.array([zlib.crc32(key.encode(errors="replace")) for key in keys], np.uint32)
