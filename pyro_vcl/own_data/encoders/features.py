"""How one column becomes inputs: numbers, categories, dates and times.

A column can grow from batch to batch, but only by inputs that were zero in every earlier row.
"""

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ...exact.inputs import Input
from ..readers.dates import Clock
from ..readers.table import name_key
from .calendar import CYCLES, DAYS_IN_A_MONTH, cycles_of

MIN_ROWS_TO_SPOT_AN_ID = 30
MAX_NAMED_CATEGORIES, BUCKETS = 200, 256
LARGEST_SINGLE, ROUNDING = 1e38, 1e-12
LEAST_NAMED_ROWS = 3  # the text of fewer may well identify a person
HASH = re.compile(r"hash:[0-9a-f]{8}")

Names = tuple[np.ndarray, list[str]]
"""Each row's code, and each code's category."""
Values = np.ndarray | Names


@dataclass(frozen=True)
class Feature:
    """A numeric column, one of dates or times, or with `categories` one that is one-hot encoded.

    Attributes:
        categories: Each is a name, or its hash. The two mean the same, wherever they stand.
        flags_missing: Whether a further input says that the value is missing.
        is_late: Whether the column came after the first batch. Earlier rows have zeros for it, so
            its flag says that a value is present, and a missing category has no input.
        is_constant: Whether every value so far is the offset, which leaves the scale free.
        clock: For dates and times. They are numbers of days, and have cycles too.
        buckets: Inputs that categories share by their hashes, once there are too many to name.
        is_pixel: Whether it is one of an image's pixels, which all share their scale.
        is_verbatim: Whether categories that are equal as numbers, as 3.1 and 3.10 are, stay apart.
        keeps_case: Whether categories that differ only in letter case stay apart.
    """

    name: str
    categories: list[str] | None = None
    offset: float = 0.0
    scale: float = 1.0
    flags_missing: bool = False
    is_constant: bool = False
    clock: Clock | None = None
    buckets: int = 0
    is_pixel: bool = False
    is_late: bool = False
    is_verbatim: bool = False
    keeps_case: bool = False

    @property
    def is_numeric(self) -> bool:
        return self.categories is None and self.clock is None

    @property
    def flag(self) -> str | None:
        """The option, such as `categorical`, that asks for this kind of feature."""
        return None if self.categories is None else "categorical"

    def hash_of(self, category: str) -> str:
        if HASH.fullmatch(category):
            return category
        text = f"{name_key(self.name)}\n={category}"
        return f"hash:{zlib.crc32(text.encode(errors='replace')):08x}"

    @cached_property
    def hashes(self) -> dict[str, int]:
        """Each category's hash, and its place."""
        return {self.hash_of(name): at for at, name in enumerate(self.categories or ())}

    def with_names(self, rows: np.ndarray, names: Iterable[str] = ()) -> Self:
        """With only a hash for each category that has few `rows`. `names` may spell the others."""
        if not self.categories:
            return self
        spelled = {self.hash_of(name): name for name in names}
        categories = [
            spelled.get(name, name) if count >= LEAST_NAMED_ROWS or not name else self.hash_of(name)
            for name, count in zip(self.categories, rows, strict=True)
        ]
        return replace(self, categories=categories)

    def fitted(self, values: Values) -> Self:
        """Set the scale, or the categories, from the first `values` that this column has."""
        if isinstance(values, tuple):
            return self.grown(values)
        offset, scale, is_constant = fit_scaling(values)
        fitted = replace(self, offset=offset, is_constant=is_constant, flags_missing=self.is_late)
        return fitted.with_scale(scale).grown(values)

    def with_scale(self, scale: float) -> Self:
        """A date's scale is a day at least: rows that begin seconds apart may go on for years."""
        return replace(self, scale=max(scale, 1.0) if self.clock == "date" else scale)

    def grown(self, values: Values) -> Self:
        """Add a batch's new categories, a flag for its gaps, or a scale if it first varies."""
        if isinstance(values, tuple):
            return self._with_categories(*values)
        is_missing = np.isnan(values)
        grown = replace(self, flags_missing=True) if is_missing.any() else self
        if not self.is_constant:
            return grown
        deviations = self._centred(values[~is_missing])
        if not deviations.any():
            return grown
        # Rows still at the offset do not count: it may begin to vary at a batch's very end.
        scale = math.sqrt(np.mean(deviations[deviations != 0] ** 2)) or 1.0
        return replace(grown, is_constant=False).with_scale(scale)

    def _centred(self, values: np.ndarray) -> np.ndarray:
        deviations = values - self.offset
        if self.is_constant:  # a column that differs only by rounding stays constant
            deviations[np.abs(deviations) <= 10 * ROUNDING * abs(self.offset)] = 0
        return deviations

    def _with_categories(self, codes: np.ndarray, keys: list[str]) -> Self:
        if self.buckets:  # a category that was hashed in old rows must stay so
            return self
        known, counts = self.categories or [], Counter[str]()
        for key, count in zip(keys, np.bincount(codes).tolist(), strict=True):
            counts[key] += count
        if self.is_late:
            del counts[""]
        new = _alphabetical(key for key in counts if self.hash_of(key) not in self.hashes)
        room = max(MAX_NAMED_CATEGORIES - len(known), 0)
        if len(new) <= room:
            return replace(self, categories=known + new)
        common = sorted((key for key in new if counts[key] > 1), key=lambda key: -counts[key])
        return replace(self, categories=known + _alphabetical(common[:room]), buckets=BUCKETS)

    def has_unknown_categories(self, values: Values) -> bool:
        """Whether there are categories that would be encoded as all zeros."""
        if self.categories is None or self.buckets:
            return False
        return any(key and self.hash_of(key) not in self.hashes for key in values[1])

    def inputs(self, place: tuple[float, float] | None = None) -> Iterator[Input]:
        """Describe each input that `encode` fills. A pixel has a `place` in its image."""
        key = name_key(self.name)
        if self.categories is not None:
            for hashed in map(self.hash_of, self.categories):
                yield Input(f"{key}\n={hashed}", key, "indicator", seed=int(hashed[-8:], 16))
            yield from (Input(f"{key}\n#{at}", key, "indicator") for at in range(self.buckets))
            return
        if self.clock == "date":
            yield Input(key, key, "trend", month=DAYS_IN_A_MONTH / self.scale)
        else:
            yield Input(key, key, "pixel" if place else "quantity", place=place)
        if self.flags_missing:
            name = f"{key}\nmissing"
            # The head's hidden units never see a date's column, so its flag is a column apart.
            column = name if self.clock == "date" else key
            yield Input(name, column, "pixel" if place else "indicator", place=place)
        for cycle, count in CYCLES.get(self.clock, {}).items():
            names = [f"{key}\n{cycle} {part}" for part in range(count)]
            if cycle == "year":
                yield from (Input(name, key, "season") for name in names)
            else:
                yield from (Input(name, f"{key}\n{cycle}", "indicator") for name in names)

    def prepared(self, values: Values) -> np.ndarray:
        """For `encode`: the numbers, or each row's place among the inputs, or -1 if it has none."""
        if not isinstance(values, tuple):
            return values
        codes, keys = values
        named = self.categories or ()
        places = np.array([self.hashes.get(self.hash_of(key), -1) for key in keys])
        if self.buckets:
            is_hashed = (places < 0) & [bool(key) or not self.is_late for key in keys]
            places = np.where(is_hashed, len(named) + hash_names(keys) % self.buckets, places)
        return places.astype(np.int16)[codes]

    def encode(self, values: np.ndarray, out: np.ndarray) -> None:
        """Fill the zeros of `out`, which has a row for each input. A missing number stays 0."""
        if self.categories is not None:
            out[values[values >= 0], np.flatnonzero(values >= 0)] = 1
            return
        z, is_missing = self._centred(values) / self.scale, np.isnan(values)
        z[is_missing] = 0
        z.clip(-LARGEST_SINGLE, LARGEST_SINGLE, out=out[0])
        if self.flags_missing:
            out[1] = ~is_missing if self.is_late else is_missing
        if self.clock:
            cycles = out[2:] if self.flags_missing else out[1:]
            cycles[:] = cycles_of(values)[: len(cycles)]


def fit_scaling(values: np.ndarray) -> tuple[float, float, bool]:
    """A column's offset and scale, and whether it is constant. NaN means missing."""
    is_missing = np.isnan(values)
    if is_missing.any():
        values = values[~is_missing]
    offset, deviation = float(values.mean()), float(values.std())
    if deviation > ROUNDING * abs(offset):
        return offset, deviation, False
    value = float(values.max())  # the mean of equal numbers may be off by rounding
    return value, abs(value) or 1.0, True


def is_nearly_unique(distinct: int, rows: int) -> bool:
    return rows >= MIN_ROWS_TO_SPOT_AN_ID and distinct > 0.9 * rows


def is_empty(values: Values) -> bool:
    return not any(values[1]) if isinstance(values, tuple) else bool(np.isnan(values).all())


def hash_names(keys: Sequence[str]) -> np.ndarray:
    return np.array([zlib.crc32(key.encode(errors="replace")) for key in keys], np.uint32)


def _alphabetical(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name.casefold(), name))
