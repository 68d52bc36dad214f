"""A spreadsheet's rows of totals, which are no observations."""

import re
import warnings
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from ...errors import listing
from .columns import Column, Text, as_text, matches
from .dates import is_dated
from .numbers import Amounts
from .table import Table

_WORDS = (
    "(?:grand |sub-? ?)?totals?|sum|average|mean|all|overall|(?:gesamt|zwischen)?summe|gesamt|"
    "insgesamt|gesamtergebnis|totale|totaal|totalt|somme|suma|soma|summa|razem|celkem|итого|всего|"
    "合计|总计|合計|総計|小計|합계"
)
_TOTAL = rf"(?i:\s*(?:{_WORDS}|totals?[ :].+|.+ totals?)\s*:?\s*)"
LAST_ROWS = 3
MIN_TERMS = 5  # for a sum to be no accident, when no word announces it
ROUNDING = {True: 5e-3, False: 1e-4}  # of a sum, with and without such a word


def without_totals(table: Table) -> Table:
    """A row at either end is a total if it adds up the rest. Subtotals then go with it."""
    if len(table) < 3 or table.pixel_row or table.has_images:
        return table
    texts = [column for column in table.columns if isinstance(column, Text)]
    named = [is_word[text.codes] for text in texts if (is_word := _are_words(text)).any()]
    # Such a word may also be an ordinary category.
    is_named = np.any([np.zeros(len(table), bool), *(n for n in named if n.mean() < 0.4)], axis=0)
    for index in dict.fromkeys([*range(len(table))[: -LAST_ROWS - 1 : -1], 0]):
        if not is_named[index] and index != len(table) - 1:
            continue
        is_data = ~is_named if is_named[index] else np.arange(len(table)) != index
        if _adds_up(table, index, is_data, is_named[index]) or _is_out_of_place(texts, index):
            warnings.warn(
                f"Left out the totals in row {listing(table.rows[~is_data].tolist())} of "
                f"{table.path}.",
                stacklevel=2,
            )
            return table.take(is_data)
    return table


def _are_words(text: Text) -> np.ndarray:
    return matches(text.cells, _TOTAL) & (pc.binary_length(text.cells).to_numpy() < 50)


def _adds_up(table: Table, index: int, is_data: np.ndarray, is_named: bool) -> bool:
    sums = 0
    for column in table.columns:
        for values in _readings(column, index):
            terms, total = values[is_data & (values == values)], values[index]
            if np.count_nonzero(terms) < (2 if is_named else MIN_TERMS) or not total:
                continue
            is_mean = is_named and total not in terms and _is_close(total, terms.mean(), True)
            if is_mean or _is_close(total, terms.sum(), is_named):
                sums += 1
                break
    has_gap = any(not as_text(c[index : index + 1]).tolist()[0].strip() for c in table.columns[:50])
    return sums >= (1 if is_named or has_gap else 2)


def _is_close(total: float, wanted: float, is_named: bool) -> bool:
    return abs(total - wanted) <= ROUNDING[bool(is_named)] * abs(total)


def _readings(column: Column, index: int) -> Iterator[np.ndarray]:
    """The column's values under each decimal mark, if the row has a number in it."""
    if not isinstance(column, Text):
        yield column.astype(np.float64, copy=False)
    elif re.match(r"\D{0,5}\d", column[index : index + 1].tolist()[0].strip()):
        amounts = Amounts(column)
        yield from (amounts.values(mark)[column.codes] for mark in ".,")


def _is_out_of_place(texts: list[Text], index: int) -> bool:
    """Whether the row has such a word in a column of numbers or dates."""
    for text in texts:
        if _are_words(text[index : index + 1]).any():
            others = text[max(index - 100, 0) : index + 100]
            is_figure = Amounts(others).is_number | is_dated(others, "date")
            if (is_figure | _are_words(others)).all() and is_figure.sum() > MIN_TERMS:
                return True
    return False
