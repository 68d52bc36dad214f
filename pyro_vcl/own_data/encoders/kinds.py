"""Which kind of feature a new column is."""

import warnings

import numpy as np

from ..readers.cells import Cells
from ..readers.columns import Column, Text, matches
from ..readers.dates import dated_text, is_dated
from ..readers.numbers import INFINITE, Amounts
from ..readers.table import Table
from .features import Feature

TYPE_SAMPLE = 1000
FEW_NAMES = 20
MAY_BE_A_NUMBER = r"(?is:.*(?:[\d０-９∞-]|inf).*)"
COMPACT_DATES = (1900_01_01, 2099_12_31)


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
