"""CSV and TSV.

Arrow parses each block in which every line is a whole row. It cannot check quotes or number the
lines of any other block, so the csv module parses those.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InputError
from .columns import matches
from .decoding import END_OF_FILE, MAX_LINE_CHARACTERS, lines_of, open_text
from .header import HEADER_SEARCH_ROWS, NumberedRow, find_header, is_blank, looks_numeric
from .layout import Layout
from .packing import Source
from .request import Request
from .table import MIN_CHUNK_ROWS, Table, name_key

DELIMITERS = "\t;|,"  # the first wins a tie, so a single column keeps its decimal commas
HEAD_CHARACTERS, MIN_HEAD_LINES = 2**17, 5  # in which the header is looked for
BLOCK_CHARACTERS, MAX_BLOCK_CHARACTERS = 2**21, 2**25
STRAY_QUOTE = (
    "a quote is not closed where its cell ends. Remove it, or put the whole cell in quotes and "
    'write each quote inside it twice, as "".'
)

Known = set[tuple[int, str]]
"""Each cell of the first rows, with its column's place."""


def read_delimited(source: Source, request: Request) -> Iterator[Table]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    with open_text(source, request.dialect.encoding) as file:
        lines = lines_of(file, source.name)
        start = file.read(HEAD_CHARACTERS) + "".join(islice(lines, MIN_HEAD_LINES))
        head = list(io.StringIO(start.removesuffix(END_OF_FILE), newline=""))
        delimiter, sample = _choose_delimiter(head, request.expected)
        if not sample:
            return
        layout = Layout.from_sample(source.name, sample, request, delimiter)
        first_rows = sample[layout.data_start :]
        known_values = {(at, cell) for _, cells in first_rows for at, cell in enumerate(cells)}
        number = first_rows[0][0] if first_rows else len(head) + 1  # of the next line to parse
        unparsed, line_length = "".join(head[number - 1 :]), len(start) // len(head)
        size = min(max(BLOCK_CHARACTERS, MIN_CHUNK_ROWS * line_length), MAX_BLOCK_CHARACTERS)

        # For speed, Arrow converts each column that has shown decimal points, until that fails.
        floats, may_convert = frozenset[str](), True
        while block := (unparsed + file.read(size) + next(lines, "")).removesuffix(END_OF_FILE):
            unparsed, columns = "", _parse_with_arrow(block, layout, floats)
            if floats and not columns:
                floats, may_convert = frozenset(), False
                columns = _parse_with_arrow(block, layout, floats)
            if not columns:
                rows, line_count = _parse_with_csv(block, lines, number, layout, known_values)
                number += line_count
                yield from layout.tables_from_rows(rows)
                continue
            table = layout.table_from_columns(columns, number + np.arange(len(columns[0])))
            number += len(columns[0])
            if may_convert:
                floats = table.with_points - {""}
            yield table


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
    with suppress(csv.Error, StopIteration):
        while len(rows) < HEADER_SEARCH_ROWS:
            cells = next(reader)
            if not is_blank(cells):
                rows.append((number, cells))
            number = reader.line_num + 1
    return rows


def _parse_with_arrow(text: str, layout: Layout, floats: frozenset[str]) -> list[pa.Array]:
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
            pa.csv.ReadOptions(block_size=len(block) + 1, column_names=list(types)),
            pa.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pa.csv.ConvertOptions(column_types=types, null_values=[""], check_utf8=False),
        )
    except pa.ArrowInvalid:
        return []
    columns = [column.chunk(0) for column in table.combine_chunks().columns]
    if b" " not in block:
        return columns
    return [pc.ascii_ltrim(c, " ") if c.type == pa.string() else c for c in columns]


def _has_ordinary_quotes(block: bytes, delimiter: str) -> bool:
    """Whether each quoted cell is closed on its own line, where the cell ends."""
    ends = re.escape(f"{delimiter}\r\n")
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{ends}]*)'
    return bool(matches(pa.array([block]), rf"{cell}(?:[{ends}]{cell})*")[0])


def _parse_with_csv(
    block: str, later_lines: Iterator[str], first_number: int, layout: Layout, known: Known
) -> tuple[list[NumberedRow], int]:
    """The rows that start in `block`, and how many lines they take. The last may run beyond it."""
    lines, delimiter = list(io.StringIO(block, newline="")), str(layout.delimiter)
    reader = csv.reader(
        chain(lines, later_lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = list[NumberedRow]()
    while reader.line_num < len(lines):
        number = first_number + reader.line_num
        try:
            cells = next(reader)
        except csv.Error:
            raise InputError(f"{layout.path}, row {number}: {STRAY_QUOTE}") from None
        last_number = first_number + reader.line_num - 1
        if last_number > number and _joins_whole_rows(cells, layout, known):
            raise InputError(f"{layout.path}, rows {number} to {last_number}: {STRAY_QUOTE}")
        if not is_blank(cells):
            rows.append((number, cells))
    return rows, reader.line_num


def _joins_whole_rows(cells: list[str], layout: Layout, known: Known) -> bool:
    """Two stray quotes make one valid cell of the rows between them, which would be lost.

    Then each line has a row's width, and half of the columns have only numbers or `known` cells.
    """
    delimiter, width = str(layout.delimiter), len(layout.names)
    rows = [line.split(delimiter) for line in delimiter.join(cells).splitlines() if line.strip()]
    if len(rows) < 2 or any(len(row) != width for row in rows):
        return False
    usual_columns = sum(
        all((at, cell.lstrip()) in known or looks_numeric(cell) for cell in column)
        for at, column in enumerate(zip(*rows, strict=True))
    )
    return 2 * usual_columns >= max(width - 1, 1) or (len(rows) > 4 and width > 1)
