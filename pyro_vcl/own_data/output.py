"""Predictions as columns and as CSV, a chunk at a time."""

import csv
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TextIO

import numpy as np

from ..config.settings import flag
from ..errors import InputError
from ..predictions import ClassPrediction, OpenPrediction, RealPrediction
from ..text import spreadsheet_safe
from .encoders.batches import Reading
from .encoders.schema import Schema
from .model import TableModel
from .readers.columns import as_text
from .readers.table import Table

Columns = list[tuple[str, np.ndarray]]
"""Pairs, since an id column may have the name of another."""


def in_chunks(chunks: Iterator[Table]) -> Iterator[Table]:
    """Every row of a file, in parts of a bounded size."""
    for chunk in chunks:
        yield from chunk.split()


@dataclass(frozen=True)
class Answers:
    """What to say of each row. Past `min_confidence` or `max_novelty`, its prediction is empty."""

    interval: float | None = None
    min_confidence: float | None = None
    max_novelty: float | None = None

    def require_suited(self, schema: Schema) -> None:
        if schema.regression and self.min_confidence is not None:
            raise InputError("--min-confidence is for classes. For regression, use the interval.")
        if not schema.regression and self.interval is not None:
            raise InputError("--interval is for regression. For classes, use --min-confidence.")
        if self.max_novelty is not None and (schema.regression or not schema.grows):
            raise InputError("--max-novelty is for the exact head's classes. Drop it.")
        for name, value in asdict(self).items():
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"{flag(name)} must be a number from 0 to 1, but is {value}.")


def predictions(
    model: TableModel,
    tables: Iterable[Table],
    reading: Reading,
    ids: Sequence[str],
    answers: Answers,
) -> Iterator[Columns]:
    """One row for each input row, in order."""
    answers.require_suited(model.schema)
    model.warn_of_one_label(task := model.known_task(reading.task))
    classes, cells = list(model.targets[task].classes.values()), model.cells(reading)
    last_row = None
    for table in tables:
        carried = id_columns(table, ids)
        prediction = model.predict(table, task, cells, reading.allow_missing)
        if not ids and not table.has_images:
            first_row = table.rows[0] if last_row is None else last_row + 1
            last_row = table.rows[-1]
            if last_row - first_row >= len(table):
                message = "Blank rows get no prediction. Use --id to match rows up."
                warnings.warn(message, stacklevel=1)
        columns = prediction_columns(prediction, classes, answers)
        if not model.schema.embedded and answers.max_novelty is None:
            columns.pop("novelty", None)
        yield [*carried, *columns.items()]


def id_columns(table: Table, ids: Sequence[str]) -> Columns:
    texts = (np.array(as_text(column).tolist(), object) for column in table.select(ids))
    return list(zip(ids, texts, strict=True))


def prediction_columns(
    prediction: ClassPrediction | RealPrediction,
    classes: list[str],
    answers: Answers,
) -> dict[str, np.ndarray]:
    if isinstance(prediction, RealPrediction):
        interval = prediction.interval(0.9 if answers.interval is None else answers.interval)
        values = prediction.mean, *interval, prediction.stddev
        names = "prediction", "lower", "upper", "stddev"
        return {name: v.flatten().numpy() for name, v in zip(names, values, strict=True)}
    probs = prediction.probs.numpy()
    is_sure, extra = probs.max(1) >= (answers.min_confidence or 0), {}
    if isinstance(prediction, OpenPrediction):
        extra["novelty"] = prediction.novelty.numpy()
        is_sure &= extra["novelty"] <= (1 if answers.max_novelty is None else answers.max_novelty)
    labels = np.where(is_sure, probs.argmax(1), -1)
    return {
        "prediction": np.array([*classes, ""], object)[labels],
        **{f"probability_{name}": column for name, column in zip(classes, probs.T, strict=True)},
        "entropy": prediction.entropy.numpy(),
        "mutual_information": prediction.mutual_information.numpy(),
        **extra,
    }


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
    if column.dtype.kind == "f":
        return (f"%.{digits}g," * len(column) % tuple(column.tolist())).split(",")[:-1]
    safe = {value: _safe(str(value), stream) for value in set(column)}
    return [safe[value] for value in column]
