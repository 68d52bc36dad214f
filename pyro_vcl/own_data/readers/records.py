"""Parsing text a record at a time, for cells that span lines and for stray quotes."""

import csv
import io
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from ...errors import InputError
from .decoding import END_OF_FILE, MAX_LINE_CHARACTERS, read_line
from .header import NumberedRow, is_blank, looks_numeric
from .layout import Layout


@contextmanager
def allowing_long_cells() -> Iterator[None]:
    """The csv module's limit is global, so it is put back afterwards."""
    limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


class Records:
    """The lines below a header.

    `head` holds the lines that were already read from `file`, and `first_rows` the data in them.
    """

    def __init__(
        self, file: TextIO, head: list[str], first_rows: Sequence[NumberedRow], layout: Layout
    ) -> None:
        self.file, self.path = file, layout.path
        self.delimiter, self.width = str(layout.delimiter), len(layout.names)
        self.line_number = first_rows[0][0] if first_rows else len(head) + 1  # of the next line
        self.pending = deque(head[self.line_number - 1 :])
        whole_rows = [cells for _, cells in first_rows if len(cells) == self.width]
        self.known_values = [{row[at] for row in whole_rows} for at in range(self.width)]
        self.has_warned = False

    def read_block(self, size: int) -> str:
        """Whole lines. The caller either adds them to `line_number`, or gives them to `parse`."""
        text = "".join([*self.pending, self.file.read(size), read_line(self.file, self.path)])
        self.pending.clear()
        return text.removesuffix(END_OF_FILE)

    def parse(self, block: str) -> list[NumberedRow]:
        """The records that start in `block`. The last may run on beyond it."""
        self.pending.extend(io.StringIO(block, newline=""))
        end, rows = self.line_number + len(self.pending), list[NumberedRow]()
        with allowing_long_cells():
            while self.line_number < end:
                cells, lines = self._next_record()
                if cells is None or (len(lines) > 1 and self._are_whole_rows(lines)):
                    self.pending.extendleft(reversed(lines[1:]))
                    cells, lines = self._split_with_stray_quote(lines[0]), lines[:1]
                if not is_blank(cells):
                    rows.append((self.line_number, cells))
                self.line_number += len(lines)
        return rows

    def _next_line(self) -> str:
        return self.pending.popleft() if self.pending else read_line(self.file, self.path)

    def _next_record(self) -> tuple[list[str] | None, list[str]]:
        """Its cells, or `None` if it is not valid CSV, and the lines that it took."""
        taken = []

        def lines() -> Iterator[str]:
            while line := self._next_line():
                taken.append(line)
                yield line

        reader = csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            return next(reader), taken
        return None, taken

    def _split_with_stray_quote(self, line: str) -> list[str]:
        cells, where = self._split(line), f"{self.path}, row {self.line_number}"
        # The last line of a file that was cut off has an open quote too.
        is_cut = not line.endswith(("\n", "\r")) and line.count('"') % 2 == 1
        if len(cells) != self.width or is_cut:
            raise InputError(
                f"{where}: a quote is not closed where its cell ends. Check its quotes: one inside "
                'a quoted cell is written twice, as "".'
            )
        if not self.has_warned:
            message = f"{where}: a stray quote is read as part of its cell. So are any later ones."
            warnings.warn(message, stacklevel=1)
            self.has_warned = True
        return cells

    def _split(self, line: str) -> list[str]:
        """Split at every delimiter. Only quotes that enclose a whole cell are removed."""
        cells = [cell.lstrip(" ") for cell in line.rstrip("\r\n").split(self.delimiter)]
        return [c[1:-1] if c[:1] == c[-1:] == '"' and c.count('"') == 2 else c for c in cells]

    def _are_whole_rows(self, lines: Sequence[str]) -> bool:
        """Whether the lines that two quotes would join each have a row's usual cells."""
        rows = [self._split(line) for line in lines if line.strip()]
        if len(rows) < 2 or any(len(row) != self.width for row in rows):
            return False
        usual_columns = sum(
            all(cell in known or looks_numeric(cell) for cell in column)
            for known, column in zip(self.known_values, zip(*rows, strict=True), strict=True)
        )
        return 2 * usual_columns >= max(self.width - 1, 1) or (len(rows) > 4 and self.width > 1)
