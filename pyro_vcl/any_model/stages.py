"""SVI on a whole batch, in stages of more steps at lower rates, until the ELBO stops rising."""

import math
import warnings
from contextlib import nullcontext
from itertools import repeat
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import Message
from torch import Tensor

from ..core.guides import Fit, covariance_factors
from ..core.objective import PathDerivative
from ..core.optimizer import FusedAdam
from ..core.projection import Inference, Projection
from ..core.schedule import Schedule
from ..devices import seeded
from ..errors import DivergenceError
from .comparison import LOSS_DRAWS, has_improved, has_worsened, margin_of_error
from .scaled_adam import ScaledAdam
from .survey import SetLatents

STAGES = (100, 200, 400, 800, 1600, 3200, 6400)  # the steps in each
FIRST_RATE = 0.1  # in the units of `_natural_units`
RATE_AFTER_SUCCESS, RATE_AFTER_FAILURE = 0.6, 0.2  # factors on the rate after a stage
TRIES = 4  # for a stage that makes the loss worse
MAX_STABLE_RANK = 8  # a covariance factor with more columns needs a lower rate
FISHER_DRAWS = 12
DEFAULT_UNIT = 0.3  # for a parameter with no Fisher information, such as a point estimate
SETTLED_MARGIN = 0.08  # in nats, for each square root of the number of latent values


class StagedProjection(Projection):
    """A projection that chooses its own learning rate and number of steps."""

    def __init__(self, fit: Fit, inference: Inference, path_derivative: bool) -> None:
        super().__init__(fit, inference)
        self.path_derivative = path_derivative
        # The gradient noise of a whole row of a covariance factor adds up in one variance.
        rank = max((factor.shape[1] for factor in covariance_factors(self.guide)), default=1)
        self.rate = FIRST_RATE * min(MAX_STABLE_RANK / rank, 1)

    def step(self, batch: Any) -> float | Tensor:
        with PathDerivative() if self.path_derivative else nullcontext():
            return super().step(batch)

    def run(self, steps: int | None) -> None:
        """Take `steps` steps, or by default run at least two stages, until the loss has settled.

        It has settled when a stage brings no improvement, and that is known to a small margin.
        """
        losses = self._losses()
        if steps:
            self._stage(steps, losses)
            return
        size = sum(math.prod(site.shape) for site in self.fit.model.active.values())
        for number, length in enumerate(STAGES):
            before, losses = losses, self._stage(length, losses)
            is_rising = has_improved(before, losses)
            is_precise = margin_of_error(before, losses) < SETTLED_MARGIN * math.sqrt(size)
            if number > 0 and is_precise and not is_rising:
                return
        if not is_rising:
            return
        warnings.warn(
            f"The ELBO still rose by {(before - losses).mean():.3g} nats in the last {length:,} "
            "steps, so this posterior has not converged. Scale the data, or give more steps=...",
            stacklevel=5,
        )

    def _stage(self, steps: int, before: Tensor) -> Tensor:
        """Run a stage and return its losses. If they are worse, undo it and try a lower rate."""
        if not isinstance(self.svi.optim, FusedAdam):  # the user's optimizer keeps its own rate
            self._take(steps)
            return self._losses()
        units = self._natural_units()
        saved = {leaf: leaf.detach().clone() for leaf in units}
        for tries_left in reversed(range(TRIES)):
            self.svi.optim = ScaledAdam(self.rate, units)
            try:
                self._take(steps)
                after = self._losses()
                if not has_worsened(before, after):
                    self.rate *= RATE_AFTER_SUCCESS
                    return after
            except DivergenceError:
                if not tries_left:
                    raise
            self.rate *= RATE_AFTER_FAILURE
            for leaf, value in saved.items():
                leaf.data.copy_(value)
        return before

    def _take(self, steps: int) -> None:
        self.optimise(repeat([self.fit.example], steps), steps, Schedule(lr=self.rate))

    def _loss(self) -> float:
        return self.svi.evaluate_loss(*self.fit.example, **self.fit.keywords)

    def _losses(self) -> Tensor:
        """Draws of the loss, always with the same noise, which then cancels in a comparison."""
        with seeded(0, self.fit.model.device):
            draws = [self._loss() for _ in range(LOSS_DRAWS)]
        return torch.tensor(draws, dtype=torch.float64, device="cpu")

    def _natural_units(self) -> dict[Tensor, Tensor]:
        """For each parameter, the change that moves the guide by about one standard deviation.

        That is the inverse square root of the guide's Fisher information, E_q[(∂ log q)²]. With
        steps in these units, one learning rate suits a mean of 10⁶ ± 10³ and one of 0 ± 10⁻³.
        """
        with poutine.trace(param_only=True) as tracer:
            self._loss()
        params = tracer.trace.nodes.values()
        leaves = list(dict.fromkeys(param["value"].unconstrained() for param in params))
        squares = {leaf: torch.zeros_like(leaf) for leaf in leaves}
        counts = {leaf: torch.zeros_like(leaf) for leaf in leaves}
        # `sample` in place of `rsample`, so that no gradient flows through the draw itself.
        guide = poutine.trace(SetLatents(lambda site: site["fn"].sample())(self.guide))
        for _ in range(FISHER_DRAWS):
            trace = guide.get_trace(*self.fit.example, **self.fit.keywords)
            log_q = trace.log_prob_sum(_has_density)
            if isinstance(log_q, Tensor) and log_q.requires_grad:
                scores = torch.autograd.grad(log_q, leaves, materialize_grads=True)
                for leaf, score in zip(leaves, scores, strict=True):
                    squares[leaf] += score.square()
                    counts[leaf] += score != 0  # a subsampled entry is not in every draw
        units = {leaf: (counts[leaf] / squares[leaf]).sqrt() for leaf in leaves}
        return {leaf: unit.where(unit.isfinite(), DEFAULT_UNIT) for leaf, unit in units.items()}


def _has_density(name: str, site: Message) -> bool:
    return not isinstance(site["fn"], dist.Delta)
