"""Text whose quotes are out of the ordinary, a record at a time."""

import csv
import io
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import numpy as np

from ...errors import InputError
from .decoding import MAX_LINE_CHARACTERS, read_line
from .header import NumberedRow, is_blank, is_figure

END_OF_FILE = "\x1a"  # as DOS marks it


@contextmanager
def long_cells() -> Iterator[None]:
    """The csv module's limit is global, so it is put back."""
    limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def has_ordinary_quotes(block: bytes, delimiter: str) -> bool:
    """Whether each quote opens a cell, closes one, or is doubled. Parsers differ on any other."""
    if b'"' not in block:
        return True
    data = np.frombuffer(b"\n" + block + b"\n", np.uint8)
    quotes, edges = np.flatnonzero(data == ord('"')), list(f'{delimiter}\r\n"'.encode())
    neighbours = np.concatenate([data[quotes[::2] - 1], data[quotes[1::2] + 1]])
    return len(quotes) % 2 == 0 and bool(np.isin(neighbours, edges).all())


class Records:
    """The rest of a file, as blocks of lines or as records.

    Attributes:
        number: Of the next line.
        examples: Some ordinary rows, which show what each column holds.
    """

    def __init__(
        self,
        path: Path,
        file: TextIO,
        lines: Sequence[str],
        number: int,
        delimiter: str,
        examples: Sequence[Sequence[str]],
        width: int,
    ) -> None:
        self.path, self.file, self.ahead, self.number = path, file, deque(lines), number
        self.delimiter, self.width, self.has_warned = delimiter, width, False
        self.seen = [{row[at] for row in examples if len(row) == width} for at in range(width)]

    def block(self, size: int) -> str:
        """Whole lines. The caller either moves `number` past them, or gives them to `rows`."""
        text = "".join([*self.ahead, self.file.read(size), read_line(self.file, self.path)])
        self.ahead.clear()
        return text.removesuffix(END_OF_FILE)

    def rows(self, block: str) -> list[NumberedRow]:
        """The records that start in `block`. The last may run on beyond it."""
        self.ahead.extend(io.StringIO(block, newline=""))
        end, rows = self.number + len(self.ahead), list[NumberedRow]()
        with long_cells():
            while self.number < end:
                cells, lines = self._record()
                if not is_blank(cells):
                    rows.append((self.number, cells))
                self.number += lines
        return rows

    def _record(self) -> tuple[list[str], int]:
        taken, cells = list[str](), None

        def lines() -> Iterator[str]:
            while line := self.ahead.popleft() if self.ahead else read_line(self.file, self.path):
                taken.append(line)
                yield line.removesuffix(END_OF_FILE)

        with suppress(csv.Error):
            reader = csv.reader(
                lines(), delimiter=self.delimiter, skipinitialspace=True, strict=True
            )
            cells = next(reader)
        if cells is not None and not (taken[1:] and self._are_rows(taken)):
            return cells, len(taken)
        # The last line of a file that was cut off has an open quote too.
        is_cut = not taken[0].endswith(("\n", "\r")) and taken[0].count('"') % 2
        if len(cells := self._split(taken[0])) != self.width or is_cut:
            raise InputError(
                f"{self.path}, row {self.number}: a quote is not closed where its cell ends. "
                'Check its quotes: one inside a quoted cell is written twice, as "".'
            )
        if not self.has_warned:
            message = f"{self.path}, row {self.number}: a stray quote is read as part of its cell."
            warnings.warn(f"{message} So are any later ones.", stacklevel=1)
            self.has_warned = True
        self.ahead.extendleft(reversed(taken[1:]))
        return cells, 1

    def _split(self, line: str) -> list[str]:
        """A quote that encloses a whole cell is still no part of it."""
        cells = [cell.lstrip(" ") for cell in line.rstrip("\r\n").split(self.delimiter)]
        return [c[1:-1] if c[:1] == c[-1:] == '"' and c.count('"') == 2 else c for c in cells]

    def _are_rows(self, lines: Sequence[str]) -> bool:
        """Whether the lines that a quote joins are whole rows, with the usual kinds of cells."""
        rows = [self._split(line) for line in lines if line.strip()]
        if len(rows) < 2 or any(len(row) != self.width for row in rows):
            return False
        usual = sum(
            all(cell in seen or is_figure(cell) for cell in column)
            for seen, column in zip(self.seen, zip(*rows, strict=True), strict=True)
        )
        return 2 * usual >= max(self.width - 1, 1) or (len(rows) > 4 and self.width > 1)
