"""SVI by Newton's steps, which settle a small model's Gaussian guide in a handful.

With z = m + Lε, and U for −log p(data, z), the ELBO's natural gradient moves the guide to

    precision = E_q[∇²U],    m ← m − precision⁻¹ E_q[∇U]

By Stein's lemma, Lᵀ E_q[∇²U] L is E[Lᵀ∇U εᵀ], so the draws' gradients are all that it takes. One
step is exact for a Gaussian posterior. A step that lowers the ELBO is undone and shortened.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from pyro.infer import SVI
from pyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal, AutoNormal
from pyro.optim import PyroOptim
from torch import Tensor

from ..core.factors import Diagonal, Factor, Joint
from ..core.guides import Fit, covariance_factors, freeze, parts, start_at
from ..core.mean_field import AutoMeanField
from ..core.posterior import Posterior
from .fixed_draws import FixedDrawELBO, balanced_noise

GUIDES = (AutoNormal, AutoMeanField, AutoDiagonalNormal, AutoMultivariateNormal)
MAX_INDEPENDENT_SIZE = 200  # a step builds a full matrix, even for a mean-field guide
ROUNDS, STEPS_IN_A_ROUND, MAX_PASSES_IN_ALL = 6, 30, 3000
TOLERANCE, NEARLY = 5e-4, 0.02  # nats left to gain, for each square root of the latent values
MAX_GROWTH = 16  # of a variance in one step
MIN_RATE = 1e-4
MIN_PAIRS, USUAL_PAIRS, MAX_PAIRS = 16, 256, 4096  # of opposite draws
USUAL_WORK, MAX_WORK = 2**19, 2**23  # a draw's cost times the pairs
MAX_PASSES = 100  # through the model in a step. Beyond that, Adam is quicker
USUAL_ERROR, MAX_ERROR = 0.04, 0.1  # from having few draws, in the guide's deviations


class Newton:
    """Rounds of steps on `guide`, each on more draws if the last had too few."""

    def __init__(self, fit: Fit, guide: Any, size: int) -> None:
        self.fit, self.guide, self.size = fit, guide, size
        self.loss = FixedDrawELBO(fit, guide, size)
        self._fewest = max(MIN_PAIRS, 2 * size)
        self._most = min(MAX_PAIRS, MAX_WORK // self.loss.cost, MAX_PASSES * self.loss.at_once // 2)

    @classmethod
    def for_guide(cls, fit: Fit, guide: Any) -> "Newton | None":
        """`None` if such steps cannot fit this guide or this model, or would be slow."""
        if fit.model.enumerated or any(type(part) not in GUIDES for part in parts(guide)):
            return None
        size = sum(math.prod(site.shape) for site in fit.model.active.values())
        joined = sum(len(factor) for factor in covariance_factors(guide))
        is_subsampled = any(site.is_subsampled for site in fit.model.active.values())
        if (
            is_subsampled
            or not size
            or size - joined > MAX_INDEPENDENT_SIZE
            or size > MAX_PAIRS / 2
        ):
            return None
        newton = cls(fit, guide, size)
        is_slow = 2 * newton._fewest > MAX_PASSES * newton.loss.at_once
        return None if newton.loss.is_random or is_slow else newton

    def run(self, on_step: Callable[[float], None]) -> "Estimate | None":
        """Leave the guide at the best point found. If it has settled there, describe that."""
        pairs = max(min(USUAL_PAIRS, USUAL_WORK // self.loss.cost, self._most), self._fewest)
        if self.loss.at_once == 1:
            pairs = self._fewest
        passes = 0
        for _ in range(ROUNDS):
            optimizer, steps = self._round(pairs, on_step)
            best = optimizer.best
            passes += steps * math.ceil(2 * pairs / self.loss.at_once)
            if best is None or optimizer.rate < MIN_RATE:
                return None
            # A guide can exploit too few draws, and then settles slowly, in the wrong place.
            enough = min(math.ceil(2 * pairs * min(best.error / USUAL_ERROR, 2) ** 2), self._most)
            needs_more = best.error > USUAL_ERROR and enough > 1.5 * pairs
            if passes > MAX_PASSES_IN_ALL or (optimizer.has_settled and not needs_more):
                break
            pairs = enough if needs_more else pairs
        return best if optimizer.has_settled else None

    def _round(self, pairs: int, on_step: Callable[[float], None]) -> tuple["NewtonStep", int]:
        """Steps on one set of draws. Returns their optimizer, and their number."""
        self.loss.noise = balanced_noise(pairs, self.size)
        optimizer = NewtonStep(self.guide, freeze(self.guide, self.fit), self.loss)
        svi = SVI(self.fit.model, self.guide, optimizer, self.loss)
        for steps in range(1, STEPS_IN_A_ROUND + 1):
            try:
                loss = svi.step(*self.fit.example, **self.fit.keywords)
            except torch.linalg.LinAlgError:
                optimizer.retreat()
            else:
                on_step(loss)
            if optimizer.has_settled:
                return optimizer, steps
            if optimizer.best is None or optimizer.rate < MIN_RATE:
                break
        optimizer.move(0.0)
        return optimizer, steps


class Estimate(NamedTuple):
    """What the draws say at one guide. `shift` and the precision are in units of its `root`.

    Attributes:
        shift: The whole step of the mean.
        values, vectors: The eigenvalues and eigenvectors of the precision after that step.
        gain: The nats that it would gain, if the posterior were Gaussian.
        error: The largest standard error that the choice of draws gives any entry.
    """

    loc: Tensor
    root: Tensor
    loss: float
    log_likelihood: float
    shift: Tensor
    values: Tensor
    vectors: Tensor
    gain: float
    error: float


class NewtonStep(PyroOptim):
    """The optimizer. It works in doubles, on one mean and one block-diagonal Cholesky factor."""

    def __init__(self, guide: Any, start: Posterior, loss: FixedDrawELBO) -> None:
        super().__init__(torch.optim.SGD, {})
        self.guide, self.loss, self.factors = guide, loss, start.factors
        roots = [
            f.factor if isinstance(f, Joint) else f.scale.flatten().diag() for f in self.factors
        ]
        self._loc = torch.cat([factor.loc.flatten().cpu().double() for factor in self.factors])
        self._root = torch.block_diag(*(root.cpu().double() for root in roots))
        blocks = (
            torch.ones(len(root), len(root), device="cpu")
            if isinstance(factor, Joint)
            else torch.eye(len(root), device="cpu")
            for factor, root in zip(self.factors, roots, strict=True)
        )
        self._is_held = torch.block_diag(*blocks).bool()  # the covariances that the guide has
        self.best: Estimate | None = None
        self.rate, self.has_settled = 1.0, False

    def __call__(self, params: Iterable[Tensor]) -> None:
        loss, before = float(self.loss.losses.mean()), self.best
        rounding = 1e-6 * abs(loss)
        is_finite = math.isfinite(loss) and self.loss.gradients.isfinite().all()
        if not is_finite or (before and loss > before.loss + rounding):
            self.retreat()
            return
        if before:
            has_paid = before.loss - loss + rounding > 0.4 * self.rate * before.gain
            self.rate = min(2 * self.rate, 1.0) if has_paid else self.rate / 2
        self.best = self._estimate(loss)
        self._advance()

    def retreat(self) -> None:
        """Undo the last step, and take a shorter one."""
        self.rate /= 4
        self._advance()

    def _advance(self) -> None:
        if self.best:
            gain = self.best.gain / math.sqrt(len(self._loc))
            # At a kink, only short steps pay. The last is always taken, as small gains add up.
            self.has_settled = self.rate * gain < TOLERANCE and gain < NEARLY
            try:
                self.move(self.rate)
            except torch.linalg.LinAlgError:  # the guide's precision cannot hold this covariance
                self.best, self.has_settled = None, False

    def _estimate(self, loss: float) -> Estimate:
        noise, gradients = self.loss.noise, self.loss.gradients
        (draws, size), slope = noise.shape, gradients.mean(0)
        trend = gradients.T @ noise / draws
        residuals = gradients - slope - noise @ trend.T
        variances = residuals.square().sum(0) / (draws - 2 * size) / (draws / 2)
        # The lower triangle alone is the gradient in the Cholesky factor, so a short step pays.
        curvature = trend.tril() + trend.tril(-1).T + torch.eye(size).to(trend)
        values, vectors = torch.linalg.eigh(curvature)
        # A curvature within the noise of zero says nothing of how far to go.
        firm = values.abs().clamp_min(max(float(variances.sum().sqrt().clamp_max(1)) / 4, 1e-7))
        shift = -vectors @ (slope @ vectors / firm)
        if not self._is_held.all():
            values, vectors = torch.linalg.eigh(curvature * self._is_held)
        values = values.clamp_min(1 / MAX_GROWTH)
        gain = float((values - 1 - values.log()).sum() - slope @ shift) / 2
        fit, error = float(self.loss.log_likelihoods.mean()), float(variances.max().sqrt())
        return Estimate(self._loc, self._root, loss, fit, shift, values, vectors, gain, error)

    def move(self, rate: float) -> None:
        """Set the guide this share of a whole step away from the best point."""
        if (best := self.best) is None:
            return
        covariance = (best.vectors * best.values**-rate) @ best.vectors.T * self._is_held
        self._loc = best.loc + rate * best.root @ best.shift
        self._root = best.root @ torch.linalg.cholesky(covariance)
        moved: list[Factor] = []
        end = 0
        for factor in self.factors:
            span = slice(end, end := end + factor.loc.numel())
            loc, root = self._loc[span].to(factor.loc), self._root[span, span].to(factor.loc)
            if isinstance(factor, Joint):
                moved.append(Joint(factor.shapes, loc, root))
            else:
                shape = factor.loc.shape
                moved.append(Diagonal(factor.site, loc.view(shape), root.diagonal().view(shape)))
        start_at(self.guide, Posterior(moved))
