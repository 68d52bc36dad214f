"""A column is an array of numbers, or `Text`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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
# Full-width characters, unbreakable spaces and the minus sign, and their twins in ASCII.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII |= str.maketrans("\xa0\u202f\u2212", "  -")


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

    @cached_property
    def counts(self) -> np.ndarray:
        """How many rows have each of `cells`."""
        return np.bincount(self.codes, minlength=len(self.cells))

    def first(self, is_wanted: np.ndarray) -> tuple[int, str]:
        """The first row that has one of the wanted `cells`, and that cell."""
        index = int(is_wanted[self.codes].argmax())
        return index, self.cell(index)

    def cell(self, index: int) -> str:
        return from_arrow_text(self.cells[self.codes[index]].as_py())

    def distinct(self) -> list[str]:
        return [from_arrow_text(cell) for cell in self.cells.to_pylist()]

    def tolist(self) -> list[str]:
        return np.array(self.distinct(), object)[self.codes].tolist()


Column = np.ndarray | Text


def from_arrow_text(cell: str) -> str:
    """A cell as the user wrote it, without this module's private characters."""
    return cell if cell.isascii() else cell.translate(_FROM_ARROW)


def cell_text(value: Any) -> str:
    """The text of a cell that a file or a DataFrame holds as a Python value."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{float(value)!r}{TYPED}"
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def strings_of(cells: Sequence[str]) -> pa.Array:
    try:
        return pa.array(cells, pa.string())
    except UnicodeEncodeError:
        return pa.array([cell.translate(_TO_ARROW) for cell in cells], pa.string())


def text_of(values: Sequence[Any]) -> Text:
    return Text.of(strings_of([cell_text(value) for value in values]))


def blank_column(rows: int) -> np.ndarray:
    return np.broadcast_to(np.nan, rows)


def as_text(column: Column) -> Text:
    if isinstance(column, Text):
        return column
    codes, values = pd.factorize(column, use_na_sentinel=False)
    cells = values.astype(str)
    if values.dtype.kind == "f":
        cells = np.where(np.isnan(values), "", np.char.add(cells, TYPED))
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


def normalized_cell(cell: str) -> str:
    return (cell if cell.isascii() else cell.translate(_TO_ASCII)).strip()


def normalized(cells: pa.Array) -> pa.Array:
    if matches(cells, "(?s:.*[\xa0\u202f\u2212\uff01-\uff5e].*)").any():
        return strings_of([normalized_cell(cell) for cell in cells.to_pylist()])
    return pc.utf8_trim_whitespace(cells)


def substituted(cells: pa.Array, replacements: Mapping[str, str]) -> pa.Array:
    """With each regular expression replaced in turn."""
    for pattern, replacement in replacements.items():
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Which cells match `pattern` from start to end."""
    return to_mask(pc.match_substring_regex(cells, f"^(?:{pattern})$"))


def to_mask(flags: pa.Array) -> np.ndarray:
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)
