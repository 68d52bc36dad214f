"""From the rows of a sheet or a text file to tables: finding the header, and the columns."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from .columns import Column, Text, blank_column, from_arrow_text, matches, strings_of, to_mask
from .numbers import parse_plain_numbers
from .request import Request
from .table import Table, chunk_rows, name_key, require_width
from .totals import SUBTOTAL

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


@dataclass(frozen=True)
class Layout:
    """A file's columns. The rows below `header_row` are data, and it is 0 if there is no header."""

    path: Path
    names: list[str]
    request: Request
    header_row: int = 0
    delimiter: str | None = None

    @classmethod
    def from_sample(
        cls, path: Path, sample: Sequence[NumberedRow], request: Request, delimiter: str | None
    ) -> Self:
        """`sample` has the first rows that are not blank."""
        header = find_header(sample, request.expected)
        number, cells = sample[header.place]
        widest = max(len(row) for _, row in sample)
        require_width(path, widest)
        names = [from_arrow_text(cell).strip() for cell in cells]
        numbered = [f"column{place + 1}" for place in range(widest)]
        if request.dialect.header is False and not set(map(name_key, names)) <= set(numbered):
            names = numbered[: len(sample[0][1])] if delimiter else numbered
            return cls(path, names, request, 0, delimiter)

        below = [row for _, row in sample[header.place + 1 :]]
        if request.dialect.header is None and seems_to_be_data(
            sample, header.place, request.expected
        ):
            raise InputError(
                f"{path} seems to have no header: row {number} looks like data. Add --no-header, "
                f"which names the columns column1 to column{len(cells)}, or else --header."
            )
        if delimiter and _has_row_names(len(names), below):
            warnings.warn(
                f"The rows of {path} have one more cell than its header. The first is taken for "
                "the row's name, as R writes it.",
                stacklevel=1,
            )
            names.insert(0, "")
        return cls(path, names, request, number, delimiter)

    def tables_from_rows(self, rows: Iterable[NumberedRow]) -> Iterator[Table]:
        padded = ((at, self._pad(at, cells)) for at, cells in rows if at > self.header_row)
        while chunk := list(islice(padded, chunk_rows(len(self.names)))):
            numbers, grid = zip(*chunk, strict=True)
            columns = [strings_of(cells) for cells in zip(*grid, strict=True)]
            yield self.table_from_columns(columns, np.array(numbers))

    def table_from_columns(self, arrays: list[pa.Array], rows: np.ndarray) -> Table:
        """Blank rows are left out. Columns of plain numbers are parsed now, which saves memory."""
        if len(blank := _find_rows(arrays, [""] * len(arrays))):
            kept = np.delete(np.arange(len(rows)), blank)
            arrays, rows = [column.take(kept) for column in arrays], rows[kept]
        repeats = _find_rows(arrays, self.names)
        if len(repeats) and len(arrays) > 1 and self.header_row:
            raise InputError(
                f"{self.path}, row {rows[repeats[0]]}: it repeats the header. Delete that row."
            )
        columns, with_points = list[Column](), set()
        for name, cells in zip(self.names, arrays, strict=True):
            # The word "Total" often stands in a column of ids, which is otherwise skipped.
            if name_key(name) in self.request.skipped_keys and not matches(cells, SUBTOTAL).any():
                columns.append(blank_column(len(rows)))
            elif name_key(name) in self.request.text_keys:
                columns.append(Text.of(pc.ascii_ltrim(cells, " ") if self.delimiter else cells))
            else:
                column, has_point = parse_plain_numbers(cells, self.request.missing_cells)
                columns.append(column)
                if has_point:
                    with_points.add(name_key(name))
        return Table(self.path, self.names, columns, rows, self.delimiter, frozenset(with_points))

    def _pad(self, number: int, cells: Sequence[str]) -> Sequence[str]:
        width = len(self.names)
        if len(cells) == width:
            return cells
        # A spreadsheet leaves out the empty cells at a row's end. A text file that does was cut.
        is_cut = self.delimiter and any(self.names[len(cells) :])
        if is_cut or not is_blank(cells[width:]):
            model = f"the header in row {self.header_row}" if self.header_row else "the first row"
            raise InputError(
                f"{self.path}, row {number}: it has {len(cells)} cells, and {model} has {width}. "
                "Check its separators, or delete it."
            )
        return [*cells[:width], *[""] * (width - len(cells))]


def _has_row_names(width: int, rows: Sequence[Sequence[str]]) -> bool:
    is_longer = all(len(row) == width + 1 for row in rows) and any(row[-1].strip() for row in rows)
    # Fractions are a column of data, under a title that was taken for the header.
    names = {row[0] for row in rows if not re.fullmatch(r"-?\d+[.,]\d+", row[0])}
    return is_longer and len(names) == len(rows)


def _find_rows(columns: Sequence[pa.Array], cells: Sequence[str]) -> np.ndarray:
    """The indices of the rows that equal `cells`, apart from spaces."""
    found = np.arange(len(columns[0]))
    for column, cell in zip(columns, strings_of(cells), strict=True):
        candidates = column.take(found) if len(found) < len(column) else column
        found = found[to_mask(pc.equal(pc.utf8_trim_whitespace(candidates), cell))]
        if not len(found):
            break
    return found
