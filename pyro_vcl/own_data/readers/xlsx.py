"""Excel workbooks."""

import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from ...errors import InputError
from .columns import cell_text
from .header import HEADER_SEARCH_ROWS, find_header, is_blank
from .layout import Layout
from .packing import Source
from .request import Request
from .table import Table

# A cell that has a formula and no value. An empty result is marked as a string.
_UNCALCULATED = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


def read_xlsx(source: Source, request: Request) -> Iterator[Table]:
    """The first visible sheet that has the expected columns, with formulas' last values."""
    with source.reporting_damage("xlsx", TypeError, AttributeError), source.file.open("rb") as file:
        source.archive_size()  # refuses one that is too large
        sheets = []
        for sheet in _workbook(source, file).worksheets:
            sheet.reset_dimensions()  # some programs record a wrong size
            texts = enumerate(([cell_text(value) for value in row] for row in sheet.values), 1)
            rows = (row for row in texts if not is_blank(row[1]))
            top = list(islice(rows, HEADER_SEARCH_ROWS)) if sheet.sheet_state == "visible" else []
            if top:
                sheets.append((find_header(top, request.expected).matches, sheet, top, rows))
        if not sheets:
            return
        matches, sheet, top, rows = max(sheets, key=lambda found: found[0])
        if matches and sum(found[0] == matches for found in sheets) > 1:
            warnings.warn(f"Only the sheet {sheet.title!r} of {source.name} is read.", stacklevel=1)
        _warn_of_uncalculated(source, sheet)
        layout = Layout.from_sample(source.name, top, request, None)
        yield from layout.tables_from_rows(chain(top, rows))


def _workbook(source: Source, file: IO[bytes]) -> Any:
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise InputError(
            f"Reading {source.name} needs pyro-vcl's extra `xlsx`. Install it."
        ) from None
    with warnings.catch_warnings(action="ignore"):  # about styles
        return load_workbook(file, read_only=True, data_only=True, keep_links=False)


def _warn_of_uncalculated(source: Source, sheet: Any) -> None:
    """openpyxl gives such a cell as empty, so only the sheet's XML shows it."""
    with sheet._get_source() as xml:  # noqa: SLF001
        block = b""
        while more := xml.read(2**20):
            block = block[-10_000:] + more  # a cell may straddle two blocks
            if found := _UNCALCULATED.search(block):
                warnings.warn(
                    f"{source.name} has formulas with no saved value, from cell "
                    f"{found[1].decode()}. They count as empty. To calculate them, open the file "
                    "in a spreadsheet and save it.",
                    stacklevel=1,
                )
                return
