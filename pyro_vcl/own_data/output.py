"""Predictions as CSV, a chunk at a time."""

import csv
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from ..errors import InputError
from ..predictions import ClassPrediction, RealPrediction
from ..text import spreadsheet_safe
from .encoders.batches import Reading, read_later
from .model import TableModel
from .readers.columns import as_text
from .readers.images import FILE_COLUMN
from .readers.table import Table
from .readers.totals import without_totals


def write_predictions(
    model: TableModel,
    path: Path,
    stream: TextIO,
    reading: Reading | None = None,
    *,
    id_column: str | None = None,
    min_confidence: float | None = None,
    level: float | None = None,
) -> None:
    """One row for each input row, in order. Below `min_confidence`, `prediction` is empty."""
    reading = reading or Reading()
    schema, task = model.schema, model.known_task(reading.task)
    if schema.regression and min_confidence is not None:
        raise InputError("--min-confidence is for classes. For regression, use the interval.")
    if not schema.regression and level is not None:
        raise InputError("--interval is for regression. For classes, use --min-confidence.")
    if any(value != value for value in (min_confidence, level)):
        raise InputError("A probability cannot be NaN. Give a number between 0 and 1.")
    ids = [id_column] if id_column else [FILE_COLUMN] * bool(schema.images)
    classes = list(model.targets[task].classes.values())
    model.warn_of_one_label(task)
    writer, cells = csv.writer(stream, lineterminator="\n"), model.cells(reading)
    chunks = _without_last_totals(read_later(path, schema, reading, ids=ids))
    for number, table in enumerate(part for chunk in chunks for part in chunk.split()):
        carried = [[_safe(cell, stream) for cell in as_text(c).tolist()] for c in table.select(ids)]
        prediction = model.predict(table, task, cells, reading.allow_missing)
        columns = prediction_columns(prediction, classes, level or 0.9, min_confidence or 0)
        if not ids and table.rows[-1] - table.rows[0] >= len(table):
            warnings.warn("Blank rows get no prediction. Use --id to match rows up.", stacklevel=1)
        if number == 0:
            writer.writerow([_safe(name, stream) for name in (*ids, *columns)])
        digits = 10 if schema.regression else 6
        texts = (_as_text(column, digits, stream) for column in columns.values())
        writer.writerows(zip(*carried, *texts, strict=True))


def _without_last_totals(chunks: Iterator[Table]) -> Iterator[Table]:
    last = next(chunks)
    for chunk in chunks:
        yield last
        last = chunk
    yield without_totals(last)


def _safe(text: str, stream: TextIO) -> str:
    # A lone carriage return would not be quoted, and would start a row in a spreadsheet.
    text = spreadsheet_safe(text.replace("\r\n", "\n").replace("\r", "\n"))
    return text.replace("\x1b", r"\x1b") if stream.isatty() else text


def _as_text(column: np.ndarray, digits: int, stream: TextIO) -> list[str]:
    if column.dtype != object:
        return [f"{value:.{digits}g}" for value in column.tolist()]
    safe = {name: _safe(name, stream) for name in set(column)}
    return [safe[name] for name in column]


def prediction_columns(
    prediction: ClassPrediction | RealPrediction,
    classes: list[str],
    level: float,
    min_confidence: float = 0,
) -> dict[str, np.ndarray]:
    if isinstance(prediction, RealPrediction):
        values = prediction.mean, *prediction.interval(level), prediction.stddev
        names = "prediction", "lower", "upper", "stddev"
        return {name: v.flatten().numpy() for name, v in zip(names, values, strict=True)}
    probs = prediction.probs.numpy()
    labels = np.where(probs.max(1) >= min_confidence, probs.argmax(1), -1)
    return {
        "prediction": np.array([*classes, ""], object)[labels],
        **{f"probability_{name}": column for name, column in zip(classes, probs.T, strict=True)},
        "entropy": prediction.entropy.numpy(),
        "mutual_information": prediction.mutual_information.numpy(),
    }
