"""Predictions as CSV, a chunk at a time."""

import csv
import warnings
from pathlib import Path
from typing import Any, TextIO

from torch import Tensor

from ..errors import InputError
from ..predictions import ClassPrediction, RealPrediction
from ..text import spreadsheet_safe
from .encoders.features import encode
from .model import TableModel
from .readers.cells import Cells
from .readers.images import FILE_COLUMN
from .readers.table import as_text


def write_predictions(
    model: TableModel,
    path: Path,
    stream: TextIO,
    *,
    task: str | None = None,
    id_column: str | None = None,
    min_confidence: float | None = None,
    level: float | None = None,
    decimal: str | None = None,
) -> None:
    """One row for each input row, in order. Below `min_confidence`, `prediction` is empty."""
    schema, task = model.schema, model.known_task(task)
    if schema.regression and min_confidence is not None:
        raise InputError("--min-confidence is for classes. For regression, use the interval.")
    if not schema.regression and level is not None:
        raise InputError("--interval is for regression. For classes, use --min-confidence.")
    if any(value != value for value in (min_confidence, level)):
        raise InputError("A probability cannot be NaN. Give a number between 0 and 1.")
    ids = [id_column] if id_column else [FILE_COLUMN] * bool(schema.images)
    classes = list(model.targets[task].classes.values())
    writer, cells = csv.writer(stream, lineterminator="\n"), Cells(decimal)
    for number, table in enumerate(schema.chunks(path, *ids)):
        carried = [[_safe(cell, stream) for cell in as_text(c)] for c in table.select(ids)]
        prediction = model.predict(encode(table, schema.features, cells)[0], task)
        if isinstance(prediction, RealPrediction):
            columns = _real_columns(prediction, level or 0.9)
        else:
            columns = _class_columns(prediction, classes, min_confidence or 0, stream)
        if not ids and table.rows[-1] - table.rows[0] >= len(table):
            warnings.warn("Blank rows get no prediction. Use --id to match rows up.", stacklevel=1)
        if number == 0:
            writer.writerow([_safe(name, stream) for name in (*ids, *columns)])
        writer.writerows(zip(*carried, *columns.values(), strict=True))


def _safe(text: str, stream: TextIO) -> str:
    # A lone carriage return would not be quoted, and would start a row in a spreadsheet.
    text = spreadsheet_safe(text.replace("\r\n", "\n").replace("\r", "\n"))
    return text.replace("\x1b", r"\x1b") if stream.isatty() else text


def _digits(values: Tensor, digits: int = 6) -> list[str]:
    return [f"{value:.{digits}g}" for value in values.flatten().tolist()]


def _real_columns(prediction: RealPrediction, level: float) -> dict[str, Any]:
    lower, upper = prediction.interval(level)
    values = {"prediction": prediction.mean, "lower": lower, "upper": upper}
    return {name: _digits(v, 10) for name, v in values.items()} | {
        "stddev": _digits(prediction.stddev)
    }


def _class_columns(
    prediction: ClassPrediction, classes: list[str], min_confidence: float, stream: TextIO
) -> dict[str, Any]:
    names = [_safe(name, stream) for name in classes]
    confidences, labels = (values.tolist() for values in prediction.probs.max(-1))
    pairs = zip(labels, confidences, strict=True)
    probabilities = zip(classes, prediction.probs.T, strict=True)
    return {
        "prediction": [names[label] if sure >= min_confidence else "" for label, sure in pairs],
        **{f"probability_{name}": _digits(column) for name, column in probabilities},
        "entropy": _digits(prediction.entropy),
        "mutual_information": _digits(prediction.mutual_information),
    }
