"""Bayesian linear regression whose prior is chosen by the evidence (MacKay, 1992).

Weight j has the prior N(0, σ² vⱼ), and log vⱼ is a sum of one log-scale for each of its groups.
The noise σ² is profiled out. Each log-scale has a Normal hyperprior, which matters on few rows.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..errors import DivergenceError
from .sums import BLOCK, Centred

KIND_SPREAD, COLUMN_SPREAD = 3.0, 1.0  # the hyperprior's deviations
# The most that the data may outweigh one weight's prior. Beyond it, rounding in the sums counts.
MAX_SIGNAL = 1e5
MAX_RETRIES = 20
MAX_TRIALS, MAX_STEP, TOLERANCE = 12, 2.0, 0.5  # the last in nats
MAX_INVERTED, PROBES = 2048, 64  # only text and images make more weights than that
DESCENT_STEP, SIZE_DECAY, MAX_DESCENT = 0.3, 0.9, 6.0

Scales = dict[str, float]
"""Each group's log-scale, as an offset from the hyperprior's mean."""
Choice = Callable[[Tensor], tuple[slice, float]]
"""From each target's misfit, the targets to explain, and a term to add to their log-evidence."""


def every_target(misfit: Tensor) -> tuple[slice, float]:
    return slice(None), 0.0


class Solution:
    """The posterior of the weights, given their prior variances in units of the noise's."""

    def __init__(self, data: Centred, variances: Tensor) -> None:
        self.data, self.scale = data, variances.sqrt()
        for _ in range(MAX_RETRIES):
            precision = (data.gram * self.scale).mul_(self.scale[:, None])
            precision.diagonal().add_(1)
            self.root, failed = torch.linalg.cholesky_ex(precision)
            if not failed:
                break
            self.scale = self.scale / 3  # rounding has left the Gram matrix slightly indefinite
        else:
            raise DivergenceError("The sums overflowed. Scale the weights or the label.")
        pull = data.cross * self.scale[:, None]
        self.whitened = self.solved(pull)
        self.weights = self.whitened * self.scale[:, None]
        # The squared residuals, plus the prior's penalty.
        self.misfit = (data.squares - (pull * self.whitened).sum(0)).maximum(1e-12 * data.squares)

    @cached_property
    def determined(self) -> Tensor:
        """One minus the whitened covariance. Its trace counts the weights that the data fix."""
        share = torch.cholesky_inverse(self.root).neg_()
        share.diagonal().add_(1)
        return share

    @property
    def is_large(self) -> bool:
        return len(self.root) > MAX_INVERTED

    @cached_property
    def used(self) -> Tensor:
        """The diagonal of `determined`. For many weights, an unbiased estimate (Hutchinson)."""
        if not self.is_large:
            return self.determined.diagonal()
        signs, products = self._probes
        return (signs * products).mean(1)

    def overlap(self, design: Tensor) -> Tensor:
        """`determined`, squared, summed over each pair of groups. For many weights, a bound."""
        if not self.is_large:
            return design.T @ (self.determined.square() @ design)
        return design.T @ (self._probes[1].square().mean(1, keepdim=True) * design)

    @cached_property
    def _probes(self) -> tuple[Tensor, Tensor]:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(self.root), PROBES))
        return (probes := torch.from_numpy(signs)), probes - self.solved(probes)

    def solved(self, right: Tensor) -> Tensor:
        """The whitened covariance times `right`. torch.cholesky_solve would copy the root."""
        half = torch.linalg.solve_triangular(self.root, right, upper=False)
        return torch.linalg.solve_triangular(self.root.T, half, upper=True)

    def explained(self, features: list[int] | slice, targets: slice = slice(None)) -> float:
        """The sum of squares of these features' part in the fitted values."""
        weights, gram = self.weights[features][:, targets], self.data.gram[features][:, features]
        return max(float((weights * (gram @ weights)).sum()), 0.0)

    def mean(self, features: Tensor) -> Tensor:
        centred = features - self.data.feature_mean.to(features)
        return self.data.target_mean + centred @ self.weights.to(features)

    def leverage(self, features: Tensor) -> Tensor:
        """The variance of each row's mean, in units of the noise's."""
        if features.dtype == torch.float64:
            return self.whitened_rows(features).square_().sum(0) + 1 / self.data.rows
        centred = features - self.data.feature_mean.to(features)
        parts = [(centred[:, : len(block)] @ block).square_().sum(1) for block in self._whitening]
        return torch.stack(parts).sum(0).double() + 1 / self.data.rows

    @cached_property
    def _whitening(self) -> list[Tensor]:
        """For long files: products with a triangular inverse's blocks are faster than a solve."""
        inverse = torch.linalg.solve_triangular(self.root, self.scale.diag(), upper=False).T
        inverse = inverse.where(inverse.abs() > 1e-18, 0).float()  # subnormal numbers are slow
        starts = range(0, len(inverse), BLOCK)
        return [inverse[: at + BLOCK, at : at + BLOCK].contiguous() for at in starts]

    def whitened_rows(self, features: Tensor) -> Tensor:
        """A column for each row. Their products are the covariances of the rows' means."""
        z = (features - self.data.feature_mean.to(features)).mul_(self.scale.to(features))
        return torch.linalg.solve_triangular(self.root.to(z), z.T, upper=False)


