"""Labels that would wreck a model: wild values, a batch in other units, and swapped classes.

Each test asks for far more than heavy tails, drift or a sorted table give.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import InputError, listing
from ..metrics import auroc
from ..predictions import ClassPrediction, RealPrediction
from . import caution, drift
from .encoders.batches import Batch
from .encoders.matrix import Encoded
from .encoders.targets import TablePrediction
from .journal import described_outliers
from .model import TableModel
from .profiles import Profile, has_histogram

LEAST_ROWS = 10  # to judge others by
# A wild row lies this many times as far out as any other, or up to the most if the tail is heavy.
LABEL_GAP, ERROR_GAP, MOST_GAP = 10, 3, 50
TAIL_ROWS, TAIL_NATS = 20, 10
USUAL_ERROR, GROSS_ERROR = 3, 10  # in the prediction's deviations
HARM = 3  # times the squared errors of all other rows
LEAST_FACTOR = 5  # between two units
SWAPPED_SHARE, SWAPPED_DEVIATIONS, NEARLY_ALL = 0.15, 4, 0.85
LEAST_ODDS = 1000  # against a number's setting some rows apart by chance


class Wreck(NamedTuple):
    """What is wrong with some `rows` of a batch. If they `are_few`, the others are of use."""

    rows: np.ndarray
    problem: str
    are_few: bool = False

    def outliers(self, batch: Batch) -> list[dict[str, Any]]:
        pairs = zip(batch.rows[self.rows].tolist(), batch.y[self.rows].tolist(), strict=True)
        return [{"row": row, "label": label} for row, label in pairs]

    def error(self, batch: Batch) -> InputError:
        named = f"rows {listing(batch.rows[self.rows].tolist())}"
        if batch.schema.regression:
            named = described_outliers(self.outliers(batch))
        remedy = "If the world has changed, add --forget auto."
        if self.are_few:
            remedy = "To learn only the other rows, add --drop-outliers."
        return InputError(
            f"{batch.source} would wreck the model, and was not learned. Its labels in "
            f"{batch.target.label!r} {self.problem}: {named}. Correct them, or if they are right, "
            f"add --keep-outliers. {remedy}"
        )


def find_wreck(
    model: TableModel, batch: Batch, task: str, prediction: TablePrediction | None
) -> Wreck | None:
    """`prediction` is that of the batch's rows, unless they are the task's first."""
    rows = sum(update["rows"] for update in model.updates_of(task))
    if rows < LEAST_ROWS:
        prediction = None
    # A model that forgets expects its predictions to go wrong.
    expected = prediction if model.forget == 1 else None
    if not batch.schema.regression:
        return _swapped(batch, expected) if isinstance(expected, ClassPrediction) else None
    y, known = batch.y, model.label_range(task) if prediction else None
    is_sorted = known is not None and _continues(y, *known)
    centre = np.clip(np.median(y), *known or (-math.inf, math.inf))
    reach = max(centre - known[0], known[1] - centre) if known else 0.0
    distances = np.abs(y - centre)
    if known and reach and not is_sorted and np.median(distances) > LABEL_GAP * reach:
        problem = f"lie far outside those learned, {known[0]:,.6g} to {known[1]:,.6g}"
        return Wreck(distances > reach, f"{problem}, as if they were in other units")
    is_wild, problem = _apart(distances, reach, LABEL_GAP), "lie far from all the others"
    if isinstance(expected, RealPrediction) and not is_sorted and expected.stddev.all():
        mean, stddev = (part.flatten().numpy() for part in (expected.mean, expected.stddev))
        strange = _strange_by_column(model.profile(task), batch.x)
        if wreck := _misfit(y, mean, stddev, rows, strange):
            return wreck
        errors = np.abs(y - mean)
        for is_new in strange:  # a column in which most rows are new, such as a date, excuses none
            errors[is_new & (is_new.mean() < 0.5)] = 0
        is_off = _apart(errors / stddev, USUAL_ERROR, ERROR_GAP)
        is_harmful = np.sum(errors[is_off] ** 2) > HARM * (rows + len(y)) * np.mean(stddev**2)
        if is_harmful and 2 * is_off.sum() <= len(y) and (is_off & ~is_wild).any():
            is_off |= np.isin(y, y[is_off]) & (np.abs(y - mean) > USUAL_ERROR * stddev)  # a code
            is_wild, problem = is_wild | is_off, "lie far from what the other rows predict"
    if not is_wild.any() or _is_explained(model, batch, task, is_wild):
        return None
    return Wreck(is_wild, problem, are_few=not is_wild.all())


def _continues(y: np.ndarray, least: float, greatest: float) -> bool:
    """Whether these labels take up where the others ended, as in a table that is sorted by them."""
    gap = max(y.min() - greatest, least - y.max())
    return 0 <= gap <= max(min(np.ptp(y), greatest - least) / 4, not (y % 1).any())


def _apart(distances: np.ndarray, reach: float, least_gap: float) -> np.ndarray:
    """The rows beyond a gap. Earlier rows went as far as `reach`, or it is 0 if there were none."""
    ordered = np.sort(distances[distances > 0])[::-1]
    below = np.append(ordered[1:], 0).clip(reach)
    most = len(ordered) if reach else min(len(distances) // 2, len(ordered) - LEAST_ROWS // 2)
    for count in np.flatnonzero(ordered > least_gap * below)[::-1] + 1:
        # In a Pareto tail, the logarithm of the k-th gap is exponential, with a mean of Hill's / k.
        tail = np.log(ordered[count : count + TAIL_ROWS])
        hill = tail.mean() - tail[-1] if len(tail) else 0
        needed = math.exp(min(TAIL_NATS * hill / count, math.log(MOST_GAP)))
        if count <= most and ordered[count - 1] > needed * below[count - 1]:
            return distances >= ordered[count - 1]
    return np.zeros(len(distances), bool)


def _strange_by_column(profile: Profile, x: Encoded) -> list[np.ndarray]:
    """The rows that may be predicted badly for their inputs: outside the ranges, or with gaps."""
    found = caution.outside_by_column(profile, x)
    for feature, values in zip(x.schema.features, x.values, strict=True):
        if feature.categories is None and has_histogram(feature):
            found.append(np.isnan(values) | (not profile.histogram(feature).bins))
    return found


def _misfit(
    y: np.ndarray, mean: np.ndarray, stddev: np.ndarray, rows: int, strange: list[np.ndarray]
) -> Wreck | None:
    """Of the batch as a whole. The model has learned `rows`, and `strange` ones are unlike them."""
    errors, is_clear = np.abs(y - mean) / stddev, np.abs(mean) > 2 * stddev
    if len(y) < LEAST_ROWS // 2 or np.median(errors) <= 2:
        return None
    factor = np.median(y[is_clear] / mean[is_clear]) if is_clear.mean() > 0.5 else 0
    is_other_unit = factor and not 1 / LEAST_FACTOR < factor < LEAST_FACTOR
    if is_other_unit and np.median(np.abs(y / factor - mean) / stddev) < 1.5:
        return Wreck(
            errors > 2, f"are about {factor:.2g} times their predictions, as in other units"
        )
    usual = np.median(np.where(np.any(strange, axis=0), 0, errors))
    if usual > GROSS_ERROR and len(y) * usual**2 > HARM * rows:
        return Wreck(errors > USUAL_ERROR, "mostly lie far from their predictions")
    return None


def _is_explained(model: TableModel, batch: Batch, task: str, is_wild: np.ndarray) -> bool:
    """Whether an input sets these rows apart too, as a new kind of product does its prices."""
    rows, count = len(is_wild), int(is_wild.sum())
    if 2 * count > rows or not np.ptp(batch.y[is_wild]):  # one value, such as a code for a gap
        return False
    ways = math.lgamma(rows + 1) - math.lgamma(count + 1) - math.lgamma(rows - count + 1)
    if ways < math.log(LEAST_ODDS * len(batch.schema.features)):
        return False
    for feature, values in zip(batch.schema.features, batch.x.values, strict=True):
        if feature.categories:
            own = np.unique(values[is_wild])
            learned = np.flatnonzero(
                model.profile(task).counts(feature) if task in model.targets else []
            )
            if (
                2 * len(own) <= count
                and not np.isin(own, [*np.unique(values[~is_wild]), *learned]).any()
            ):
                return True
        elif feature.is_numeric and not (np.diff(values) > 0).all():  # which only counts the rows
            own, others = values[is_wild], values[~is_wild]
            if own.min() > others.max() or own.max() < others.min():
                return True
    return False


def _swapped(batch: Batch, prediction: ClassPrediction) -> Wreck | None:
    """Classes that the model tells apart the wrong way round. No change in their shares does so."""
    y, guesses, probs = batch.y, prediction.labels.numpy(), prediction.probs.double()
    if not drift.is_surprising(drift.calibration(prediction, y), regression=False):
        return None
    classes, names = probs.shape[1], list(batch.target.classes.values())
    confusions = np.zeros((len(names), len(names)), int)
    np.add.at(confusions, (y, guesses), 1)
    crossed, right, sizes = confusions + confusions.T, confusions.diagonal(), confusions.sum(1)
    is_suspect = (crossed > 2 * (right + right[:, None])) & (3 * crossed > sizes + sizes[:, None])
    is_swapped, pairs = np.zeros(len(y), bool), []
    for a, b in np.argwhere(
        np.triu(is_suspect & (sizes * sizes[:, None] > 0), 1)[:classes, :classes]
    ):
        lean = (probs[:, a] / (probs[:, a] + probs[:, b])).nan_to_num(0.5)
        reversal = auroc(*(lean[torch.from_numpy(y == own)] for own in (a, b))) - 0.5
        deviation = math.sqrt((sizes[a] + sizes[b] + 1) / (12 * sizes[a] * sizes[b]))
        # A rare class has too few rows for a sure ranking, but its swap turns nearly every row.
        is_total = crossed[a, b] > NEARLY_ALL * len(y)
        if reversal > SWAPPED_DEVIATIONS / (2 if is_total else 1) * deviation:
            is_swapped |= np.isin(y, (a, b)) & (guesses == a + b - y)
            pairs.append(f"{names[a]!r} and {names[b]!r}")
    if is_swapped.mean() < SWAPPED_SHARE:
        return None
    return Wreck(is_swapped, f"seem to have {pairs[0]} swapped")
