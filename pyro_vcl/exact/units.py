"""Random ReLU units. Every draw is seeded by a name, so a new input changes no other's weights."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .inputs import Input

ORDERS = {1: 0.1, 2: 0.4, 3: 0.35, 0: 0.15}  # shares of units, by the columns seen; 0 sees them all
OWN = -1  # the order of a unit that belongs to one column of text or images
BIAS_SCALE = 0.8
WINDOW = 0.35  # the share of an image's height and width that a unit sees


def odds_of_columns(inputs: Sequence[Input]) -> dict[str, float]:
    """How often a unit picks each column. It never picks pixels: it sees a window of them."""
    if any(source.kind == "pixel" for source in inputs):
        return {}
    odds = {i.column: 1.0 for i in inputs if i.kind in ("quantity", "indicator")}
    return odds | {i.column: 2.0 for i in inputs if i.kind == "quantity"}


@dataclass(frozen=True)
class Units:
    """Each unit picks its columns among the first batch's `founders`. Later columns join some.

    No unit sees a date's trend or season. It would fit passing events, such as a day's weather,
    and extrapolate them wildly.

    Attributes:
        own: For each column of text or images, how many units see it alone. They are the last.
    """

    seed: int
    count: int
    founders: dict[str, float]
    own: dict[str, int] = field(default_factory=dict)

    def random(self, *names: object, seed: int | None = None) -> np.random.RandomState:
        """NumPy keeps this generator's stream fixed, so a file need not store what it draws.

        A `seed` stands in for the hash of the last name.
        """
        keys = [zlib.crc32(str(name).encode(errors="replace")) for name in (self.seed, *names)]
        return np.random.RandomState(keys if seed is None else [*keys[:-1], seed])

    @cached_property
    def orders(self) -> np.ndarray:
        orders = np.zeros(self.count, int)
        if self.founders:
            orders = self.random("orders").choice(list(ORDERS), self.count, p=list(ORDERS.values()))
        orders[self.count - sum(self.own.values()) :] = OWN
        return orders

    def members(self, inputs: Sequence[Input]) -> dict[str, np.ndarray]:
        """For each column, which units see it."""
        members, is_dense = dict(self._founding_members), self.orders == 0
        for source in inputs:
            if source.kind in ("trend", "season"):
                members[source.column] = np.zeros(self.count, bool)
            elif source.column not in members and not source.place:
                draws = self.random("race", source.column).random_sample(self.count)
                members[source.column] = is_dense | (draws < 2 / (len(self.founders) + 3))
                members[source.column] &= self.orders != OWN
        end = self.count
        for column, count in self.own.items():
            members.setdefault(column, np.zeros(self.count, bool))[end - count : end] = True
            end -= count
        return members

    def layer(self, inputs: Sequence[Input]) -> tuple[Tensor, Tensor]:
        """The weights from `inputs`, and the biases."""
        members, columns = self.members(inputs), len(self.founders) or 1
        scale = np.where(self.orders, np.minimum(abs(self.orders), columns), columns) ** -0.5
        centres = self.random("windows").uniform(WINDOW / 3, 1 - WINDOW / 3, (2, self.count)).T
        weights = np.zeros((len(inputs), self.count))
        for row, source in zip(weights, inputs, strict=True):
            if source.place:
                is_seen = np.abs(centres - source.place).max(1) <= WINDOW / 2
            else:
                is_seen = members[source.column]
            row[:] = self.random("weights", source.name, seed=source.seed).standard_normal(
                self.count
            )
            row *= scale * is_seen
        biases = self.random("biases").standard_normal(self.count) * BIAS_SCALE
        # An encoder's vector has only a direction, and a bias would leave many units nearly linear.
        for column in {source.column for source in inputs if source.kind == "embedding"}:
            biases[members[column] & (self.orders == OWN)] = 0
        return torch.from_numpy(weights), torch.from_numpy(biases)

    @cached_property
    def _founding_members(self) -> dict[str, np.ndarray]:
        """A race, in which a unit takes the columns that finish first."""
        times = [
            self.random("race", column).exponential(1 / odds, self.count)
            for column, odds in self.founders.items()
        ]
        ranks = np.reshape(times, (len(times), self.count)).argsort(0).argsort(0)
        return dict(zip(self.founders, (ranks < self.orders) | (self.orders == 0), strict=True))
