"""Choosing rows to label: by predictive uncertainty, with a penalty for resembling a chosen row."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError, require_count
from ..predictions import RealPrediction
from .encoders.batches import Data, Reading
from .encoders.matrix import Encoded
from .encoders.targets import TablePrediction
from .model import TableModel
from .output import Options, id_columns, prediction_columns, read_in_parts
from .readers.columns import as_text
from .readers.table import name_key

MAX_COUNT = 5000  # the choice compares every pair in a pool of twice as many
POOL_ROWS = 2048
MIN_DISTANCE = 1e-4  # rows that differ by less are the same, but for rounding
INFORMATION_WEIGHT = 0.1  # what uncertainty about the weights adds to a close call between classes


class Pool(NamedTuple):
    """Candidates: their rows in the result, their uncertainties, and the learner's coordinates."""

    frame: pd.DataFrame
    uncertainty: Tensor
    points: Tensor

    def take(self, rows: Tensor) -> "Pool":
        return Pool(self.frame.iloc[rows.numpy()], self.uncertainty[rows], self.points[rows])


def suggested(
    model: TableModel, data: Data, reading: Reading, id_column: str | None, count: int
) -> pd.DataFrame:
    """Each part of the file competes with the best rows so far, so memory stays flat."""
    require_count("--count", count)
    if count > MAX_COUNT:
        raise InputError(
            f"--count can be at most {MAX_COUNT:,}. Label those, learn, and ask again."
        )
    task, best, gains = model.known_task(reading.task), None, torch.zeros(0)
    for frame, uncertainty, x in _unlabelled(model, data, reading, id_column):
        for rows in torch.arange(len(x), device="cpu").split(max(count, POOL_ROWS)):
            if len(gains) == count:  # a row's gain is its uncertainty at most
                rows = rows[uncertainty[rows] > gains[-1]]
            if not len(rows):
                continue
            points = model.learner.coordinates(x.take(rows.numpy()), task).float()
            pool = Pool(frame.iloc[rows.numpy()], uncertainty[rows], points)
            if best is not None:
                frames, *tensors = zip(best, pool, strict=True)
                pool = Pool(pd.concat(frames), *map(torch.cat, tensors))
            chosen, gains = greedy_choice(pool.uncertainty, pool.points, count)
            best = pool.take(chosen)
    assert best is not None
    if len(gains) < count:
        warnings.warn(f"Only {len(gains):,} unlabelled rows differ from each other.", stacklevel=3)
    best.frame.insert(len(best.frame.columns), "gain", gains.numpy(), allow_duplicates=True)
    return best.frame.reset_index(drop=True)


def greedy_choice(uncertainty: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Choose rows in turn by their gain: uncertainty, times distance to the nearest chosen row.

    The distance is |a − b|² / (|a|² + |b|²), and at most 1, so no scale has to be chosen.
    """
    squares, products = points.square().sum(1) + 1e-30, points @ points.T
    gain, gains = uncertainty.clone(), []
    chosen: list[int] = []
    while len(chosen) < count and gain.max() >= 0:
        best = int(gain.argmax())
        chosen.append(best)
        gains.append(float(gain[best]))
        distance = (1 - 2 * (products[best] + 1e-30) / (squares + squares[best])).clamp_max(1)
        distance[best] = 0
        gain = gain.minimum(uncertainty * distance).where(distance > MIN_DISTANCE, -1)
    return torch.tensor(chosen, device="cpu"), uncertainty.new_tensor(gains)


def _unlabelled(
    model: TableModel, data: Data, reading: Reading, id_column: str | None
) -> Iterator[tuple[pd.DataFrame, Tensor, Encoded]]:
    """For each part of `data`: its unlabelled rows in the result, their uncertainty and inputs."""
    task, cells, is_empty = model.known_task(reading.task), model.cells(reading), True
    target = model.targets[task]
    parts, ids = read_in_parts(model, data, reading, id_column)
    for part in parts:
        # An image's folder is no label here: unsorted photos are in folders too.
        if not part.has_images and name_key(target.label) in map(name_key, part.names):
            labels = as_text(part.select([target.label])[0])
            part = part.take(np.flatnonzero(cells.is_gap(labels.cells)[labels.codes]))
        if not len(part):
            continue
        x, is_empty = model.encoded(part, cells, reading.allow_missing), False
        prediction = model.cautious_prediction(x, task)
        guess = prediction_columns(prediction, target.classes.values(), Options())["prediction"]
        columns = [("row", part.rows), *id_columns(part, ids), ("prediction", guess)]
        frame = pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1)
        yield frame, _uncertainty(prediction).float(), x
    if is_empty:
        raise InputError(
            f"Every row of {part.path} has a label in {target.label!r}. Give rows that have none, "
            "or drop that column."
        )


def _uncertainty(prediction: TablePrediction) -> Tensor:
    """The share of the variance that labels could remove, or how close the best two classes are."""
    if isinstance(prediction, RealPrediction):
        return (prediction.epistemic_stddev / prediction.stddev).square().nan_to_num(1)[:, 0]
    if prediction.probs.shape[1] == 1:
        return prediction.probs[:, 0]
    first, second = prediction.probs.topk(2).values.T
    return 1 - (first - second) + INFORMATION_WEIGHT * prediction.mutual_information
