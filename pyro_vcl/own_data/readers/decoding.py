"""From a file's bytes to its text."""

import io
import math
import string
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from ...errors import InputError
from .packing import Source

UNICODE = ["utf_8", "utf_32", "utf_16", "utf_16_le", "utf_16_be"]  # the first that fits is taken
SAMPLE_BYTES = 2**16
MAX_LINE_CHARACTERS = 50_000_000
_BETWEEN_WORDS = (string.punctuation + string.digits + "\xa0").encode("cp1252")
_TO_SPACES = bytes.maketrans(_BETWEEN_WORDS, b" " * len(_BETWEEN_WORDS))


@contextmanager
def open_text(source: Source, code_page: str | None) -> Iterator[TextIO]:
    """As Unicode if the file is valid Unicode, and otherwise in `code_page` or Windows-1252."""
    encoding = _choose_encoding(source, code_page)
    with source.open() as stream:
        try:
            yield io.TextIOWrapper(stream, encoding, newline="")
        except UnicodeError:
            raise InputError(
                f"{source.name} is not valid {encoding} text. Save it as UTF-8, or name its "
                "encoding with --encoding."
            ) from None


def read_lines(file: TextIO, path: Path, characters: int = 0) -> str:
    """That many characters and the rest of their line, without marks of a file's start and end."""
    text, line = file.read(characters), file.readline(MAX_LINE_CHARACTERS)
    if len(line) == MAX_LINE_CHARACTERS:
        raise InputError(
            f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters, which is the "
            "limit. Shorten its cells, or check that it is a table."
        )
    return (text + line).removeprefix("\ufeff").removesuffix("\x1a")


def _choose_encoding(source: Source, code_page: str | None) -> str:
    sample = _read_sample(source)
    if code_page and sample.isascii() and "a".encode(code_page) == b"a":
        return code_page  # ISO-2022 writes every character with ASCII bytes
    # A table is not prose, so the library's scores mean nothing, and no cell declares an encoding.
    readings = from_bytes(
        sample, cp_isolation=UNICODE, threshold=math.inf, preemptive_behaviour=False
    )
    # Any table has some ASCII, if only its separators, and no null.
    fitting = [r.encoding for r in readings if "\0" < min(str(r)[:1000], default=" ") <= "~"]
    if fitting:
        return min(fitting, key=UNICODE.index)
    if b"\0" in sample:
        raise InputError(
            f"{source.name} is not text: it holds null bytes. Save it as CSV, TSV, JSON Lines, "
            "Parquet, xlsx or NPZ."
        )
    if not code_page:
        _require_western(source)
        words = [word for word in sample.decode("cp1252", "replace").split() if not word.isascii()]
        warnings.warn(
            f"{source.name} is not UTF-8, so it is read as Windows-1252, which gives "
            f"{' '.join(words[:3])!r:.100}. To confirm that, give --encoding cp1252. If it is "
            "wrong, start again with another, such as cp1250, cp1251 or shift_jis.",
            stacklevel=1,
        )
    return code_page or "cp1252"


def _require_western(source: Source) -> None:
    """Refuse a file that has a word of another script, or a Western character in UTF-8.

    Such a word has no ASCII letter, and at least two different bytes, unlike à or €€.
    """
    with source.open() as stream:
        while block := stream.read(SAMPLE_BYTES) + stream.readline(SAMPLE_BYTES):
            words = set(block.translate(_TO_SPACES).split())
            if foreign := [word for word in words if min(word) > 127 and len(set(word)) > 1]:
                raise InputError(
                    f"{source.name} is neither UTF-8 nor Western European text: as Windows-1252 it "
                    f"has the word {min(foreign).decode('cp1252', 'replace')!r:.40}. Save it as "
                    "UTF-8, or give --encoding a name such as cp1251, gbk, shift_jis or cp1252."
                )
            if not block.decode("utf-8", "ignore").encode("cp1252", "ignore").isascii():
                raise InputError(
                    f"{source.name} is not UTF-8, though parts of it seem to be. Save all of it as "
                    "UTF-8, or give --encoding a name such as cp1251, gbk, shift_jis or cp1252."
                )


def _read_sample(source: Source) -> bytes:
    """The first block that is not plain ASCII, if there is one, to the end of a character."""
    with source.open() as stream:
        first = block = stream.read(SAMPLE_BYTES)
        while block and block.isascii():
            block = stream.read(SAMPLE_BYTES)
        sample = bytearray(block or first)
        while not sample[-2:].isascii() and (more := stream.read(4)):
            sample += more
    return bytes(sample)
