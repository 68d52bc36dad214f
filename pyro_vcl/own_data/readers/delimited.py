"""CSV and TSV, in the encodings and dialects that people save."""

import codecs
import csv
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from ...errors import InputError
from .table import HEADER_SEARCH_ROWS, NumberedRow, Table, find_header, from_rows, is_blank

DELIMITERS = "\t;|,"  # the first wins a tie, so a single column keeps its decimal commas
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
MAX_LINE_CHARACTERS = 10_000_000


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        for mark, name in MARKS.items():
            if start.startswith(mark):
                return name
        if b"\0" in start:  # UTF-16 with no mark has one in every other byte
            even, odd = start[::2].count(0), start[1::2].count(0)
            if max(even, odd) > len(start) / 4 > 8 * min(even, odd):
                return "utf-16-be" if even > odd else "utf-16-le"
            raise InputError(
                f"{path} is not text. Save it as CSV, TSV, Parquet, xlsx or NPZ, named with "
                "that ending."
            )
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(2**20), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            file.seek(0)
            text = file.read(2**24).decode(errors="replace")
            broken = text.count("\ufffd")
            if len(text) - len(text.encode("ascii", "ignore")) >= max(
                2 * broken, 1
            ):  # mostly valid
                raise InputError(
                    f"{path} mixes UTF-8 with another encoding. Save it as UTF-8."
                ) from None
            return "cp1252"
    return "utf-8"


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, newline="") as file:
        while line := file.readline(MAX_LINE_CHARACTERS):
            if len(line) == MAX_LINE_CHARACTERS:
                raise csv.Error(f"a line is over {MAX_LINE_CHARACTERS:,} characters long")
            yield line.removesuffix("\x1a")  # DOS's end-of-file mark


def _rows(path: Path, encoding: str, delimiter: str, strict: bool) -> Iterator[NumberedRow]:
    reader = csv.reader(
        _lines(path, encoding), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    number = 1
    try:
        for cells in reader:
            if not is_blank(cells):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, row {number}: {error}. Check its quotes.") from None
    except UnicodeError:
        raise InputError(f"{path} is not valid {encoding} text. Save it as UTF-8.") from None


def read_delimited(path: Path, expected: Sequence[str]) -> Iterator[Table]:
    """The delimiter is the one that yields the best header: most expected names, then widest."""
    encoding = _encoding(path)
    headers = dict.fromkeys(DELIMITERS, (0, 0))
    for delimiter in DELIMITERS:
        with suppress(InputError), closing(_rows(path, encoding, delimiter, False)) as rows:  # type: ignore[type-var]
            if sample := list(islice(rows, HEADER_SEARCH_ROWS)):
                matches, width, _ = find_header(sample, expected)
                headers[delimiter] = matches, width
    delimiter = max(headers, key=headers.__getitem__)
    return from_rows(path, _rows(path, encoding, delimiter, True), expected, delimiter)
