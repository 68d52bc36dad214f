"""SVI on a whole batch, in stages that double in length until the ELBO stops rising."""

import math
import warnings
from itertools import repeat
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ..devices import seeded
from .objective import PathDerivative
from .optimizer import FusedAdam, ScaledAdam
from .projection import Projection
from .schedule import Schedule

STAGES = (150, 300, 600, 1200, 2400, 4800)
SCHEDULE = Schedule(lr=0.05)  # in the units of `_natural_units`
FISHER_DRAWS, ELBO_DRAWS = 12, 24
PLAIN_UNIT = 0.2  # for a parameter that is no part of a density, such as a point estimate
TOLERANCE = 0.05  # nats


class StagedProjection(Projection):
    uses_path_derivative = False

    def step(self, batch: Any) -> float:
        if not self.uses_path_derivative:
            return super().step(batch)
        with PathDerivative():
            return super().step(batch)

    def take(self, steps: int) -> None:
        """One stage: a new Adam, whose rate falls to zero. The user's own optimizer goes on."""
        if isinstance(self.svi.optim, FusedAdam):
            self.svi.optim = ScaledAdam(SCHEDULE.lr, self._natural_units())
        self.optimise(repeat([self.fit.example], steps), steps, SCHEDULE)

    def converge(self) -> None:
        first, *later = STAGES
        self.take(first)
        before = self._losses()
        for steps in later:
            self.take(steps)
            now = self._losses()
            gains, before = before - now, now
            if gains.mean() < TOLERANCE + 2 * gains.std() / math.sqrt(len(gains)):
                return
        warnings.warn(
            f"The ELBO still rose by {gains.mean():.3g} nats in the last {steps:,} steps, so this "
            "posterior has not converged. Scale the data, or give more steps=...",
            stacklevel=5,
        )

    def _losses(self) -> Tensor:
        """Draws of the loss, under the same noise each time so that most of it cancels."""
        fit = self.fit
        with seeded(0, fit.model.device):
            draws = [
                self.svi.evaluate_loss(*fit.example, **fit.keywords) for _ in range(ELBO_DRAWS)
            ]
        return torch.tensor(draws, dtype=torch.float64, device="cpu")

    def _natural_units(self) -> dict[Tensor, Tensor]:
        """For each parameter, the change that moves the guide by about one deviation.

        That is the inverse root of the guide's Fisher information. With steps in these units,
        one learning rate suits a mean of 10⁶ ± 10³ and a mean of 0 ± 10⁻³.
        """
        fit = self.fit
        with poutine.trace(param_only=True) as tracer:
            self.svi.evaluate_loss(*fit.example, **fit.keywords)
        leaves = list({site["value"].unconstrained(): 0 for site in tracer.trace.nodes.values()})
        squares, counts = ([torch.zeros_like(leaf) for leaf in leaves] for _ in range(2))
        for _ in range(FISHER_DRAWS):
            guide = poutine.trace(InitMessenger(_fixed_draw)(self.guide))
            log_q = guide.get_trace(*fit.example, **fit.keywords).log_prob_sum(_has_density)
            if isinstance(log_q, Tensor) and log_q.requires_grad:
                scores = torch.autograd.grad(log_q, leaves, materialize_grads=True)
                for square, count, score in zip(squares, counts, scores, strict=True):
                    square += score.square()
                    count += score != 0
        units = ((count / square).sqrt() for square, count in zip(squares, counts, strict=True))
        return {
            leaf: unit.where(unit.isfinite(), PLAIN_UNIT)
            for leaf, unit in zip(leaves, units, strict=True)
        }


def _fixed_draw(site: Message) -> Tensor:
    return site["fn"].sample()


def _has_density(name: str, site: Message) -> bool:
    return not isinstance(site["fn"], dist.Delta)
