"""Finding the header among the first rows of a sheet or a text file."""

import re
from collections.abc import Sequence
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
    """The first row with the most of the `expected` names, unless it is only a title."""
    keys = set(map(name_key, expected))
    best, widest = Header(0, 0, 0), 0
    for place, (number, cells) in enumerate(sample):
        names = keys & {name_key(from_arrow_text(cell)) for cell in cells if len(cell) < 1000}
        row = Header(len(names), _count_filled(cells), place)
        is_widest, is_words = row.width > widest, not any(map(looks_numeric, cells))
        # A match of one letter, or one that stands beside numbers, may well be a value.
        has_names = is_words and any(len(name) > 1 for name in names)
        if row.matches > best.matches:
            is_better = row.matches > 1 or has_names or is_widest
        elif row.matches < best.matches:
            is_better = False
        elif is_widest:
            is_better = is_words or row.width >= 2 * widest
        else:
            follows_a_gap = number > sample[place - 1][0] + 1
            is_repeat = cells == sample[best.place][1]
            is_better = has_names and follows_a_gap and row.width == widest and not is_repeat
        if is_better:
            best = row
        widest = max(widest, row.width)
    return best


def seems_to_be_data(sample: Sequence[NumberedRow], place: int, expected: Sequence[str]) -> bool:
    """Whether the header resembles the rows below, and each expected name in it is also a value."""
    cells, *below = (row for _, row in sample[place:])
    words = {cell for cell in cells if cell.strip() and not looks_numeric(cell)}
    values = {cell for cell, *column in zip(cells, *below, strict=False) if cell in column} & words
    names = {name_key(from_arrow_text(cell)) for cell in cells if cell not in values}
    if not below or not names.isdisjoint(map(name_key, expected)):
        return False
    if any(map(looks_numeric, cells)):
        return bool(values or not words)
    # A row of words is doubted only under a title, and not because a column y has the value y.
    has_numbers_below = any(looks_numeric(cell) for row in below for cell in row)
    return place > 0 and not has_numbers_below and any(len(value) > 1 for value in values)
