"""A spreadsheet's rows of totals and subtotals, which are not observations."""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from ...errors import InputError
from .columns import Column, Text, as_text, matches
from .numbers import Amounts
from .table import FRAME, Table

_WORDS = (
    "(grand )?totals?|sum|(gesamt)?summe|(ins)?gesamt|gesamtergebnis|totale|totaal|totalt|"
    "somme|suma|soma|summa|razem|celkem|итого|всего|合计|总计|合計|総計|합계"
)
TOTAL = re.compile(rf"\s*({_WORDS})\s*:?\s*", re.IGNORECASE)
_SUB_WORDS = f"(sub|zwischen|teil)?({_WORDS})|ergebnis|小计|小計|汇总|集計|소계"
SUBTOTAL = rf"(?i:(.{{0,40}}\W)?({_SUB_WORDS})(\W.{{0,40}})?)"
"""A cell such as `Subtotal`, or `North Total`."""
ROUNDING = 1e-3  # a spreadsheet adds up more digits than it saves
KEY_COLUMNS = 3  # the first columns of text, where a subtotal with no word leaves a gap
MIN_ROWS_TO_SUSPECT_A_SUM = 6  # with fewer, a row may add up by chance


def refuse_totals(table: Table, label: str) -> None:
    """Refuse a row that adds up others, unless it has no label to learn."""
    [labels] = table.select([label])
    for index in chain(_find_totals(table), _find_subtotals(table)):
        if as_text(labels[index : index + 1]).cell(0).strip():
            raise InputError(
                f"{table.path}, row {table.rows[index]} seems to hold the totals of other rows. "
                "Delete it and any like it. If it is an ordinary row, move it up or down."
            )


def _find_totals(table: Table) -> Iterator[int]:
    """A first or last row that no word marks. It takes two sums, and no other number."""
    for index in end_rows(table) if len(table) >= MIN_ROWS_TO_SUSPECT_A_SUM else ():
        sums = find_sums(table, index, ROUNDING)
        if next(sums, False) and set(sums) == {True}:
            yield index


def _find_subtotals(table: Table) -> Iterator[int]:
    """Rows that a word or a gap marks, if most of them add up the rows between the marks."""
    texts = [column for column in table.columns if isinstance(column, Text) and end_rows(table)]
    for pattern, keys, least in ((SUBTOTAL, texts, 1), (r"\s*", texts[:KEY_COLUMNS], 3)):
        for text in keys:
            marks = np.flatnonzero(matches(text.cells, pattern)[text.codes])
            for column in table.columns if least <= len(marks) < len(table) / 2 else ():
                for values in _readings(column, marks[0]):
                    for is_sum in _add_up_neighbours(values, marks):
                        if is_sum.sum() >= max(least, len(marks) / 2):
                            yield from marks[is_sum]


def _add_up_neighbours(values: np.ndarray, marks: np.ndarray) -> Iterator[np.ndarray]:
    """Which marked values are the sums of several above them, and which of several below."""
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    totals = np.cumsum(np.pad([values, values != 0], ((0, 0), (1, 0))), axis=1)
    sums, counts = totals[:, np.append(marks, len(values))] - totals[:, np.append(0, marks + 1)]
    for side in (slice(-1), slice(1, None)):
        is_sum = np.isclose(values[marks], sums[side], ROUNDING, atol=0)
        yield is_sum & (counts[side] > 1) & (values[marks] != 0)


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
        totals = [np.nansum(np.delete(values, index), dtype=np.float64) for values in readings]
        is_sum = bool(np.isclose([v[index] for v in readings], totals, tolerance, 1e-9).any())
        if readings and (not is_sum or any(values[index] for values in readings)):
            yield is_sum


def _readings(column: Column, index: int) -> list[np.ndarray]:
    """The column as numbers. Text is read under both decimal marks, as its own is not yet known."""
    if not isinstance(column, Text):
        return [column]
    if not re.match(r"\D{0,5}\d", column.cell(index).strip()):  # spares parsing a column of names
        return []
    amounts = Amounts(column)
    return [amounts.values(mark)[column.codes] for mark in ".,"]
