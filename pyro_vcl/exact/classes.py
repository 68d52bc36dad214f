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

from ..predictions import OpenPrediction
from .head import MAX_RECORDS, ROUNDING, Head, Rows
from .inputs import Input
from .link import Link
from .matrix import Matrix
from .sums import Centred

MAX_RECORD_CELLS, MIN_RECORDS = 150_000, 500
LENT_SHARE = 0.05  # of a record's weight, for another class
GAUSSIAN_FLAW = 0.05  # records with a greater squared bias than this are worse than none
# The share of the targets' variance that is added as noise. Without it, separable classes have
# the greatest evidence when every row is fitted exactly.
LEAST_NOISE = 0.02
HALF_NOVEL = 4.0  # a row this many times as strange as is usual has a novelty of 0.5

Examples = tuple[Tensor, Tensor, Tensor]
"""Outputs, their classes, and their weights."""


@dataclass(frozen=True)
class ClassHead(Head):
    """A record is a weight, a class, the row's left-out outputs, and their standardised form.

    An old record stands for today's posterior in one of two ways. If batches differ in their
    inputs, its outputs still hold. If they differ in their classes, those outputs are stale, but
    their distance from their class's mean still holds, and the sums give today's means. If
    they differ in both, neither holds, and the errors are taken to be Gaussian.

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
        self,
        x: Matrix,
        inputs: Sequence[Input],
        y: Tensor,
        weights: Tensor,
        classes: int,
        source: int = 0,
    ) -> Self:
        head = self.with_classes(range(len(self.sums.squares)), classes)
        head, rows = head.counted(x, inputs, head.targets(y), weights, source)
        return head.fitted().with_records(rows, y).calibrated()

    def unlearn(
        self, x: Matrix, inputs: Sequence[Input], y: Tensor, weights: Tensor, source: int
    ) -> Self:
        classes, is_later = len(self.sums.squares), self.recorded_after(source)
        head = self.uncounted(Rows(self.basis.aligned(x, inputs), self.targets(y), weights, source))
        is_left = head.sums.squares > ROUNDING * self.sums.squares
        cross, squares = head.sums.cross * is_left, head.sums.squares * is_left
        head = replace(head, sums=replace(head.sums, cross=cross, squares=squares)).fitted(2)
        # The batch swayed later rows' outputs, but hardly their distance from their class's mean.
        records, is_later = head.records.clone(), is_later[self.sources != source]
        if is_later.any():
            means, spread = head.class_moments
            restated = means[records[is_later, 1].long()] + spread * records[is_later, -classes:]
            records[is_later, 2 : 2 + classes] = restated
        return head.changed(records=records).calibrated()

    def targets(self, y: Tensor) -> Tensor:
        return (y[:, None] == torch.arange(len(self.sums.squares), device="cpu")).double()

    def fitted(self, rounds: int = 1) -> Self:
        """A search from afar needs more `rounds`."""
        head = self
        for _ in range(rounds):
            head = head.tuned()
        leverage = (float(head.solution.used.sum()) + 1) / head.solution.data.rows
        return head.changed(mean_leverage=min(leverage, 0.99))

    def with_classes(self, places: Sequence[int | None], count: int) -> Self:
        """With each class moved to its place among `count`, or dropped. It must be fitted again."""
        move = self.sums.gram.new_zeros(known := len(places), count)
        for old, new in enumerate(places):
            if new is not None:
                move[old, new] = 1
        sums = replace(self.sums, cross=self.sums.cross @ move, squares=self.sums.squares @ move)
        weights, y, *outputs = self.records.reshape(-1, 2 + 2 * known).split(
            [1, 1, known, known], 1
        )
        weights = weights * min(known / count, 1) ** 2  # they never met the new classes
        moved = move[y[:, 0].long()]
        records = torch.column_stack([weights, moved.argmax(1), *(part @ move for part in outputs)])
        return replace(self, sums=sums, records=records).only_records(moved.any(1))

    def with_records(self, rows: Rows, y: Tensor) -> Self:
        if (self._shares > 0).sum() < 2:
            return self
        chosen, weight = self._thinned_by_class(rows.weights, y)
        phi, targets = self.basis(rows.x[chosen].double())[:, 1:], rows.targets[chosen]
        residuals, leverages = self.left_out(
            targets - self.solution.mean(phi), self.solution.leverage(phi), rows.weights[chosen]
        )
        means, spread = self.class_moments
        outputs = self._moderated(targets - residuals, leverages)
        errors = (outputs - means[y[chosen]]) / spread
        records = self.as_records(weight, y[chosen], outputs, errors)
        return self.recorded(records, torch.full_like(chosen, rows.source))

    def thinned_records(self, records: Tensor) -> tuple[Tensor, Tensor]:
        return self._thinned_by_class(records[:, 0], records[:, 1].long())

    def calibrated(self) -> Self:
        return self.changed(link=self._link.fit(*self._examples()))

    def predict(self, x: Matrix, inputs: Sequence[Input]) -> OpenPrediction:
        parts = []
        for phi, leverage in self.to_predict(x, inputs):
            outputs = self._moderated(self.solution.mean(phi[:, 1:]), leverage)
            probs = self._link.probabilities(outputs, self.link)
            # The weights' share of the outputs' variance, as a share of the entropy.
            information = torch.special.entr(probs).sum(1) * leverage / (1 + leverage)
            parts.append((probs, information, self._novelty(outputs, leverage)))
        return OpenPrediction(*map(torch.cat, zip(*parts, strict=True)))

    def _novelty(self, outputs: Tensor, leverage: Tensor) -> Tensor:
        """A novel row has an uncertain fit, and no strong output. Both are taken over the usual."""
        strongest, place = outputs.max(1)
        strength = strongest / self.class_moments[0].diagonal()[place].maximum(self._shares[place])
        usual = self.mean_leverage / (1 - self.mean_leverage)
        return 1 / (1 + HALF_NOVEL * usual / leverage * strength.square())

    @property
    def _shares(self) -> Tensor:
        return self.solution.data.target_mean

    @cached_property
    def _link(self) -> Link:
        return Link(self._shares, self.class_moments[1], doubt=1 / (self.sums.rows + 2))

    def _moderated(self, outputs: Tensor, leverage: Tensor) -> Tensor:
        """Uncertain outputs shrink towards the classes' shares."""
        return self._shares + (outputs - self._shares) / (1 + leverage[:, None]).sqrt()

    @cached_property
    def class_moments(self) -> tuple[Tensor, float]:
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
        most = min(MAX_RECORDS, max(MAX_RECORD_CELLS // len(self.sums.squares), MIN_RECORDS))
        return self.thinned(weights, weights / y.bincount(weights)[y].sqrt(), most)

    def _examples(self) -> Examples:
        """The records in both forms, and Gaussian errors. The least flawed count the most."""
        classes = len(self._shares)
        weights, y, outputs, errors = self.records.split([1, 1, classes, classes], 1)
        weights, y = weights[:, 0] / weights.sum(), y[:, 0].long()
        # Outputs that still hold leave no mean residual. Errors that do, average 0 in each class.
        residuals = F.one_hot(y, classes) - outputs
        stale = (weights @ residuals).square().sum() / (weights @ residuals.square()).sum()
        totals = errors.new_zeros(classes, classes).index_add_(0, y, errors * weights[:, None])
        masses = y.bincount(weights, minlength=classes).clamp_min(1e-300)
        atypical = (totals.square().sum(1) / masses).sum() / (weights @ errors.square()).sum()
        flaws = torch.stack([stale, atypical, stale.new_tensor(GAUSSIAN_FLAW)]).nan_to_num()
        shares = F.normalize(flaws.clamp_min(1e-9) ** -2, p=1, dim=0)

        normal = torch.from_numpy(np.random.default_rng(1).standard_normal(errors.shape))
        normal -= normal.mean(1, keepdim=True)  # the outputs always sum to 1
        forms = [(outputs, y, weights), *(self._moved(e, y, weights) for e in (errors, normal))]
        outputs, y, _ = map(torch.cat, zip(*forms, strict=True))
        rows = 1 / weights.square().sum()  # what unequal weights are worth
        return outputs, y, torch.cat([rows * s * f[2] for s, f in zip(shares, forms, strict=True)])

    def _moved(self, errors: Tensor, y: Tensor, weights: Tensor) -> Examples:
        """The errors around today's means, with today's shares of the classes.

        Each also counts a little for another class, with those two outputs swapped. That stands
        in for a class whose rows all came before its rivals did.
        """
        classes, rows = len(self._shares), torch.arange(len(y), device="cpu")
        other = torch.from_numpy(np.random.default_rng(0).integers(classes, size=len(y)))
        lent = errors.clone()
        lent[rows, y], lent[rows, other] = errors[rows, other], errors[rows, y]
        weights = torch.cat([weights, LENT_SHARE * weights * classes * self._shares[other]])
        errors, y = torch.cat([errors, lent]), torch.cat([y, other])
        weights = weights * self._shares[y] / y.bincount(weights)[y].clamp_min(1e-300)
        # If the records spread less than the sums say, the rows that they miss spread more.
        size = (weights @ errors.square().mean(1) / weights.sum()).sqrt().clamp(0.1, 1)
        means, spread = self.class_moments
        return means[y] + errors * spread / size, y, weights
