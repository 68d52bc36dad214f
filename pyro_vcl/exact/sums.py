"""All that the exact head keeps of its rows. Sums do not depend on the order of their terms."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256

Chunk = tuple[Tensor, Tensor, Tensor]
"""Some rows' features, targets and weights."""


@dataclass(frozen=True)
class Centred:
    """A regression's sums about their means, with weights that average 1."""

    rows: int
    feature_mean: Tensor
    target_mean: Tensor
    gram: Tensor
    cross: Tensor
    squares: Tensor


@dataclass(frozen=True)
class Sums:
    """ΦᵀWΦ, ΦᵀWY and the diagonal of YᵀWY, in double precision. The first feature is always 1."""

    rows: int
    gram: Tensor
    cross: Tensor
    squares: Tensor

    @classmethod
    def empty(cls) -> Self:
        nothing = torch.zeros(0, 0, dtype=torch.float64, device="cpu")
        return cls(0, nothing, nothing, nothing.sum(0))

    @property
    def mean_weight(self) -> float:
        return float(self.gram[0, 0]) / self.rows

    def padded(self, features: int, targets: int) -> Self:
        """A copy with room for features and targets that were zero in every row so far."""
        more, further = features - len(self.gram), targets - len(self.squares)
        gram, cross = F.pad(self.gram, (0, more, 0, more)), F.pad(self.cross, (0, further, 0, more))
        return replace(self, gram=gram, cross=cross, squares=F.pad(self.squares, (0, further)))

    def plus_rows(self, chunks: Iterable[Chunk]) -> Self:
        upper, rows, sums = torch.zeros_like(self.gram), self.rows, self
        for features, targets, weights in chunks:
            weighted = features * weights[:, None].to(features)
            for at in range(0, len(upper), BLOCK):  # it is symmetric, so half is enough
                upper[at : at + BLOCK, at:] += weighted[:, at : at + BLOCK].T @ features[:, at:]
            rows, sums = rows + len(features), sums.plus_targets(features, targets, weights)
        return replace(sums, rows=rows, gram=self.gram + symmetric(upper))

    def plus_targets(self, features: Tensor, targets: Tensor, weights: Tensor) -> Self:
        """For rows whose features are counted elsewhere."""
        weighted = targets * weights[:, None]
        cross = self.cross + features.T @ weighted.to(features)
        return replace(self, cross=cross, squares=self.squares + (weighted * targets).sum(0))

    def centred(self, features: slice, targets: slice) -> Centred:
        """Centring integrates out an intercept with a flat prior."""
        weight, total = self.mean_weight, self.gram[0, 0]
        x, y = self.gram[0, features] / total, self.cross[0, targets] / total
        gram = (self.gram[features, features] / weight).addr_(x, x, alpha=-self.rows)
        cross = (self.cross[features, targets] / weight).addr_(x, y, alpha=-self.rows)
        squares = (self.squares[targets] / weight - self.rows * y * y).clamp_min(0)
        return Centred(self.rows, x, y, gram, cross, squares)


def symmetric(upper: Tensor) -> Tensor:
    """The symmetric matrix that agrees with this one on and above the diagonal."""
    return upper.triu() + upper.triu(1).T
