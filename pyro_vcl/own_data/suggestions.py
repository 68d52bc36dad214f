"""Choosing rows to label: those that the model doubts most, and that are unlike each other."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError, require_count
from ..predictions import ClassPrediction, RealPrediction
from .encoders.batches import Reading
from .model import TableModel
from .output import Answers, id_columns, prediction_columns
from .readers.cells import Cells
from .readers.columns import as_text
from .readers.sources import shown
from .readers.table import Table, name_key

MAX_COUNT = 5000  # the choice compares every pair in a pool of twice as many
POOL_ROWS = 2048
TWINS = 1e-4  # rows that differ by less are the same, but for rounding
NOVELTY = 0.1  # what uncertainty about the weights adds to a close call between classes


class Pool(NamedTuple):
    listed: pd.DataFrame
    doubt: Tensor
    places: Tensor


def suggested(
    model: TableModel, tables: Iterable[Table], reading: Reading, ids: Sequence[str], count: int
) -> pd.DataFrame:
    """Each part of the file competes with the best rows so far, so memory stays flat."""
    require_count("--count", count)
    if count > MAX_COUNT:
        raise InputError(
            f"--count can be at most {MAX_COUNT:,}. Label those, learn, and ask again."
        )
    best, gains = None, torch.zeros(0)
    for pool in _pools(model, tables, reading, ids, max(count, POOL_ROWS)):
        if best is not None:
            pool = _taken(pool, pool.doubt > gains[-1]) if len(gains) == count else pool
            listed = pd.concat([best.listed, pool.listed])
            pool = Pool(listed, *map(torch.cat, zip(best[1:], pool[1:], strict=True)))
        chosen, gains = greedy_choice(pool.doubt, pool.places, count)
        best = _taken(pool, chosen)
    assert best is not None
    if len(gains) < count:
        warnings.warn(f"Only {len(gains):,} unlabelled rows differ from each other.", stacklevel=3)
    best.listed.insert(len(best.listed.columns), "gain", gains.numpy(), allow_duplicates=True)
    return best.listed.reset_index(drop=True)


def greedy_choice(doubt: Tensor, places: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Rows in turn, and their gains: the doubt, times the distance to the nearest one chosen.

    The distance is |a − b|² / (|a|² + |b|²), and at most 1, so no scale has to be chosen.
    """
    squares = places.square().sum(1) + 1e-30
    gain, products, gains = doubt.clone(), places @ places.T, []
    chosen: list[int] = []
    while len(chosen) < count and gain[best := int(gain.argmax())] >= 0:
        chosen.append(best)
        gains.append(float(gain[best]))
        distance = (1 - 2 * (products[best] + 1e-30) / (squares + squares[best])).clamp_max(1)
        distance[best] = 0
        gain = gain.minimum(doubt * distance).where(distance > TWINS, -1)
    return torch.tensor(chosen, device="cpu"), doubt.new_tensor(gains)


def _taken(pool: Pool, rows: Tensor) -> Pool:
    return Pool(pool.listed.iloc[rows.numpy()], pool.doubt[rows], pool.places[rows])


def _pools(
    model: TableModel, tables: Iterable[Table], reading: Reading, ids: Sequence[str], size: int
) -> Iterator[Pool]:
    task, cells, is_empty = model.known_task(reading.task), model.cells(reading), True
    target = model.targets[task]
    for whole in tables:
        unlabelled = _unlabelled(whole, target.label, cells)
        for at in range(0, len(unlabelled), size):
            table, is_empty = unlabelled.take(slice(at, at + size)), False
            x = model.encoded(table, cells, reading.allow_missing)
            prediction = model.learner.predict(x, task, target, refine=True)
            guess = prediction_columns(prediction, list(target.classes.values()), Answers())[
                "prediction"
            ]
            columns = [("row", table.rows), *id_columns(table, ids), ("prediction", guess)]
            listed = pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1)
            yield Pool(listed, _doubt(prediction).float(), model.learner.places(x, task).float())
    if is_empty:
        raise InputError(
            f"Every row of {shown(whole.path)} has a label in {target.label!r}. Give rows that "
            "have none, or drop that column."
        )


def _unlabelled(table: Table, label: str, cells: Cells) -> Table:
    """An image's folder is no label here: unsorted photos are in folders too."""
    if table.has_images or name_key(label) not in map(name_key, table.names):
        return table
    text = as_text(table.select([label])[0])
    return table.take(np.flatnonzero(cells.is_gap(text.cells)[text.codes]))


def _doubt(prediction: ClassPrediction | RealPrediction) -> Tensor:
    if isinstance(prediction, RealPrediction):  # noise cannot be learned, so it does not count
        return (prediction.epistemic_stddev / prediction.stddev).square().nan_to_num(1)[:, 0]
    if prediction.probs.shape[1] == 1:
        return prediction.probs[:, 0]
    first, second = prediction.probs.topk(2).values.T
    return 1 - (first - second) + NOVELTY * prediction.mutual_information
