"""Calibrating a regression on one-hot targets, for the exact head and for the exact guide.

The `Link` from outputs to probabilities is fitted to leave-one-out outputs. Old rows are gone, so
records stand in for them. A record is a weight, a class, the row's left-out outputs, and its
errors: the standardised distance of those outputs from their class's mean.

An old record can speak for today's posterior in three ways:

1. If batches differ only in their inputs, its outputs still hold.
2. If they differ in their classes, its outputs are stale. But its errors still hold, and the
   sums give each class's mean today.
3. If they differ in both, neither holds, and the errors are taken to be Gaussian.

The fit uses all three, and trusts each as far as it shows no bias.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .link import Link, moderated
from .solver import Solution, leave_one_out

LENT_SHARE = 0.05  # of a record's weight, which also counts for another class
GAUSSIAN_BIAS = 0.05  # records with a greater squared bias than this are worse than none

Examples = tuple[Tensor, Tensor, Tensor]
"""Outputs, their classes, and their weights."""


@dataclass(frozen=True)
class Calibration:
    """What one posterior says about its own errors.

    Attributes:
        rows: How many rows it has learned.
        mean_leverage: The mean over those rows.
        has_biases: As for `Link`.
    """

    solution: Solution
    rows: float
    mean_leverage: float
    has_biases: bool = True

    @property
    def shares(self) -> Tensor:
        """Each class's share of the rows."""
        return self.solution.data.target_mean

    @cached_property
    def link(self) -> Link:
        _, spread = self.class_moments
        return Link(self.shares, spread, 1 / (self.rows + 2), self.has_biases)

    @cached_property
    def class_moments(self) -> tuple[Tensor, float]:
        """Each class's mean left-out outputs, and the deviation around those means.

        Every row is given the mean leverage, as in generalised cross-validation.
        """
        data, remaining = self.solution.data, 1 - self.mean_leverage
        counts = (self.shares * data.rows).clamp_min(1e-300)
        shifts = data.cross.T @ self.solution.weights / counts[:, None]
        within = self.solution.explained_squares(slice(None)) - counts @ shifts.square().sum(1)
        one_hot = torch.eye(len(counts)).to(counts)
        means = one_hot - (one_hot - self.shares - shifts) / remaining
        leverage = counts.new_full((1,), self.mean_leverage / remaining)
        spread = math.sqrt(max(float(within), 0) / data.rows / len(counts) / remaining)
        return moderated(means, leverage, self.shares), max(spread, 1e-6)

    def left_out(self, features: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The left-out outputs and leverages of rows that were learned with these `weights`."""
        targets = F.one_hot(y, len(self.shares)).double()
        residuals, leverage = leave_one_out(
            targets - self.solution.mean(features), self.solution.leverage(features), weights
        )
        return moderated(targets - residuals, leverage, self.shares), leverage

    def records(self, outputs: Tensor, y: Tensor, worth: Tensor) -> Tensor:
        """Of left-out `outputs`. `worth` becomes the records' weights."""
        means, spread = self.class_moments
        return torch.column_stack([worth, y, outputs, (outputs - means[y]) / spread])

    def fit(self, records: Tensor) -> list[float]:
        """The parameters of the `link`."""
        return self.link.fit(*self.examples(records))

    def examples(self, records: Tensor) -> Examples:
        """The records in each of their three forms. The weights add up to their effective count."""
        classes = len(self.shares)
        weights, y, outputs, errors = records.split([1, 1, classes, classes], 1)
        weights, y = weights[:, 0] / weights.sum(), y[:, 0].long()
        gaussian = torch.from_numpy(np.random.default_rng(1).standard_normal(errors.shape))
        gaussian -= gaussian.mean(1, keepdim=True)  # the outputs always sum to 1
        forms = [
            (outputs, y, weights),
            self._around_class_means(errors, y, weights),
            self._around_class_means(gaussian, y, weights),
        ]
        trusts = _trust_in_each_form(outputs, errors, y, weights)
        effective_rows = 1 / weights.square().sum()
        all_outputs, all_y, all_weights = zip(*forms, strict=True)
        trusted = [effective_rows * t * w for t, w in zip(trusts, all_weights, strict=True)]
        return torch.cat(all_outputs), torch.cat(all_y), torch.cat(trusted)

    def _around_class_means(self, errors: Tensor, y: Tensor, weights: Tensor) -> Examples:
        """The errors around today's means, with today's shares of the classes.

        Each also counts a little for another class, with those two outputs swapped. That stands
        in for a class whose rows all came before its rivals did.
        """
        classes, rows = len(self.shares), torch.arange(len(y), device="cpu")
        other = torch.from_numpy(np.random.default_rng(0).integers(classes, size=len(y)))
        lent = errors.clone()
        lent[rows, y], lent[rows, other] = errors[rows, other], errors[rows, y]
        weights = torch.cat([weights, LENT_SHARE * weights * classes * self.shares[other]])
        errors, y = torch.cat([errors, lent]), torch.cat([y, other])
        weights = weights * self.shares[y] / y.bincount(weights)[y].clamp_min(1e-300)
        # If the records spread less than the sums say, the rows that they miss spread more.
        size = (weights @ errors.square().mean(1) / weights.sum()).sqrt().clamp(0.1, 1)
        means, spread = self.class_moments
        return means[y] + errors * spread / size, y, weights


def _trust_in_each_form(outputs: Tensor, errors: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Shares for the three forms of the records, which fall with each form's squared bias."""
    classes = outputs.shape[1]
    # Outputs that still hold leave no mean residual.
    residuals = F.one_hot(y, classes) - outputs
    output_bias = (weights @ residuals).square().sum() / (weights @ residuals.square()).sum()
    # Errors that still hold average 0 in each class.
    totals = errors.new_zeros(classes, classes).index_add_(0, y, errors * weights[:, None])
    masses = y.bincount(weights, minlength=classes).clamp_min(1e-300)
    error_bias = (totals.square().sum(1) / masses).sum() / (weights @ errors.square()).sum()
    biases = torch.stack([output_bias, error_bias, errors.new_tensor(GAUSSIAN_BIAS)]).nan_to_num()
    return F.normalize(biases.clamp_min(1e-9) ** -2, p=1, dim=0)


def with_classes_moved(records: Tensor, move: Tensor, fits: int = 1) -> Tensor:
    """`move` has a row for each old class, with a 1 in the column of its new place.

    A record has outputs and errors for each of the `fits` in turn.
    """
    old, new = move.shape
    widths = [1, 1, *[old] * 2 * fits]
    weights, y, *blocks = records.reshape(-1, sum(widths)).split(widths, 1)
    weights = weights * min(old / new, 1) ** 2  # they never met the new classes
    y = move[y[:, 0].long()].argmax(1)
    return torch.column_stack([weights, y, *(block @ move for block in blocks)])
