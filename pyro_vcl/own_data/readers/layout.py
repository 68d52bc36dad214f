"""From the rows of a sheet or a text file to tables."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from .columns import Column, Text, blank_column, mask, strings_of, written
from .header import NumberedRow, find_header, is_blank, seems_to_be_data
from .numbers import plain_numbers
from .request import Request
from .table import Table, chunk_rows, name_key, require_width
from .totals import TOTAL


@dataclass(frozen=True)
class Layout:
    """A file's columns.

    Attributes:
        header_row: The number of the row that set them.
        first: The place in the sample of the first row of data.
    """

    path: Path
    names: list[str]
    request: Request
    header_row: int = 0
    first: int = 0
    delimiter: str | None = None

    @classmethod
    def found(
        cls, path: Path, sample: Sequence[NumberedRow], request: Request, delimiter: str | None
    ) -> Self:
        """From the first rows that are not blank."""
        header = find_header(sample, request.expected)
        number, cells = sample[header.place]
        require_width(path, len(cells))
        by_position = [f"column{place + 1}" for place in range(max(len(r) for _, r in sample))]
        names = [written(cell).strip() for cell in cells]
        if request.dialect.header is False and not set(map(name_key, names)) <= set(by_position):
            require_width(path, len(by_position))
            by_position = by_position[: len(sample[0][1])] if delimiter else by_position
            return cls(path, by_position, request, sample[0][0], 0, delimiter)
        if request.dialect.header is None and seems_to_be_data(header, sample, request.expected):
            raise InputError(
                f"{path} seems to have no header: row {number} looks like data. Add --no-header, "
                f"which names the columns column1 to column{len(cells)}, or else --header."
            )
        if delimiter and _has_row_names(len(names), [row for _, row in sample[header.place + 1 :]]):
            warnings.warn(
                f"The rows of {path} have one more cell than its header. The first is taken for "
                "the row's name, as R writes it.",
                stacklevel=1,
            )
            names.insert(0, "")
        return cls(path, names, request, number, header.place + 1, delimiter)

    def tables(self, rows: Iterable[NumberedRow]) -> Iterator[Table]:
        padded = ((number, self._padded(number, cells)) for number, cells in rows)
        while chunk := list(islice(padded, chunk_rows(len(self.names)))):
            numbers, grid = zip(*chunk, strict=True)
            yield self.table(list(map(strings_of, zip(*grid, strict=True))), np.array(numbers))

    def table(self, strings: list[pa.Array], rows: np.ndarray) -> Table:
        """Without its blank rows. Columns of plain numbers are parsed now, which saves memory.

        Any that are already parsed had decimal points.
        """
        if len(blank := _rows_like(strings, [""] * len(strings))):
            kept = np.delete(np.arange(len(rows)), blank)
            strings, rows = [column.take(kept) for column in strings], rows[kept]
        if len(strings) > 1 and self.first and len(again := _rows_like(strings, self.names)):
            raise InputError(
                f"{self.path}, row {rows[again[0]]}: it repeats the header. Delete that row."
            )
        columns, points = list[Column](), set()
        for name, column in zip(self.names, strings, strict=True):
            if self.request.skips(name) and not _may_label_a_total(column):
                columns.append(blank_column(len(rows)))
            elif column.type == pa.float64():
                columns.append(np.array(column.to_numpy(zero_copy_only=False)))
                points.add(name_key(name))
            elif self.request.keeps_text(name) or not (parsed := self._parse(column)):
                columns.append(Text.of(column))
            else:
                columns.append(parsed[0])
                points |= {name_key(name)} if parsed[1] else set()
        return Table(self.path, self.names, columns, rows, self.delimiter, points=frozenset(points))

    @cached_property
    def _parse(self) -> Callable[[pa.Array], tuple[np.ndarray, bool] | None]:
        words = self.request.dialect.missing_words
        spellings = {way(word) for word in words for way in (str, str.upper, str.title)}
        gaps = strings_of([*spellings, *["NaN"] * ("nan" in words)])
        return lambda column: plain_numbers(column, gaps)

    @cached_property
    def _named(self) -> int:
        return max((place for place, name in enumerate(self.names, 1) if name), default=0)

    def _padded(self, number: int, cells: Sequence[str]) -> Sequence[str]:
        if len(cells) == (width := len(self.names)):
            return cells
        # A spreadsheet leaves out empty cells at a row's end; a text file that does is cut.
        if not is_blank(cells[width:]) or (self.delimiter and len(cells) < self._named):
            source = "the header in row" if self.first else "row"
            raise InputError(
                f"{self.path}, row {number}: it has {len(cells)} cells, and {source} "
                f"{self.header_row} has {self._named}. Check its separators, or delete it."
            )
        return [*cells[:width], *[""] * (width - len(cells))]


def _may_label_a_total(column: pa.Array) -> bool:
    """The word often stands in a column of ids, which is otherwise skipped."""
    ends = column[:1].to_pylist() + column[-1:].to_pylist()
    return any(TOTAL.fullmatch(str(cell)) for cell in ends)


def _has_row_names(width: int, rows: Sequence[Sequence[str]]) -> bool:
    is_longer = all(len(row) == width + 1 for row in rows) and any(r[-1].strip() for r in rows)
    return is_longer and len({row[0] for row in rows}) == len(rows)


def _rows_like(strings: Sequence[pa.Array], cells: Sequence[str]) -> np.ndarray:
    """The places of the rows that are `cells`, apart from spaces."""
    places = None
    for column, cell in zip(strings, strings_of(cells), strict=True):
        column = column if places is None else column.take(places)
        if column.type == pa.float64():
            found = np.flatnonzero(mask(column.is_null()) & (cell.as_py() == ""))
        else:
            found = np.flatnonzero(mask(pc.equal(pc.utf8_trim_whitespace(column), cell)))
        if not len(places := found if places is None else places[found]):
            break
    return np.zeros(0, int) if places is None else places
