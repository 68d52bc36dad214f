"""All that the exact head keeps of its rows. Sums do not depend on the order of their terms."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
CPU = torch.device("cpu")

Chunk = tuple[Tensor, Tensor, Tensor]
"""Some rows' features, targets and weights. Only the features may be on a GPU."""


@dataclass(frozen=True)
class Centred:
    """A regression's sums about their means, with weights that add up to the effective `rows`."""

    rows: float
    feature_mean: Tensor
    target_mean: Tensor
    gram: Tensor
    cross: Tensor
    squares: Tensor


@dataclass(frozen=True)
class Sums:
    """ΦᵀWΦ, ΦᵀWY and the diagonal of YᵀWY, in double precision. The first feature is always 1."""

    rows: int
    squared_weights: float
    gram: Tensor
    cross: Tensor
    squares: Tensor

    @classmethod
    def empty(cls) -> Self:
        nothing = torch.zeros(0, 0, dtype=torch.float64, device="cpu")
        return cls(0, 0.0, nothing, nothing, nothing.sum(0))

    @property
    def unit_weight(self) -> float:
        """What counts as one row. Uneven weights then make fewer effective rows (Kish, 1965)."""
        return self.squared_weights / float(self.gram[0, 0])

    def relative(self, weights: Tensor) -> Tensor:
        """Rows' weights, in the units of the `centred` sums."""
        return weights / self.unit_weight

    def padded(self, features: int, targets: int) -> Self:
        """A copy with room for features and targets that were zero in every row so far."""
        new_features, new_targets = features - len(self.gram), targets - len(self.squares)
        return replace(
            self,
            gram=F.pad(self.gram, (0, new_features, 0, new_features)),
            cross=F.pad(self.cross, (0, new_targets, 0, new_features)),
            squares=F.pad(self.squares, (0, new_targets)),
        )

    def times(self, rate: float) -> Self:
        """Every row's evidence is raised to this power. `rows` still counts each one."""
        parts = (self.squared_weights, self.gram, self.cross, self.squares)
        return type(self)(self.rows, *(rate * part for part in parts))  # type: ignore[arg-type]

    def __add__(self, other: "Sums") -> Self:
        return type(self)(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "Sums") -> Self:
        return type(self)(*map(operator.sub, vars(self).values(), vars(other).values()))

    def mapped(self, matrix: Tensor) -> Self:
        """The sums of the features `matrix @ φ`, for a sparse matrix."""
        gram = matrix @ (matrix @ self.gram).T.contiguous()
        return replace(self, gram=symmetric(gram), cross=matrix @ self.cross)

    def plus_rows(self, chunks: Iterable[Chunk], device: torch.device = CPU) -> Self:
        """The products are added up on `device`, where the chunks' features must be."""
        upper, sums = torch.zeros_like(self.gram, device=device), self
        for features, targets, weights in chunks:
            most = float(weights.max())  # so that no weight leaves single precision's range
            weighted = features
            if weights.min() < most:
                weighted = features * (weights / most)[:, None].to(features)
            for at in range(0, len(upper), BLOCK):  # it is symmetric, so half is enough
                block = weighted[:, at : at + BLOCK].T @ features[:, at:]
                upper[at : at + BLOCK, at:].add_(block, alpha=most)
            sums = replace(
                sums.plus_targets(features, targets, weights),
                rows=sums.rows + len(features),
                squared_weights=sums.squared_weights + float(weights @ weights),
            )
        return replace(sums, gram=symmetric(upper).cpu().add_(self.gram))

    def plus_targets(self, features: Tensor, targets: Tensor, weights: Tensor) -> Self:
        """For rows whose features are counted elsewhere."""
        weighted = targets * weights[:, None]
        parts = zip(weighted.to(features.device).split(BLOCK), features.split(BLOCK), strict=True)
        products = torch.stack([y.T.contiguous() @ phi.double() for y, phi in parts])
        cross = self.cross + products.sum(0).T.cpu()
        return replace(self, cross=cross, squares=self.squares + (weighted * targets).sum(0))

    def centred(self, features: slice, targets: slice) -> Centred:
        """Centring integrates out an intercept with a flat prior."""
        weight, total = self.unit_weight, float(self.gram[0, 0])
        rows = total / weight
        x, y = self.gram[0, features] / total, self.cross[0, targets] / total
        gram = (self.gram[features, features] / weight).addr_(x, x, alpha=-rows)
        cross = (self.cross[features, targets] / weight).addr_(x, y, alpha=-rows)
        squares = (self.squares[targets] / weight - rows * y * y).clamp_min(0)
        return Centred(rows, x, y, gram, cross, squares)


def symmetric(upper: Tensor) -> Tensor:
    """Overwrite the part below the diagonal with that above, in blocks that fit in the cache."""
    for at in range(0, len(upper), BLOCK):
        rows, later = slice(at, at + BLOCK), slice(at + BLOCK, None)
        upper[later, rows] = upper[rows, later].T
        upper[rows, rows] = upper[rows, rows].triu() + upper[rows, rows].triu(1).T
    return upper
