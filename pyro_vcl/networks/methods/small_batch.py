"""A batch that is small beside the evidence so far moves the posterior little, so costs little.

One full natural step gives the precisions, P = P₀ + Σₙ aₙ² gₙ². SVI then moves the means by
quasi-Newton steps on all of the batch, until the next one would gain little.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.factors import Diagonal
from ...core.guides import site_means, start_at
from ...core.history import History
from ...core.mean_field import AutoMeanField
from ...core.objective import WeighTerms, is_data
from ...core.posterior import Posterior
from ...core.projection import Inference, OnStep, Projection
from ...core.tally import Tally
from ...devices import seeded
from ..layers.reparam import LocalReparameterization
from ..layers.substitute import Recorder
from ..model.multi_head import MultiHead
from ..model.past import class_counts
from ..model.terms import Term
from ..model.trunk import first_means
from ..rows.batches import Data, as_float
from ..rows.weights import mean_weight, weigh_roots
from .base import Problem
from .basis import rotatable_sites
from .curvature import NoisyRecorder, at_means, backpropagated, squared_gradients
from .noise import carried_noise
from .projection import network_fit
from .quasi_newton import QuasiNewton
from .quick_fits import FEW_ROWS, Family, is_linear
from .running_bases import with_running_bases

LEAST_DRAWS = 64  # in all, so each row of a smaller batch is drawn several times
NEGLIGIBLE, SMALL_GAIN = 0.01, 0.03  # of a step: in nats, and as a share of the gain so far
SURPRISE = 1.0  # nats gained for each row, from which a batch is fitted to the end
YOUNG_ROWS = 64
MOST_STEPS = 250  # in each of at most two rounds


class SmallBatch(Projection):
    """For one head's rows. Every step has the same noise, so that its losses can be compared."""

    def __init__(
        self,
        model: MultiHead,
        problem: Problem,
        inference: Inference,
        family: Family,
        terms: Sequence[Term] = (),
    ) -> None:
        [(self.head, (x, self.y))], self.family = problem.data.items(), family
        self.x, self.rows = as_float(x[:]), len(self.y)
        self.copies = math.ceil(LEAST_DRAWS / self.rows)
        at = torch.arange(self.rows, device=self.y.device).repeat(self.copies)
        self.copied: Data = {self.head: (self.x[at], self.y[at])}
        self.weights = problem.row_weights.get(self.head)
        self.copied_weights = None if self.weights is None else self.weights[at]
        self.evidence = self.rows * mean_weight(problem.row_weights)
        fit = network_fit(model, problem.data, problem.prior, inference)
        super().__init__(fit, inference, AutoMeanField(model))
        model.terms, self.kl_weight = terms, problem.schedule.kl_weight
        self.layers = [name for name, site in model.active.items() if site.is_weight]
        self.is_linear, self.history = is_linear(problem), History()
        self.earlier = float(class_counts(model.architecture, problem.prior, self.head).sum())
        # Row by row, a young mean-field network would turn its units off for good, to quiet them.
        is_young = self.earlier < YOUNG_ROWS and not (family.has_bases or self.is_linear)
        self.fits_mean_network = family.is_at_means or is_young
        if family.has_bases:
            rotatable_sites(model, family.name)
        self._seed = int(torch.randint(2**31, (), device="cpu"))

    def run(self, warm: Posterior, on_step: OnStep | None) -> tuple[Posterior, History]:
        """The means start at those of `warm`, where it has them."""
        prior, model = self.fit.prior, self.fit.model
        elsewhere = [
            site for site in self.layers if site not in warm or warm[site] is not prior[site]
        ]
        locs = {
            site: warm[site].marginal(site)[0]
            if site in warm
            else first_means(model.active[site], model.device)
            for site in elsewhere
        }
        start = _with_means(prior.covering(model.active), locs)
        fitted, uses = self._with_curvature(start)
        fitted, is_surprised = self.fit_means(fitted, on_step)
        if is_surprised:  # so the curvature at the prior's means is no guide
            fitted, uses = self._with_curvature(fitted)
            fitted, _ = self.fit_means(fitted, on_step)
        if self.fit.model.likelihood.learns_noise:
            site = f"heads.{self.fit.model.architecture.head_number(self.head)}.log_noise"
            before, after = (self._errors(each, fitted) for each in (start, fitted))
            noise = carried_noise(prior[site], before, after, self.evidence, self.earlier)
            fitted = fitted.updated(Posterior([noise]))
        if not Posterior(fitted.factors).is_finite():
            raise self._diverged(self._steps)
        if self.family.has_bases:
            fitted = with_running_bases(fitted, prior, uses, self.rows, self.earlier)
        return prior.updated(fitted), self.history

    @torch.no_grad()
    def _errors(self, means: Posterior, scales: Posterior) -> Tensor:
        """Of the network's average outputs, which under wide variances are not its mean's."""
        model, (x, y) = self.fit.model, self.copied[self.head]
        moved = _with_means(scales, {site: means[site].loc for site in self.layers})
        with seeded(self._seed, model.device), self._recorder(moved):
            outputs, _ = model.head_outputs(self.head, model.encode(self.head, x))
        return weigh_roots((y - outputs).unflatten(0, (self.copies, -1)).mean(0), self.weights)

    def _recorder(self, at: Posterior) -> Recorder:
        return at_means(at) if self.family.is_at_means else NoisyRecorder(at)

    def _with_curvature(self, at: Posterior) -> tuple[Posterior, dict[str, tuple[Tensor, Tensor]]]:
        """The means of `at`, with the precisions that follow there, and each layer's a and g."""
        model, uses, factors = self.fit.model, {}, []
        batch, recorder = [(self.head, *self.copied[self.head])], self._recorder(at)
        for (layer, x, _), gradient in backpropagated(model, at, batch, self._root, recorder):
            [(a, g)] = layer.as_rows(x, gradient / (self.copies * self.kl_weight) ** 0.5)
            precision = 1 / self.fit.prior_variance(layer.site) + squared_gradients(a, g)
            factors.append(Diagonal(layer.site, at[layer.site].loc, precision.rsqrt()))
            uses[layer.site] = a, g
        return at.updated(Posterior(factors)), uses

    def _root(self, _head: str, outputs: Tensor, log_noise: Tensor | None, y: Tensor) -> Tensor:
        """As in a long fit's natural steps, drawn classes take the gradient at their labels."""
        likelihood = self.fit.model.likelihood
        if self.family.is_at_means or not likelihood.observed_curvature:
            root = likelihood.fisher_root(outputs, log_noise, 1.0)
        else:
            fit = likelihood(outputs.requires_grad_(), log_noise).log_prob(y).sum()
            [root] = torch.autograd.grad(fit, outputs)
        return weigh_roots(root, self.copied_weights)

    def fit_means(self, start: Posterior, on_step: OnStep | None) -> tuple[Posterior, bool]:
        """`start`, with the best means for its variances, and whether those were a surprise."""
        start_at(self.guide, start)
        means, sites = site_means(self.guide), self.fit.model.active
        optimizer = self.svi.optim = QuasiNewton(
            {means[s]: start[s].marginal(s)[1] for s in self.layers}
        )
        handler, tally = LocalReparameterization(self.fit.model.priors), Tally(sites)
        handler.frozen_variances, tally.reads_kl = sites, True
        for _ in range(MOST_STEPS):
            self._steps += 1
            loss = self._loss(tally, handler)
            fit, kl = tally.log_likelihood(), tally.kl()
            fit /= 1 if self.fits_mean_network else self.copies
            if optimizer.loss == math.inf and not math.isfinite(loss):
                raise self._diverged(self._steps)
            # The loss of classes cannot fall below zero. A density's has no such floor.
            most = -fit if self.fit.model.likelihood.observed_curvature else math.inf
            if optimizer.advance(loss, most):
                curves = (fit,), {site: (nats,) for site, nats in kl.items()}
            is_surprised = self.rows > FEW_ROWS and optimizer.gained > SURPRISE * self.evidence
            share = 0 if is_surprised or self.is_linear else SMALL_GAIN
            enough = NEGLIGIBLE**2 if self.is_linear else max(NEGLIGIBLE, share * optimizer.gained)
            has_settled = optimizer.expected <= enough
            if on_step:
                on_step(self._steps, self._steps + (not has_settled), loss / self.rows)
            if has_settled:
                break
            optimizer.move()
        optimizer.move(to_best=True)
        self.history = History((self._steps,), *curves, has_settled or None, variances="natural")
        return _with_means(start, {site: means[site] for site in self.layers}), is_surprised

    def _loss(self, tally: Tally, handler: LocalReparameterization) -> float:
        model, batch = self.fit.model, self.copied
        drawing: Any = nullcontext()
        if self.fits_mean_network:
            batch = {self.head: (self.x, self.y)}
            drawing = pyro.poutine.block(hide_types=["preactivation"])
        weighing = nullcontext() if self.kl_weight == 1 else WeighTerms(1, self.kl_weight)
        with (
            seeded(self._seed, model.device),
            model.in_training(),
            weighing,
            tally,
            handler,
            drawing,
            nullcontext() if self.weights is None else _WeighRows(self.weights),
        ):
            return self.svi.step(batch, self.rows)


class _WeighRows(Messenger):
    """For a batch that holds each row once, or several copies of them all."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = weights

    def _pyro_sample(self, msg: Message) -> None:
        if is_data(msg):
            y = msg["value"]
            by_row = msg["fn"].base_dist.log_prob(y).reshape(len(y), -1).sum(1)
            total = (by_row.view(-1, len(self.weights)) @ self.weights).sum()
            msg["fn"], msg["value"] = dist.Delta(total.detach(), total), total.detach()


def _with_means(posterior: Posterior, means: Mapping[str, Tensor]) -> Posterior:
    factors = [
        Diagonal(site, loc, posterior[site].marginal(site)[1]) for site, loc in means.items()
    ]
    return posterior.updated(Posterior(factors))
