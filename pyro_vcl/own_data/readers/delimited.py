"""CSV and TSV, in the dialects that people save. Arrow parses every block of ordinary lines."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .columns import bytes_of
from .decoding import open_text, read_line
from .header import HEADER_SEARCH_ROWS, NumberedRow, find_header, is_blank
from .layout import Layout
from .packing import Source
from .quotes import END_OF_FILE, Records, has_ordinary_quotes, long_cells
from .request import Request
from .table import MIN_CHUNK_ROWS, Table, name_key

DELIMITERS = "\t;|,"  # the first wins a tie, so a single column keeps its decimal commas
BLOCK_CHARACTERS, MAX_BLOCK_CHARACTERS = 2**21, 2**25
THREADED_CELLS = 8_000_000  # Arrow's threads take 30 MB, so they wait until a table dwarfs that


def read_delimited(source: Source, request: Request) -> Iterator[Table]:
    with open_text(source, request.dialect.encoding) as file:
        head = _head(file, source.name)
        delimiter, sample = _dialect(head, request.expected)
        if not sample:
            return
        layout = Layout.found(source.name, sample, request, delimiter)
        body = sample[layout.first :]
        number = body[0][0] if body else len(head) + 1
        examples, width = [cells for _, cells in body], len(layout.names)
        records = Records(source.name, file, head[number - 1 :], number, delimiter, examples, width)
        line_length = sum(map(len, head)) // len(head)
        size = min(max(BLOCK_CHARACTERS, MIN_CHUNK_ROWS * line_length), MAX_BLOCK_CHARACTERS)
        decimals: list[int] = []  # columns that have shown decimal points, which Arrow may convert
        is_clean = True
        while block := records.block(size):
            threads = records.number * width > THREADED_CELLS
            parse = partial(_parsed, block.encode(), delimiter, width, threads)
            arrays = parse(decimals)
            if not arrays and decimals:
                arrays, decimals, is_clean = parse([]), [], False
            if arrays:
                rows = np.arange(len(arrays[0])) + records.number
                records.number += len(rows)
                yield (table := layout.table(arrays, rows))
                keys = list(map(name_key, table.names)) if is_clean else []
                decimals = [at for at, k in enumerate(keys) if k in table.points and k]
            else:
                yield from layout.tables(records.rows(block))


def _head(file: TextIO, path: Path) -> list[str]:
    lines, filled, size = list[str](), 0, 0
    while filled < 2 * HEADER_SEARCH_ROWS and (size < BLOCK_CHARACTERS or filled < 5):
        if not (line := read_line(file, path).removesuffix(END_OF_FILE)):
            break
        lines.append(line)
        filled, size = filled + bool(line.strip(f"{DELIMITERS} \r\n")), size + len(line)
    return lines


def _dialect(head: list[str], expected: Sequence[str]) -> tuple[str, list[NumberedRow]]:
    """The delimiter that yields the best header: most expected names, then widest."""
    samples = {delimiter: _sample(head, delimiter) for delimiter in f"{DELIMITERS} "}
    headers = {
        d: find_header(rows, expected)[:2] if rows else (0, 0) for d, rows in samples.items()
    }
    best = max(DELIMITERS, key=headers.__getitem__)
    # Names have spaces too, so a space is the last resort.
    if headers[best][1] == 1 and headers[" "][0] > headers[best][0]:
        best = " "
    return best, samples[best]


def _sample(head: list[str], delimiter: str) -> list[NumberedRow]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    rows, number = list[NumberedRow](), 1
    with long_cells(), suppress(csv.Error):
        for cells in reader:
            if not is_blank(cells):
                rows.append((number, cells))
            number = reader.line_num + 1
    return rows[:HEADER_SEARCH_ROWS]


def _parsed(
    block: bytes, delimiter: str, width: int, threads: bool, decimals: list[int]
) -> list[pa.Array] | None:
    """Each column, if every line is one whole row. Only then are the rows' numbers known."""
    if delimiter == " " or not has_ordinary_quotes(block, delimiter):
        return None
    lines = np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))  # faster than count
    lines += not block.endswith((b"\n", b"\r"))
    if b"\r" in block:
        lines += block.count(b"\r") - block.count(b"\r\n")
    names = [str(place) for place in range(width)]
    types = dict.fromkeys(names, pa.string()) | {names[at]: pa.float64() for at in decimals}
    try:
        table = pa.csv.read_csv(
            pa.py_buffer(block),
            pa.csv.ReadOptions(column_names=names, block_size=len(block) + 1, use_threads=threads),
            pa.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pa.csv.ConvertOptions(column_types=types, null_values=[""], check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != lines:
        return None
    arrays = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
    return [
        pc.utf8_ltrim(c, " ") if c.type == pa.string() and b" " in bytes_of(c) else c
        for c in arrays
    ]
