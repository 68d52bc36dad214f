"""A spreadsheet's row of totals, which is not an observation."""

import re
import warnings

import numpy as np

from .columns import Column, Text
from .numbers import Amounts
from .table import FRAME, Table

TOTAL = re.compile(
    r"\s*((grand )?totals?|sum|(gesamt)?summe|(ins)?gesamt|gesamtergebnis|totale|totaal|totalt|"
    r"somme|suma|soma|summa|razem|celkem|итого|всего|合计|总计|合計|総計|합계)\s*:?\s*",
    re.IGNORECASE,
)
_SUMMARY = re.compile(rf"{TOTAL.pattern}|\s*(sub-?total|average|mean|overall)\s*:?\s*", re.I)
MIN_ROWS_TO_SUSPECT_A_SUM = 6  # with fewer, an unlabelled row may add up by chance


def without_totals(table: Table) -> Table:
    """Leave out a file's first or last row if it is labelled as a total and adds up exactly.

    A row that meets only one of the two conditions is kept, with a warning.
    """
    if len(table) < 3 or table.path == FRAME or table.pixel_row or table.has_images:
        return table
    for index in (len(table) - 1, 0):
        row, cells = f"{table.path}, row {table.rows[index]}", _unique_cells(table, index)
        adds_up = _adds_up(table, index)
        if adds_up and any(map(TOTAL.fullmatch, cells)):
            warnings.warn(f"{row} holds the totals of the others, so it is left out.", stacklevel=2)
            return table.take(np.arange(len(table)) != index)
        has_suspect_sums = adds_up and len(table) >= MIN_ROWS_TO_SUSPECT_A_SUM
        if has_suspect_sums or any(map(_SUMMARY.fullmatch, cells)):
            warnings.warn(
                f"{row} may be a summary of the others, but is read as an ordinary row. If it is "
                "a summary, delete it and any subtotals.",
                stacklevel=2,
            )
    return table


def _unique_cells(table: Table, index: int) -> list[str]:
    """The row's text, without any cell that recurs in its column and so is a category."""
    texts = (column for column in table.columns if isinstance(column, Text))
    return [text.cell(index) for text in texts if text.counts[text.codes[index]] == 1]


def _adds_up(table: Table, index: int) -> bool:
    """Whether the row has numbers, not all zero, and each is the sum of the rest of its column."""
    has_sum = False
    for column in table.columns:
        readings = [values for values in _readings(column, index) if np.isfinite(values[index])]
        if readings and not any(_is_sum(values, index) for values in readings):
            return False
        has_sum = has_sum or any(values[index] != 0 for values in readings)
    return has_sum


def _is_sum(values: np.ndarray, index: int) -> bool:
    others = values[1:] if index == 0 else values[:-1]
    total = np.nansum(others, dtype=np.float64)
    return bool(np.isclose(values[index], total, rtol=1e-12, atol=1e-9))


def _readings(column: Column, index: int) -> list[np.ndarray]:
    """The column as numbers. Text is read under both decimal marks, as its own is not yet known."""
    if not isinstance(column, Text):
        return [column]
    if not re.match(r"\D{0,5}\d", column.cell(index).strip()):  # spares parsing a column of names
        return []
    amounts = Amounts(column)
    return [amounts.values(mark)[column.codes] for mark in ".,"]
