"""A spreadsheet's row of totals, which is not an observation."""

import re
from collections.abc import Iterator

import numpy as np

from ...errors import InputError
from .columns import Column, Text, as_text
from .numbers import Amounts
from .table import FRAME, Table

TOTAL = re.compile(
    r"\s*((grand )?totals?|sum|(gesamt)?summe|(ins)?gesamt|gesamtergebnis|totale|totaal|totalt|"
    r"somme|suma|soma|summa|razem|celkem|итого|всего|合计|总计|合計|総計|합계)\s*:?\s*",
    re.IGNORECASE,
)
ROUNDING = 1e-3  # a spreadsheet adds up more digits than it saves
MIN_ROWS_TO_SUSPECT_A_SUM = 6  # with fewer, a row may add up by chance


def refuse_totals(table: Table, label: str) -> None:
    """Refuse a first or last row that adds up the others, unless it has no label to learn."""
    [labels] = table.select([label])
    for index in end_rows(table):
        sums = find_sums(table, index, ROUNDING)
        if says_total(table, index):
            is_totals = any(sums)
        else:  # it takes two sums, and no other number
            is_long = len(table) >= MIN_ROWS_TO_SUSPECT_A_SUM
            is_totals = is_long and next(sums, False) and set(sums) == {True}
        if is_totals and as_text(labels[index : index + 1]).cell(0).strip():
            raise InputError(
                f"{table.path}, row {table.rows[index]} seems to hold the totals of the others. "
                "Delete it and any subtotals. If it is an ordinary row, move it up or down."
            )


def end_rows(table: Table) -> tuple[int, ...]:
    """Where a file may have its totals."""
    is_sheet = table.path != FRAME and not table.pixel_row and not table.has_images
    return (len(table) - 1, 0) if is_sheet and len(table) > 2 else ()


def says_total(table: Table, index: int) -> bool:
    """A word that recurs in its column is a category, and does not count."""
    texts = (column for column in table.columns if isinstance(column, Text))
    return any(TOTAL.fullmatch(t.cell(index)) and t.counts[t.codes[index]] == 1 for t in texts)


def find_sums(table: Table, index: int, tolerance: float) -> Iterator[bool]:
    """Whether each number of the row is the sum of the others. A sum of zero shows nothing."""
    for column in table.columns:
        readings = [values for values in _readings(column, index) if np.isfinite(values[index])]
        is_sum = any(_is_sum(values, index, tolerance) for values in readings)
        if readings and (not is_sum or any(values[index] for values in readings)):
            yield is_sum


def _is_sum(values: np.ndarray, index: int, tolerance: float) -> bool:
    others = values[1:] if index == 0 else values[:-1]
    total = np.nansum(others, dtype=np.float64)
    return bool(np.isclose(values[index], total, rtol=tolerance, atol=1e-9))


def _readings(column: Column, index: int) -> list[np.ndarray]:
    """The column as numbers. Text is read under both decimal marks, as its own is not yet known."""
    if not isinstance(column, Text):
        return [column]
    if not re.match(r"\D{0,5}\d", column.cell(index).strip()):  # spares parsing a column of names
        return []
    amounts = Amounts(column)
    return [amounts.values(mark)[column.codes] for mark in ".,"]
