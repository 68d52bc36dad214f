"""Predictions as columns and as CSV, a chunk at a time."""

import csv
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from ..config.settings import flag
from ..errors import InputError
from ..predictions import OpenPrediction, RealPrediction
from ..text import spreadsheet_safe
from .encoders.batches import Data, Reading, read_later
from .encoders.targets import TablePrediction
from .model import TableModel
from .readers.columns import as_text
from .readers.images import FILE_COLUMN
from .readers.table import Table

Columns = list[tuple[str, np.ndarray]]
"""Pairs, since an id column may have the name of another."""


class Options(NamedTuple):
    """The arguments of `Model.predict` that shape its result."""

    interval: float | None = None
    min_confidence: float | None = None
    max_novelty: float | None = None


def read_in_parts(
    model: TableModel, data: Data, reading: Reading, id_column: str | None
) -> tuple[Iterator[Table], list[str]]:
    """Every row of `data`, in parts of a bounded size, and the columns that identify a row."""
    if not id_column and isinstance(data, str | PathLike) and model.schema.images_in(Path(data)):
        id_column = FILE_COLUMN
    ids = [id_column] if id_column else []
    chunks = read_later(data, model.schema, reading, ids=ids)
    return (part for chunk in chunks for part in chunk.split()), ids


def predictions(
    model: TableModel, data: Data, reading: Reading, options: Options, id_column: str | None = None
) -> Iterator[Columns]:
    """One row for each row of `data`, in order."""
    if model.schema.regression and options.min_confidence is not None:
        raise InputError("--min-confidence is for classes. For regression, use the interval.")
    if not model.schema.regression and options.interval is not None:
        raise InputError("--interval is for regression. For classes, use --min-confidence.")
    for name, value in options._asdict().items():
        if value is not None and not 0 <= value <= 1:
            raise InputError(f"{flag(name)} must be a number from 0 to 1, but is {value}.")
    task, cells = model.known_task(reading.task), model.cells(reading)
    model.warn_of_one_label(task)
    tables, ids = read_in_parts(model, data, reading, id_column)
    last_row = None
    for table in tables:
        prediction = model.predict(model.encoded(table, cells, reading.allow_missing), task)
        if not ids and not table.has_images:
            first_row = table.rows[0] if last_row is None else last_row + 1
            last_row = table.rows[-1]
            if last_row - first_row >= len(table):
                message = "Blank rows get no prediction. Use --id to match rows up."
                warnings.warn(message, stacklevel=1)
        columns = prediction_columns(prediction, model.targets[task].classes.values(), options)
        if not model.schema.embedded and options.max_novelty is None:
            columns.pop("novelty", None)
        yield [*id_columns(table, ids), *columns.items()]


def id_columns(table: Table, ids: Sequence[str]) -> Columns:
    texts = (np.array(as_text(column).tolist(), object) for column in table.select(ids))
    return list(zip(ids, texts, strict=True))


def prediction_columns(
    prediction: TablePrediction, classes: Collection[str], options: Options
) -> dict[str, np.ndarray]:
    if options.max_novelty is not None and not isinstance(prediction, OpenPrediction):
        raise InputError("--max-novelty is for the exact head's classes. Drop it.")
    if isinstance(prediction, RealPrediction):
        lower, upper = prediction.interval(0.9 if options.interval is None else options.interval)
        # A count that is nearly always 0 has its mean above the interval's quantiles.
        mean = prediction.mean
        values = mean, lower.minimum(mean), upper.maximum(mean), prediction.stddev
        names = "prediction", "lower", "upper", "stddev"
        return {name: v.flatten().numpy() for name, v in zip(names, values, strict=True)}
    probs = prediction.probs.numpy()
    columns = {
        "prediction": np.array(list(classes), object)[probs.argmax(1)],
        **{f"probability_{name}": column for name, column in zip(classes, probs.T, strict=True)},
        "entropy": prediction.entropy.numpy(),
        "mutual_information": prediction.mutual_information.numpy(),
    }
    if isinstance(prediction, OpenPrediction):
        columns["novelty"] = prediction.novelty.numpy()
    if options.min_confidence is not None:
        columns["prediction"][probs.max(1) < options.min_confidence] = ""
    if options.max_novelty is not None:
        columns["prediction"][columns["novelty"] > options.max_novelty] = ""
    return columns


def write_csv(parts: Iterable[Columns], stream: TextIO, digits: int) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    for number, columns in enumerate(parts):
        if number == 0:
            writer.writerow([_safe(name, stream) for name, _ in columns])
        texts = (_as_text(column, digits, stream) for _, column in columns)
        writer.writerows(zip(*texts, strict=True))


def _safe(text: str, stream: TextIO) -> str:
    # A lone carriage return would not be quoted, and would start a row in a spreadsheet.
    text = spreadsheet_safe(text.replace("\r\n", "\n").replace("\r", "\n"))
    return text.replace("\x1b", r"\x1b") if stream.isatty() else text


def _as_text(column: np.ndarray, digits: int, stream: TextIO) -> list[str]:
    if column.dtype.kind == "f":  # one template for the column is faster than one for each number
        template = ",".join([f"%.{digits}g"] * len(column))
        return (template % tuple(column.tolist())).split(",")
    safe = {value: _safe(str(value), stream) for value in set(column)}
    return [safe[value] for value in column]
