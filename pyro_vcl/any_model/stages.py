"""SVI on a whole batch until the ELBO stops rising.

Newton's steps come first, where they apply. Adam finishes whatever they leave, in stages of more
steps at lower rates.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import repeat
from statistics import fmean
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.nn import PyroModule
from pyro.poutine.runtime import Message
from torch import Tensor, nn

from ..core.guides import Fit, covariance_factors, parts, start_at
from ..core.history import History, extended
from ..core.objective import PathDerivative, WeighTerms
from ..core.optimizer import FusedAdam
from ..core.paired_losses import margin_of_error
from ..core.projection import Inference, OnStep, Projection
from ..core.schedule import Schedule
from ..core.tally import OTHER
from ..devices import seeded
from ..errors import DivergenceError
from .amortised import LocalGuide, in_turn
from .comparison import LOSS_DRAWS, has_improved, has_worsened
from .newton import MAX_ERROR, STEPS_IN_A_ROUND, Newton
from .runaway import require_confined, require_finite_variances
from .scaled_adam import ScaledAdam
from .survey import SetLatents
from .warm_start import start_from_prior, warm_start

STAGES = (100, 200, 400, 800, 1600, 3200, 6400)  # the steps in each
FIRST_RATE = 0.1  # in the units of `_natural_units`
RATE_AFTER_SUCCESS, RATE_AFTER_FAILURE = 0.6, 0.2  # factors on the rate after a stage
TRIES = 4  # for a stage that makes the loss worse
MAX_STABLE_RANK = 8  # a covariance factor with more columns needs a lower rate
FISHER_DRAWS = 12
DEFAULT_UNIT = 0.3  # for a parameter with no Fisher information, such as a point estimate
NETWORK_UNIT = 0.03  # for a module's parameter, so that it starts at Adam's rate of 0.003
STEPS_BETWEEN_RECORDS, KL_DRAWS = 200, 8
SETTLED_MARGIN = 0.08  # in nats, for each square root of the number of latent values


class _StoppedError(Exception):
    """The user's callback has ended the fit."""


