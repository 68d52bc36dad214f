"""Classes, as regression on one-hot targets, with probabilities calibrated on left-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..predictions import OpenPrediction
from .calibration import Calibration, with_classes_moved
from .evidence import Scales
from .head import ROUNDING, Head, Rows
from .inputs import Input
from .lines import Lines
from .link import Link, Pool, moderated
from .matrix import Matrix
from .records import Sample, sample_by_class
from .solver import Solution
from .sums import Centred, Sums

# The share of the targets' variance that is added as noise. Without it, separable classes have
# the greatest evidence when every row is fitted exactly.
LEAST_NOISE = 0.02
MIXING, STALE_MIXING = 1.0, 0.3  # records from before a class arrived hardly show its neighbours


def _with_least_noise(sums: Sums) -> Centred:
    data = sums.centred(slice(1, None), slice(None))
    return replace(data, squares=data.squares * (1 + LEAST_NOISE))


@dataclass(frozen=True)
class ClassHead(Head):
    """The exact head for classes. `calibration.py` describes its records.

    Attributes:
        link: The parameters of the `Link`.
        line_scales: The prior's log-scales for a second fit, on `Lines`, if it has one. A record
            then ends with that fit's outputs and errors.
        pool: The parameters of the `Pool` that joins the two fits.
    """

    link: Sequence[float] = ()
    line_scales: Scales | None = None
    pool: Sequence[float] = ()

    def centred(self) -> Centred:
        return _with_least_noise(self.sums)

    @cached_property
    def lines(self) -> Lines:
        return Lines.of(self.basis)

    @cached_property
    def line_solution(self) -> Solution:
        data = _with_least_noise(self.sums.mapped(self.lines.matrix))
        return self.prior(self.lines.groups, data).solve(data, self.line_scales or {})

    def changed(self, **changes: Any) -> Self:
        head = super().changed(**changes)
        vars(head).update({k: v for k, v in vars(self).items() if k in ("lines", "line_solution")})
        return head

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
        if settled := head.with_tuning_of(self):
            return settled.with_records_of(rows, y)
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
        y, blocks = records[is_later, 1].long(), records[:, 2:].split(2 * classes, 1)
        for fit, block in zip(head.calibrations, blocks, strict=True) if is_later.any() else ():
            means, spread = fit.class_moments
            block[is_later, :classes] = means[y] + spread * block[is_later, classes:]
        return head.changed(records=records).calibrated()

    def targets(self, y: Tensor) -> Tensor:
        return (y[:, None] == torch.arange(len(self.sums.squares), device="cpu")).double()

    def fitted(self, rounds: int = 1) -> Self:
        head = self.tuned(rounds)
        for _ in range(0 if self.line_scales is None else rounds):
            data = _with_least_noise(head.sums.mapped(head.lines.matrix))
            scales, solution = head.prior(head.lines.groups, data).tune(
                data, head.line_scales or {}
            )
            head = head.changed(line_scales=scales)
            vars(head)["line_solution"] = solution  # fills the cached property
        return head

    def with_classes(self, places: Sequence[int | None], count: int) -> Self:
        """With each class moved to its place among `count`, or dropped. It must be fitted again."""
        move = self.sums.gram.new_zeros(len(places), count)
        for old, new in enumerate(places):
            if new is not None:
                move[old, new] = 1
        sums = replace(self.sums, cross=self.sums.cross @ move, squares=self.sums.squares @ move)
        fits = 1 if self.line_scales is None else 2
        records = self.records.reshape(-1, 2 + 2 * fits * len(places))
        is_kept = move[records[:, 1].long()].any(1)
        head = replace(self, sums=sums, records=with_classes_moved(records, move, fits))
        return head.only_records(is_kept)

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration(self.solution, self.sums.rows, self.mean_leverage)

    @cached_property
    def calibrations(self) -> list[Calibration]:
        """That of the full fit, and that of any second one."""
        if self.line_scales is None:
            return [self.calibration]
        leverage = self.line_solution.mean_leverage(self.line_solution.data.rows)
        return [self.calibration, Calibration(self.line_solution, self.sums.rows, leverage)]

    @cached_property
    def _link(self) -> Link:
        return replace(self.calibration.link, mixing=0 if self.line_scales is None else MIXING)

    @cached_property
    def _pool(self) -> Pool:
        link, data = self._link, self.line_solution.data
        return Pool(
            link.shares,
            link.spread,
            link.floor,
            counts=link.shares * data.rows,
            variances=data.squares / data.rows,
            residuals=self.line_solution.misfit / data.rows,
        )

    def with_records_of(self, rows: Rows, y: Tensor) -> Self:
        """With records of a batch that it has just learned."""
        if (self.calibration.shares > 0).sum() < 2:
            return self
        chosen, weights = self._sample(rows.weights, y)
        phi, y = self.features(rows.x[chosen].double()), y[chosen]
        learned_with, worth = self.sums.relative(rows.weights[chosen]), self.record_weights(weights)
        outputs, leverage = self.calibration.left_out(phi[:, 1:], y, learned_with)
        records = self.calibration.records(outputs, y, worth)
        for second in self.calibrations[1:]:
            own, _ = second.left_out(self.lines(phi), y, learned_with)
            records = torch.cat([records, second.records(own, y, worth)[:, 2:]], 1)
        sources = torch.full_like(chosen, rows.source)
        return self.plus_records(records, sources, self._novelty(outputs, leverage))

    def sample_of_records(self, records: Tensor) -> Sample:
        return self._sample(records[:, 0], records[:, 1].long())

    def _sample(self, weights: Tensor, y: Tensor) -> Sample:
        return sample_by_class(weights, y, len(self.sums.squares), self.sampling_seed)

    def calibrated(self) -> Self:
        start, blocks = (
            self.records[:, :2],
            self.records[:, 2:].split(2 * len(self.sums.squares), 1),
        )
        pairs = zip(self.calibrations, blocks, strict=True)
        examples = [fit.examples(torch.cat([start, block], 1)) for fit, block in pairs]
        outputs, y, weights = examples[0]
        if self.line_scales is None:
            return self.changed(link=self._link.fit(outputs, y, weights))
        fresh = float((weights[: len(start)].sum() / weights.sum()).nan_to_num())
        mixing = fresh * MIXING + (1 - fresh) * STALE_MIXING
        link = replace(self._link, mixing=mixing).fit(outputs, y, weights)
        both = torch.cat([self._link.logits(outputs, link), examples[1][0]], 1)
        return self.changed(link=link, pool=self._pool.fit(both, y, weights))

    def _probabilities(self, phi: Tensor, outputs: Tensor) -> Tensor:
        if self.line_scales is None:
            return self._link.probabilities(outputs, self.link)
        solution, lines = self.line_solution, self.lines(phi)
        second = moderated(solution.mean(lines), solution.leverage(lines), self._link.shares)
        both = torch.cat([self._link.logits(outputs, self.link), second], 1)
        return self._pool.probabilities(both, self.pool)

    def predict(self, x: Matrix, inputs: Sequence[Input]) -> OpenPrediction:
        parts = []
        for phi, leverage in self.features_and_leverages(x, inputs):
            outputs = moderated(self.solution.mean(phi[:, 1:]), leverage, self._link.shares)
            probs = self._probabilities(phi, outputs)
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
