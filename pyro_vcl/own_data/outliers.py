"""Labels of a regression that can only be mistakes, such as a price with three zeros too many."""

import warnings
from typing import Any

import numpy as np

from ..predictions import RealPrediction
from .encoders.batches import Batch
from .journal import described_outliers
from .model import TableModel

# Both are far beyond what heavy tails give, since a row must never be dropped on a guess.
BEYOND_BATCH, BEYOND_PREDICTION = 50, 500
LEAST_ROWS, MOST_SHARE = 10, 0.05
LEAST_ROWS_TO_WARN, BEYOND_MOST = 30, 100


def find_outliers(model: TableModel, batch: Batch, task: str) -> list[dict[str, Any]]:
    """The row and label of each that is far from both its batch and its prediction."""
    if not model.schema.regression or task not in model.targets or len(batch.y) < LEAST_ROWS:
        return []
    gaps = np.abs(batch.y - np.median(batch.y))
    largest = np.sort(gaps)[::-1][: max(int(MOST_SHARE * len(gaps)), 1) + 1]
    [breaks] = np.nonzero((largest[:-1] > BEYOND_BATCH * largest[1:]) & (largest[1:] > 0))
    if not len(breaks):
        return []
    suspects = batch.take(gaps >= largest[breaks[-1]])
    prediction = model.cautious_prediction(suspects.x, task)
    assert isinstance(prediction, RealPrediction)
    mean, stddev = (part.flatten().numpy() for part in (prediction.mean, prediction.stddev))
    is_near = np.abs(suspects.y - mean) <= BEYOND_PREDICTION * stddev
    # `unlearn` finds them by their labels, as the rows may then come in another order.
    wild = suspects.take(~np.isin(suspects.y, suspects.y[is_near]))
    return [{"row": int(r), "label": float(y)} for r, y in zip(wild.rows, wild.y, strict=True)]


def warn_of_outliers(batch: Batch, left_out: list[dict[str, Any]]) -> None:
    """Of those that were left out of `batch`, or else of a doubtful label that is still in it."""
    if left_out:
        warnings.warn(
            f"Left out of {batch.source}, for a label far from both the prediction and the rest of "
            f"the batch: {described_outliers(left_out)}. If that is no mistake, `restore` the "
            "model, and learn the batch with --keep-outliers.",
            stacklevel=4,
        )
    elif batch.schema.regression and len(batch.y) >= LEAST_ROWS_TO_WARN:
        gaps = np.abs(batch.y - np.median(batch.y))
        if 0 < BEYOND_MOST * np.quantile(gaps, 0.99, method="lower") < gaps.max():
            row, label = batch.rows[gaps.argmax()], batch.y[gaps.argmax()]
            warnings.warn(
                f"{batch.source}, row {row}: the label {label:g} is far from all the rest, and "
                "will sway the model. If it is a mistake, correct it, and `restore` the model.",
                stacklevel=4,
            )