class StagedProjection(Projection):
    """A projection that chooses its own learning rate and number of steps."""

    def __init__(
        self, fit: Fit, inference: Inference, local_guide: LocalGuide | None, path_derivative: bool
    ) -> None:
        super().__init__(fit, inference)
        self.local_guide, self.path_derivative = local_guide, path_derivative
        if local_guide:
            self.svi.guide = in_turn([local_guide, self.guide])
        self.history = History()
        self._done = 0  # the steps of the stages so far
        self.rate = FIRST_RATE

    def step(self, batch: Any) -> float | Tensor:
        with PathDerivative() if self.path_derivative else nullcontext():
            return super().step(batch)

    def run(
        self,
        steps: int | None,
        params: Iterable[Tensor],
        newton: Newton | None,
        on_step: OnStep | None,
        on_record: Callable[[History], bool],
    ) -> None:
        """Take `steps` steps, or else run until the loss has settled, or `on_record` says stop."""
        self._on_step, self._on_record = on_step, on_record
        start, self._spreads = start_from_prior(self.fit)
        is_later = any(name in self.fit.prior for name in self.fit.model.active)
        found = None
        if newton and is_later:  # the last posterior is probably near, and then needs no search
            start_at(self.guide, start)
            found = newton.run(self._after_newton_step)
        if not found:
            start = warm_start(self.fit, self.guide, params, start, self._spreads)
            require_finite_variances(start)
            start_at(self.guide, start)
            found = newton.run(self._after_newton_step) if newton else None
        self._require_confined()
        with suppress(_StoppedError):
            if found and found.error < MAX_ERROR:
                self._note(self._done, found.log_likelihood, found.loss + found.log_likelihood)
                self.history = replace(self.history, converged=True)
            elif steps:
                self._recorded_stage(steps, self._losses())
            else:
                # One stage cannot vouch for an encoder, which has had no warm start.
                has_settled = self._until_settled(1 if is_later and not self.local_guide else 2)
                self.history = replace(self.history, converged=has_settled)

    def _after_newton_step(self, loss: float) -> None:
        self._done += 1
        if self._on_step:
            self._on_step(self._done, max(self._done, STEPS_IN_A_ROUND), loss)

    def _until_settled(self, fewest_stages: int) -> bool:
        """It has once a stage brings no improvement, and that is known to a small margin."""
        losses = self._losses()
        size = sum(math.prod(site.shape) for site in self.fit.model.active.values())
        for number, length in enumerate(STAGES, 1):
            length = min(length, sum(STAGES) - self._done)
            before, losses = losses, self._recorded_stage(length, losses)
            is_rising = has_improved(before, losses)
            is_precise = margin_of_error(before, losses) < SETTLED_MARGIN * math.sqrt(size)
            if number >= fewest_stages and is_precise and not is_rising:
                return True
        if not is_rising:
            return True
        self._require_confined(is_still_rising=True)
        warnings.warn(
            f"The ELBO still rose by {(before - losses).mean():.3g} nats in the last {length:,} "
            "steps, so this posterior has not converged. Scale the data, or give more steps=...",
            stacklevel=6,
        )
        return False

    def _require_confined(self, is_still_rising: bool = False) -> None:
        require_confined(self.guide, self.fit, self._spreads, self._losses, is_still_rising)

    def _recorded_stage(self, steps: int, before: Tensor) -> Tensor:
        losses = self._stage(steps, before)
        self._done += steps
        self._require_confined()
        self._record(self._done, losses)
        return losses

    def _record(self, step: int, losses: Tensor) -> None:
        with seeded(0, self.fit.model.device), WeighTerms(likelihood=0.0, kl=1.0):
            kl = fmean(self._loss() for _ in range(KL_DRAWS))
        self._note(step, kl - float(losses.mean()), kl)

    def _note(self, step: int, log_likelihood: float, kl: float) -> None:
        self.history = extended(self.history, step, log_likelihood, {OTHER: kl})
        if self._on_record(self.history):
            raise _StoppedError

    def _stage(self, steps: int, before: Tensor) -> Tensor:
        """Run a stage and return its losses. If they are worse, undo it and try a lower rate."""
        if not isinstance(self.svi.optim, FusedAdam):  # the user's optimizer keeps its own rate
            self._take(steps)
            return self._losses()
        units, own = self._natural_units(), _autoguide_parameters(self.guide)
        # A network's weight that barely moves the guide now may do so soon, so its unit is fixed.
        weights = {leaf for leaf in units if isinstance(leaf, nn.Parameter) and leaf not in own}
        units |= {leaf: torch.full_like(leaf, NETWORK_UNIT) for leaf in weights}
        # The gradient noise of a whole row of a covariance factor adds up in one variance.
        for factor in covariance_factors(self.guide):
            units[factor] *= min(MAX_STABLE_RANK / factor.shape[1], 1)
        saved, history = {leaf: leaf.detach().clone() for leaf in units}, self.history
        for tries_left in reversed(range(TRIES)):
            self.svi.optim = ScaledAdam(self.rate, units, weights)
            try:
                self._take(steps)
                after = self._losses()
                if not has_worsened(before, after):
                    # An encoder had no warm start, so it keeps its rate for as long as it gains.
                    if not (self.local_guide and has_improved(before, after)):
                        self.rate *= RATE_AFTER_SUCCESS
                    return after
            except DivergenceError:
                if not tries_left:
                    raise
            self.rate, self.history = self.rate * RATE_AFTER_FAILURE, history
            for leaf, value in saved.items():
                leaf.data.copy_(value)
        return before

    def _take(self, steps: int) -> None:
        gap = max(STEPS_BETWEEN_RECORDS, steps // 10)

        def on_step(done: int, _: int, loss: float) -> None:
            if self._on_step:
                self._on_step(self._done + done, self._done + steps, loss)
            if done % gap == 0 and done < steps:
                self._record(self._done + done, self._losses())

        self.optimise(repeat([self.fit.example], steps), steps, Schedule(lr=self.rate), on_step)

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


def _autoguide_parameters(guide: Any) -> set[Tensor]:
    """Those that describe a distribution, unlike those of any layers that a subclass adds."""
    holders = (
        module for part in parts(guide) if isinstance(part, AutoGuide) for module in part.modules()
    )
    return {
        parameter
        for module in holders
        if isinstance(module, AutoGuide) or type(module) is PyroModule
        for parameter in module.parameters(recurse=False)
    }


def _has_density(name: str, site: Message) -> bool:
    return not isinstance(site["fn"], dist.Delta)
