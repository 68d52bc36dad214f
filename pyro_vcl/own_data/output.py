"""Predictions as columns and as CSV, a chunk at a time."""

import csv
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from ..config.settings import flag
from ..errors import InputError, require_count
from ..exact.matrix import row_counter
from ..predictions import RealPrediction
from ..text import spreadsheet_safe
from .caution import Cautious, FarRows
from .effects import MAX_COLUMNS
from .encoders.batches import Data, Reading, read_later
from .encoders.matrix import Encoded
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
    reject_share: float | None = None
    explain: int | None = None

    def checked(self, model: TableModel, task: str) -> "Options":
        """With `reject_share` turned into the `max_novelty` that it stands for."""
        if model.schema.regression and self.min_confidence is not None:
            raise InputError("--min-confidence is for classes. For regression, use the interval.")
        if not model.schema.regression and self.interval is not None:
            raise InputError("--interval is for regression. For classes, use --min-confidence.")
        for name, value in self._replace(explain=None)._asdict().items():
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"{flag(name)} must be a number from 0 to 1, but is {value}.")
        if self.explain is not None:
            require_count("--explain", self.explain)
            if len(model.schema.features) > MAX_COLUMNS:
                raise InputError(f"--explain takes {MAX_COLUMNS:,} columns at most. Drop it.")
        if self.reject_share is None:
            return self
        if self.max_novelty is not None:
            raise InputError("--reject-share chooses the --max-novelty. Give only one of them.")
        limit = model.learner.novelty_limit(task, self.reject_share)
        if limit is None:
            raise InputError(
                "The model has recorded no novelties for --reject-share to go by. Learn another "
                "batch, or use --max-novelty."
            )
        return self._replace(max_novelty=limit if self.reject_share else 1.0)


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
    task, cells = model.known_task(reading.task), model.cells(reading)
    options = options.checked(model, task)
    model.warn_of_one_label(task)
    tables, ids = read_in_parts(model, data, reading, id_column)
    last_row, far_rows = None, FarRows(model.profile(task))
    is_content = bool(model.schema.embedded) and not model.schema.regression
    shows_novelty = is_content and model.learner.has_novelty
    total = len(data) if isinstance(data, pd.DataFrame) else math.inf
    count = row_counter(reading.embedder.progress, "predict", total)
    for table in tables:
        x = model.encoded(table, cells, reading.allow_missing)
        prediction = model.cautious_prediction(x, task)
        far_rows.add(table, x)
        if not ids and not table.has_images:
            first_row = table.rows[0] if last_row is None else last_row + 1
            last_row = table.rows[-1]
            if last_row - first_row >= len(table):
                message = "Blank rows get no prediction. Use --id to match rows up."
                warnings.warn(message, stacklevel=1)
        columns = prediction_columns(prediction, model.targets[task].classes.values(), options)
        if options.max_novelty is None and not shows_novelty:
            del columns["novelty"]
        if options.explain:
            columns |= _reasons(model, task, x, prediction, options.explain, count)
        else:
            count(len(table))
        yield [*id_columns(table, ids), *columns.items()]
    far_rows.warn()


def _reasons(
    model: TableModel,
    task: str,
    x: Encoded,
    prediction: Cautious,
    most: int,
    count: Callable[[int], None],
) -> dict[str, np.ndarray]:
    """The columns with the largest effects on the mean, or on the likeliest class."""
    outputs = np.zeros(len(x), int)
    if not isinstance(prediction, RealPrediction):
        outputs = prediction.labels.numpy()
    parts = []
    for part in model.effects(task, x.schema).shapley(x, outputs):
        parts.append(part)
        count(len(part))
    effects, names = np.vstack(parts), np.array([f.name for f in x.schema.features], object)
    columns = {}
    for rank, places in enumerate(np.argsort(-np.abs(effects), kind="stable").T[:most], 1):
        columns[f"reason_{rank}"] = names[places]
        columns[f"effect_{rank}"] = effects[np.arange(len(x)), places]
    return columns


def id_columns(table: Table, ids: Sequence[str]) -> Columns:
    texts = (np.array(as_text(column).tolist(), object) for column in table.select(ids))
    return list(zip(ids, texts, strict=True))


def prediction_columns(
    prediction: Cautious, classes: Collection[str], options: Options
) -> dict[str, np.ndarray]:
    if isinstance(prediction, RealPrediction):
        lower, upper = prediction.interval(0.9 if options.interval is None else options.interval)
        # A count that is nearly always 0 has its mean above the interval's quantiles.
        mean = prediction.mean
        values = mean, lower.minimum(mean), upper.maximum(mean), prediction.stddev
        names = "prediction", "lower", "upper", "stddev"
        columns = {name: v.flatten().numpy() for name, v in zip(names, values, strict=True)}
    else:
        probs = prediction.probs.numpy()
        columns = {
            "prediction": np.array(list(classes), object)[probs.argmax(1)],
            **{f"probability_{name}": p for name, p in zip(classes, probs.T, strict=True)},
            "entropy": prediction.entropy.numpy(),
            "mutual_information": prediction.mutual_information.numpy(),
        }
        if options.min_confidence is not None:
            columns["prediction"][probs.max(1) < options.min_confidence] = ""
    columns["novelty"] = prediction.novelty.numpy()
    if options.max_novelty is not None:
        empty = np.nan if isinstance(prediction, RealPrediction) else ""
        columns["prediction"][columns["novelty"] > options.max_novelty] = empty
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
        return (template % tuple(column.tolist())).replace("nan", "").split(",")
    safe = {value: _safe(str(value), stream) for value in set(column)}
    return [safe[value] for value in column]
