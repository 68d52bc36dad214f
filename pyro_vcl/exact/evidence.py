"""Bayesian linear regression whose prior is chosen by the evidence (MacKay, 1992).

Weight j has the prior N(0, σ² vⱼ), and log vⱼ is a sum of one log-scale for each of its groups.
The noise σ² is profiled out. Each log-scale has a hyperprior, which matters on few rows.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .solver import Solution
from .sums import CPU, Centred

KIND_SPREAD, COLUMN_SPREAD = 3.0, 1.0  # the hyperprior's deviations
# Where a prior selects columns, these roles' log-scales have the upper tail of Student's t.
SPARSE_ROLES, SPARSE_SPREAD, TAIL_FREEDOM = ("linear:", "ramp:", "indicator:"), 0.8, 2
ROWS_FOR_A_COLUMN = 30  # with fewer, its other roles get a narrower hyperprior
HALF_HEARD_ROWS = 10  # a class with this many has half of a common class's say
# The most that the data may outweigh one weight's prior. Beyond it, rounding in the sums counts.
MAX_SIGNAL = 1e5
MAX_TRIALS, MAX_STEP = 12, 2.0
TOLERANCE = 0.5  # the search ends when a step would gain fewer nats than this
DESCENT_STEP, SIZE_DECAY, MAX_DESCENT = 0.3, 0.9, 6.0

Scales = dict[str, float]
"""Each group's log-scale, as an offset from the hyperprior's mean."""
Choice = Callable[[Tensor], tuple[slice, float]]
"""From each target's misfit, the targets to explain, and a term to add to their log-evidence."""


def every_target(misfit: Tensor) -> tuple[slice, float]:
    return slice(None), 0.0


