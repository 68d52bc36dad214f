"""Classes, as regression on one-hot targets, with probabilities calibrated on left-out rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..predictions import ClassPrediction
from .head import MAX_RECORDS, Head, Rows
from .inputs import Input
from .link import Link
from .sums import Centred

MAX_RECORD_CELLS, MIN_RECORDS = 250_000, 500
LENT_SHARE = 0.05
# The share of the targets' variance that is added as noise. Without it, separable classes have
# the greatest evidence when every row is fitted exactly.
LEAST_NOISE = 0.02


@dataclass(frozen=True)
class ClassHead(Head):
    """A record is a weight, a class, and how far the row's outputs lay from its class's mean.

    The sums give each class's mean outputs, and their spread, under today's posterior. Only the
    shape around them comes from the records, so old records stay usable.

    Attributes:
        mean_leverage: Over all the rows learned.
        link: The parameters of the `Link`.
    """

    mean_leverage: float = 0.0
    link: Sequence[float] = ()

    def centred(self) -> Centred:
        data = self.sums.centred(slice(1, None), slice(None))
        return replace(data, squares=data.squares * (1 + LEAST_NOISE))

    def learn(
        self, x: Tensor, inputs: Sequence[Input], y: Tensor, weights: Tensor, classes: int
    ) -> Self:
        head, rows = self.counted(x, inputs, F.one_hot(y, classes).double(), weights)
        head = head.tuned()
        leverage = (float(head.solution.determined.trace()) + 1) / head.sums.rows
        records = self.records.new_zeros(len(self.records), 2 + classes)
        records[:, : self.records.shape[1]] = self.records
        records[:, 0] *= (len(self.sums.squares) / classes) ** 2  # they never met the new classes
        head = head.changed(mean_leverage=min(leverage, 0.99), records=records)
        return head.with_records(rows, y).calibrated()

    def with_records(self, rows: Rows, y: Tensor) -> Self:
        if (self._shares > 0).sum() < 2:
            return self
        chosen, weight = self._thinned_by_class(rows.weights, y)
        phi, targets = self.basis(rows.x[chosen].double())[:, 1:], rows.targets[chosen]
        residuals, leverages = self.left_out(
            targets - self.solution.mean(phi), self.solution.leverage(phi), rows.weights[chosen]
        )
        means, spread = self._class_moments
        errors = (self._moderated(targets - residuals, leverages) - means[y[chosen]]) / spread
        records = torch.cat([self.records, self.as_records(weight, y[chosen], errors)])
        chosen, weight = self._thinned_by_class(records[:, 0], records[:, 1].long())
        return self.changed(records=torch.column_stack([weight, records[chosen, 1:]]))

    def calibrated(self) -> Self:
        return self.changed(link=self._link.fit(*self._examples()))

    def predict(self, x: Tensor, inputs: Sequence[Input]) -> ClassPrediction:
        parts = []
        for phi in self.features_to_predict(x, inputs):
            leverage = self.solution.leverage(phi[:, 1:])
            outputs = self._moderated(self.solution.mean(phi[:, 1:]), leverage)
            probs = self._link.probabilities(outputs, self.link)
            # The weights' share of the outputs' variance, as a share of the entropy.
            information = torch.special.entr(probs).sum(1) * leverage / (1 + leverage)
            parts.append((probs, information))
        return ClassPrediction(*map(torch.cat, zip(*parts, strict=True)))

    @property
    def _shares(self) -> Tensor:
        return self.solution.data.target_mean

    @cached_property
    def _link(self) -> Link:
        return Link(self._shares, self._class_moments[1], doubt=1 / (self.sums.rows + 2))

    def _moderated(self, outputs: Tensor, leverage: Tensor) -> Tensor:
        """Uncertain outputs shrink towards the classes' shares."""
        return self._shares + (outputs - self._shares) / (1 + leverage[:, None]).sqrt()

    @cached_property
    def _class_moments(self) -> tuple[Tensor, float]:
        """Each class's mean left-out outputs, and the deviation around those means.

        Every row is given the mean leverage, as in generalised cross-validation.
        """
        data, weights, kept = self.solution.data, self.solution.weights, 1 - self.mean_leverage
        counts = (self._shares * data.rows).clamp_min(1e-300)
        shifts = data.cross.T @ weights / counts[:, None]
        within = self.solution.explained(slice(None)) - counts @ shifts.square().sum(1)
        one_hot = torch.eye(len(counts)).to(counts)
        means = one_hot - (one_hot - self._shares - shifts) / kept
        leverage = counts.new_full((1,), self.mean_leverage / kept)
        spread = math.sqrt(max(float(within), 0) / data.rows / len(counts) / kept)
        return self._moderated(means, leverage), max(spread, 1e-6)

    def _thinned_by_class(self, weights: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """A rare class keeps more of its rows."""
        most = min(MAX_RECORDS, max(MAX_RECORD_CELLS // len(self._shares), MIN_RECORDS))
        return self.thinned(weights, weights / y.bincount(weights)[y].sqrt(), most)

    def _examples(self) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs as today's posterior would give them, with their classes and their weights.

        Each record also counts a little for another class, with those two outputs swapped. That
        stands in for a class whose rows all came before its rivals did.
        """
        weights, y, errors = self.records[:, 0], self.records[:, 1].long(), self.records[:, 2:]
        classes, rows = len(self._shares), torch.arange(len(y))
        other = torch.from_numpy(np.random.default_rng(0).integers(classes, size=len(y)))
        lent = errors.clone()
        lent[rows, y], lent[rows, other] = errors[rows, other], errors[rows, y]
        count = weights.sum() ** 2 / weights.square().sum()
        weights = torch.cat([weights, LENT_SHARE * weights * classes * self._shares[other]])
        y, (means, spread) = torch.cat([y, other]), self._class_moments
        weights = weights * count * self._shares[y] / y.bincount(weights)[y].clamp_min(1e-300)
        errors = torch.cat([errors, lent])
        # If the records spread less than the sums say, the rows that they miss spread more.
        size = (weights @ errors.square().mean(1) / weights.sum()).sqrt().clamp(0.1, 1)
        return means[y] + errors * spread / size, y, weights
