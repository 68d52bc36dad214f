"""The features of the exact head. They only ever grow by features that were zero on every old row.

So the sums over old rows stay exact: they gain a row and a column of zeros.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .inputs import Input, compressed
from .matrix import Matrix, Rearranged, chunks_of
from .units import OWN, Units, odds_of_columns

MAX_FEATURES = 2048  # half of their Gram matrix takes 17 MB
MAX_UNITS, UNITS_FOR_A_COLUMN, ROOM_BESIDE_PIXELS = 1000, 150, 100
LEAST_UNITS, ROOM_FOR_A_COLUMN = 150, 4  # a wide table gives up units for its columns' own terms
EMBEDDING_FEATURES = 4096  # beyond those: the vectors of text and images, and units of their own
RAMPS_FOR_A_COLUMN, RAMPS_IN_ALL = 24, 250
LEAST_WIDENING = 0.25  # of a range, so that a steady drift adds ramps ever more rarely
GATES, LEAST_GATED_SHARE = 60, 0.1  # for a new range that holds every row, and the least share
# In deviations. The square of a far larger value would round the other rows out of the sums.
WILD = 1000.0
MUTED, DRIFT = "muted", "drift"
# Factors on these kinds' priors. A trend's line comes first, and content has little noise.
PRIOR_FACTORS = {MUTED: 0.0, DRIFT: 0.003, "own": 30.0, "embedding": 50.0, "n-gram": 20.0}

Span = tuple[float, float]


@dataclass(frozen=True)
class Term:
    """A feature of one input: the input itself, or a ramp that rises from 0 to 1 over a `span`."""

    input: int
    span: Span | None = None
    gate: int | None = None
    """A unit that multiplies the ramp, so that a new range gets interactions of its own."""


@dataclass(frozen=True)
class Basis:
    """A constant, then the random units, then the terms in their order of arrival.

    Attributes:
        inputs: Those that have been other than zero.
        ranges: For each number among them, an interval that holds zero and every value seen.
        periods: For each trend, the first and the last value seen.
        wild: Beyond this, a quantity counts only by its logarithm.
    """

    units: Units
    inputs: tuple[Input, ...] = ()
    terms: tuple[Term, ...] = ()
    ranges: dict[str, Span] = field(default_factory=dict)
    periods: dict[str, Span] = field(default_factory=dict)
    wild: float | None = WILD

    @classmethod
    def founded(cls, inputs: Sequence[Input], seed: int) -> Self:
        """The basis for a first batch's inputs, which decide how many units it has."""
        founders = odds_of_columns(inputs)
        if founders:
            room = max(MAX_FEATURES - ROOM_FOR_A_COLUMN * len(founders), LEAST_UNITS)
            count = min(MAX_UNITS, UNITS_FOR_A_COLUMN * len(founders), room)
        elif any(source.place is not None for source in inputs):
            count = MAX_FEATURES - 1 - ROOM_BESIDE_PIXELS
        else:
            count = 0
        widths = Counter(source.column for source in inputs if source.is_vector)
        spare = max(EMBEDDING_FEATURES - widths.total(), 0)
        own = {column: spare // len(widths) for column in widths}
        return cls(Units(seed, count + sum(own.values()), founders, own))

    @property
    def limit(self) -> int:
        """The most features that it may have. Text and images come on top of a table's."""
        vectors = sum(source.is_vector for source in self.inputs)
        return MAX_FEATURES + sum(self.units.own.values()) + vectors

    def __len__(self) -> int:
        return 1 + self.units.count + len(self.terms)

    def grown(self, x: Matrix, inputs: Sequence[Input], rows_before: int) -> Self:
        """With features for the new inputs of `x`, and for values beyond the ranges seen."""
        counts, values = _survey(x, inputs)
        known = {source.name for source in self.inputs}
        new = [source for source in inputs if counts[source.name] and source.name not in known]
        new.sort(key=lambda source: (not source.is_number, -counts[source.name], source.name))
        everything = (*self.inputs, *new)
        linear = [Term(at) for at, i in enumerate(new, len(self.inputs)) if i.kind != "pixel"]
        vectors = [term for term in linear if everything[term.input].is_vector]
        linear = [term for term in linear if not everything[term.input].is_vector]

        numbers = {at: source for at, source in enumerate(everything) if source.is_number}
        pieces = min(RAMPS_FOR_A_COLUMN, max(2, RAMPS_IN_ALL // max(len(numbers), 1)))
        ranges, periods, widening = dict(self.ranges), dict(self.periods), []
        for at, number in numbers.items():
            seen = values[number.name].double()
            seen = self._tamed(seen) if number.kind == "quantity" else seen
            ranges[number.name], added = self._widened(at, number, seen, rows_before, pieces)
            widening += added
            if number.kind == "trend":
                first, last = periods.get(number.name, (0.0, 0.0))
                periods[number.name] = min(first, float(seen.min())), max(last, float(seen.max()))

        # A batch leaves some room for later ones. An input with no term still reaches the units.
        room = 3 * (self.limit - len(self)) // 4
        ramps = [term for term in widening if term.gate is None]
        gated = [term for term in widening if term.gate is not None]
        founders = 0 if rows_before else len(self.units.founders)
        linear = linear[: max(room - len(ramps), 2 * room // 3, founders)]
        terms = (*self.terms, *vectors, *[*linear, *ramps, *gated][:room])
        grown = replace(self, inputs=everything, terms=terms, ranges=ranges, periods=periods)
        return self if grown == self else grown  # which keeps what it has cached

    def _widened(
        self, at: int, number: Input, values: Tensor, rows_before: int, pieces: int
    ) -> tuple[Span, list[Term]]:
        """A number's new range, and ramps across what it has gained at either end."""
        edges, terms = list(self.ranges.get(number.name, (0.0, 0.0))), []
        width = edges[1] - edges[0]
        for side, sign in enumerate((-1, 1)):
            edge = edges[side]
            distances = sign * (values - edge)
            beyond = distances[distances > 0]
            if not len(beyond):
                continue
            share = len(beyond) / (rows_before + len(values))
            # A ramp over a few days would fit their chance events, and carry them forward.
            most = float(beyond.max()) / number.month if number.month else pieces
            count = math.ceil(min(pieces * share, most))
            if width:
                knots = _round_knots(abs(edge), beyond, count, LEAST_WIDENING * width)
                ends = [sign * knot for knot in knots]
            else:
                ends = [sign * knot for knot in _quantiles(beyond, count)]
            terms += [Term(at, span) for span in zip([edge, *ends], ends, strict=False)]
            if width and share > LEAST_GATED_SHARE and number.kind == "quantity":
                gates = self.units.random("gates", number.name, edge).permutation(self.units.count)
                terms += [Term(at, (edge, ends[-1]), int(g)) for g in gates[: int(GATES * share)]]
            edges[side] = ends[-1]
        return (edges[0], edges[1]), terms

    def _tamed(self, values: Tensor) -> Tensor:
        return values if self.wild is None else compressed(values, self.wild)

    def narrowed(self, is_used: Tensor) -> tuple[Self, list[int]]:
        """Without the outer ramps that no row reaches, and the places of the features that stay."""
        first = 1 + self.units.count
        ranges = {name: list(ends) for name, ends in self.ranges.items()}
        for term, used in zip(self.terms, is_used[first:].tolist(), strict=True):
            source = self.inputs[term.input]
            if term.span and term.gate is None and source.kind == "quantity" and not used:
                ends, side = ranges[source.name], term.span[1] > 0
                ends[side] = min(ends[side], term.span[0], key=abs)

        def is_inside(term: Term) -> bool:
            if term.span is None:
                return True
            return abs(term.span[0]) < abs(ranges[self.inputs[term.input].name][term.span[1] > 0])

        kept = {place: term for place, term in enumerate(self.terms, first) if is_inside(term)}
        spans = {name: (low, high) for name, (low, high) in ranges.items()}
        return replace(self, terms=tuple(kept.values()), ranges=spans), [*range(first), *kept]

    def within(self, inputs: Sequence[Input]) -> tuple[Self, list[int]]:
        """With only these inputs, and the places of the features that stay."""
        names, first = {source.name for source in inputs}, 1 + self.units.count
        stay = [at for at, source in enumerate(self.inputs) if source.name in names]
        moved = {old: new for new, old in enumerate(stay)}
        kept = {at: term for at, term in enumerate(self.terms, first) if term.input in moved}
        basis = replace(
            self,
            inputs=tuple(self.inputs[at] for at in stay),
            terms=tuple(replace(term, input=moved[term.input]) for term in kept.values()),
            ranges={name: span for name, span in self.ranges.items() if name in names},
            periods={name: span for name, span in self.periods.items() if name in names},
        )
        return basis, [*range(first), *kept]

    def places(self, inputs: Sequence[Input]) -> list[int]:
        """The index of each of this basis's inputs among `inputs`."""
        places = {source.name: at for at, source in enumerate(inputs)}
        return [places[source.name] for source in self.inputs]

    def aligned(self, x: Matrix, inputs: Sequence[Input]) -> Matrix:
        """The columns of `x` that are this basis's inputs, in its order."""
        return Rearranged(x, columns=self.places(inputs))

    def __call__(self, x: Tensor) -> Tensor:
        """The features of `aligned` rows."""
        if self.wild is not None and x.numel() and x.abs().max() > self.wild:
            is_quantity = x.new_tensor(
                [i.kind == "quantity" for i in self.inputs], dtype=torch.bool
            )
            x = self._tamed(x).where(is_quantity, x)
        features = x.new_empty(len(x), len(self))
        ones, units, terms = features.tensor_split([1, 1 + self.units.count], 1)
        ones.fill_(1)
        torch.mm(torch.cat([compressed(x), ones], 1), self._layer.to(x), out=units).relu_()
        # A linear term must not carry a wild value, such as a typo, into the prediction.
        low, high = self._limits.to(x)
        inside, width = x.clamp(low, high), (high - low).clamp(1e-30, 1e30) * LEAST_WIDENING
        softened = inside + (x - inside).div_(width).asinh_().mul_(width)
        start, end, least, most = self._spans.to(x)
        sources, gated, gates = (places.to(x.device) for places in self._wiring)
        ramps = softened.index_select(1, sources).sub_(start)
        torch.clamp(ramps.div_((end - start).where(end != start, 1)), least, most, out=terms)
        terms[:, gated] *= units[:, gates]
        return features

    def forecasts(self, x: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
        """For each trend, the `aligned` rows outside its period, and the places of its weights."""
        for at, trend in enumerate(self.inputs):
            if trend.kind == "trend":
                first, last = self.periods[trend.name]
                places = [n for n, t in enumerate(self.terms, self.units.count) if t.input == at]
                yield ((x[:, at] < first) | (x[:, at] > last)).nonzero()[:, 0], places

    @cached_property
    def groups(self) -> list[list[str]]:
        """For each feature after the constant, the groups whose scales multiply in its prior.

        The first is its kind. The others are named by a role, a colon and a column.
        """
        orders = self.units.orders
        seen: list[list[str]] = [[] for _ in orders]
        for column, is_member in self.units.members(self.inputs).items():
            for unit in np.flatnonzero(is_member & (orders != 0)):
                seen[unit] += [f"any:{column}", f"units:{column}"]
        kinds = ["own" if order == OWN else f"order {order}" for order in orders]
        groups = [[kind, *names] for kind, names in zip(kinds, seen, strict=True)]
        trends = (source for source in self.inputs if source.kind == "trend")
        has_a_year = {t.column for t in trends if np.ptp(self.periods[t.name]) > 11.5 * t.month}
        for term in self.terms:
            source = self.inputs[term.input]
            kind: str = "linear" if source.is_number else source.kind
            if term.span:
                kind = DRIFT if source.kind == "trend" else "ramp"
            elif kind == "season" and source.column not in has_a_year:
                kind = MUTED  # until then, it would pass for a trend
            if term.gate is None:
                groups.append([kind, f"any:{source.column}", f"{kind}:{source.column}"])
            else:
                groups.append(["gated", f"any:{source.column}", *seen[term.gate]])
        return groups

    @cached_property
    def _layer(self) -> Tensor:
        """The units' weights, with their biases as the last row."""
        return torch.vstack(self.units.layer(self.inputs))

    @cached_property
    def _wiring(self) -> list[Tensor]:
        """Each term's input, the places of the gated terms, and their gates."""
        gates = {at: term.gate for at, term in enumerate(self.terms) if term.gate is not None}
        lists = [term.input for term in self.terms], list(gates), list(gates.values())
        return [torch.from_numpy(np.array(each, np.int64)) for each in lists]

    @cached_property
    def _limits(self) -> Tensor:
        endless = (-math.inf, math.inf)
        limits = [self.ranges[i.name] if i.kind == "quantity" else endless for i in self.inputs]
        return torch.from_numpy(np.reshape(limits, (-1, 2)).T)

    @cached_property
    def _spans(self) -> Tensor:
        """For each term, the inputs that it maps to 0 and 1, and the limits of its value."""
        spans = [(*t.span, 0, 1) if t.span else (0, 1, -math.inf, math.inf) for t in self.terms]
        return torch.from_numpy(np.reshape(spans, (-1, 4)).T.copy())

    def to_json(self) -> dict[str, Any]:
        return dict(zip((each.name for each in fields(self)), astuple(self), strict=True))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        def frozen(values: list[Any]) -> list[Any]:
            return [tuple(value) if isinstance(value, list) else value for value in values]

        inputs = tuple(Input(*frozen(source)) for source in stored["inputs"])
        terms = tuple(Term(*frozen(term)) for term in stored["terms"])
        spans = ({k: (a, b) for k, (a, b) in stored[key].items()} for key in ("ranges", "periods"))
        ranges, periods = spans
        return cls(Units(*stored["units"]), inputs, terms, ranges, periods, stored["wild"])


def _survey(x: Matrix, inputs: Sequence[Input]) -> tuple[dict[str, int], dict[str, Tensor]]:
    """How many rows have each input other than zero, and each number's values."""
    numbers = {source.name: at for at, source in enumerate(inputs) if source.is_number}
    counts, values = torch.zeros(len(inputs), dtype=torch.long, device="cpu"), []
    for chunk in chunks_of(x):
        counts += chunk.count_nonzero(0)
        values.append(chunk[:, list(numbers.values())])
    named = {source.name: count for source, count in zip(inputs, counts.tolist(), strict=True)}
    return named, dict(zip(numbers, torch.cat(values).T, strict=True))


def _round_knots(edge: float, beyond: Tensor, count: int, least: float) -> list[float]:
    """Up to `count` knots that follow the quantiles, and reach at least `least` past the edge.

    They are round numbers, so copies of a model that widen apart share most, and can be merged.
    """
    reach = float(beyond.max())
    end = edge + least if reach <= least else _roundest(edge + reach, edge + 1.25 * reach)
    bounds = [edge, *(edge + quantile for quantile in _quantiles(beyond, count - 1))]
    inner = {_roundest(low, high) for low, high in pairwise(bounds) if low < high}
    return sorted({end, *(knot for knot in inner if knot < end)})


def _roundest(low: float, high: float) -> float:
    """The multiple of the greatest power of two that lies above `low`, and not above `high`."""
    step = 2.0 ** math.ceil(math.log2(high))
    while high // step * step <= low < high:
        step /= 2
    return high // step * step if low < high else high


def _quantiles(values: Tensor, count: int) -> list[float]:
    """Up to `count` different values that divide `values` evenly. The last is the greatest."""
    places = [math.ceil(len(values) * (k + 1) / count) - 1 for k in range(count)]
    return np.unique(np.sort(values.numpy())[places]).tolist()
