"""Parquet, xlsx and NPZ files."""

import math
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, listing
from .table import (
    HEADER_SEARCH_ROWS,
    MAX_UNPACKED_BYTES,
    Table,
    chunk_rows,
    find_header,
    from_rows,
    is_blank,
    require_width,
)

# Besides these, openpyxl's XML parser raises a SyntaxError, and pyarrow a ValueError or OSError.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError, ValueError, OSError)


def _optional(module: str, extra: str, path: Path) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"Reading {path} needs pyro-vcl's extra `{extra}`. Install it.") from None


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"{path} is not a whole {kind} file ({error}). Save it again.") from None


def _require_unpacked(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to {size / 1e9:,.1f} GB, above the limit of "
            f"{MAX_UNPACKED_BYTES / 1e9:g} GB. Split it."
        )


def _require_small_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        _require_unpacked(path, sum(member.file_size for member in archive.infolist()))


class Typed(str):
    """A cell that the file stored as a number, so that its point is surely a decimal point."""


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return Typed(repr(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def text_column(values: Sequence[Any]) -> np.ndarray:
    column = np.empty(len(values), dtype=object)
    column[:] = [_cell(value) for value in values]
    return column


def read_parquet(path: Path, expected: Sequence[str]) -> Iterator[Table]:
    parquet = _optional("pyarrow.parquet", "parquet", path)
    types = import_module("pyarrow.types")
    with _reading(path, "Parquet"), parquet.ParquetFile(path) as file:
        # pandas stores an unnamed index as a column.
        names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
        require_width(path, len(names))
        for group in range(file.num_row_groups):
            _require_unpacked(path, file.metadata.row_group(group).total_byte_size)
        done = 0
        for batch in file.iter_batches(chunk_rows(len(names)), columns=names):
            columns = [
                column.to_numpy(zero_copy_only=False)
                if types.is_floating(column.type)
                or (types.is_integer(column.type) and not column.null_count)
                else text_column(column.to_pylist())
                for column in batch.columns
            ]
            yield Table(path, names, columns, np.arange(len(batch)) + done + 1)
            done += len(batch)


def read_xlsx(path: Path, expected: Sequence[str]) -> Iterator[Table]:
    """The first visible sheet that has the expected columns, with formulas' last values."""
    openpyxl = _optional("openpyxl", "xlsx", path)
    with _reading(path, "xlsx"), path.open("rb") as file:
        _require_small_archive(path)
        with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = []
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # some programs record a wrong size
            texts = enumerate(([_cell(v) for v in row] for row in sheet.values), 1)
            rows = (row for row in texts if not is_blank(row[1]))
            if sample := list(islice(rows, HEADER_SEARCH_ROWS)):
                sheets.append((find_header(sample, expected)[0], sheet.title, chain(sample, rows)))
        if not sheets:
            return
        matches, title, chosen = max(sheets, key=lambda sheet: sheet[0])
        if matches and sum(sheet[0] == matches for sheet in sheets) > 1:
            warnings.warn(f"Only the sheet {title!r} of {path} is read.", stacklevel=1)
        yield from from_rows(path, chosen, expected, None)


def read_npz(path: Path, expected: Sequence[str]) -> Iterator[Table]:
    """A vector is a column. An array `x` of more dimensions is the columns x0, x1, and so on."""
    with _reading(path, "NPZ"):
        _require_small_archive(path)
        with np.load(path, allow_pickle=False) as archive:
            try:
                arrays = {key: np.asarray(archive[key]) for key in archive.files}
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise InputError(
                    f"{path} holds Python objects, which are unsafe to load. Save numbers, and "
                    "text with .astype(str)."
                ) from None
    arrays = {key: array for key, array in arrays.items() if array.ndim}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = listing(f"{key} has {len(array):,}" for key, array in arrays.items())
        raise InputError(f"The arrays in {path} differ in their rows: {lengths}. Save one batch.")
    require_width(path, sum(math.prod(array.shape[1:]) for array in arrays.values()))
    names: list[str] = []
    columns: list[np.ndarray] = []
    for key, array in arrays.items():
        flat = array.reshape(len(array), math.prod(array.shape[1:]))
        names += [key] if flat.shape[1] == 1 else [f"{key}{i}" for i in range(flat.shape[1])]
        columns += [c if c.dtype.kind in "iuf" else text_column(c.tolist()) for c in flat.T]
    if columns:
        wide = [array for array in arrays.values() if array.ndim > 1 and array.size > len(array)]
        shape = wide[0].shape if len(wide) == 1 else ()
        has_colours_last = len(shape) > 3 and shape[-1] <= 4
        pixel_row = math.prod(shape[-1 - has_colours_last :]) if len(shape) > 2 else 0
        whole = Table(path, names, columns, np.arange(len(columns[0])) + 1, pixel_row=pixel_row)
        size = chunk_rows(len(names))
        yield from (whole.take(slice(at, at + size)) for at in range(0, len(whole), size))
