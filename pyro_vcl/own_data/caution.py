"""Uncertainty that the posterior lacks: far from the rows learned, and after it has missed.

A posterior is only as unsure as its features allow, and they level off beyond the data.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from ..errors import listing
from ..predictions import (
    SCORED_INTERVAL,
    ClassPrediction,
    CountPrediction,
    OpenPrediction,
    RealPrediction,
)
from .effects import Effects, as_cell, shown
from .encoders.matrix import Encoded
from .journal import Update
from .profiles import Profile
from .readers.table import Table

# Distances beyond a column's range, in its widths.
NEAR, FAR, FARTHEST = 0.25, 1.0, 1e6
LEAST_DAYS = {"date": 366, "time": 1}  # the least widths: next month is never far
LEAST_IMPORTANCE = 0.02  # in the label's deviations, or in probability
MISS_RATE, MISS_PRIOR_ROWS = 3.0, 50
MOST_STEP, MOST_STRETCH = 2.0, 10.0


@dataclass(frozen=True)
class Widened(RealPrediction):
    """The errors of `base`, times `stretch`, and with Normal errors of deviation `extra` added."""

    novelty: Tensor
    base: RealPrediction
    stretch: Tensor
    extra: Tensor

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        low, high = self.base.interval(level)
        is_same = (self.stretch == 1) & (self.extra == 0)
        if is_same.all():
            return low, high
        median, _ = self.base.interval(1e-9)
        extra = NormalDist().inv_cdf((1 + level) / 2) * self.extra
        lower = (median - extra.hypot(self.stretch * (median - low))).clamp_min(self.base.least)
        upper = median + extra.hypot(self.stretch * (high - median))
        if isinstance(self.base, CountPrediction):
            lower, upper = lower.round(), upper.round()
        return low.where(is_same, lower), high.where(is_same, upper)


Cautious = OpenPrediction | Widened


def cautious(x: Encoded, effects: Effects, deviation: float, updates: Iterable[Update]) -> Cautious:
    """Predict `x`. `deviation` is the label's, and `updates` are those that stand for the task."""
    prediction, beyond = effects.function(x), distances(effects.profile, x)
    variance = np.zeros(len(x))
    farthest = np.max([variance, *beyond.values()], axis=0)
    # Each further width of a range may move the label as much as that column's values have.
    if columns := [column for column, distance in beyond.items() if distance.max() > NEAR]:
        for column, importance in zip(columns, effects.importance(columns), strict=True):
            is_date = x.schema.features[column].clock  # its importance is mostly that of its cycles
            slope = LEAST_IMPORTANCE * deviation + (0 if is_date else importance)
            variance += (slope * (beyond[column] - NEAR).clip(0)) ** 2
    novelty = torch.from_numpy(farthest / (1 + farthest))
    novelty = novelty.maximum(getattr(prediction, "novelty", novelty))
    if isinstance(prediction, ClassPrediction):
        return _doubted(prediction, torch.from_numpy(variance / (1 + variance)), novelty)
    within, outside = _stretches(updates)
    stretch = torch.from_numpy(np.where(_is_outside(effects.profile, x), outside, within))[:, None]
    extra = torch.from_numpy(variance).sqrt()[:, None]
    stddev = extra.hypot(stretch * prediction.stddev)
    epistemic = extra.hypot(stretch * prediction.epistemic_stddev)
    return Widened(prediction.mean, stddev, epistemic, novelty, prediction, stretch, extra)


def _doubted(prediction: ClassPrediction, doubt: Tensor, novelty: Tensor) -> OpenPrediction:
    """Mixed with equal probabilities. More data would remove the entropy that this adds."""
    probs, information = prediction.probs, prediction.mutual_information
    if doubt.any():
        probs = probs.lerp(torch.ones_like(probs) / probs.shape[1], doubt.to(probs)[:, None])
        information = information + ClassPrediction(probs, information).entropy - prediction.entropy
    return OpenPrediction(probs, information.clamp_min(0), novelty)


@np.errstate(over="ignore")
def distances(profile: Profile, x: Encoded) -> dict[int, np.ndarray]:
    """For each column in which some rows lie beyond the range learned, how far each row does."""
    found = {}
    for column, (feature, values) in enumerate(zip(x.schema.features, x.values, strict=True)):
        if not (spans := profile.spans(feature)):
            continue
        low, high = spans[0]
        if ((values < low) | (values > high)).any():
            width = max(high - low, LEAST_DAYS.get(feature.clock or "", 0)) or abs(high) or 1
            gaps = [np.abs(values - values.clip(a, b)) / max(width, b - a) for a, b in spans]
            found[column] = np.nan_to_num(np.min(gaps, axis=0)).clip(max=FARTHEST)
    return found


def _is_outside(profile: Profile, x: Encoded) -> np.ndarray:
    """Which rows have a number beyond the range learned, or a new category."""
    return np.any(outside_by_column(profile, x), axis=0)


def outside_by_column(profile: Profile, x: Encoded) -> list[np.ndarray]:
    found = [np.zeros(len(x), bool), *(each > 0 for each in distances(profile, x).values())]
    for feature, values in zip(x.schema.features, x.values, strict=True):
        if feature.categories:
            found.append(~np.isin(values, np.flatnonzero(profile.counts(feature))))
    return found


def misses(
    prediction: RealPrediction, y: np.ndarray, profile: Profile, x: Encoded
) -> list[list[int]]:
    """The rows, and the labels that their intervals missed: within the ranges, and outside."""
    outside = _is_outside(profile, x)
    low, high = (end[:, 0].numpy() for end in prediction.interval(SCORED_INTERVAL))
    is_missed = (y < low) | (y > high)
    return [[int(rows.sum()), int(is_missed[rows].sum())] for rows in (~outside, outside)]


def _stretches(updates: Iterable[Update]) -> tuple[float, float]:
    """Adaptive conformal inference (Gibbs and Candès, 2021), on the logarithm of the width.

    Rows outside the ranges count apart, since misses on a trend say nothing of the rows behind it.
    """
    stretches = np.ones(2)
    for update in updates:
        rows, missed = np.transpose(update["misses"] or [[0, 0], [0, 0]])
        excess = (missed - (1 - SCORED_INTERVAL) * rows) / (rows + MISS_PRIOR_ROWS)
        step = np.exp(MISS_RATE * excess).clip(max=MOST_STEP)
        stretches = (stretches * step).clip(1, MOST_STRETCH)
    return stretches[0], stretches.max()


@dataclass
class FarRows:
    """Gathers the rows that lie far from those learned, so that a long file gets one warning."""

    profile: Profile
    first: str = ""
    rows: list[int] = field(default_factory=list)

    def add(self, table: Table, x: Encoded) -> None:
        beyond = distances(self.profile, x)
        far = np.flatnonzero(np.any([distance > FAR for distance in beyond.values()], axis=0))
        if len(far) and not self.rows:
            column = max(beyond, key=lambda column: beyond[column][far[0]])
            feature = x.schema.features[column]
            values = x.values[column][far[0]], *self.profile.spans(feature)[0]
            value, low, high = (shown(as_cell(feature, value)) for value in values)
            self.first = (
                f"{table.at(far[0], feature.name)}: {value} is far outside the range that the "
                f"model has learned, {low} to {high}, so this prediction is a guess."
            )
        self.rows += table.rows[far].tolist()

    def warn(self) -> None:
        if self.rows:
            others = f" Other such rows: {listing(self.rows[1:])}." if self.rows[1:] else ""
            warnings.warn(f"{self.first}{others} Check the value and its unit.", stacklevel=5)
