"""Merging heads that grew from one base: their likelihoods multiply, so their sums add.

The copies have gained different features. A merged feature must be known on every copy's rows:
as one of that copy's features, as a weighted sum of its ramps, or as zero.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .basis import Basis, Span, Term
from .classes import ClassHead
from .quantities import QuantityHead

SomeHead = TypeVar("SomeHead", ClassHead, QuantityHead)


class NamedTerm(NamedTuple):
    """A term, by its input's name and not by its place."""

    input: str
    span: Span | None
    gate: int | None


class Terms:
    """One copy's terms, and what can be made of them."""

    def __init__(self, basis: Basis) -> None:
        self.basis, self.inputs = basis, {source.name for source in basis.inputs}
        self.places = {
            NamedTerm(basis.inputs[term.input].name, term.span, term.gate): place
            for place, term in enumerate(basis.terms, 1 + basis.units.count)
        }
        self.ramps: dict[tuple[str, int | None], list[Span]] = defaultdict(list)
        for name, span, gate in self.places:
            if span:
                self.ramps[name, gate].append(span)

    def reach(self, name: str, sign: float) -> float:
        """How far from zero this copy's rows may lie, on the side of `sign`."""
        return abs(self.basis.ranges.get(name, (0, 0))[sign > 0])

    def can_bend(self, name: str, knot: float) -> bool:
        """Whether this copy has a knot there, or has no rows beyond it."""
        is_own = any(knot in span for span in self.ramps[name, None])
        return is_own or abs(knot) >= self.reach(name, knot)

    def combination(self, term: NamedTerm) -> dict[int, float] | None:
        """Weights for features that add up to `term` on this copy's rows, if there are any."""
        if term in self.places:
            return {self.places[term]: 1.0}
        if term.span is None:
            return None if term.input in self.inputs else {}
        (at, end), weights = term.span, {}
        steps = {start: stop for start, stop in self.ramps[term.input, term.gate] if stop * end > 0}
        while abs(at) < min(abs(end), self.reach(term.input, end)):
            if at not in steps or abs(steps[at]) > abs(end):
                return None
            place = self.places[term._replace(span=(at, steps[at]))]
            weights[place], at = (steps[at] - at) / (end - term.span[0]), steps[at]
        return weights


def merged(base: SomeHead, heads: Sequence[SomeHead]) -> SomeHead:
    """The head that has the base's rows once, and each copy's own. Classes must be in one order."""
    every = [base] + list(heads)  # noqa: RUF005 (mypy cannot follow a starred one)
    copies = [Terms(head.basis) for head in every]
    room = _basis([copy.basis for copy in copies], []).limit - 1 - base.basis.units.count
    terms = [t for t in _candidates(copies) if all(c.combination(t) is not None for c in copies)][
        :room
    ]
    shared, *sums = (
        head.sums.mapped(_to_merged_features(copy, terms))
        for head, copy in zip(every, copies, strict=True)
    )
    head = replace(
        base,
        basis=_basis([copy.basis for copy in copies], terms),
        sums=reduce(operator.add, (each - shared for each in sums), shared),
        ledger={source: share for h in every for source, share in h.ledger.items()},
    )
    if isinstance(head, QuantityHead):
        head = _with_label_summaries(head, heads)
    head = head.fitted(2)
    for copy in heads:
        is_own = ~torch.isin(copy.sources, copy.sources.new_tensor([0, *base.ledger]))
        if is_own.any():
            own = copy.only_records(is_own)
            head = head.plus_records(own.records, own.sources, own.novelties)
    return head.calibrated()


def _candidates(copies: Sequence[Terms]) -> Iterator[NamedTerm]:
    """Where copies have different knots in one range, only those that all can follow are kept."""
    terms = list(dict.fromkeys(term for copy in copies for term in copy.places))
    yield from (term for term in terms if term.span is None)
    knots: dict[tuple[str, bool], set[float]] = defaultdict(set)
    for name, span, gate in terms:
        if span and gate is None:
            knots[name, span[1] > 0] |= {
                k for k in span if all(c.can_bend(name, k) for c in copies)
            }
    for (name, _), kept in knots.items():
        yield from (NamedTerm(name, span, None) for span in pairwise(sorted(kept, key=abs)))
    yield from (term for term in terms if term.gate is not None)


def _to_merged_features(copy: Terms, terms: Sequence[NamedTerm]) -> Tensor:
    """It turns a copy's features into the merged ones."""
    first = 1 + copy.basis.units.count
    matrix = torch.zeros(first + len(terms), len(copy.basis), dtype=torch.float64, device="cpu")
    matrix.diagonal()[:first] = 1
    for row, term in enumerate(terms, first):
        for place, weight in (copy.combination(term) or {}).items():
            matrix[row, place] = weight
    return matrix.to_sparse()


def _basis(bases: Sequence[Basis], terms: Sequence[NamedTerm]) -> Basis:
    inputs = {source.name: source for basis in bases for source in basis.inputs}
    places = {name: place for place, name in enumerate(inputs)}
    return Basis(
        bases[0].units,
        tuple(inputs.values()),
        tuple(Term(places[name], span, gate) for name, span, gate in terms),
        _spanning([basis.ranges for basis in bases]),
        _spanning([basis.periods for basis in bases]),
        None if any(basis.wild is None for basis in bases) else bases[0].wild,
    )


def _spanning(spans: Sequence[dict[str, Span]]) -> dict[str, Span]:
    ends: dict[str, list[float]] = defaultdict(list)
    for name, span in (item for each in spans for item in each.items()):
        ends[name] += span
    return {name: (min(values), max(values)) for name, values in ends.items()}


def _with_label_summaries(base: QuantityHead, heads: Sequence[Any]) -> QuantityHead:
    def total(shared: float, values: Iterator[float]) -> float:
        return shared + sum(value - shared for value in values)

    return replace(
        base.with_ranges({key: ends for h in (base, *heads) for key, ends in h.ranges.items()}),
        squares={key: own for h in (base, *heads) for key, own in h.squares.items()},
        log_sum=total(base.log_sum, (head.log_sum for head in heads)),
        zeros=total(base.zeros, (head.zeros for head in heads)),
        misses=[
            max(total(m, (h.misses[at] for h in heads)), 0) for at, m in enumerate(base.misses)
        ],
    )
