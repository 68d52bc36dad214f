"""JSON Lines: one object on each line."""

import json
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ...errors import InputError
from .columns import cell_text
from .decoding import open_text, read_lines
from .layout import Layout
from .packing import Source
from .request import Request
from .table import Table, require_batch, require_width


def read_json_lines(source: Source, request: Request) -> Iterator[Table]:
    """A line may lack any key, so a first pass collects the names."""
    names: dict[str, None] = {}
    with closing(_records(source, request)) as records:  # type: ignore[type-var]
        for count, (_, record) in enumerate(records, 1):
            names |= dict.fromkeys(record)
            require_width(source.name, len(names))
            if request.is_batch:
                require_batch(source.name, cells=count * len(names))
    rows = (
        (number, [cell_text(record.get(name)) for name in names])
        for number, record in _records(source, request)
    )
    if names:
        layout = Layout(source.name, [name.strip() for name in names], request)
        yield from layout.tables_from_rows(rows)


def _records(source: Source, request: Request) -> Iterator[tuple[int, dict[str, Any]]]:
    with open_text(source, request.dialect.encoding) as file:
        for number, line in enumerate(iter(lambda: read_lines(file, source.name), ""), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                flat = dict(_flattened(record)) if isinstance(record, dict) else None
            except (ValueError, RecursionError):
                flat = None
            if flat is None:
                raise InputError(
                    f"{source.name}, row {number}: it is not a whole JSON object. Write one on "
                    "each line, as pandas does with to_json(orient='records', lines=True)."
                )
            yield number, flat


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An object inside another gives columns such as `address.city`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
