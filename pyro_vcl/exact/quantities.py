"""Quantities: a power transform and a noise model that the data choose, and their intervals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..predictions import OpenQuantity
from .evidence import Scales
from .head import MAX_DOUBLE_ROWS, ROUNDING, Head, Rows
from .inputs import Input
from .matrix import CHUNK_ROWS, Matrix, Rearranged, chunks_of
from .records import MAX_RECORDS, priority_sample
from .solver import Solution, leave_one_out
from .sums import Centred

POWERS = (1.0, 0.75, 0.5, 0.25, 0.0)  # 0 is the logarithm
NODES = 100  # quantiles that stand for the error's distribution in a mean
PRIOR_RECORDS = 10  # what a Student's t counts as, beside the records
PLAIN_LEEWAY = 0.3  # the most, in deviations, that the untransformed fit may disagree by
MOST_EXTRA_MISS = 1.02  # over the plain fit's squared error, or that fit gives the means
LEAST_EXCESS = 4.0  # deviations, for an ordinary row; more for one of high leverage
MIN_DISTINCT_ROWS = 20  # with fewer, repeats are the natural state of a table
PLAIN_ODDS = 3.0  # nats in favour of no transform
LEAST_NOISE = 0.4  # the noise model's output, as a share of its mean
MOST_NOISE = 5.0  # in deviations above that mean
NORMAL_SIZE, NORMAL_ROOT = 0.798, 0.822  # the means of |z| and of √|z|, for a standard Normal


def _powers_of(y: Tensor) -> Tensor:
    """One column for each power. Where a value rules a power out, it is finite and never used."""
    roots = (y.clamp_min(0) ** power for power in POWERS[1:-1])
    return torch.stack([y, *roots, y.where(y > 0, 1).log()], -1)


def _midpoints(count: int) -> Tensor:
    return (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) / count


def _student_quantiles(shares: Tensor) -> Tensor:
    """With four degrees of freedom they have a closed form, which saves importing SciPy's."""
    root = (4 * shares * (1 - shares)).sqrt()
    return 2 * (shares - 0.5).sign() * ((root.acos() / 3).cos() / root - 1).sqrt()


def duplicates_as_weights(x: Matrix, y: Tensor, weights: Tensor) -> tuple[Matrix, Tensor, Tensor]:
    """Copies of a row become its weight, or the evidence would take them for a lack of noise.

    Where equal inputs can have different targets, equal rows are taken for separate observations.
    """
    direction = np.random.default_rng(0).standard_normal(x[:1].shape[1])
    keys = np.concatenate([np.einsum("ij,j->i", c.numpy(), direction) for c in chunks_of(x)])
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    if not MIN_DISTINCT_ROWS <= len(first) < len(y) or not y.equal(y[first][group]):
        return x, y, weights
    return (
        Rearranged(x, torch.from_numpy(first)),
        y[first],
        torch.from_numpy(group).bincount(weights),
    )


def _error_size(noise: Solution, outputs: Tensor) -> Tensor:
    """The noise model is linear, so far from the data its outputs must be limited."""
    mean = float(noise.data.target_mean)
    most = mean + MOST_NOISE * math.sqrt(noise.explained_squares(slice(None)) / noise.data.rows)
    return outputs[:, 0].clamp(LEAST_NOISE * mean, most).square()


