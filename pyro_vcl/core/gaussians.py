"""Draws, covariances and divergences of Gaussian factors, whose sites may have bases.

A covariance is a diagonal plus a few directions, D + WWᵀ, and a precision has that form too. So
only `covariance` builds a matrix that the factors do not hold already.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..devices import require_memory
from .bases import Bases
from .factors import Diagonal, Factor, Joint, flatten, unflatten


class Turned(NamedTuple):
    """Factors, and the bases in which they describe each site."""

    factors: Collection[Factor]
    bases_of: Callable[[str], Bases]


def covariance_parts(factor: Factor, site: str) -> tuple[Tensor, Tensor]:
    """D in the shape of `site`, and its part of each column of W, along a first axis."""
    shape = factor.shapes[site]
    if isinstance(factor, Diagonal):
        return factor.scale.square(), factor.loc.new_zeros(0, *shape)
    span = factor.span(site)
    scale = torch.zeros_like(factor.loc) if factor.scale is None else factor.scale
    directions = factor.factor[span].T
    return scale[span].square().view(shape), directions.reshape(len(directions), *shape)


def covariance(factor: Factor, site: str, bases: Bases) -> Tensor:
    diagonal, directions = covariance_parts(factor, site)
    size = diagonal.numel()
    what = f"The covariance of the {size:,} entries of {site!r}"
    require_memory(4 * size**2, diagonal.device, what, "Use its stddev, or sample it.")
    own = diagonal.flatten().sqrt().diag().view(size, *diagonal.shape)
    root = bases.turn_back(torch.cat([own, directions])).reshape(-1, size)
    return root.T @ root


def sample(factor: Factor, draws: int, generator: torch.Generator | None) -> dict[str, Tensor]:
    """The noise is drawn on the CPU, so that a seed gives the same values on any device."""

    def noise(*shape: int) -> Tensor:
        like = factor.loc
        return torch.randn(draws, *shape, generator=generator, device="cpu").to(like)

    values = factor.loc
    if factor.scale is not None:
        values = values + factor.scale * noise(*factor.loc.shape)
    if isinstance(factor, Diagonal):
        return {factor.site: values}
    return unflatten(factor.shapes, values + noise(factor.factor.shape[1]) @ factor.factor.T)


def kl(q: Turned, p: Turned) -> float:
    """½ (E_q[(x − m)ᵀ P (x − m)] − n + log det Σ_p − log det Σ_q), for p's mean m and precision P.

    Both must cover the same sites. The terms nearly cancel, so they are summed in doubles.
    """
    ours = [_in_doubles(factor) for factor in q.factors]
    turns = {
        site: _doubled(q.bases_of(site)).undone().then(_doubled(p.bases_of(site)))
        for factor in ours
        for site in factor.shapes
    }
    total = -sum(_Precision.of(factor).log_volume + factor.loc.numel() for factor in ours)
    for factor in map(_in_doubles, p.factors):
        precision = _Precision.of(factor)
        total += precision.log_volume + _expected_distance(ours, turns, factor, precision)
    return max(total / 2, 0.0)


class _Precision(NamedTuple):
    """diag(`diagonal`) + `sign` · VVᵀ, with a row of `directions` for each column of V."""

    diagonal: Tensor
    directions: Tensor
    sign: int
    log_volume: float
    """The log-determinant of the covariance."""

    @classmethod
    def of(cls, factor: Factor) -> "_Precision":
        if factor.scale is None:
            assert isinstance(factor, Joint)
            volume = 2 * float(factor.factor.diagonal().log().sum())
            return cls(torch.zeros_like(factor.loc), whitening(factor.factor), 1, volume)
        diagonal = factor.scale.flatten() ** -2
        volume = -float(diagonal.log().sum())
        if isinstance(factor, Diagonal):
            return cls(diagonal, diagonal.new_zeros(0, len(diagonal)), 1, volume)
        weighted = factor.factor.T * diagonal  # for Woodbury's identity
        root = torch.linalg.cholesky(
            weighted @ factor.factor + torch.eye(len(weighted)).to(diagonal)
        )
        volume += 2 * float(root.diagonal().log().sum())
        return cls(diagonal, whitening(root) @ weighted, -1, volume)

    def distance(self, rows: Tensor) -> float:
        """The sum of xᵀPx over the `rows`."""
        along = (rows @ self.directions.T).square().sum()
        return float((rows.square() * self.diagonal).sum() + self.sign * along)


def whitening(root: Tensor) -> Tensor:
    """The inverse of a Cholesky factor."""
    identity = torch.eye(len(root), dtype=root.dtype, device=root.device)
    return torch.linalg.solve_triangular(root, identity, upper=False)


def _expected_distance(
    q: Collection[Factor], turns: Mapping[str, Bases], p: Factor, precision: _Precision
) -> float:
    """E_q[(x − m)ᵀ P (x − m)] for one factor `p`. `turns` lead from q's bases to p's."""
    diagonals = unflatten(p.shapes, precision.diagonal)
    directions = unflatten(p.shapes, precision.directions)
    total, means = 0.0, {}
    for factor in q:
        spreads = {}
        for site in (site for site in factor.shapes if site in p.shapes):
            turn, (variance, columns) = turns[site], covariance_parts(factor, site)
            means[site], spreads[site] = turn.turn(factor.marginal(site)[0]), turn.turn(columns)
            # Independent entries meet only P's diagonal, taken in their own bases.
            along = turn.turn_back(directions[site]).square().sum(0)
            diagonal = turn.squared().turn_back(diagonals[site]) + precision.sign * along
            total += float((variance * diagonal).sum())
        if spreads and isinstance(factor, Joint):
            zeros = {site: p.loc.new_zeros(shape) for site, shape in p.shapes.items()}
            total += precision.distance(flatten(p.shapes, zeros | spreads))
    return total + precision.distance(flatten(p.shapes, means) - p.loc.flatten())


def _in_doubles(factor: Factor) -> Factor:
    if isinstance(factor, Diagonal):
        return Diagonal(factor.site, factor.loc.cpu().double(), factor.scale.cpu().double())
    scale = None if factor.scale is None else factor.scale.cpu().double()
    return Joint(factor.shapes, factor.loc.cpu().double(), factor.factor.cpu().double(), scale)


def _doubled(bases: Bases) -> Bases:
    return Bases(*(None if basis is None else basis.cpu().double() for basis in bases))
