"""Parsing a table's columns as the kinds that their features say."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

from ...errors import listing
from ..readers.cells import Cells
from ..readers.columns import Column
from ..readers.table import Table
from .embedded import Embedded
from .features import Feature, Names

Columns = dict[str, Any]
"""Each column's `Values`, by its feature's name."""


def parse_columns(
    features: Sequence[Feature], table: Table, cells: Cells, are_new: bool = False
) -> Columns:
    """Numbers, and dates, are parsed together: one column may show how another is written."""
    remedy = "Correct it, or empty the cell."
    if are_new:
        remedy = "Correct it, or list the column in --ignore or --categorical."
    pairs = list(zip(features, table.select([f.name for f in features]), strict=True))
    numbers = {feature.name: column for feature, column in pairs if feature.is_numeric}
    sizes = {} if are_new else {f.name: abs(f.offset) + f.scale for f in features}
    columns: Columns = cells.numbers(table, numbers, remedy, sizes)
    columns |= cells.days(table, {f.name: (column, f.clock) for f, column in pairs if f.clock})
    for feature, column in pairs:
        if isinstance(feature, Embedded):
            columns[feature.name] = feature.read(table, column, cells)
        elif feature.categories is not None:
            columns[feature.name] = _categories(feature, table, column, cells, are_new)
    return columns


def _categories(
    feature: Feature, table: Table, column: Column, cells: Cells, is_new: bool
) -> Names:
    def warn(spellings: list[str], as_one: str) -> None:
        warnings.warn(
            f"In column {feature.name!r}, {listing(spellings)} count as one {as_one}. To keep "
            "them apart, start again with it in --categorical.",
            stacklevel=1,
        )

    codes, keys, spellings = cells.names(table, column, feature.is_verbatim)
    if is_new and not feature.is_verbatim and (merged := merged_numbers(keys, spellings)):
        warn(merged, "number")
    if feature.keeps_case:
        return codes, keys
    folded = [key.casefold() for key in keys]
    if len(set(folded)) < len(set(keys)):
        warn(first_clash(folded, keys), "category, since they differ only in letter case")
    return codes, folded


def merged_numbers(keys: Sequence[str], spellings: Sequence[str]) -> list[str]:
    """Spellings that are one number but might be different names, such as 3.1 and 3.10."""
    at_numbers = [at for at, key in enumerate(keys) if re.fullmatch(r"-?[\d.]*\d", key)]
    # 1 and 1.0 are surely the same, so that difference does not count.
    trimmed = [re.sub(r"[.,]0+$", "", spellings[at]) for at in at_numbers]
    return first_clash([keys[at] for at in at_numbers], trimmed)


def first_clash(keys: Sequence[str], spellings: Sequence[str]) -> list[str]:
    """The spellings of the first key that has several."""
    by_key: dict[str, set[str]] = {}
    for key, spelling in zip(keys, spellings, strict=True):
        by_key.setdefault(key, set()).add(spelling)
    return next((sorted(found) for found in by_key.values() if len(found) > 1), [])
