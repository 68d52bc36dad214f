"""CSV and TSV. Arrow parses each block whose lines are whole rows, and `records` any other."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .columns import bytes_of, matches
from .decoding import open_text, read_line
from .header import HEADER_SEARCH_ROWS, NumberedRow, find_header, is_blank
from .layout import Layout
from .packing import Source
from .records import Records, allowing_long_cells
from .request import Request
from .table import MIN_CHUNK_ROWS, Table, name_key

DELIMITERS = "\t;|,"  # the first wins a tie, so a single column keeps its decimal commas
HEAD_CHARACTERS, BLOCK_CHARACTERS, MAX_BLOCK_CHARACTERS = 2**17, 2**21, 2**25
THREADED_CELLS = 8_000_000  # Arrow's threads take 30 MB, so they wait until a table dwarfs that


def read_delimited(source: Source, request: Request) -> Iterator[Table]:
    with open_text(source, request.dialect.encoding) as file:
        head = _first_lines(file, source.name)
        delimiter, sample = _choose_delimiter(head, request.expected)
        if not sample:
            return
        layout = Layout.from_sample(source.name, sample, request, delimiter)
        records = Records(file, head, sample[layout.data_start :], layout)
        line_length = sum(map(len, head)) // len(head)
        size = min(max(BLOCK_CHARACTERS, MIN_CHUNK_ROWS * line_length), MAX_BLOCK_CHARACTERS)
        yield from _read_blocks(records, layout, size)


def _read_blocks(records: Records, layout: Layout, size: int) -> Iterator[Table]:
    """For speed, Arrow converts each column that has shown decimal points, until that fails."""
    floats, may_convert = frozenset[str](), True
    while block := records.read_block(size):
        threads = records.line_number * len(layout.names) > THREADED_CELLS
        columns = _parse_with_arrow(block, layout, floats, threads)
        if floats and not columns:
            floats, may_convert = frozenset(), False
            columns = _parse_with_arrow(block, layout, floats, threads)
        if not columns:
            yield from layout.tables_from_rows(records.parse(block))
            continue
        rows = np.arange(len(columns[0])) + records.line_number
        records.line_number += len(rows)
        table = layout.table_from_columns(columns, rows)
        if may_convert:
            floats = table.with_points - {""}
        yield table


def _first_lines(file: TextIO, path: Path) -> list[str]:
    """Enough lines to hold the header, or only a few if they are very long."""
    lines, filled, size = list[str](), 0, 0
    while line := read_line(file, path):
        lines.append(line)
        size += len(line)
        if line.strip(f"{DELIMITERS} \r\n"):
            filled += 1
        if filled >= (2 * HEADER_SEARCH_ROWS if size < HEAD_CHARACTERS else 5):
            break
    return lines


def _choose_delimiter(head: list[str], expected: Sequence[str]) -> tuple[str, list[NumberedRow]]:
    """The one whose header has the most expected names and then the most cells, and its rows."""
    samples = {delimiter: _first_rows(head, delimiter) for delimiter in f"{DELIMITERS} "}
    headers = {delimiter: find_header(rows, expected) for delimiter, rows in samples.items()}
    best = max(DELIMITERS, key=lambda d: (headers[d].matches, headers[d].width))
    # Names have spaces too, so a space is the last resort.
    if headers[best].width == 1 and headers[" "].matches > headers[best].matches:
        best = " "
    return best, samples[best]


def _first_rows(head: list[str], delimiter: str) -> list[NumberedRow]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    rows, number = list[NumberedRow](), 1
    with allowing_long_cells(), suppress(csv.Error):
        for cells in reader:
            if not is_blank(cells):
                rows.append((number, cells))
            number = reader.line_num + 1
    return rows[:HEADER_SEARCH_ROWS]


def _parse_with_arrow(
    text: str, layout: Layout, floats: frozenset[str], threads: bool
) -> list[pa.Array]:
    """Each column's cells, or nothing unless every line is a whole row with ordinary quotes."""
    block, delimiter = text.encode(), str(layout.delimiter)
    if delimiter == " " or (b'"' in block and not _has_ordinary_quotes(block, delimiter)):
        return []
    types = {
        str(place): pa.float64() if name_key(name) in floats else pa.string()
        for place, name in enumerate(layout.names)
    }
    try:
        table = pa.csv.read_csv(
            pa.py_buffer(block),
            pa.csv.ReadOptions(
                use_threads=threads, block_size=len(block) + 1, column_names=list(types)
            ),
            pa.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pa.csv.ConvertOptions(column_types=types, null_values=[""], check_utf8=False),
        )
    except pa.ArrowInvalid:
        return []
    columns = [column.chunk(0) for column in table.combine_chunks().columns]
    return [pc.utf8_ltrim(cells, " ") if _has_spaces(cells) else cells for cells in columns]


def _has_spaces(cells: pa.Array) -> bool:
    return cells.type == pa.string() and b" " in bytes_of(cells)


def _has_ordinary_quotes(block: bytes, delimiter: str) -> bool:
    """Whether each quoted cell is closed on its own line, where the cell ends."""
    ends = re.escape(f"{delimiter}\r\n")
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{ends}]*)'
    return bool(matches(pa.array([block]), rf"{cell}(?:[{ends}]{cell})*")[0])
