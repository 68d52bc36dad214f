"""SVI on a whole batch, in ever longer and gentler stages, until the ELBO stops rising."""

import math
import warnings
from itertools import repeat
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import Message
from torch import Tensor

from ..core.guides import FLAT_GUIDES, Fit, parts
from ..core.optimizer import FusedAdam
from ..core.projection import Inference, Projection
from ..core.schedule import Schedule
from ..devices import seeded
from ..errors import DivergenceError
from .comparison import doubt, is_harm, is_lower
from .gradients import PathDerivative, ScaledAdam
from .survey import SetLatents

STAGES = (100, 200, 400, 800, 1600, 3200, 6400)
FIRST_RATE = 0.1  # in the units of `_natural_units`
STABLE_ROW = 8  # the widest covariance factor that can take that whole rate
COOLING, BACKING_OFF = 0.6, 0.2  # multiply the rate after a good stage, and after a harmful one
TRIES = 4
FISHER_DRAWS, ELBO_DRAWS = 12, 24
PLAIN_UNIT = 0.3  # for a parameter that is no part of a density, such as a point estimate
DOUBT = 0.08  # nats, times the root of the number of latent values


class StagedProjection(Projection):
    def __init__(self, fit: Fit, inference: Inference, path_derivative: bool) -> None:
        super().__init__(fit, inference)
        self.path_derivative = path_derivative
        # In a covariance factor, the gradient noise of a whole row adds up in one variance.
        row = max((p.shape[1] for g in parts(self.guide) for p in _factors(g)), default=1)
        self.rate = FIRST_RATE * min(STABLE_ROW / row, 1)

    def step(self, batch: Any) -> float:
        if not self.path_derivative:
            return super().step(batch)
        with PathDerivative():
            return super().step(batch)

    def run(self, steps: int | None) -> None:
        """One stage of `steps`, or else at least two, and more until the ELBO has settled.

        It has settled when a stage neither raises it, nor leaves much doubt about that.
        """
        losses = self._losses()
        if steps:
            self._stage(steps, losses)
            return
        enough = DOUBT * math.sqrt(sum(math.prod(s.shape) for s in self.fit.model.active.values()))
        for number, length in enumerate(STAGES):
            before, losses = losses, self._stage(length, losses)
            is_rising = is_lower(losses, before)
            if number and not is_rising and doubt(losses, before) < enough:
                return
        if not is_rising:
            return
        warnings.warn(
            f"The ELBO still rose by {(before - losses).mean():.3g} nats in the last {length:,} "
            "steps, so this posterior has not converged. Scale the data, or give more steps=...",
            stacklevel=5,
        )

    def _stage(self, steps: int, before: Tensor) -> Tensor:
        """Returns the losses after it. If it did harm, it is undone and tried at a lower rate."""
        if not isinstance(self.svi.optim, FusedAdam):  # the user's own, which goes its own way
            self._take(steps)
            return self._losses()
        units = self._natural_units()
        saved = {leaf: leaf.detach().clone() for leaf in units}
        for tries_left in reversed(range(TRIES)):
            self.svi.optim = ScaledAdam(self.rate, units)
            try:
                self._take(steps)
                after = self._losses()
                if not is_harm(before, after):
                    self.rate *= COOLING
                    return after
            except DivergenceError:
                if not tries_left:
                    raise
            self.rate *= BACKING_OFF
            for leaf, value in saved.items():
                leaf.data.copy_(value)
        return before

    def _take(self, steps: int) -> None:
        self.optimise(repeat([self.fit.example], steps), steps, Schedule(lr=self.rate))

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
            guide = poutine.trace(SetLatents(_fixed_draw)(self.guide))
            log_q = guide.get_trace(*fit.example, **fit.keywords).log_prob_sum(_has_density)
            if isinstance(log_q, Tensor) and log_q.requires_grad:
                scores = torch.autograd.grad(log_q, leaves, materialize_grads=True)
                for square, count, score in zip(squares, counts, scores, strict=True):
                    square += score.square()
                    count += score != 0
        roots = ((count / square).sqrt() for square, count in zip(squares, counts, strict=True))
        pairs = zip(leaves, roots, strict=True)
        return {leaf: root.where(root.isfinite(), PLAIN_UNIT) for leaf, root in pairs}


def _factors(guide: Any) -> list[Tensor]:
    is_flat = isinstance(guide, FLAT_GUIDES)
    return [parameter for parameter in guide.parameters() if parameter.ndim == 2] if is_flat else []


def _fixed_draw(site: Message) -> Tensor:
    return site["fn"].sample()


def _has_density(name: str, site: Message) -> bool:
    return not isinstance(site["fn"], dist.Delta)