@dataclass(frozen=True)
class Prior:
    """The prior's structure: each weight's groups, and its variance when every log-scale is 0.

    Attributes:
        device: Where its solutions are found.
        selects_columns: Whether a few columns may stand far above the rest. The rest then stay
            close together where the rows are few, since many free scales would fit the noise.
            Each target is standardised too, so that a rare class's columns are found.
    """

    groups: Sequence[Sequence[str]]
    base: Tensor
    device: torch.device = CPU
    selects_columns: bool = False

    def solve(self, data: Centred, scales: Mapping[str, float]) -> Solution:
        return Solution(data, self._variances(data, self._vector(scales)), self.device)

    def tune(
        self, data: Centred, start: Mapping[str, float], choose: Choice = every_target
    ) -> tuple[Scales, Solution]:
        """Climb the evidence from `start` by Fisher scoring, halving any step that fails."""
        theta, step = self._vector(start), None
        best, solution, chosen = self._evidence(data, theta, choose)
        has_evidence = data.rows > 2 and solution.misfit[chosen].sum()
        for _ in range(MAX_TRIALS if has_evidence else 0):
            if step is None:
                step, gain = self._step(solution, theta, chosen)
            # A large solution's gain is only an estimate, and each of its trials is slow.
            leeway = 4 * _free_targets(solution.misfit[chosen]) if solution.is_large else 1
            if gain < TOLERANCE * leeway:
                break
            evidence, new_solution, new_chosen = self._evidence(data, theta + step, choose)
            if evidence > best:
                best, solution, chosen = evidence, new_solution, new_chosen
                theta, step = theta + step, None
            else:
                step, gain = step / 2, gain / 4
        return self._named(theta), solution

    def descend(
        self, solution: Solution, start: Scales, sizes: Scales, cross: Tensor, targets: slice
    ) -> tuple[Scales, Scales]:
        """One step of RMSprop on the squared errors of rows that `solution` has not seen.

        `cross` is their centred features times their errors. `sizes` are the running means of the
        squared gradients, which are returned too.
        """
        whitened = solution.times_covariance(cross * solution.scale[:, None])
        slope = self._design.T @ (whitened * solution.whitened[:, targets]).sum(1)
        squares = self._vector(sizes)
        squares = squares.where(squares > 0, slope**2).lerp(slope**2, 1 - SIZE_DECAY)
        theta = self._vector(start) + DESCENT_STEP * slope / squares.sqrt().clamp_min(1e-300)
        return self._named(theta.clamp(-MAX_DESCENT, MAX_DESCENT)), self._named(squares)

    def _named(self, vector: Tensor) -> Scales:
        return dict(zip(self._names, vector.tolist(), strict=True))

    def _evidence(
        self, data: Centred, theta: Tensor, choose: Choice
    ) -> tuple[float, Solution, slice]:
        """The log-evidence of the log-scales `theta`, their solution, and the targets chosen."""
        solution = Solution(data, self._variances(data, theta), self.device)
        chosen, extra = choose(solution.misfit)
        misfit = solution.misfit[chosen]
        half_log_determinant = solution.root.diagonal().log().sum().cpu()
        fit = (data.rows - 1) / 2 * (
            misfit * self._say(data, chosen)
        ).sum().log() + half_log_determinant
        penalty, _ = self._hyperprior(theta, data.rows)
        return float(extra - _free_targets(misfit) * fit - penalty), solution, chosen

    def _step(self, solution: Solution, theta: Tensor, chosen: slice) -> tuple[Tensor, float]:
        """The next step, and the nats that it should gain."""
        misfit, freedom = solution.misfit[chosen], solution.data.rows - 1
        is_free = solution.scale**2 < 0.99 * _max_variances(solution.data)
        determined = solution.determined_shares
        say = self._say(solution.data, chosen)
        squares = (solution.whitened[:, chosen].square() * say).sum(1)
        slope = freedom * squares / (misfit * say).sum() - determined
        design = self._design * (is_free | (slope < 0))[:, None]
        information = solution.overlap(design)
        shared = design.T @ determined  # the information that each scale shares with the noise
        targets = _free_targets(misfit)
        information = information.addr_(shared, shared, alpha=-1 / freedom) * targets / 2
        _, precision = self._hyperprior(theta, solution.data.rows)
        gradient = design.T @ slope * targets / 2 - precision * theta
        # Where the data pull hard, the expected curvature is far too low.
        curvature = information + (precision + gradient.abs() / MAX_STEP / 2).diag()
        step = torch.linalg.solve(curvature, gradient).clamp(-MAX_STEP, MAX_STEP)
        return step, float(gradient @ step) / 2

    def _say(self, data: Centred, chosen: slice) -> Tensor | float:
        """What each target's squared errors are multiplied by."""
        squares = data.squares[chosen]
        return 1 / (squares + HALF_HEARD_ROWS) if self.selects_columns and len(squares) > 1 else 1.0

    def _variances(self, data: Centred, theta: Tensor) -> Tensor:
        return (self.base * (self._design @ theta).exp()).minimum(_max_variances(data))

    def _vector(self, scales: Mapping[str, float]) -> Tensor:
        return self.base.new_tensor([scales.get(name, 0.0) for name in self._names])

    @cached_property
    def _names(self) -> dict[str, int]:
        names = dict.fromkeys(name for groups in self.groups for name in groups)
        return {name: at for at, name in enumerate(names)}

    @cached_property
    def _design(self) -> Tensor:
        """A row for each weight, with a 1 in the column of each of its groups."""
        design = self.base.new_zeros(len(self.groups), len(self._names))
        rows = [row for row, groups in enumerate(self.groups) for _ in groups]
        design[rows, [self._names[name] for groups in self.groups for name in groups]] = 1
        return design

    def _hyperprior(self, theta: Tensor, rows: float) -> tuple[Tensor, Tensor]:
        """Its negative log-density, and that function's gradient divided by `theta`."""
        column_spread, names = COLUMN_SPREAD, self._names
        if self.selects_columns:
            columns = max(sum(name.startswith("any:") for name in names), 1)
            column_spread *= min(rows / columns / ROWS_FOR_A_COLUMN, 1) ** 0.5
        has_tail = [self.selects_columns and name.startswith(SPARSE_ROLES) for name in names]
        tails = theta.new_tensor(has_tail, dtype=torch.bool)
        spreads = theta.new_tensor([column_spread if ":" in n else KIND_SPREAD for n in names])
        precision = spreads.masked_fill(tails, SPARSE_SPREAD) ** -2
        squares, is_in_tail = precision * theta**2, tails & (theta > 0)
        excess = squares / (TAIL_FREEDOM + 1)
        penalties = torch.where(is_in_tail, (TAIL_FREEDOM + 1) * excess.log1p(), squares)
        return penalties.sum() / 2, precision / (1 + excess * is_in_tail)


def _free_targets(misfit: Tensor) -> int:
    """Several targets are one-hot, so the last follows from the others."""
    return max(len(misfit) - 1, 1)


def _max_variances(data: Centred) -> Tensor:
    squares = data.gram.diagonal() + data.rows * data.feature_mean**2
    return MAX_SIGNAL / squares.clamp_min(math.ulp(1.0))
