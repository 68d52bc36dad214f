"""Columns of free text, or of images' paths. Each cell becomes a vector of unit length."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from ...exact.inputs import Input
from ..pretrained.embedder import Encoder
from ..pretrained.hub import file_hash
from ..readers.cells import Cells
from ..readers.columns import Column, Text, as_text
from ..readers.pictures import as_photo, open_picture
from ..readers.table import Table, name_key
from .features import Feature

DECODED_SIDE = 512  # enough for an encoder's own resizing, and a large JPEG is read far faster

Lookup = Callable[[np.ndarray], np.ndarray]
"""The vectors of some codes."""
MAX_CHARACTERS = 20_000
NGRAMS: list[dict[str, Any]] = [
    {"analyzer": "word", "ngram_range": (1, 2), "token_pattern": r"\w+"},
    {"analyzer": "char_wb", "ngram_range": (3, 5)},
]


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
        keys, paths = [_tidy(cell) for cell in written], {}
        item: Callable[[int], Any] = keys.__getitem__
        if self.is_image:  # a relative path starts from the table's own folder
            paths = {code: table.path.parent / cell for code, cell in enumerate(written) if cell}
            keys, item = _photos(table, self.name, text, paths)

        def encode() -> Lookup:
            if encoder is None:
                return lambda codes: hashed([keys[code] for code in codes], self.width)
            return cells.embedder.vectors(encoder, keys, item).__getitem__

        return Contents(text.codes, keys, encode, list(paths.values()))

    def grown(self, values: Any) -> Self:
        return self

    def inputs(self, place: tuple[float, float] | None = None) -> Iterator[Input]:
        key, kind = name_key(self.name), "embedding" if self.encoder else "n-gram"
        return (Input(f"{key}\n{at}", key, kind) for at in range(self.width))  # type: ignore[arg-type]

    def prepared(self, values: Any) -> Any:
        return Vectors(values.codes, values.encode())

    def encode(self, values: np.ndarray, out: np.ndarray) -> None:
        out[:] = values.T


def _photos(
    table: Table, name: str, text: Text, paths: dict[int, Path]
) -> tuple[list[str], Callable[[int], Any]]:
    """The hash of each code's file, and a function that opens it."""

    def refuse(code: int, problem: str) -> NoReturn:
        problem = f"{str(paths[code])[-200:]!r} {problem}. Correct the path, or empty the cell."
        raise table.error(int((text.codes == code).argmax()), name, problem) from None

    def opened(code: int) -> Any:
        picture = open_picture(paths[code], DECODED_SIDE)
        return as_photo(picture) if picture else refuse(code, "is damaged, or is no image")

    hashes = [""] * len(text.cells)
    for code, path in paths.items():
        try:
            hashes[code] = file_hash(path) if path.is_file() else refuse(code, "is not a file")
        except OSError as error:
            refuse(code, f"cannot be read ({error.strerror})")
    return hashes, opened


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.encode(errors="replace").decode().split()))


def hashed(texts: Sequence[str], width: int, signed: bool = True) -> np.ndarray:
    """Word and character n-grams, which need no vocabulary. With signs, collisions cancel."""
    from sklearn.feature_extraction.text import HashingVectorizer  # slow to import
    from sklearn.preprocessing import normalize

    texts, parts = [text[:MAX_CHARACTERS] for text in texts], []
    for kind in NGRAMS:
        counts = HashingVectorizer(n_features=width, norm=None, alternate_sign=signed, **kind)
        counts = counts.transform(texts)
        counts.data = np.sign(counts.data) * np.log1p(np.abs(counts.data))
        parts.append(normalize(counts))
    return normalize(sum(parts)).toarray()
