"""Columns of free text, or of images' paths. Each cell becomes a vector of unit length."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ...exact.inputs import Input
from ..pretrained.embedder import Encoder
from ..pretrained.hub import file_hash
from ..readers.cells import Cells
from ..readers.columns import Column, Text, as_text
from ..readers.pictures import as_photo, open_picture
from ..readers.table import Table, name_key
from .features import Feature
from .ngrams import hashed

DECODED_SIDE = 512  # enough for an encoder's own resizing, and a large JPEG is read far faster

Lookup = Callable[[np.ndarray], np.ndarray]
"""The vectors of some codes."""


class Contents(NamedTuple):
    """As `Names`, with a text or an image's hash for each key. `encode` does the costly part."""

    codes: np.ndarray
    keys: list[str]
    encode: Callable[[], Lookup]
    files: list[Path]


@dataclass(frozen=True)
class Vectors:
    """A column's vectors, which are looked up for some rows at a time."""

    codes: np.ndarray
    lookup: Lookup

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.lookup(self.codes[rows])

    def take(self, rows: np.ndarray) -> "Vectors":
        return Vectors(self.codes[rows], self.lookup)


@dataclass(frozen=True)
class Embedded(Feature):
    """With no `encoder`, it is text in hashed n-grams. An empty cell is all zeros."""

    width: int = 0
    encoder: Encoder | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "encoder": stored["encoder"] and Encoder(**stored["encoder"])})

    @property
    def is_numeric(self) -> bool:
        return False

    @property
    def is_image(self) -> bool:
        return self.encoder is not None and self.encoder.kind == "image"

    @property
    def flag(self) -> str:
        return "image" if self.is_image else "text"

    def read(self, table: Table, column: Column, cells: Cells) -> Contents:
        text, encoder = as_text(column), self.encoder
        pairs = zip(text.distinct(), cells.is_gap(text.cells), strict=True)
        written = ["" if is_gap else cell.strip() for cell, is_gap in pairs]
        photos = Photos(table, self.name, text, written) if self.is_image else None
        keys = photos.hashes() if photos else [_tidy(cell) for cell in written]

        def encode() -> Lookup:
            if encoder is None:
                return lambda codes: hashed([keys[code] for code in codes], self.width)
            item = photos.open if photos else keys.__getitem__
            return cells.embedder.vectors(encoder, keys, item).__getitem__

        return Contents(text.codes, keys, encode, photos.files() if photos else [])

    def grown(self, values: Any) -> Self:
        return self

    def inputs(self, place: tuple[float, float] | None = None) -> Iterator[Input]:
        key, kind = name_key(self.name), "embedding" if self.encoder else "n-gram"
        return (Input(f"{key}\n{at}", key, kind) for at in range(self.width))  # type: ignore[arg-type]

    def prepared(self, values: Any) -> Any:
        return Vectors(values.codes, values.encode())

    def encode(self, values: np.ndarray, out: np.ndarray) -> None:
        out[:] = values.T


@dataclass(frozen=True)
class Photos:
    """A column's image files. A relative path starts from the table's own folder."""

    table: Table
    name: str
    text: Text
    written: list[str]

    def files(self) -> list[Path]:
        return [self._path(code) for code, cell in enumerate(self.written) if cell]

    def hashes(self) -> list[str]:
        return [self._hash(code) if cell else "" for code, cell in enumerate(self.written)]

    def open(self, code: int) -> Any:
        picture = open_picture(self._path(code), DECODED_SIDE)
        if picture is None:
            raise self._error(code, "is damaged, or is no image")
        return as_photo(picture)

    def _hash(self, code: int) -> str:
        try:
            if not self._path(code).is_file():
                raise self._error(code, "is not a file")
            return file_hash(self._path(code))
        except OSError as error:
            raise self._error(code, f"cannot be read ({error.strerror})") from None

    def _path(self, code: int) -> Path:
        return self.table.path.parent / self.written[code]

    def _error(self, code: int, problem: str) -> Exception:
        row, path = int((self.text.codes == code).argmax()), str(self._path(code))[-200:]
        problem = f"{path!r} {problem}. Correct the path, or empty the cell."
        return self.table.error(row, self.name, problem)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.encode(errors="replace").decode().split()))
