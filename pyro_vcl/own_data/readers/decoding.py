"""From a file's bytes to its text."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from ...errors import InputError
from .packing import Source

WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
MAX_LINE_CHARACTERS = 50_000_000
BLOCK_BYTES, MAX_SEARCHED_BLOCKS = 2**20, 256
END_OF_FILE = "\x1a"  # as DOS marks it
_JAPANESE_ESCAPE = b"\x1b$B"  # ISO-2022-JP has only ASCII bytes, so only this gives it away
# How UTF-8, another alphabet and ISO-2022-JP look when they are read as Windows-1252.
_NOT_WESTERN = re.compile(r"[ÂÃ][\xa0-\xbf]|â€|ï»¿|\ufffd|[À-ÿ]{4}|\b[À-ÿ]{3}\b|\x1b\$B")
_DOUBTFUL = re.compile(
    r"[ÀÃÅÆÈÊÌÏÐÑÒÕØÙÛÞŠŒŽŸàãåæèêìïðñòõøùûþšœ]"  # these are other letters in other code pages
    r"|[£¥³¹¿ˆ™‡‚][^\W\d]"  # a symbol inside a word
    r"|(?<![A-Za-z])[^\x00-\xa0]{2}"  # a word of another alphabet
)


@contextmanager
def open_text(source: Source, encoding: str | None) -> Iterator[TextIO]:
    """Open as Unicode if the file is valid Unicode, and otherwise in `encoding` or Windows-1252."""
    encoding = _choose_encoding(source, encoding)
    with source.open() as stream:
        try:
            yield io.TextIOWrapper(stream, encoding, newline="")
        except UnicodeError:
            raise InputError(
                f"{source.name} is not valid {encoding} text. Save it as UTF-8, or name its "
                "encoding with --encoding."
            ) from None


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARACTERS):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters, which is the "
                "limit. Shorten its cells, or check that it is a table."
            )
        yield line.removesuffix(END_OF_FILE)


def _choose_encoding(source: Source, given: str | None) -> str:
    sample = _first_block_beyond_ascii(source)
    if not sample:  # the file is ASCII, even if the model's earlier files were UTF-16
        return given if given and "a".encode(given) == b"a" else "utf-8"
    is_wide = b"\0" in sample[:4096]
    if is_wide:  # blank out surrogate pairs, since the sample may end in the middle of one
        sample = re.sub(rb"[\xd8-\xdf]", b" ", sample[:BLOCK_BYTES])
    # A table is not prose, so no reading is too messy, and no cell declares the encoding.
    found = from_bytes(
        sample,
        cp_isolation=WIDE_ENCODINGS if is_wide else ["utf_8"],
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if found and "\0" not in str(found)[:1000] and _JAPANESE_ESCAPE not in sample:
        return found.encoding if is_wide else "utf-8-sig"
    if is_wide:
        raise InputError(
            f"{source.name} is not text. Save it as CSV, TSV, JSON Lines, Parquet, xlsx or NPZ."
        )
    if not given:
        _require_western(source.name, sample.decode("cp1252", "replace"))
    return given or "cp1252"


def _first_block_beyond_ascii(source: Source) -> bytes:
    """Whole lines, or nothing if the file is all ASCII."""
    with source.open() as stream:
        for _ in range(MAX_SEARCHED_BLOCKS):
            block = stream.read(BLOCK_BYTES) + stream.readline(MAX_LINE_CHARACTERS)
            is_ascii = block.isascii() and _JAPANESE_ESCAPE not in block[:65536]
            if not block or not is_ascii or b"\0" in block[:4096]:
                return block
    return b""


def _require_western(path: Path, text: str) -> None:
    """Nothing in a file names its code page, so the user is shown any word that may be misread."""
    if _NOT_WESTERN.search(text):
        raise InputError(
            f"{path} is neither UTF-8 nor Western European text, or it mixes UTF-8 with another "
            "encoding. Save it as UTF-8, or give --encoding a name such as cp1251 or cp1252."
        )
    doubtful = _DOUBTFUL.search(text)
    if doubtful:
        nearby = text[max(doubtful.start() - 10, 0) : doubtful.end() + 10]
        warnings.warn(
            f"{path} is not UTF-8, so it is read as Windows-1252, which gives {nearby!r}. To "
            "confirm that, give --encoding cp1252. If it is wrong, start again with another, "
            "such as cp1250 for Central European text.",
            stacklevel=1,
        )
