"""Excel workbooks."""

import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from ...errors import InputError, listing
from .columns import cell_text
from .layout import HEADER_SEARCH_ROWS, Layout, find_header, is_blank
from .packing import Source
from .request import Request
from .table import Table, name_key

# A cell that has a formula and no value. An empty result is marked as a string.
_UNCALCULATED = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


def read_xlsx(source: Source, request: Request) -> Iterator[Table]:
    """The one visible sheet that has the expected columns, with formulas' last values."""
    with source.reporting_damage("xlsx", TypeError, AttributeError), source.file.open("rb") as file:
        source.archive_size()  # refuses one that is too large
        sheets = []
        for sheet in _workbook(source, file).worksheets:
            sheet.reset_dimensions()  # some programs record a wrong size
            texts = enumerate(([cell_text(value) for value in row] for row in sheet.values), 1)
            rows = (row for row in texts if not is_blank(row[1]))
            top = list(islice(rows, HEADER_SEARCH_ROWS)) if sheet.sheet_state == "visible" else []
            if top:
                sheets.append((find_header(top, request.expected), sheet, top, rows))
        if not sheets:
            return
        header, sheet, top, rows = max(sheets, key=lambda found: found[0].matches)
        rivals = [each.title for other, each, *_ in sheets if other[:2] >= header[:2]]
        if len(rivals) > 1 and (header.matches or request.dialect.header is False):
            raise InputError(
                f"{source.name} has the columns in several sheets: {listing(rivals)}. Hide all but "
                "one, or give each as a file of its own."
            )
        layout = Layout.from_sample(source.name, top, request, None)
        _check_formulas(sheet, layout)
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


def _check_formulas(sheet: Any, layout: Layout) -> None:
    """openpyxl gives a formula with no saved value as empty, so only the sheet's XML shows it."""
    from openpyxl.utils import get_column_letter

    request, used = layout.request, set()
    expected = set(map(name_key, request.expected))
    for place, key in enumerate(map(name_key, layout.names), 1):
        if key in expected or (key and request.is_batch and key not in request.skipped_keys):
            used.add(get_column_letter(place))
    with sheet._get_source() as xml:  # noqa: SLF001
        block = b""
        while more := xml.read(2**20):
            block = block[-10_000:] + more  # a cell may straddle two blocks
            for column, row in _UNCALCULATED.findall(block):
                if column.decode() in used and int(row) > layout.header_row:
                    raise InputError(
                        f"{layout.path}, cell {(column + row).decode()}: its formula has no saved "
                        "value. Open the file in a spreadsheet and save it, or delete the formula."
                    )
