"""Bayesian linear regression in closed form, for the exact head and for the exact guide.

Variances are in units of the noise's. Dividing each weight by its prior deviation "whitens" it,
and the whitened precision I + S G S is then well conditioned, for the Gram matrix G.
"""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..errors import DivergenceError
from .sums import BLOCK, CPU, Centred

MAX_RETRIES = 20
MAX_INVERTED = 2048  # only text and images make more weights than that
PROBES = 64


class Solution:
    """The posterior of the weights, given their prior variances. The intercept's prior is flat.

    The precision is factorised on `device`, and its root stays there. Rows' features may be
    there too. The data and the results are on the CPU.

    Attributes:
        scale: The weights' prior deviations.
        root: The Cholesky factor of the whitened precision.
        weights, whitened: The posterior means, and those divided by `scale`.
        misfit: For each target, the squared residuals plus the prior's penalty.
    """

    def __init__(self, data: Centred, variances: Tensor, device: torch.device = CPU) -> None:
        self.data, self.scale = data, variances.sqrt()
        for _ in range(MAX_RETRIES):
            scale = self.scale.to(device)
            precision = (data.gram.to(device) * scale).mul_(scale[:, None])
            precision.diagonal().add_(1)
            self.root, failed = torch.linalg.cholesky_ex(precision)
            if not failed:
                break
            self.scale = self.scale / 3  # rounding has left the Gram matrix slightly indefinite
        else:
            raise DivergenceError("The sums overflowed. Scale the weights or the label.")
        whitened_cross = data.cross * self.scale[:, None]
        self.whitened = self.times_covariance(whitened_cross)
        self.weights = self.whitened * self.scale[:, None]
        misfit = data.squares - (whitened_cross * self.whitened).sum(0)
        self.misfit = misfit.maximum(1e-12 * data.squares)

    def of_targets(self, targets: slice) -> Self:
        """The solution for some targets alone. All targets share one covariance."""
        part, data = copy.copy(self), self.data
        part.data = replace(
            data,
            target_mean=data.target_mean[targets],
            cross=data.cross[:, targets],
            squares=data.squares[targets],
        )
        part.weights, part.whitened = self.weights[:, targets], self.whitened[:, targets]
        part.misfit = self.misfit[targets]
        return part

    def times_covariance(self, right: Tensor) -> Tensor:
        """The whitened covariance times `right`. torch.cholesky_solve would copy the root."""
        half = torch.linalg.solve_triangular(self.root, right.to(self.root), upper=False)
        return torch.linalg.solve_triangular(self.root.T, half, upper=True).cpu()

    def mean(self, features: Tensor) -> Tensor:
        """Each row's predicted targets."""
        # With few targets, this order of the product is several times as fast.
        products = self.weights.T.to(features).contiguous() @ features.T
        return self.data.target_mean - self.data.feature_mean @ self.weights + products.T.cpu()

    def leverage(self, features: Tensor) -> Tensor:
        """The variance of each row's `mean`."""
        features = features.to(self.root.device)
        if features.dtype == torch.float64:
            return self.whitened_rows(features).square_().sum(0).cpu() + 1 / self.data.rows
        centred = features - self.data.feature_mean.to(features)
        parts = [(centred[:, : len(block)] @ block).square_().sum(1) for block in self._whitening]
        return torch.stack(parts).sum(0).double().cpu() + 1 / self.data.rows

    def whitened_rows(self, features: Tensor) -> Tensor:
        """A column for each row, on their device. Products are the covariances of their means."""
        z = (features - self.data.feature_mean.to(features)).mul_(self.scale.to(features))
        return torch.linalg.solve_triangular(self.root.to(z), z.T, upper=False)

    @cached_property
    def _whitening(self) -> list[Tensor]:
        """For long files: products with a triangular inverse's blocks are faster than a solve."""
        scale = self.scale.to(self.root)
        inverse = torch.linalg.solve_triangular(self.root, scale.diag(), upper=False).T
        inverse = inverse.where(inverse.abs() > 1e-18, 0).float()  # subnormal numbers are slow
        starts = range(0, len(inverse), BLOCK)
        return [inverse[: at + BLOCK, at : at + BLOCK].contiguous() for at in starts]

    def explained_squares(self, features: list[int] | slice, targets: slice = slice(None)) -> float:
        """The sum of squares of these features' part in the fitted values."""
        weights, gram = self.weights[features][:, targets].T, self.data.gram[features][:, features]
        return max(float((weights * (weights.contiguous() @ gram)).sum()), 0.0)

    def mean_leverage(self, rows: float) -> float:
        """Over the `rows` learned. It is the effective number of parameters, for each row."""
        return min((float(self.determined_shares.sum()) + 1) / rows, 0.99)

    @cached_property
    def determined(self) -> Tensor:
        """One minus the whitened covariance: how far the data, and not the prior, fix weights."""
        share = torch.cholesky_inverse(self.root).neg_()
        share.diagonal().add_(1)
        return share

    @property
    def is_large(self) -> bool:
        """Whether `determined` is too slow to compute, so that random probes stand in for it."""
        return len(self.root) > MAX_INVERTED

    @cached_property
    def determined_shares(self) -> Tensor:
        """The diagonal of `determined`. For many weights, Hutchinson's unbiased estimate."""
        if not self.is_large:
            return self.determined.diagonal().cpu()
        signs, products = self._probes
        return (signs * products).mean(1)

    def overlap(self, design: Tensor) -> Tensor:
        """`determined`, squared, summed over each pair of groups. For many weights, a bound."""
        if not self.is_large:
            members = design.T.to(self.root).to_sparse()  # a weight is in only a few groups
            squares = self.determined.T.square()  # it is symmetric, and stored by columns
            return (members @ (members @ squares).T.contiguous()).cpu()
        _, products = self._probes
        return design.T @ (products.square().mean(1, keepdim=True) * design)

    @cached_property
    def _probes(self) -> tuple[Tensor, Tensor]:
        """Random signs, and `determined` times them."""
        random = np.random.default_rng(0)
        signs = torch.from_numpy(random.choice([-1.0, 1.0], (len(self.root), PROBES)))
        return signs, signs - self.times_covariance(signs)


def leave_one_out(residuals: Tensor, leverage: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The residuals and leverages that learned rows would have, had each been left out in turn.

    Both are divided by 1 − w·h, for a row of weight w and leverage h.
    """
    remaining = (1 - leverage * weights).clamp_min(1e-6)
    return residuals / remaining[:, None], leverage / remaining