@dataclass(frozen=True)
class Prior:
    """The prior's structure: each weight's groups, and its variance when every log-scale is 0."""

    groups: Sequence[Sequence[str]]
    base: Tensor

    def solve(self, data: Centred, scales: Mapping[str, float]) -> Solution:
        return Solution(data, self._variances(data, self._vector(scales)))

    def tune(
        self, data: Centred, start: Mapping[str, float], choose: Choice = every_target
    ) -> tuple[Scales, Solution]:
        """Climb the evidence from `start` by Fisher scoring, halving any step that fails."""
        theta, step = self._vector(start), None
        best, solution, chosen = self._evidence(data, theta, choose)
        for _ in range(MAX_TRIALS if data.rows > 2 and solution.misfit[chosen].sum() else 0):
            if step is None:
                step, gain = self._step(solution, theta, chosen)
            if gain < TOLERANCE * (
                _outputs(solution.misfit[chosen]) * 4 if solution.is_large else 1
            ):
                break
            evidence, *trial = self._evidence(data, theta + step, choose)
            if evidence > best:
                theta, step, best, (solution, chosen) = theta + step, None, evidence, trial
            else:
                step, gain = step / 2, gain / 4
        return self._named(theta), solution

    def descend(
        self, solution: Solution, start: Scales, sizes: Scales, pull: Tensor, targets: slice
    ) -> tuple[Scales, Scales]:
        """One step of RMSprop on the squared errors of rows that `solution` has not seen.

        `pull` is their centred features times their errors. `sizes` are the running means of the
        squared gradients, which are returned too.
        """
        whitened = solution.solved(pull * solution.scale[:, None])
        slope = self._design.T @ (whitened * solution.whitened[:, targets]).sum(1)
        squares = self._vector(sizes)
        squares = squares.where(squares > 0, slope**2).lerp(slope**2, 1 - SIZE_DECAY)
        theta = self._vector(start) + DESCENT_STEP * slope / squares.sqrt().clamp_min(1e-300)
        return self._named(theta.clamp(-MAX_DESCENT, MAX_DESCENT)), self._named(squares)

    def _named(self, vector: Tensor) -> Scales:
        return dict(zip(self._names, vector.tolist(), strict=True))

    def _evidence(self, data: Centred, theta: Tensor, choose: Choice) -> tuple:
        solution = Solution(data, self._variances(data, theta))
        chosen, extra = choose(solution.misfit)
        misfit = solution.misfit[chosen]
        fit = (data.rows - 1) / 2 * misfit.sum().log() + solution.root.diagonal().log().sum()
        penalty = (self._precision * theta**2).sum() / 2
        return float(extra - _outputs(misfit) * fit - penalty), solution, chosen

    def _step(self, solution: Solution, theta: Tensor, chosen: slice) -> tuple[Tensor, float]:
        """The next step, and the nats that it should gain."""
        misfit, freedom = solution.misfit[chosen], solution.data.rows - 1
        is_free = solution.scale**2 < 0.99 * _ceiling(solution.data)
        used = solution.used
        slope = freedom * solution.whitened[:, chosen].square().sum(1) / misfit.sum() - used
        design = self._design * (is_free | (slope < 0))[:, None]
        information = solution.overlap(design)
        shared = design.T @ used  # with the noise
        information = information.addr_(shared, shared, alpha=-1 / freedom) * _outputs(misfit) / 2
        gradient = design.T @ slope * _outputs(misfit) / 2 - self._precision * theta
        # Where the data pull hard, the expected curvature is far too low.
        curvature = information + (self._precision + gradient.abs() / MAX_STEP / 2).diag()
        step = torch.linalg.solve(curvature, gradient).clamp(-MAX_STEP, MAX_STEP)
        return step, float(gradient @ step) / 2

    def _variances(self, data: Centred, theta: Tensor) -> Tensor:
        return (self.base * (self._design @ theta).exp()).minimum(_ceiling(data))

    def _vector(self, scales: Mapping[str, float]) -> Tensor:
        return self.base.new_tensor([scales.get(name, 0.0) for name in self._names])

    @cached_property
    def _names(self) -> dict[str, int]:
        names = dict.fromkeys(name for groups in self.groups for name in groups)
        return {name: at for at, name in enumerate(names)}

    @cached_property
    def _design(self) -> Tensor:
        design = self.base.new_zeros(len(self.groups), len(self._names))
        rows = [row for row, groups in enumerate(self.groups) for _ in groups]
        design[rows, [self._names[name] for groups in self.groups for name in groups]] = 1
        return design

    @cached_property
    def _precision(self) -> Tensor:
        spreads = [COLUMN_SPREAD if ":" in name else KIND_SPREAD for name in self._names]
        return self.base.new_tensor(spreads) ** -2


def _outputs(misfit: Tensor) -> int:
    """Several targets are one-hot, so the last follows from the others."""
    return max(len(misfit) - 1, 1)


def _ceiling(data: Centred) -> Tensor:
    squares = data.gram.diagonal() + data.rows * data.feature_mean**2
    return MAX_SIGNAL / squares.clamp_min(math.ulp(1.0))
