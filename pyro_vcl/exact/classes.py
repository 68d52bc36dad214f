"""Classes, as regression on one-hot targets, with probabilities calibrated on left-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..predictions import OpenPrediction
from .calibration import Calibration, with_classes_moved
from .head import ROUNDING, Head, Rows
from .inputs import Input
from .link import moderated
from .matrix import Matrix
from .records import Sample, sample_by_class
from .sums import Centred

# The share of the targets' variance that is added as noise. Without it, separable classes have
# the greatest evidence when every row is fitted exactly.
LEAST_NOISE = 0.02


@dataclass(frozen=True)
class ClassHead(Head):
    """The exact head for classes. `calibration.py` describes its records.

    Attributes:
        link: The parameters of the `Link`.
    """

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
        head, rows = head.with_batch(x, inputs, head.targets(y), weights, source)
        return head.fitted().with_records_of(rows, y).calibrated()

    def unlearn(
        self, x: Matrix, inputs: Sequence[Input], y: Tensor, weights: Tensor, source: int
    ) -> Self:
        classes, is_later = len(self.sums.squares), self.recorded_after(source)
        head = self.without_batch(x, inputs, y, weights, source)
        is_left = head.sums.squares > ROUNDING * self.sums.squares
        cross, squares = head.sums.cross * is_left, head.sums.squares * is_left
        head = replace(head, sums=replace(head.sums, cross=cross, squares=squares)).fitted(2)
        # The batch swayed later rows' outputs, but hardly their distance from their class's mean.
        records, is_later = head.records.clone(), is_later[self.sources != source]
        if is_later.any():
            means, spread = head.calibration.class_moments
            restated = means[records[is_later, 1].long()] + spread * records[is_later, -classes:]
            records[is_later, 2 : 2 + classes] = restated
        return head.changed(records=records).calibrated()

    def targets(self, y: Tensor) -> Tensor:
        return (y[:, None] == torch.arange(len(self.sums.squares), device="cpu")).double()

    def fitted(self, rounds: int = 1) -> Self:
        return self.tuned(rounds)

    def with_classes(self, places: Sequence[int | None], count: int) -> Self:
        """With each class moved to its place among `count`, or dropped. It must be fitted again."""
        move = self.sums.gram.new_zeros(len(places), count)
        for old, new in enumerate(places):
            if new is not None:
                move[old, new] = 1
        sums = replace(self.sums, cross=self.sums.cross @ move, squares=self.sums.squares @ move)
        records = self.records.reshape(-1, 2 + 2 * len(places))
        is_kept = move[records[:, 1].long()].any(1)
        head = replace(self, sums=sums, records=with_classes_moved(records, move))
        return head.only_records(is_kept)

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration(self.solution, self.sums.rows, self.mean_leverage)

    def with_records_of(self, rows: Rows, y: Tensor) -> Self:
        """With records of a batch that it has just learned."""
        if (self.calibration.shares > 0).sum() < 2:
            return self
        chosen, weights = self._sample(rows.weights, y)
        features = self.features(rows.x[chosen].double())[:, 1:]
        learned_with = self.sums.relative(rows.weights[chosen])
        outputs, leverage = self.calibration.left_out(features, y[chosen], learned_with)
        records = self.calibration.records(outputs, y[chosen], self.record_weights(weights))
        sources = torch.full_like(chosen, rows.source)
        return self.plus_records(records, sources, self._novelty(outputs, leverage))

    def sample_of_records(self, records: Tensor) -> Sample:
        return self._sample(records[:, 0], records[:, 1].long())

    def _sample(self, weights: Tensor, y: Tensor) -> Sample:
        return sample_by_class(weights, y, len(self.sums.squares), self.sampling_seed)

    def calibrated(self) -> Self:
        return self.changed(link=self.calibration.fit(self.records))

    def predict(self, x: Matrix, inputs: Sequence[Input]) -> OpenPrediction:
        link, parts = self.calibration.link, []
        for phi, leverage in self.features_and_leverages(x, inputs):
            outputs = moderated(self.solution.mean(phi[:, 1:]), leverage, link.shares)
            probs = link.probabilities(outputs, self.link)
            # The weights' share of the outputs' variance, as a share of the entropy.
            information = torch.special.entr(probs).sum(1) * leverage / (1 + leverage)
            parts.append((probs, information, self._novelty(outputs, leverage)))
        return OpenPrediction(*map(torch.cat, zip(*parts, strict=True)))

    def _novelty(self, outputs: Tensor, leverage: Tensor) -> Tensor:
        """A novel row has more leverage than is usual, and a weaker output for its best class."""
        means, _ = self.calibration.class_moments
        usual_outputs = means.diagonal().maximum(self.calibration.shares)
        strongest, best_class = outputs.max(1)
        return self.novelty(leverage, strongest / usual_outputs[best_class])
