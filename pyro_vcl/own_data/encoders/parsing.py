"""Which kind of feature a new column is, and parsing columns as their features say."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import listing
from ..readers.cells import Cells
from ..readers.columns import Column, Text, matches
from ..readers.dates import dated_text, is_dated
from ..readers.numbers import INFINITE, Amounts
from ..readers.table import Table
from .embedded import Embedded
from .features import Feature, Names

TYPE_SAMPLE = 1000
FEW_NAMES = 20
MAY_BE_A_NUMBER = r"(?is:.*(?:[\d０-９∞-]|inf).*)"
COMPACT_DATES = (1900_01_01, 2099_12_31)
Columns = dict[str, Any]
"""Each column's `Values`, by its feature's name."""


def blank_feature(table: Table, name: str, column: Column, cells: Cells) -> Feature | None:
    """An unfitted feature for a new column, or `None` if the column has no value.

    Most of the cells decide its kind, so that a typo is an error and not a change of kind.
    """
    if not isinstance(column, Text):
        values = cells.without_codes(column)
        values = values[~np.isnan(values)]
        if not len(values):
            return None
        return Feature(name, clock="date" if _are_compact_dates(values) else None)
    # A sample decides, unless it is empty.
    for sample in (column[:: len(column) // TYPE_SAMPLE + 1], column):
        amounts = Amounts(sample)
        counts = np.where(cells.is_gap(amounts.cells), 0, sample.counts)
        if not counts.any():
            continue
        if not matches(sample.cells, MAY_BE_A_NUMBER).any():  # spares the parsers
            return Feature(name, [])
        is_plain = amounts.is_number & ~amounts.has_word | matches(amounts.cells, INFINITE)
        if 2 * counts[is_plain].sum() >= counts.sum():
            is_date = _are_compact_dates(amounts.values(".")[counts > 0])
            return Feature(name, clock="date" if is_date else None)
        for clock in ("date", "time"):
            if 2 * counts[is_dated(sample, clock)].sum() > counts.sum():
                return Feature(name, clock=clock)
        if 2 * counts[amounts.is_number].sum() > counts.sum():
            return Feature(name, None if _has_one_unit(table, name, column, cells) else [])
        return Feature(name, [])
    return None


def _are_compact_dates(values: np.ndarray) -> bool:
    """Such as 20240131. A few numbers could look so by chance."""
    if not COMPACT_DATES[0] <= float(values[0]) <= COMPACT_DATES[1]:
        return False
    text = dated_text(values)
    return len(text.cells) > 2 and bool(is_dated(text, "date").all())


def _has_one_unit(table: Table, name: str, column: Text, cells: Cells) -> bool:
    """Names such as `3A` or `10+ years` also start with numbers, so every cell must agree."""
    amounts = Amounts(column)
    is_given = ~cells.is_gap(amounts.cells) & ~matches(amounts.cells, "0")
    unit = amounts.units[is_given & amounts.has_word & amounts.is_number][0]
    is_few = is_given.sum() <= FEW_NAMES
    is_odd = is_given & (amounts.units != unit)
    if not is_odd.any():
        return not (is_few and matches(amounts.cells, r"\d+[A-Z]")[is_given].all())
    if not is_few:
        index, cell = column.first(is_odd)
        warnings.warn(
            f"{table.at(index, name)}: {cell[:40]!r} is not a number in {unit!r}, so the column is "
            "read as categories. If it is a quantity, write it in one unit, and start again.",
            stacklevel=1,
        )
    return False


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
