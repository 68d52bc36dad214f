"""Finding the header among the first rows of a sheet or a text file."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, filterfalse
from typing import NamedTuple

from .columns import from_arrow_text
from .table import name_key

HEADER_SEARCH_ROWS = 50
_NUMERIC = re.compile(r"\s*[-+$€£]?[.,]?\d[\d.,:/ -]*([eE][+-]?\d+)?%?\s*")

NumberedRow = tuple[int, Sequence[str]]


class Header(NamedTuple):
    """A row's count of expected names, its count of filled cells, and its index in the sample."""

    matches: int
    width: int
    place: int


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def looks_numeric(cell: str) -> bool:
    """Whether it looks like a number or a date."""
    return len(cell) < 50 and bool(_NUMERIC.fullmatch(from_arrow_text(cell)))


def _count_filled(cells: Sequence[str]) -> int:
    """An index column often has no name, so the first cell counts if all the others are filled."""
    is_filled = [bool(cell.strip()) for cell in cells]
    return len(cells) if len(cells) > 2 and all(is_filled[1:]) else sum(is_filled)


def find_header(sample: Sequence[NumberedRow], expected: Sequence[str]) -> Header:
    """Of the rows that have the most `expected` names, the first with the most cells filled."""
    keys = set(map(name_key, expected))
    counts = Counter(chain.from_iterable(enumerate(cells) for _, cells in sample))
    rows = [
        Header(len(keys.intersection(map(_key, cells))), _count_filled(cells), place)
        for place, (_, cells) in enumerate(sample)
    ]

    def is_chance(row: Header) -> bool:
        """Whether its one match is a value, as y may be: it is like data, and has a rival above."""
        rivals = (above.matches or above.width >= row.width for above in rows[: row.place])
        if row.matches != 1 or not any(rivals):
            return False
        cells = [(at, cell) for at, cell in enumerate(sample[row.place][1]) if cell.strip()]
        return any(looks_numeric(cell) or counts[at, cell] > 1 for at, cell in cells)

    return max(filterfalse(is_chance, rows), key=lambda row: row[:2], default=Header(0, 0, 0))


def _key(cell: str) -> str:
    return name_key(from_arrow_text(cell[:1000]))


def seems_to_be_data(sample: Sequence[NumberedRow], place: int, expected: Sequence[str]) -> bool:
    """Whether the header resembles the rows below, and each expected name in it is also a value."""
    cells, *below = (row for _, row in sample[place:])
    words = {cell for cell in cells if cell.strip() and not looks_numeric(cell)}
    values = {cell for cell, *column in zip(cells, *below, strict=False) if cell in column} & words
    names = {_key(cell) for cell in cells if cell not in values}
    if not below or not names.isdisjoint(map(name_key, expected)):
        return False
    if any(map(looks_numeric, cells)):
        return bool(values or not words)
    # A row of words is doubted only under a title, and not because a column y has the value y.
    has_numbers_below = any(looks_numeric(cell) for row in below for cell in row)
    return place > 0 and not has_numbers_below and any(len(value) > 1 for value in values)
