"""A Parquet file, or a folder of its parts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ...errors import InputError, listing
from .columns import Column, Text, blank_column, substituted, text_of
from .packing import Source
from .request import Request
from .table import Table, chunk_rows, name_key, require_batch, require_unpacked, require_width

SUFFIXES = (".parquet", ".pq")
UNNAMED_INDEX, INDEX = "__index_level_", "index"
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_AS_PYTHON_WRITES_DATES = {
    r"^(<value out of range.*|-\d.*|\d{5,}-.*)$": "9999-12-31",  # which marks an open end
    r"\.0+($|[Z+-])": r"\1",
    r"Z$": "+0000",
    r"(:\d\d(?:\.\d+)?[+-]\d\d)(\d\d)$": r"\1:\2",
}


def parquet_parts(folder: Path) -> list[Path]:
    """Writers keep their own records under names that start with an underscore or a dot."""
    files = (p for p in folder.rglob("*") if p.suffix.lower() in SUFFIXES and p.is_file())
    return sorted(
        p for p in files if not any(n.startswith(("_", ".")) for n in p.relative_to(folder).parts)
    )


def read_parquet(source: Source, request: Request) -> Iterator[Table]:
    """A part in a folder such as `year=2024` gets the column `year`."""
    is_folder = source.file.is_dir()
    parts = [Source(path, path) for path in parquet_parts(source.file)] if is_folder else [source]
    names, done = list[str](), 0
    for part in parts:
        folders = part.file.relative_to(source.file).parts[:-1] if is_folder else ()
        keys = dict(folder.split("=", 1) for folder in folders if "=" in folder)
        for rows, columns in _chunks(part, request):
            for key, value in keys.items():
                cell = text_of(["" if value == NO_PARTITION else unquote(value)])
                columns.setdefault(unquote(key), Text(np.zeros(rows, np.int32), cell.cells))
            names = names or list(columns)
            if differing := set(names) ^ set(columns):
                raise InputError(
                    f"{part.name} and the parts before it differ in the columns "
                    f"{listing(sorted(differing))}. Give them as separate batches."
                )
            numbers = np.arange(rows) + done + 1
            yield Table(source.name, names, [columns[name] for name in names], numbers)
            done += rows


def _chunks(source: Source, request: Request) -> Iterator[tuple[int, dict[str, Column]]]:
    from pyarrow.parquet import ParquetFile

    with (
        source.reporting_damage("Parquet"),
        source.file.open("rb") as stream,
        ParquetFile(stream) as file,
    ):
        stored = file.schema_arrow.names
        if len(set(stored)) < len(stored):
            raise InputError(f"{source.name} has several columns of one name. Rename them.")
        names = {name: name for name in stored if not name.startswith(UNNAMED_INDEX)}
        require_width(source.name, len(names))
        if request.is_batch:
            require_batch(source.name, cells=file.metadata.num_rows * len(names))
        for group in range(file.num_row_groups):
            require_unpacked(source.name, file.metadata.row_group(group).total_byte_size)
        # An index that pandas stored with no name, or only as a range, is a column on request.
        wanted = set(map(name_key, [*request.expected, *request.skipped]))
        wanted -= set(map(name_key, names))
        if INDEX in wanted and f"{UNNAMED_INDEX}0__" in stored:
            names[f"{UNNAMED_INDEX}0__"] = INDEX
        ranges = {name: r for name, r in _ranges(file.schema_arrow) if name_key(name) in wanted}

        keys, done = {name: name_key(shown) for name, shown in names.items()}, 0
        needed = [name for name in names if keys[name] not in request.skipped_keys]
        for batch in file.iter_batches(chunk_rows(len(names)), columns=needed):
            columns: dict[str, Column] = dict.fromkeys(names.values(), blank_column(len(batch)))
            for name in needed:
                keeps_text = keys[name] in request.text_keys
                columns[names[name]] = column_from_arrow(batch[name], keeps_text)
            for name, index in ranges.items():
                columns[name] = index["start"] + index["step"] * (np.arange(len(batch)) + done)
            yield len(batch), columns
            done += len(batch)


def _ranges(schema: pa.Schema) -> Iterator[tuple[str, Any]]:
    """Each RangeIndex of pandas, which is stored as a start and a step, with its name."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict):
            yield str(index["name"] or INDEX), index


def column_from_arrow(array: pa.Array, keeps_text: bool) -> Column:
    """Dates become text, as Python writes them, so that they read as a CSV file's do."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = array.type
    if pa.types.is_integer(kind) and keeps_text and array.null_count:
        return Text.of(array)
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return array.to_numpy(zero_copy_only=False)
    if pa.types.is_decimal(kind):
        return Text.of(array) if keeps_text else array.cast(pa.string()).cast("f8").to_numpy(False)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return Text.of(array)
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        return Text.of(substituted(array.cast(pa.string()), _AS_PYTHON_WRITES_DATES))
    if pa.types.is_duration(kind):  # Python's own type has a narrower range
        return text_of(array.to_pandas().astype(object).where(array.is_valid(), None).tolist())
    return text_of(array.to_pylist())
