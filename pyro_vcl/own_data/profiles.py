"""Histograms of the columns that a task has learned. They say what is typical, and what is far.

They add and subtract, as the exact head's sums do. Text and pixels have none.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np

from .encoders.embedded import Embedded
from .encoders.features import Feature
from .encoders.matrix import Encoded
from .encoders.schema import Schema
from .readers.table import name_key

BINS_IN_A_SCALE, HALF_A_BIN = 4, 0.499999
WILD_BINS, WILD_WIDTHS = 2, 50  # at most so many at each end, and at least so far from the rest
Span = tuple[float, float]


@dataclass(frozen=True)
class Numbers:
    """Its bins widen with the distance from the centre, so a wild value gets one of its own.

    Attributes:
        bins: Each one's least value, greatest value and count, in rising order.
        centre, scale: The median, and the median deviation, of the first values that had one.
    """

    bins: Sequence[Sequence[float]] = ()
    missing: int = 0
    centre: float = 0.0
    scale: float = 0.0

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """With a bin for each value, until it is added to another."""
        known = values[~np.isnan(values)]
        bins: Any = np.column_stack([known, known, np.ones_like(known)])
        return cls(bins, len(values) - len(known))

    @np.errstate(over="ignore")
    def plus(self, other: Self, sign: int = 1) -> Self:
        own = replace(self, missing=self.missing + sign * other.missing)
        if not len(other.bins):
            return own
        added = np.multiply(other.bins, [1, 1, sign])
        least, greatest, counts = np.vstack([np.reshape(self.bins, (-1, 3)), added]).T
        centre = self.centre if self.bins else float(np.quantile(least, 0.5, method="lower"))
        deviations = least - centre
        scale = self.scale
        if not scale and deviations.any():
            scale = float(np.quantile(np.abs(deviations[deviations != 0]), 0.5, method="lower"))
        keys = _steps(deviations, scale)
        keys += np.sign(deviations)  # the centre has a bin to itself, as a column's zeros need
        order = keys.argsort()
        _, starts = np.unique(keys[order], return_index=True)
        pairs = (np.minimum, least), (np.maximum, greatest), (np.add, counts)
        bins = np.column_stack([how.reduceat(part[order], starts) for how, part in pairs])
        return replace(own, bins=bins[bins[:, 2] > 0].tolist(), centre=centre, scale=scale)

    @np.errstate(over="ignore")
    def minus(self, other: Self) -> Self:
        """Without the values that `other` is `of`. A bin that ended at one ends at its border."""
        own = self.plus(other, -1)
        if not own.bins or not len(other.bins):
            return own
        bins = np.array(own.bins)
        ends, deviations = bins[:, :2], bins[:, :1] - own.centre
        steps = np.add(np.abs(_steps(deviations, own.scale)), [-HALF_A_BIN, HALF_A_BIN]).clip(1e-6)
        borders = np.sign(deviations) * own.scale * np.sinh(steps / BINS_IN_A_SCALE)
        borders = own.centre + np.sort(borders)
        if not (ends % 1).any():
            borders = np.column_stack([np.ceil(borders[:, 0]), np.floor(borders[:, 1])])
        # Where the two ends are equal, every row that is left has that value.
        is_moved = np.isin(ends, np.asarray(other.bins)[:, 0]) & (ends[:, :1] < ends[:, 1:])
        ends[is_moved] = borders[is_moved]
        return replace(own, bins=bins.tolist())

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """Of the values that are not missing."""
        if not self.bins:
            return np.full(len(shares), np.nan)
        least, greatest, counts = np.transpose(self.bins)
        ranks, totals = shares * counts.sum(), counts.cumsum()
        at = np.searchsorted(totals, ranks)
        values = greatest[at] - (greatest - least)[at] * (totals[at] - ranks) / counts[at]
        is_whole = not (least % 1).any() and not (greatest % 1).any()
        return values.round() if is_whole else values

    def sample(self, shares: np.ndarray) -> np.ndarray:
        """Quantiles in which the missing values come last."""
        known = sum(count for *_, count in self.bins)
        shares = shares * (known + self.missing) / (known or 1)
        return np.where(shares <= 1, self.quantiles(shares.clip(max=1)), np.nan)

    @cached_property
    def spans(self) -> list[Span]:
        """The range of the values, then any outer bins that lie apart, as a code like 9999 does."""
        ends = [(low, high) for low, high, _ in self.bins]
        for below, above in sorted(product(range(WILD_BINS + 1), repeat=2), key=sum, reverse=True):
            if body := ends[below:][: -above or None]:
                low, high = body[0][0], max(high for _, high in body)
                apart = ends[:below] + ends[below + len(body) :]
                gaps = (max(low - greatest, least - high) for least, greatest in apart)
                if all(gap > WILD_WIDTHS * (high - low) > 0 for gap in gaps):
                    return [(low, high), *apart]
        return []

    @property
    def typical(self) -> float:
        """The median, unless most values are missing."""
        half = np.array([0.5])
        return np.nan if np.isnan(self.sample(half)[0]) else float(self.quantiles(half)[0])


@dataclass(frozen=True)
class Profile:
    """One task's histograms, by the keys of the columns' names.

    Attributes:
        categories: The rows of each category that has an input of its own, by its hash.
        unbounded: Columns whose histogram is a guess, which says nothing about their range.
    """

    numbers: Mapping[str, Numbers] = field(default_factory=dict)
    categories: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    unbounded: Sequence[str] = ()

    @classmethod
    def of(cls, x: Encoded, without: Collection[str] = ()) -> Self:
        numbers, categories = {}, {}
        for feature, values in zip(x.schema.features, x.values, strict=True):
            if feature.name in without:
                continue
            key = name_key(feature.name)
            if feature.categories is not None:
                counts = np.bincount(values[values >= 0]).tolist()
                categories[key] = dict(zip(feature.hashes, counts, strict=False))
            elif has_histogram(feature):
                numbers[key] = Numbers.of(values)
        return cls(numbers, categories)

    @classmethod
    def assumed(cls, schema: Schema, ranges: Mapping[str, Span]) -> Self:
        """For a task that has none. `ranges` are any that its learner knows, in scales."""
        numbers, categories = {}, {}
        for feature in filter(has_histogram, schema.features):
            key = name_key(feature.name)
            if feature.categories is not None:
                categories[key] = dict.fromkeys(feature.hashes, 1)
                continue
            low, high = (0.0, 0.0) if feature.is_constant else ranges.get(key, (-2.0, 2.0))
            ends = feature.offset + feature.scale * np.clip([low, -1, 0, 1, high], low, high)
            bins = np.column_stack([ends[:-1], ends[1:], [16, 34, 34, 16]])  # a Normal's shares
            numbers[key] = Numbers(bins.tolist())
        return cls(numbers, categories, [key for key in numbers if key not in ranges])

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        numbers = {key: Numbers(**each) for key, each in stored["numbers"].items()}
        return cls(numbers, stored["categories"])

    def to_json(self) -> dict[str, Any]:
        numbers = {key: asdict(histogram) for key, histogram in self.numbers.items()}
        return {"numbers": numbers, "categories": self.categories}

    def plus(self, other: Self, sign: int = 1) -> Self:
        numbers, categories = dict(self.numbers), dict(self.categories)
        for key, histogram in other.numbers.items():
            numbers[key] = numbers.get(key, Numbers()).plus(histogram, sign)
        for key, counts in other.categories.items():
            total = Counter(categories.get(key))
            total.update({name: sign * count for name, count in counts.items()})
            categories[key] = dict(+total)
        return replace(self, numbers=numbers, categories=categories)

    def minus(self, batch: Self) -> Self:
        """Without a batch, whose profile is `of` its rows."""
        numbers = {
            key: own.minus(batch.numbers.get(key, Numbers())) for key, own in self.numbers.items()
        }
        return replace(self.plus(replace(batch, numbers={}), -1), numbers=numbers)

    def within(self, schema: Schema) -> Self:
        """Without the columns that `schema` lacks."""
        keys = {name_key(feature.name) for feature in schema.features}
        numbers = {key: each for key, each in self.numbers.items() if key in keys}
        categories = {key: each for key, each in self.categories.items() if key in keys}
        return replace(self, numbers=numbers, categories=categories)

    def histogram(self, feature: Feature) -> Numbers:
        return self.numbers.get(name_key(feature.name), Numbers())

    def spans(self, feature: Feature) -> list[Span]:
        """Where a column's values have lain, if that is known."""
        return [] if name_key(feature.name) in self.unbounded else self.histogram(feature).spans

    def counts(self, feature: Feature) -> np.ndarray:
        """The rows of each of a feature's categories."""
        counts = self.categories.get(name_key(feature.name), {})
        return np.array([counts.get(feature.hash_of(n), 0) for n in feature.categories or ()], int)

    def typical(self, schema: Schema) -> Encoded:
        """One row of medians and commonest categories. Its text is empty, and its pixels blank."""

        def value(feature: Feature) -> Any:
            if isinstance(feature, Embedded):
                return np.zeros(feature.width, np.float32)
            if feature.categories is None:
                return feature.offset if feature.is_pixel else self.histogram(feature).typical
            counts = self.counts(feature)
            return counts.argmax() if counts.any() else -1

        return Encoded.of_prepared(schema, [np.array([value(f)]) for f in schema.features])

    def sample(self, schema: Schema, rows: int) -> Encoded:
        """Rows whose columns follow their histograms, each independently of the others."""
        values = self.typical(schema).take(np.zeros(rows, int)).values
        for at, feature in enumerate(schema.features):
            shares = (np.random.default_rng(at).permutation(rows) + 0.5) / rows
            if (counts := self.counts(feature)).any():
                values[at] = np.searchsorted(counts.cumsum(), shares * counts.sum())
            elif self.histogram(feature).bins:
                values[at] = self.histogram(feature).sample(shares)
        return Encoded.of_prepared(schema, values)


def _steps(deviations: np.ndarray, scale: float) -> np.ndarray:
    return np.rint(BINS_IN_A_SCALE * np.arcsinh(deviations / (scale or 1)))


def rows_by_category(feature: Feature, profiles: Iterable[Profile]) -> np.ndarray:
    """The most that any one task has learned, since tasks may share their rows."""
    return np.max([profile.counts(feature) for profile in profiles], axis=0)


def has_histogram(feature: Feature) -> bool:
    return not (feature.is_pixel or isinstance(feature, Embedded))
