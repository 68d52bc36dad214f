"""Comparing a batch's score with what the model expected, before the batch is learned."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch

from ..errors import InputError
from ..metrics import reliability
from ..predictions import SCORED_INTERVAL, ClassPrediction, RealPrediction

Forget = float | Literal["auto"]
Bins = list[list[float]]
LEVELS = (0.1, 0.3, 0.5, 0.7, SCORED_INTERVAL)
# To surprise, the hits must fall short by this share of the rows, and by more than chance would.
# The share is larger for quantities, since an interval's coverage swings more than an accuracy.
LEAST_SHORTFALL, LEAST_COVERAGE_SHORTFALL, LEAST_DEVIATIONS = 0.15, 0.3, 4


def checked_forget(forget: Any) -> Forget:
    if forget == "auto":
        return "auto"
    with suppress(TypeError, ValueError):
        if not isinstance(forget, bool) and 0 < float(forget) <= 1:
            return float(forget)
    raise InputError(
        "--forget must be auto, or the share of the old evidence to keep at each batch, above 0 "
        f"and at most 1. It is {forget}. Try 0.8, or 1 to forget nothing."
    )


def calibration(prediction: ClassPrediction | RealPrediction, y: np.ndarray) -> Bins:
    """Bins of rows, each with its count, the hits that the model expected, and the hits.

    A hit is a right class, and a bin is a range of confidence. Classes that the model has not met
    are left out. For a quantity, a hit lies inside an interval, and each of `LEVELS` is a bin.
    """
    truth = torch.from_numpy(y)
    if isinstance(prediction, ClassPrediction):
        is_known = truth < prediction.probs.shape[1]
        bins = reliability(prediction.probs[is_known], truth[is_known])
    else:
        truth, intervals = truth[:, None], map(prediction.interval, LEVELS)
        hits = [int(((low <= truth) & (truth <= high)).sum()) for low, high in intervals]
        bins = [[len(y), level * len(y), hit] for level, hit in zip(LEVELS, hits, strict=True)]
    return [[int(rows), round(expected, 3), int(hits)] for rows, expected, hits in bins]


def totals(bins: Bins, regression: bool) -> list[float]:
    """The rows, the hits expected, and the hits. For a quantity, of the widest interval."""
    return [sum(row[at] for row in (bins[-1:] if regression else bins)) for at in range(3)]


def is_surprising(bins: Bins, regression: bool) -> bool:
    """Whether the batch scored far worse than the model expected."""
    rows, expected, hits = totals(bins, regression)
    used = bins[-1:] if regression else bins
    variance = sum(mean * (1 - mean / count) for count, mean, _ in used if count)
    least = LEAST_COVERAGE_SHORTFALL if regression else LEAST_SHORTFALL
    return expected - hits > max(least * rows, LEAST_DEVIATIONS * math.sqrt(max(variance, 1)))


def warn_of_surprise(bins: Bins, regression: bool, forget: Forget) -> None:
    if not is_surprising(bins, regression):
        return
    rows, expected, hits = totals(bins, regression)
    found = f"it got {hits / rows:.0%} right, where it expected {expected / rows:.0%}"
    if regression:
        found = f"only {hits / rows:.0%} of the labels lie in its {SCORED_INTERVAL:.0%} intervals"
    advice = "" if forget == "auto" else " If the world has changed, try --forget auto."
    warnings.warn(
        f"This batch surprises the model: {found}. Check its labels, units and columns. Once it "
        f"is learned, `pyro-vcl restore` undoes it; --min-score refuses such batches.{advice}",
        stacklevel=5,
    )


def require_score(scores: Mapping[str, Any], least: float | None) -> None:
    """Refuse a batch whose accuracy, or R², is below `least`."""
    if "accuracy" in scores:
        name, score = "accuracy", scores["accuracy"]
    elif spread := scores["baseline"]["rmse"]:
        name, score = "R²", 1 - (scores["rmse"] / spread) ** 2
    else:
        return  # a constant label has no R²
    if least is not None and score < least:
        raise InputError(
            f"The batch's {name} is {score:.3f}, below --min-score {least:g}, so it was not "
            "learned. Check its labels, units and columns, or lower --min-score."
        )
