"""CSV and TSV. Arrow parses them, and rows are numbered as a spreadsheet shows them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InputError
from .decoding import MAX_LINE_CHARACTERS, open_text, read_lines
from .layout import HEADER_SEARCH_ROWS, Layout, NumberedRow, find_header, is_blank, looks_numeric
from .packing import Source
from .request import Request
from .table import MIN_CHUNK_ROWS, Table

DELIMITERS = "\t;|,"  # the first wins a tie, so a single column keeps its decimal commas
HEAD_LINES = 2 * HEADER_SEARCH_ROWS
BLOCK_CHARACTERS, MAX_BLOCK_CHARACTERS = 2**21, 2**25
LINE = re.compile(r"[^\r\n]*[\r\n]*")  # with any empty ones below it
QUOTED = r'"[^"]*(?:""[^"]*)*"'
STRAY_QUOTE = (
    "a quote is not closed where its cell ends. Remove it, or put the whole cell in quotes and "
    'write each quote inside it twice, as "".'
)


def read_delimited(source: Source, request: Request) -> Iterator[Table]:
    with open_text(source, request.dialect.encoding) as file:
        start = read_lines(file, source.name, BLOCK_CHARACTERS)
        head = "".join(line[0] for line in islice(LINE.finditer(start), HEAD_LINES))
        delimiter, sample = _choose_delimiter(head, request.expected)
        if not sample:
            return
        layout = Layout.from_sample(source.name, sample, request, delimiter)
        size = min(MIN_CHUNK_ROWS * len(head) // len(sample), MAX_BLOCK_CHARACTERS)
        later = iter(lambda: read_lines(file, source.name, max(size, BLOCK_CHARACTERS)), "")
        yield from _read_tables(chain([start], later), layout, sample)


def _choose_delimiter(head: str, expected: Sequence[str]) -> tuple[str, list[NumberedRow]]:
    """The one whose header has the most expected names and then the most cells, and its rows."""

    def try_out(delimiter: str) -> tuple[int, int, str, list[NumberedRow]]:
        sample = _parse_rows(_strip_padding(head, delimiter), delimiter)[:HEADER_SEARCH_ROWS]
        header = find_header(sample, expected)
        return header.matches, header.width, delimiter, sample

    trials = (try_out(each) for each in DELIMITERS if each in head or each == DELIMITERS[0])
    best = max(trials, key=lambda trial: trial[:2])
    if best[1] == 1:  # names have spaces too, so a space is the last resort
        best = max(best, try_out(" "), key=lambda trial: trial[0])
    return best[2:]


def _read_tables(
    blocks: Iterable[str], layout: Layout, sample: Sequence[NumberedRow]
) -> Iterator[Table]:
    delimiter, done, rest = str(layout.delimiter), 0, ""
    for block in blocks:
        text, rest = _split_at_open_quote(rest + block, delimiter)
        if not text and len(rest) > MAX_LINE_CHARACTERS:
            break
        if not text:
            continue
        text = _strip_padding(text, delimiter)
        columns, numbers, others = _parse(text, delimiter, len(layout.names), done)
        count = len(numbers) + len(others)
        has_breaks = '"' in text and max(map(text.count, "\r\n")) > count
        if has_breaks or any(done + row.number > layout.header_row for row in others):
            rows = _parse_rows(text, delimiter, done)
            _refuse_swallowed_rows(rows if has_breaks else [], layout, sample)
            yield from layout.tables_from_rows(rows)
        else:
            first = np.searchsorted(numbers, layout.header_row, "right")
            yield layout.table_from_columns([each[first:] for each in columns], numbers[first:])
        done += count
    if rest:
        raise InputError(f"{layout.path}, row {done + 1}: {STRAY_QUOTE}")


def _parse(
    text: str, delimiter: str, width: int, done: int = 0
) -> tuple[list[pa.Array], np.ndarray, list[Any]]:
    """The columns of the rows that have `width` cells, those rows' numbers, and the other rows."""
    block, names, others = text.encode() or b"\n", list(map(str, range(width))), list[Any]()

    def set_aside(row: Any) -> str:
        others.append(row)
        return "skip"

    table = pa.csv.read_csv(
        pa.py_buffer(block),
        pa.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
        pa.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
    numbers = np.delete(np.arange(len(table) + len(others)), [row.number - 1 for row in others])
    return columns, done + numbers + 1, others


def _parse_rows(text: str, delimiter: str, done: int = 0) -> list[NumberedRow]:
    """Each row that is not blank. Arrow parses rows of one width at a time."""
    [cells], numbers, others = _parse(text, delimiter, 1, done)
    rows: list[NumberedRow] = list(zip(numbers.tolist(), zip(cells.to_pylist()), strict=True))
    width_of = attrgetter("actual_columns")
    for width, group in groupby(sorted(others, key=width_of), width_of):
        texts = {done + row.number: row.text for row in group}
        columns, _, _ = _parse("\n".join(texts.values()), delimiter, width)
        rows += zip(texts, zip(*(each.to_pylist() for each in columns), strict=True), strict=True)
    return sorted(row for row in rows if not is_blank(row[1]))


def _strip_padding(text: str, delimiter: str) -> str:
    """Arrow would take a quote after a space for text, and a run of spaces for many separators."""
    if delimiter == " " or ('"' in text and ' "' in text):
        return re.sub(rf'(?<![^{delimiter}\r\n])(?: +|(?="))({QUOTED})?', r"\1", text)
    return text


def _split_at_open_quote(text: str, delimiter: str) -> tuple[str, str]:
    """The first rows, whose quotes close where their cells end, and the rest. Arrow checks none."""
    if '"' not in text:
        return text, ""
    ends = rf"{delimiter}\r\n"
    cell = rf' *(?:{QUOTED} *|[^" {ends}][^{ends}]*)?'
    whole_rows = rf"^(?:{cell}(?:[{delimiter}]{cell})*(?:[\r\n]|$))*"
    [rest] = pc.replace_substring_regex(pa.array([text]), whole_rows, "").to_pylist()
    return text[: len(text) - len(rest)], rest


def _refuse_swallowed_rows(
    rows: Iterable[NumberedRow], layout: Layout, sample: Sequence[NumberedRow]
) -> None:
    """Two stray quotes make one valid cell of the rows between them, which would be lost.

    Then each line has a row's width, and half of the columns have only numbers or known cells.
    """
    delimiter, width = str(layout.delimiter), len(layout.names)
    known = {(at, cell) for _, cells in sample for at, cell in enumerate(cells)}
    for number, cells in rows:
        lines = [line.split(delimiter) for line in delimiter.join(cells).splitlines() if line]
        if len(lines) < 2 or any(len(line) != width for line in lines):
            continue
        usual_columns = sum(
            all((at, cell.lstrip()) in known or looks_numeric(cell) for cell in column)
            for at, column in enumerate(zip(*lines, strict=True))
        )
        if 2 * usual_columns >= max(width - 1, 1) or (len(lines) > 4 and width > 1):
            raise InputError(f"{layout.path}, row {number}: {STRAY_QUOTE}")