@dataclass(frozen=True)
class QuantityHead(Head):
    """The sums have two targets for each power: y to that power, and the root of its error's size.

    A record is a weight, and a left-out error in units of its predicted size.

    Attributes:
        origin: A value of y that is subtracted, so that large targets keep their digits.
        least, greatest, least_positive: Of the values seen.
        ranges: Those three for each batch, so that a batch can be taken back.
        squares: Each batch's sums of squared targets, which a wild batch would round away.
        log_sum, zeros: The weighted sum of log y, and the weight of rows where it is undefined.
        power: The place in `POWERS` of the transform that the evidence prefers.
        misses: The left-out squared errors of the plain fit's means, and of the transformed fit's.
    """

    origin: float = 0.0
    least: float = math.inf
    greatest: float = -math.inf
    least_positive: float = 1e300
    log_sum: float = 0.0
    zeros: float = 0.0
    power: int = 0
    misses: Sequence[float] = (0.0, 0.0)
    noise_scales: Scales = field(default_factory=dict)
    ranges: Mapping[int, Sequence[float]] = field(default_factory=dict)
    squares: Mapping[int, Sequence[float]] = field(default_factory=dict)

    def centred(self) -> Centred:
        return self.sums.centred(slice(1, None), slice(len(POWERS)))

    @property
    def predicted(self) -> slice:
        return slice(self.power, self.power + 1)

    def learn(
        self, x: Matrix, inputs: Sequence[Input], y: Tensor, weights: Tensor, source: int = 0
    ) -> Self:
        x, y, weights = duplicates_as_weights(x, y, weights)
        head = replace(self, origin=self.origin if self.sums.rows else float(y.median()))
        ends = float(y.min()), float(y.max()), float(y.where(y > 0, 1e300).min())
        head = head.with_ranges({**self.ranges, source: ends}).plus_logs(y, weights)
        head, rows = head.with_batch(x, inputs, head.targets(y), weights, source)
        squares = {**self.squares, source: (weights @ rows.targets.square()).tolist()}
        head = replace(head, squares=squares)
        # A label at or below zero may rule out the power.
        is_alike = np.sign(head.least) == np.sign(self.least)
        head = (is_alike and head.with_tuning_of(self)) or head.fitted()
        return head.with_records_of(rows, y) if head.solution.misfit[0] else head

    def unlearn(
        self, x: Matrix, inputs: Sequence[Input], y: Tensor, weights: Tensor, source: int
    ) -> Self:
        x, y, weights = duplicates_as_weights(x, y, weights)
        head = self.without_batch(x, inputs, y, weights, source)
        head = head.with_ranges({key: ends for key, ends in self.ranges.items() if key != source})
        head = replace(head, squares={k: own for k, own in self.squares.items() if k != source})
        rounding = ROUNDING
        if head.squares.keys() == head.ledger.keys() and len(y) <= MAX_DOUBLE_ROWS:
            shares = y.new_tensor([head.ledger[key] for key in head.squares])
            squares = shares @ y.new_tensor(list(head.squares.values()))
            head = replace(head, sums=replace(head.sums, squares=squares))
            rounding = ROUNDING**2  # only the sums that are linear in y have been subtracted
        if head.least < head.greatest and head.sums.squares[0] < rounding * self.sums.squares[0]:
            raise InputError(
                "That batch's labels were so large that rounding has erased the others'. Go back "
                "to a copy of the model from before it, or learn the other batches again."
            )
        head = head.plus_logs(y, -self.ledger[source] * weights).fitted(2)
        return head.with_noise_rebuilt(self, self.recorded_after(source)[self.sources != source])

    def discounted(self, rate: float) -> Self:
        parts: Any = {"log_sum": rate * self.log_sum, "zeros": rate * self.zeros}
        return replace(super().discounted(rate), **parts, misses=[rate * m for m in self.misses])

    def fitted(self, rounds: int = 1) -> Self:
        head = self.tuned(rounds, self.choose_power)
        return head.changed(power=head.choose_power(head.solution.misfit)[0].start)

    def calibrated(self) -> Self:
        data = self._noise_data
        scales, _ = self.prior(self._noise_groups, data).tune(data, self.noise_scales)
        return self.changed(noise_scales=scales)

    def targets(self, y: Tensor) -> Tensor:
        """With zeros for the noise model's, which follow from the fit."""
        return F.pad(_powers_of(y) - self.origins, (0, len(POWERS)))

    def with_noise_rebuilt(self, old: Self, is_later: Tensor) -> Self:
        """After a batch has left. The errors that it added, and that it caused, are not known.

        So the noise model's sums are made anew. They follow the `old` head's noise model as far
        as the residuals have kept their size, and otherwise give every row's error one size.
        `is_later` marks the records that were made while the batch was in the posterior.
        """
        count, gram = len(POWERS), self.sums.gram
        before, now = (head.solution.misfit / head.solution.data.rows for head in (old, self))
        ratio = float((now / before)[self.power].nan_to_num(posinf=0))
        trust_in_old = min(ratio, 1 / (ratio or 1)) ** 4
        head = self
        if trust_in_old < 0.5:
            head = replace(self.only_records(~is_later), misses=(0.0, 0.0))

        # One size for all: that at which the records, and a few Normal errors, have the
        # residuals' variance.
        weights, errors = head.records.reshape(-1, 2).T
        spread = len(errors) * (weights @ errors.square() / weights.sum()).nan_to_num()
        spread = (spread + PRIOR_RECORDS / NORMAL_ROOT**4) / (len(errors) + PRIOR_RECORDS)
        root = (now / spread) ** 0.25
        even_cross = torch.outer(gram[0], root)
        even_sizes = NORMAL_SIZE * (root / NORMAL_ROOT) ** 2

        # The old model's sizes, summed over the rows that are left.
        noise, level = old.noise, old.sums.cross[0, count:] / old.sums.gram[0, 0]
        slopes = noise.weights[:, 0] / float(noise.data.target_mean.clamp_min(1e-300))
        shape = gram[:, self._terms] @ slopes + gram[0] * (1 - noise.data.feature_mean @ slopes)
        old_cross = torch.outer(shape, level)
        old_sizes = old.sums.squares[count:] / old.sums.gram[0, 0]

        cross, squares = self.sums.cross.clone(), self.sums.squares.clone()
        cross[:, count:] = even_cross.lerp(old_cross, trust_in_old)
        squares[count:] = gram[0, 0] * even_sizes.lerp(old_sizes, trust_in_old)
        return head.changed(sums=replace(self.sums, cross=cross, squares=squares))

    def predict(self, x: Matrix, inputs: Sequence[Input]) -> OpenQuantity:
        parts = []
        for phi, leverage in self.features_and_leverages(x, inputs):
            outputs = self._limited(self.solution.mean(phi[:, 1:]) + self.origins, leverage)
            noise = _error_size(self.noise, self.noise.mean(phi[:, self._terms]))
            centre, size = outputs[:, self.predicted], (noise * (1 + leverage).sqrt())[:, None]
            plain, mean = self.means(outputs, noise[:, None])
            stddev = self._quantiles(centre, size, _midpoints(NODES)).std(1, keepdim=True)
            # The way back from a transform can go far wrong, as where most targets are zero.
            is_worse = self.misses[1] > MOST_EXTRA_MISS * self.misses[0]
            epistemic = stddev * (leverage / (1 + leverage)).sqrt()[:, None]
            parts.append((centre, size, plain if is_worse else mean, stddev, epistemic, leverage))
        centre, size, mean, stddev, epistemic, leverage = map(torch.cat, zip(*parts, strict=True))
        quantiles = partial(self._quantiles, centre, size)
        least = 0.0 if self.least >= 0 else -math.inf
        return OpenQuantity(mean, stddev, epistemic, quantiles, self.novelty(leverage), least)

    def _limited(self, outputs: Tensor, leverage: Tensor) -> Tensor:
        """An output goes beyond the targets seen only if it is many deviations beyond them.

        Inputs unlike any seen, such as a zero for a gap, can otherwise give absurd values.
        """
        inside = outputs.clamp(*_powers_of(outputs.new_tensor([self.least, self.greatest])))
        excess, noise = outputs - inside, self.solution.misfit / self.solution.data.rows
        unlikely = LEAST_EXCESS**2 * noise * (leverage * (1 + leverage))[:, None] / excess.square()
        return inside + excess * (1 - unlikely.square()).nan_to_num().clamp_min(0)

    def means(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The means of the untransformed fit and of the transformed one.

        They rest on the noise alone, since uncertainty about the weights must not raise a mean.
        """
        nodes = self._quantiles(outputs[:, self.predicted], noise, _midpoints(NODES))
        plain, mean = self._bounded(outputs[:, :1]), nodes.mean(1, keepdim=True)
        # Only the plain fit aims at the mean itself, so it gets a limited say.
        leeway = PLAIN_LEEWAY * nodes.std(1, keepdim=True)
        return plain, mean + (plain - mean).clamp(-leeway, leeway) / 2

    def with_ranges(self, ranges: Mapping[int, Sequence[float]]) -> Self:
        least, greatest, positive = zip(*ranges.values(), strict=True)
        ends: Any = {"least": min(least), "greatest": max(greatest)}
        return replace(self, ranges=ranges, **ends, least_positive=min(positive))

    def plus_logs(self, y: Tensor, weights: Tensor) -> Self:
        is_positive = y > 0
        return replace(
            self,
            log_sum=self.log_sum + float(weights[is_positive] @ y[is_positive].log()),
            zeros=self.zeros + float(weights[~is_positive].sum()),
        )

    @property
    def origins(self) -> Tensor:
        return _powers_of(self.sums.gram.new_tensor(self.origin))

    def choose_power(self, misfit: Tensor) -> tuple[slice, float]:
        """The power of the greatest evidence (Box and Cox, 1964), and its log-Jacobian."""
        rows = float(self.sums.gram[0, 0]) / self.sums.unit_weight
        if self.least < 0 or not misfit.all():
            return slice(0, 1), 0.0
        # A zero stands for anything that rounds to it.
        logs = self.log_sum + self.zeros * math.log(self.least_positive / 2)
        logs *= (rows - 1) / rows / self.sums.unit_weight
        powers = POWERS[:-1] if self.least == 0 else POWERS  # zero has no logarithm
        jacobians = [(rows - 1) * math.log(p or 1) + (p - 1) * logs for p in powers]
        pairs = zip(jacobians, misfit, strict=False)
        evidence = [jacobian - (rows - 1) / 2 * math.log(squares) for jacobian, squares in pairs]
        evidence[0] += PLAIN_ODDS
        best = evidence.index(max(evidence))
        return slice(best, best + 1), jacobians[best]

    def with_records_of(self, rows: Rows, y: Tensor) -> Self:
        """With the batch's left-out errors in the noise model's sums, and in the records."""
        solution, sums, count = self.solution, self.sums, len(POWERS)
        chosen, weight = priority_sample(
            rows.weights, rows.weights, MAX_RECORDS, self.sampling_seed
        )
        phi = self.features(rows.x[chosen].double())
        sampled = solution.leverage(phi[:, 1:])
        leverages = torch.full_like(rows.weights, float(sampled.median()))  # exact ones are costly
        leverages[chosen], parts = sampled, []
        chunks = zip(rows.chunks(self.features), leverages.split(CHUNK_ROWS), strict=True)
        for (chunk, targets, weights), leverage in chunks:
            residuals = targets[:, :count] - solution.mean(chunk[:, 1:])
            errors, leverage = leave_one_out(residuals, leverage, self.sums.relative(weights))
            widening = (1 + leverage[:, None]).sqrt()
            parts.append((errors, widening))
            roots = (errors / widening).abs().sqrt()
            sums = sums.plus_targets(chunk, F.pad(roots, (count, 0)), weights)
        errors, widening = (torch.cat(part)[chosen] for part in zip(*parts, strict=True))

        even = errors[:, self.predicted] / widening
        head, noise = self.changed(sums=sums).with_noise_tuned(phi, even, rows.weights[chosen])
        records = torch.column_stack([self.record_weights(weight), even / noise])
        left_out = widening[:, 0].square() - 1  # their leverages
        sources = torch.full_like(chosen, rows.source)
        head = head.plus_records(records, sources, self.novelty(left_out))
        outputs = rows.targets[chosen, :count] - errors + self.origins
        outputs = self._limited(outputs, left_out)
        squares = (torch.cat(head.means(outputs, noise), 1) - y[chosen, None]).square()
        misses = self.record_weights(weight) @ squares + squares.new_tensor(self.misses)
        return head.changed(misses=misses.tolist())

    def with_noise_tuned(self, phi: Tensor, errors: Tensor, weights: Tensor) -> tuple[Self, Tensor]:
        """With the noise model tuned, and the sizes that it predicts for these left-out rows."""
        data, phi, roots = self._noise_data, phi[:, self._terms], errors.abs().sqrt()
        scales, noise = self.prior(self._noise_groups, data).tune(data, self.noise_scales)
        residuals, weights = roots - noise.mean(phi), self.sums.relative(weights)
        misses, _ = leave_one_out(residuals, noise.leverage(phi), weights)
        sizes = _error_size(noise, roots - misses).clamp_min(1e-300)[:, None]
        return self.changed(noise_scales=scales), sizes

    @property
    def _terms(self) -> slice:
        """The noise model leaves the random units out."""
        return slice(1 + self.basis.units.count, None)

    @property
    def _noise_groups(self) -> list[list[str]]:
        return self.basis.groups[self.basis.units.count :]

    @property
    def _noise_data(self) -> Centred:
        target = len(POWERS) + self.power
        return self.sums.centred(self._terms, slice(target, target + 1))

    @cached_property
    def noise(self) -> Solution:
        data = self._noise_data
        return self.prior(self._noise_groups, data).solve(data, self.noise_scales)

    def _quantiles(self, centre: Tensor, size: Tensor, shares: Tensor) -> Tensor:
        """For each row, the values of y that these `shares` of new observations fall below."""
        errors, cumulative = self._error_distribution
        places = torch.searchsorted(cumulative, shares).clamp_max(len(errors) - 1)
        values, power = centre + size * errors[places], POWERS[self.power]
        if power != 1:
            values = values.clamp_min(0) ** (1 / power) if power else values.clamp_max(300).exp()
        if self.least == 0:  # a bound a hair above zero would shut every zero out
            values = values.where(values >= self.least_positive / 2, 0)
        return self._bounded(values)

    def _bounded(self, y: Tensor) -> Tensor:
        return y.clamp_min(0) if self.least >= 0 else y

    @cached_property
    def _error_distribution(self) -> tuple[Tensor, Tensor]:
        """Errors in rising order, and the share of the weight at or below each."""
        weights, errors = self.records.reshape(-1, 2).T
        weights = weights * weights.sum() / weights.square().sum()  # now they count as rows
        grid = _midpoints(2000)
        tails = 1.4 * _student_quantiles(grid)  # about the scale of a Normal's records
        errors, order = torch.cat([errors, tails]).sort()
        weights = torch.cat([weights, torch.full_like(grid, PRIOR_RECORDS / len(grid))])[order]
        return errors, weights.cumsum(0) / weights.sum()
