"""Finding the header among the first rows of a sheet or a text file."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .columns import written
from .table import name_key

HEADER_SEARCH_ROWS = 50
_NUMBER = re.compile(r"\s*[-+$€£]?[.,]?\d[\d.,:/ -]*([eE][+-]?\d+)?%?\s*")

NumberedRow = tuple[int, Sequence[str]]


class Header(NamedTuple):
    """A row of the sample: the expected names that it has, its filled cells, and its place."""

    matches: int
    width: int
    place: int


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def is_figure(cell: str) -> bool:
    """Whether it looks like a number or a date."""
    return len(cell) < 50 and bool(_NUMBER.fullmatch(written(cell)))


def find_header(sample: Sequence[NumberedRow], expected: Sequence[str]) -> Header:
    """The first row with the most expected names, unless it is a title above a better one."""
    keys, rows = set(map(name_key, expected)), list[Header]()
    for place, (_, cells) in enumerate(sample):
        found = keys & {name_key(written(cell)) for cell in cells if len(cell) < 1000}
        width = sum(bool(cell.strip()) for cell in cells)
        # Below a row as wide, one match beside numbers, or of one letter, is only a value.
        if len(found) == 1 and any(earlier.width >= width for earlier in rows):
            found = set() if any(map(is_figure, cells)) or len(min(found)) == 1 else found
        rows.append(Header(len(found), width, place))
    matches, widest, _ = max(rows)
    # One short of the widest is enough: an index column often has no name.
    least = max(widest - 1, min(widest, 2))
    best = next(row for row in rows if row.matches == matches and row.width >= least)
    for row in rows[best.place + 1 : -1]:
        if _outranks(row, best, sample):
            best = row
    return best


def _outranks(row: Header, above: Header, sample: Sequence[NumberedRow]) -> bool:
    (before, _), (number, cells), (_, below) = sample[row.place - 1 : row.place + 2]
    if any(map(is_figure, cells)) or cells == sample[above.place][1]:
        return False
    is_set_apart, extra = number > before + 1, row.width - above.width
    if row.matches >= max(above.matches, 1):
        return extra + is_set_apart > 0
    # Several matches are no accident. One may be, if a wider row of names has numbers below it.
    is_first_so_wide = all(
        sum(bool(cell.strip()) for cell in earlier) < row.width
        for _, earlier in sample[above.place : row.place]
    )
    has_room = len(sample[above.place][1]) >= len(cells) and not is_set_apart
    is_candidate = above.matches < 2 and is_first_so_wide and not has_room
    return is_candidate and extra + is_set_apart > 1 and any(map(is_figure, below))


def seems_to_be_data(
    header: Header, sample: Sequence[NumberedRow], expected: Sequence[str]
) -> bool:
    """Whether it has numbers wherever the rows below do, and no name that is not a value there."""
    cells, below = sample[header.place][1], [row for _, row in sample[header.place + 1 :]]
    if not below or not any(map(is_figure, cells)) or header.matches > 1:
        return False
    keys = set(map(name_key, expected))
    for cell, *column in zip(cells, *below, strict=False):
        if not is_figure(cell) and cell.strip() and all(map(is_figure, column)):
            return False
        if name_key(written(cell)) in keys and (is_figure(cell) or cell not in column):
            return False
    names = [cell for cell in cells if cell.strip() and not is_figure(cell)]
    return not names or any(name in row for name in names for row in below)
