"""Rows as a reader delivers them, whatever the file's format, and the limits on their size."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, listing, suggestion

MAX_COLUMNS = 20_000
MAX_CLASSES = 1_000
MAX_BATCH_CELLS = 100_000_000
MAX_UNPACKED_BYTES = 4_000_000_000
MAX_IMAGE_PIXELS = 80_000_000
CHUNK_CELLS = 500_000
MAX_CHUNK_ROWS = 20_000
HEADER_SEARCH_ROWS = 50

NumberedRow = tuple[int, Sequence[Any]]


def name_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return " ".join(
        unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").casefold().split()
    )


def chunk_rows(columns: int) -> int:
    return min(max(CHUNK_CELLS // max(columns, 1), 1024), MAX_CHUNK_ROWS)


@dataclass(frozen=True)
class Table:
    """Some rows of a file.

    Attributes:
        columns: One for each name: an array of numbers, or of text as it was written.
        rows: Each row's number, as an editor or a spreadsheet shows it.
        delimiter: Of a text file. It hints at the decimal mark.
        pixel_row: If the numeric columns are one image, how many of them make a row of it.
    """

    path: Path
    names: list[str]
    columns: list[np.ndarray]
    rows: np.ndarray
    delimiter: str | None = None
    pixel_row: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def require(self, wanted: Sequence[str], remedy: str = "") -> None:
        keys = set(map(name_key, self.names))
        if missing := [name for name in wanted if name_key(name) not in keys]:
            hint = suggestion(missing[0], self.names, otherwise="Its columns are")
            raise InputError(f"{self.path} has no column {listing(missing)}. {hint}{remedy}")

    def select(self, wanted: Sequence[str]) -> list[np.ndarray]:
        self.require(wanted)
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            places.setdefault(name_key(name), []).append(place)
        found = [places[name_key(name)] for name in wanted]
        if twice := [name for name, at in zip(wanted, found, strict=True) if len(at) > 1]:
            raise InputError(f"{self.path} has several columns named {twice[0]!r}. Rename them.")
        return [self.columns[at[0]] for at in found]

    def error(self, index: int, column: str, problem: str) -> InputError:
        return InputError(f"{self.path}, row {self.rows[index]}, column {column!r}: {problem}")

    def take(self, rows: np.ndarray | slice) -> "Table":
        return replace(self, columns=[c[rows] for c in self.columns], rows=self.rows[rows])


def require_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{path} has {columns:,} columns, above the limit of {MAX_COLUMNS:,}. Keep fewer."
        )


def require_cells(path: Path, cells: int) -> None:
    if cells > MAX_BATCH_CELLS:
        raise InputError(
            f"{path} has more than {MAX_BATCH_CELLS:,} cells, the limit for one batch. "
            "Split it, and learn the parts in turn."
        )


def joined(chunks: Iterable[Table]) -> Table:
    parts, cells = [], 0
    for chunk in chunks:
        cells += len(chunk) * len(chunk.names)
        require_cells(chunk.path, cells)
        parts.append(chunk)
    columns = [_concatenated(pieces) for pieces in zip(*(p.columns for p in parts), strict=True)]
    return replace(parts[0], columns=columns, rows=np.concatenate([p.rows for p in parts]))


def _concatenated(pieces: Sequence[np.ndarray]) -> np.ndarray:
    if len({piece.dtype == object for piece in pieces}) > 1:
        pieces = [as_text(piece) for piece in pieces]
    return np.concatenate(pieces)


def as_text(column: np.ndarray) -> np.ndarray:
    if column.dtype == object:
        return column
    text = column.astype(str).astype(object)
    text[column != column] = ""
    return text


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find_header(sample: Sequence[NumberedRow], expected: Sequence[str]) -> tuple[int, int, int]:
    """The header's matches with `expected`, its width, and its place, below any titles."""
    keys = set(map(name_key, expected))
    scores: list[tuple[int, int]] = []
    for _, cells in sample:
        found, width = keys & set(map(name_key, cells)), sum(bool(cell.strip()) for cell in cells)
        # Below a row as wide, one match beside numbers, or of one letter, is only a value.
        if len(found) == 1 and any(earlier >= width for _, earlier in scores):
            has_number = any(re.fullmatch(r"\s*-?[\d.,]+\s*", cell) for cell in cells)
            found = set() if has_number or len(min(found)) == 1 else found
        scores.append((len(found), width))
    matches, widest = max(scores)
    # One short of the widest is enough: an index column often has no name.
    least = max(widest - 1, min(widest, 2))
    place = next(i for i, (m, width) in enumerate(scores) if m == matches and width >= least)
    return matches, scores[place][1], place


def from_rows(
    path: Path, rows: Iterator[NumberedRow], expected: Sequence[str], delimiter: str | None
) -> Iterator[Table]:
    """Chunks of a sheet of text, from its non-blank rows."""
    sample = list(islice(rows, HEADER_SEARCH_ROWS))
    if not sample:
        return
    *_, place = find_header(sample, expected)
    names = [name.strip() for name in sample[place][1]]
    require_width(path, len(names))
    width, named = len(names), max(i for i, name in enumerate(names) if name) + 1
    body = chain(sample[place + 1 :], rows)
    while pending := list(islice(body, chunk_rows(width))):
        grid = np.full((len(pending), width), "", dtype=object)
        for index, (number, cells) in enumerate(pending):
            # A spreadsheet leaves out empty cells at a row's end; a text file that does is cut.
            if not is_blank(cells[width:]) or (delimiter and len(cells) < named):
                raise InputError(
                    f"{path}, row {number}: it has {len(cells)} cells, and the header in row "
                    f"{sample[place][0]} has {named}. Check its separators, or delete it."
                )
            if cells == sample[place][1] and width > 1:
                raise InputError(f"{path}, row {number}: it repeats the header. Delete that row.")
            grid[index, : len(cells)] = cells[:width]
        yield Table(path, names, list(grid.T), np.array([n for n, _ in pending]), delimiter)
