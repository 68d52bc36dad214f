"""From a file's bytes to its text."""

import codecs
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from ...errors import InputError
from .packing import Source

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
CODE_PAGES = ["cp1250", "cp1251", "koi8_r", "cp1253", "gb18030", "big5", "cp932", "euc_jp", "cp949"]
MAX_LINE_CHARACTERS = 50_000_000
BLOCK_BYTES, SEARCHED_BLOCKS = 2**20, 256
_WORD = re.compile(rb"(?<![A-Za-z\x80-\xff])[A-Za-z]{0,40}[\x80-\xff][A-Za-z\x80-\xff]{0,40}")


@contextmanager
def open_text(source: Source, encoding: str | None) -> Iterator[TextIO]:
    """`encoding` applies unless the file is clearly Unicode. Line ends stay as they are."""
    encoding = _encoding(source, encoding)
    with source.unpacked() as stream:
        try:
            yield io.TextIOWrapper(stream, encoding, newline="")
        except UnicodeError:
            raise InputError(
                f"{source.name} is not valid {encoding} text. Save it as UTF-8, or name its "
                "encoding with --encoding."
            ) from None


def read_line(file: TextIO, path: Path) -> str:
    if len(line := file.readline(MAX_LINE_CHARACTERS)) == MAX_LINE_CHARACTERS:
        raise InputError(
            f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters, which is the limit. "
            "Shorten its cells, or check that it is a table."
        )
    return line


def _encoding(source: Source, given: str | None) -> str:
    with source.unpacked() as stream:
        block = stream.read(BLOCK_BYTES)
        if marked := next((name for mark, name in MARKS.items() if block.startswith(mark)), None):
            return marked
        is_wide = bool(given and len("aa".encode(given)) > 2)
        if b"\0" in block[:4096]:
            return given if given and is_wide else _utf_16(source.name, block[:4096])
        given, decoder = None if is_wide else given, codecs.getincrementaldecoder("utf-8")()
        if b"\x1b$B" in block:
            return "iso2022_jp"
        is_ascii = True
        for _ in range(SEARCHED_BLOCKS):
            try:
                is_ascii &= decoder.decode(block, final=not block).isascii()
            except UnicodeDecodeError:
                return given or _code_page(source.name, block, is_ascii)
            if not block:
                break
            block = stream.read(BLOCK_BYTES)
    return given if given and is_ascii else "utf-8"


def _utf_16(path: Path, start: bytes) -> str:
    """With no mark, it has a zero in every other byte."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 > 8 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    raise InputError(
        f"{path} is not text. Save it as CSV, TSV, JSON Lines, Parquet, xlsx or NPZ, or name its "
        "encoding with --encoding."
    )


def _code_page(path: Path, block: bytes, follows_ascii: bool) -> str:
    """Western European, if the words look so. A guess at any other is only offered."""
    words = list(dict.fromkeys(_WORD.findall(block)))[:1000]
    texts = [word.decode("cp1252", "replace") for word in words]
    is_western = words and 3 * sum(map(_is_garbled, texts)) < len(texts)
    valid = [word for word in words if word.decode(errors="ignore").encode() == word]
    if not follows_ascii or 2 * len(valid) >= len(words):
        raise InputError(
            f"{path} mixes UTF-8 with another encoding. Save it as UTF-8, or name one encoding "
            "with --encoding."
        )
    doubtful = [w for w, t in zip(words, texts, strict=True) if _is_doubtful(w, t)]
    if not is_western or any("\ufffd" in text for text in texts):
        raise InputError(
            f"{path} is neither UTF-8 nor Western European text. Name its encoding with "
            f"--encoding, which the model remembers. {_guess(block, max(words, key=len))}"
        )
    if doubtful:
        warnings.warn(
            f"{path} is not UTF-8, so it is read as cp1252, which gives "
            f"{doubtful[0].decode('cp1252')!r}. If that is wrong, start again with --encoding, "
            "such as cp1250 for Central European text.",
            stacklevel=1,
        )
    return "cp1252"


def _is_garbled(word: str) -> bool:
    """Western words have their accents among plain letters, and no symbols inside them."""
    letters = [letter for letter in word if letter.isalpha()]
    is_all_accents = len(word) > 1 and letters and not any(map(str.isascii, letters))
    has_symbol = re.search(r"[£¥¦¨¯±³¸¹¼½¾†‡ˆ‰‚ƒ¤¢][^\W\d]", word)
    return bool(is_all_accents or has_symbol or re.search(r"[^\0-\x7f]{4}", word))


def _is_doubtful(word: bytes, text: str) -> bool:
    has_letter = any(letter.isalpha() and not letter.isascii() for letter in text)
    differs = text != word.decode("cp1250", "replace")
    return _is_garbled(text) or (has_letter and (differs or len(text) == 1))


def _guess(block: bytes, word: bytes) -> str:
    from charset_normalizer import from_bytes

    lines = b"\n".join([line for line in block.splitlines()[:-1] if not line.isascii()][:200])
    ranked = [match.encoding for match in from_bytes(lines or word, cp_isolation=CODE_PAGES)]
    readings = []
    for name in dict.fromkeys([*ranked, *CODE_PAGES]):
        with suppress(UnicodeError):
            readings.append(f"{word.decode(name)[:12]!r} in {name}")
    return f"One word reads {', '.join(readings[:5])}."
