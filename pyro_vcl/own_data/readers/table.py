"""Rows as a reader delivers them, whatever the file's format, and the limits on their size."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from ...errors import InputError, listing, suggestion
from .columns import Column, concatenated

MAX_COLUMNS = 20_000
MAX_CLASSES = 1_000
MAX_BATCH_CELLS = 100_000_000
MAX_BATCH_BYTES = 1_000_000_000
MAX_UNPACKED_BYTES = 4_000_000_000
MAX_IMAGE_PIXELS = 80_000_000
CHUNK_CELLS = 500_000
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 1024, 20_000
FRAME = Path("the DataFrame")  # what messages call a table that has no file


@lru_cache(2 * MAX_COLUMNS)
def name_key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return " ".join(
        unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").casefold().split()
    )


def chunk_rows(columns: int) -> int:
    return min(max(CHUNK_CELLS // max(columns, 1), MIN_CHUNK_ROWS), MAX_CHUNK_ROWS)


@dataclass(frozen=True)
class Table:
    """Some rows of a file.

    Attributes:
        rows: Each row's number, as an editor or a spreadsheet shows it.
        delimiter: A text file's separator. It hints at the decimal mark.
        with_points: The keys of the columns that were parsed from text with decimal points.
        pixel_row: If the numeric columns are one image, how many of them make a row of it.
        has_images: Whether the rows are the files of a folder.
        is_ordered: Whether the columns' order counts, as it does in scikit-learn.
    """

    path: Path
    names: list[str]
    columns: list[Column]
    rows: np.ndarray
    delimiter: str | None = None
    with_points: frozenset[str] = frozenset()
    pixel_row: int = 0
    has_images: bool = False
    is_ordered: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def require(self, wanted: Sequence[str], remedy: str = "") -> None:
        keys = set(map(name_key, self.names))
        if missing := [name for name in wanted if name_key(name) not in keys]:
            hint = suggestion(missing[0], self.names, otherwise="Its columns are")
            raise InputError(f"{self.path} has no column {listing(missing)}. {hint}{remedy}")

    def select(self, wanted: Sequence[str]) -> list[Column]:
        self.require(wanted)
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            places.setdefault(name_key(name), []).append(place)
        found = [places[name_key(name)] for name in wanted]
        if twice := [name for name, at in zip(wanted, found, strict=True) if len(at) > 1]:
            raise InputError(f"{self.path} has several columns named {twice[0]!r}. Rename them.")
        return [self.columns[at[0]] for at in found]

    def at(self, index: int, column: str) -> str:
        """Where a cell is, for a message."""
        return f"{self.path}, row {self.rows[index]}, column {column!r}"

    def error(self, index: int, column: str, problem: str) -> InputError:
        return InputError(f"{self.at(index, column)}: {problem}")

    def take(self, rows: np.ndarray | slice) -> "Table":
        return replace(self, columns=[c[rows] for c in self.columns], rows=self.rows[rows])

    def without(self, unwanted: Iterable[str]) -> "Table":
        keys = set(map(name_key, unwanted))
        kept = [at for at, name in enumerate(self.names) if name_key(name) not in keys]
        names, columns = [self.names[at] for at in kept], [self.columns[at] for at in kept]
        return replace(self, names=names, columns=columns)

    def split(self) -> Iterator["Table"]:
        """The same rows, in chunks of a bounded size."""
        size = chunk_rows(len(self.names))
        if len(self) <= size:
            yield self
        else:
            yield from (self.take(slice(at, at + size)) for at in range(0, len(self), size))


def require_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{path} has {columns:,} columns, above the limit of {MAX_COLUMNS:,}. Keep fewer."
        )


def require_batch(path: Path, cells: int = 0, size: int = 0) -> None:
    if cells > MAX_BATCH_CELLS:
        raise InputError(
            f"{path} has more than {MAX_BATCH_CELLS:,} cells, the limit for one batch. "
            "Split it, and learn the parts in turn."
        )
    if size > MAX_BATCH_BYTES:
        raise InputError(
            f"{path} takes more than {MAX_BATCH_BYTES / 1e9:g} GB of memory, the limit for one "
            "batch. Split it and learn the parts in turn, or list its long text in --ignore."
        )


def require_unpacked(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to {size / 1e9:,.1f} GB, above the limit of "
            f"{MAX_UNPACKED_BYTES / 1e9:g} GB. Split it."
        )


def joined(chunks: Iterable[Table]) -> Table:
    """All the chunks as one table, which must be within the limits on a batch."""
    parts, cells, size = [], 0, 0
    for chunk in chunks:
        cells += len(chunk) * len(chunk.names)
        size += chunk.rows.nbytes + sum(column.nbytes for column in chunk.columns)
        require_batch(chunk.path, cells, size)
        parts.append(replace(chunk, columns=chunk.columns[::-1]))
    # Each column's pieces are let go as it is joined, so the table is never held twice.
    columns = [concatenated([part.columns.pop() for part in parts]) for _ in parts[0].names]
    rows = np.concatenate([part.rows for part in parts])
    with_points = frozenset(key for part in parts for key in part.with_points)
    return replace(parts[0], columns=columns, rows=rows, with_points=with_points)
