"""How columns move a prediction away from that of the typical row.

A quantity's effects are in the label's units. For classes, they are in probability.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from ..predictions import RealPrediction
from .encoders.features import Feature
from .encoders.matrix import Encoded
from .encoders.schema import Schema
from .encoders.targets import TablePrediction
from .profiles import Profile, has_histogram

MAX_COLUMNS = 1000
COALITIONS = 256  # the predictions that explain one row
BLOCK_ROWS, BLOCK_INPUTS = 8192, 2**20
SAMPLE_ROWS = 128
SHAPE_SHARES, SHAPE_CATEGORIES = np.linspace(0.01, 0.99, 99), 10
BAND_DEVIATIONS = NormalDist().inv_cdf(0.95)
SECONDS_IN_A_DAY = 86_400
IMPORTANCE_COLUMNS, MAX_SHOWN = ("Column", "Typical value", "Importance"), 20


class Shape(NamedTuple):
    """A column's effect at each of its `values`, on one `output`, with a 90% band."""

    feature: Feature
    values: list[Any]
    output: int
    effects: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True)
class Effects:
    """The effects in one task's predictive `function`. A column is named by its place."""

    function: Callable[[Encoded], TablePrediction]
    profile: Profile
    schema: Schema

    @cached_property
    def typical(self) -> Encoded:
        return self.profile.typical(self.schema)

    def typical_row(self) -> dict[str, Any]:
        """As cells that `predict` takes."""
        pairs = zip(self.schema.features, self.typical.values, strict=True)
        return {feature.name: as_cell(feature, values[0]) for feature, values in pairs}

    def shapley(self, x: Encoded, outputs: np.ndarray) -> Iterator[np.ndarray]:
        """Each column's Shapley value for each row's own output, some rows at a time."""
        masks, weights = _coalitions(len(self.schema.features))
        step = max(max(BLOCK_ROWS, BLOCK_INPUTS // len(self.schema.inputs)) // len(masks), 1)
        for start in range(0, len(x), step):
            rows = np.arange(start, min(start + step, len(x))).repeat(len(masks))
            keeps = np.tile(masks, (len(rows) // len(masks), 1))
            mixed = x.take(rows).where(keeps, self.typical)
            if len(masks) < 2 ** masks.shape[1]:  # the values are estimates in any case
                mixed.run = len(masks)
            predicted = _outputs(self.function(mixed))
            own = predicted[np.arange(len(rows)), outputs[rows]].reshape(-1, len(masks))
            yield _without_rounding(own @ weights, np.abs(own).max(1, keepdims=True))

    def importance(self, columns: Sequence[int]) -> Iterator[float]:
        """How far a prediction moves on average when that column takes its typical value."""
        sample = self.profile.sample(self.schema, SAMPLE_ROWS)
        before, step = _outputs(self.function(sample)), BLOCK_ROWS // SAMPLE_ROWS
        for start in range(0, len(columns), step):
            reset = np.repeat(columns[start : start + step], SAMPLE_ROWS)
            keeps = np.arange(len(self.schema.features)) != reset[:, None]
            rows = sample.take(np.arange(len(reset)) % SAMPLE_ROWS).where(keeps, self.typical)
            moved = np.abs(_outputs(self.function(rows)).reshape(-1, *before.shape) - before)
            # Probability that leaves one class enters another, and would count twice.
            means = moved.sum(2).mean(1) / (1 if self.schema.regression else 2)
            yield from _without_rounding(means, np.abs(before).max()).tolist()

    def importances(self) -> dict[str, float]:
        """Of each column that has a histogram, the greatest first."""
        features = self.schema.features
        names = {at: feature.name for at, feature in enumerate(features) if has_histogram(feature)}
        if not 0 < len(names) <= MAX_COLUMNS:
            return {}
        pairs = zip(names.values(), self.importance(list(names)), strict=True)
        return dict(sorted(pairs, key=lambda pair: -pair[1]))

    def shape(self, name: str) -> Shape:
        """With the other columns typical. Of several classes, it follows that which moves most."""
        column = [feature.name for feature in self.schema.features].index(name)
        feature = self.schema.features[column]
        if feature.categories is None:
            grid = np.unique(self.profile.histogram(feature).quantiles(SHAPE_SHARES))
        else:
            counts = self.profile.counts(feature)
            grid = np.argsort(-counts, kind="stable")[: min(SHAPE_CATEGORIES, (counts > 0).sum())]
        rows = self.typical.take(np.zeros(len(grid), int))
        rows.values[column] = grid
        prediction = self.function(rows)
        outputs, [typical] = _outputs(prediction), _outputs(self.function(self.typical))
        # Two classes move alike, and the less usual one is then the one of interest.
        output = int(typical.argmin() if len(typical) <= 2 else np.ptp(outputs, axis=0).argmax())
        curves = outputs[:, output], *_band(prediction, output)
        cells = [as_cell(feature, value) for value in grid]
        return Shape(feature, cells, output, *(curve - typical[output] for curve in curves))


def as_cell(feature: Feature, value: Any) -> str | float | None:
    """A prepared value, as a table would have it."""
    if feature.categories is not None:
        return (feature.categories[value] or None) if value >= 0 else None
    if np.ndim(value) or np.isnan(value):
        return None
    if not feature.clock:
        return float(value)
    moment = str(np.datetime64(round(value * SECONDS_IN_A_DAY), "s"))
    return moment.partition("T")[2] if feature.clock == "time" else moment.removesuffix("T00:00:00")


def importance_rows(summary: Mapping[str, Any], task: str) -> list[list[str]]:
    """The leading columns of a model's summary, under the headings `IMPORTANCE_COLUMNS`."""
    typical, is_real = summary["typical_row"][task], summary["kind"] == "regression"
    return [
        [name, shown(typical[name], 5), shown(value, 4) if is_real else f"{100 * value:.1f} points"]
        for name, value in list(summary["importance"][task].items())[:MAX_SHOWN]
    ]


def shown(cell: str | float | None, digits: int = 7) -> str:
    if isinstance(cell, float):  # rounded first, so that a large number keeps its zeros
        return f"{float(f'{cell:.{digits}g}'):,.12g}"
    return cell or "missing"


def _outputs(prediction: TablePrediction) -> np.ndarray:
    outputs = prediction.mean if isinstance(prediction, RealPrediction) else prediction.probs
    return outputs.double().numpy()


def _without_rounding(differences: np.ndarray, size: Any) -> np.ndarray:
    """With zeros for those that are only rounding, in outputs of this `size`."""
    return np.where(np.abs(differences) > 1e-13 * size, differences, 0)


def _band(prediction: TablePrediction, output: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the uncertainty about the weights puts an output, with a probability of 90%."""
    centre = _outputs(prediction)[:, output]
    if isinstance(prediction, RealPrediction):
        margin = BAND_DEVIATIONS * prediction.epistemic_stddev[:, 0].numpy()
        return centre - margin, centre + margin
    # A Dirichlet with this mutual information has about this variance, and none can have more.
    rivals = max(prediction.probs.shape[1] - 1, 1)
    share = (2 * prediction.mutual_information.numpy() / rivals).clip(max=1)
    margin = BAND_DEVIATIONS * np.sqrt((centre * (1 - centre) * share).clip(0))
    return (centre - margin).clip(0), (centre + margin).clip(max=1)


@cache
def _coalitions(columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the columns that keep their values, and each mask's weight in each column's effect.

    If there are too many to list, the columns join in random orders and in their reverses. That is
    exact where no more than two columns interact, and the effects always add up.
    """
    if 2**columns <= COALITIONS:
        masks = np.array(list(product([False, True], repeat=columns)))
        odds = np.array([1 / (columns * math.comb(columns - 1, size)) for size in range(columns)])
        others = masks.sum(1, keepdims=True) - masks
        return masks, np.where(masks, odds[others], -odds[others])
    random, pairs = np.random.default_rng(0), max(COALITIONS // (2 * columns), 2)
    turns = np.array([random.permutation(columns) for _ in range(pairs)])
    turns = np.vstack([turns, columns - 1 - turns])[:, None]
    joined = np.arange(columns + 1)[:, None]
    weights = ((turns == joined - 1).astype(float) - (turns == joined)) / len(turns)
    masks, places = np.unique((turns < joined).reshape(-1, columns), axis=0, return_inverse=True)
    return masks, (np.arange(len(masks))[:, None] == places.ravel()) @ weights.reshape(-1, columns)
