"""A column is an array of numbers, or `Text`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

TYPED = "\U0010fffd"
"""Follows a cell that was stored as a number, so that its point is surely a decimal point."""
# Arrow holds only valid UTF-8, so the stray bytes of a file's name travel as private characters.
_TO_ARROW = {code: code - 0xD800 + 0x10F000 for code in range(0xD800, 0xE000)}
_FROM_ARROW = {private: code for code, private in _TO_ARROW.items()} | {ord(TYPED): None}


@dataclass(frozen=True)
class Text:
    """Text as it was written. Each distinct cell is stored, and later parsed, once.

    Attributes:
        codes: Each row's place in `cells`.
        cells: In order of first appearance. A missing cell is empty.
    """

    codes: np.ndarray
    cells: pa.Array

    @classmethod
    def of(cls, strings: pa.Array) -> Self:
        encoded = strings.cast(pa.string()).fill_null("").dictionary_encode()
        return cls(encoded.indices.to_numpy(), encoded.dictionary)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray | slice) -> "Text":
        codes, used = pd.factorize(self.codes[rows])
        return Text(codes.astype(np.int32), self.cells.take(used))

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.cells.nbytes

    @property
    def counts(self) -> np.ndarray:
        """How many rows have each of `cells`."""
        return np.bincount(self.codes, minlength=len(self.cells))

    def first(self, is_wanted: np.ndarray) -> tuple[int, str]:
        """The first row that has one of the wanted `cells`, and that cell."""
        index = int(is_wanted[self.codes].argmax())
        return index, self.cell(index)

    def cell(self, index: int) -> str:
        return written(self.cells[self.codes[index]].as_py())

    def distinct(self) -> list[str]:
        return [written(cell) for cell in self.cells.to_pylist()]

    def tolist(self) -> list[str]:
        return np.array(self.distinct(), object)[self.codes].tolist()


Column = np.ndarray | Text


def written(cell: str) -> str:
    return cell if cell.isascii() else cell.translate(_FROM_ARROW)


def spelled(value: Any) -> str:
    """A cell that a file or a DataFrame holds as a Python value."""
    if isinstance(value, float):
        return "" if value != value else f"{float(value)!r}{TYPED}"
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def strings_of(cells: Sequence[str]) -> pa.Array:
    try:
        return pa.array(cells, pa.string())
    except UnicodeEncodeError:
        return pa.array([cell.translate(_TO_ARROW) for cell in cells], pa.string())


def text_of(values: Sequence[Any]) -> Text:
    return Text.of(strings_of([spelled(value) for value in values]))


def blank_column(rows: int) -> np.ndarray:
    return np.broadcast_to(np.nan, rows)


def as_text(column: Column) -> Text:
    if isinstance(column, Text):
        return column
    codes, values = pd.factorize(column, use_na_sentinel=False)
    cells = values.astype(str)
    if values.dtype.kind == "f":
        cells = np.where(values != values, "", np.char.add(cells, TYPED))
    return Text(codes.astype(np.int32), strings_of(cells.tolist()))


def concatenated(pieces: Sequence[Column]) -> Column:
    if len(pieces) == 1:
        return pieces[0]
    if not any(isinstance(piece, Text) for piece in pieces):
        return np.concatenate(pieces)  # type: ignore[arg-type]
    texts = [as_text(piece) for piece in pieces]
    merged = Text.of(pa.concat_arrays([text.cells for text in texts]))
    places = np.split(merged.codes, np.cumsum([len(text.cells) for text in texts]))
    codes = [place[text.codes] for place, text in zip(places, texts, strict=False)]
    return Text(np.concatenate(codes), merged.cells)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Which cells are `pattern` as a whole."""
    return mask(pc.match_substring_regex(cells, f"^(?:{pattern})$"))


def mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def bytes_of(strings: pa.Array) -> bytes:
    """Every cell, end to end."""
    _, offsets, data = strings.buffers()
    ends = np.frombuffer(offsets, np.int32)[[strings.offset, strings.offset + len(strings)]]
    return data[int(ends[0]) : int(ends[1])].to_pybytes() if data else b""
