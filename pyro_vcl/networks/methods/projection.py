"""The core's projection, for a network: minibatches, local reparameterization and a history."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import pyro
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO
from torch import Tensor

from ...core.bases import IDENTITY
from ...core.elbo import DeviceELBO
from ...core.guides import Fit, flat_scales, mean_field_scales, site_means, start_at
from ...core.history import History, extended, recorded_epochs
from ...core.objective import PathDerivative, WeighTerms
from ...core.optimizer import FusedAdam
from ...core.posterior import Diagonal, Posterior
from ...core.priors import normal_parameters
from ...core.projection import Inference, OnStep, Projection
from ...core.schedule import Schedule, without_natural_steps
from ...core.tally import Tally
from ...devices import seeded
from ..layers.kl import NormalPrior
from ..model.multi_head import MultiHead
from ..rows.batches import Data, count_rows, example_arguments, shuffled_batches
from ..rows.weights import mean_weight
from .base import OnRecord
from .convergence import has_converged
from .cuda_graph import StepGraphs
from .natural import NaturalAdam, SquaredGradients
from .rates import latent_rates, pretrained_rates, separate_rates, unit_rates
from .start import starting_point

# Losses that only average log-densities, so that the KL's expectation may replace its draws.
PLAIN_ELBOS = (Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO)
HELD_SHARE = 0.2  # of a fit, for which a prior's new scales stay at their start
TRIAL_BATCHES = 8  # in the check of convergence, since a few hard rows can sway one batch


def needs_adam(loss: Any, optim: Any) -> bool:
    """Whether these parts of the user's rule out natural steps and separate rates."""
    return optim is not None or not (loss is None or isinstance(loss, PLAIN_ELBOS))


def network_fit(model: MultiHead, data: Data, prior: Posterior, inference: Inference) -> Fit:
    return Fit(model, data, prior, inference.point_scale, example_arguments(data))


class NetworkProjection(Projection):
    """A step takes one minibatch of `data`, and returns the loss for each row."""

    handler = SquaredGradients
    is_cut_short = False  # on purpose, so that its convergence is not in question

    def __init__(
        self,
        model: MultiHead,
        prior: Posterior,
        data: Data,
        inference: Inference,
        schedule: Schedule,
        start: Posterior | None = None,
        guide: Any = None,
    ) -> None:
        if inference.loss is None and model.device.type != "cpu":
            inference = replace(inference, loss=DeviceELBO())
        super().__init__(network_fit(model, data, prior, inference), inference, guide)
        self.rows, self.weights = count_rows(data), schedule.weights
        self.mean_weight = mean_weight(model.row_weights)
        self.evidence = self.rows * self.mean_weight
        self.batch_size = min(schedule.batch_size or self.rows, self.rows)
        self.particles = getattr(self.loss, "num_particles", 1)

        mean_field = list(mean_field_scales(self.guide))
        parameters = model.architecture.trunk.parameter_sites
        local = []  # the sites that have a closed-form KL, and layers that draw their outputs
        if isinstance(self.loss, PLAIN_ELBOS):
            local = [n for n in mean_field if model.active[n].is_weight or n in parameters]
        natural = []  # those of them whose variances take natural steps
        if schedule.variances == "natural":
            natural = [n for n in local if n in parameters or self.takes_natural_steps(n)]
        self.schedule = schedule = schedule if natural else without_natural_steps(schedule)

        start_at(self.guide, starting_point(model, start or prior, schedule, natural))
        self.scales = mean_field_scales(self.guide)
        row_weight = self.evidence / self.batch_size / self.particles
        self.reparameterize = self.handler(
            self.independent_priors(local), natural, row_weight, model.hierarchical
        )
        self.reparameterize.drawn_sites = parameters.keys()
        self.reparameterize.large_tables = model.architecture.large_tables
        self.tally = Tally([name for name in mean_field if name not in model.correlated])
        self.handlers: list[Any] = [self.tally, self.reparameterize]  # the outermost first
        if schedule.variances == "separate" and not local:
            self.handlers.insert(0, PathDerivative())
        self.history = History()
        self._halfway: dict[Tensor, Tensor] = {}  # each parameter's value, halfway through

        self.usual_rates = separate_rates(self.guide, schedule)
        self.usual_rates |= pretrained_rates(self.guide, model.architecture.pretrained)
        self.usual_rates |= latent_rates(self.guide, model.latent_sites)
        self.graphs = None
        if inference.optim is None:  # the user's may change its rate in Python
            self.svi.optim = self._default_optimizer(natural)
            if schedule.cuda_graph is not False and self._can_be_recorded():
                self.graphs = StepGraphs(model.device, is_required=bool(schedule.cuda_graph))

    def _default_optimizer(self, natural_sites: list[str]) -> FusedAdam:
        device = self.fit.model.device
        lr = torch.zeros((), dtype=torch.float32, device=device) if device.type == "cuda" else 0.0
        scales = dict(self.scales[site] for site in natural_sites)
        sampled = [self.scales[s][0] for s in natural_sites if self.fit.model.active[s].places]
        optimizer = NaturalAdam(lr, scales, sampled) if scales else FusedAdam(lr)
        optimizer.lr_factors = self.usual_rates
        architecture, prior = self.fit.model.architecture, self.fit.prior
        is_new = (architecture.output_site(head) not in prior for head in self.fit.data)
        if not architecture.has_own_head and any(is_new):
            optimizer.entry_factors = unit_rates(self.guide, architecture, prior)
        return optimizer

    def _can_be_recorded(self) -> bool:
        """Only dense networks are known to replay exactly. Several heads' rows change shape."""
        model = self.fit.model
        if model.device.type != "cuda" or model.architecture.trunk.norms or len(self.fit.data) > 1:
            return False
        if model.latent_sites:
            return False
        takes_one_tensor = isinstance(model.architecture.input_shape, tuple)
        return takes_one_tensor and all(self.replays_exactly(site) for site in model.active)

    def replays_exactly(self, site: str) -> bool:
        kind = self.fit.model.active[site]
        return kind.is_dense or not (kind.is_weight or kind.places)

    def takes_natural_steps(self, site: str) -> bool:
        return self.fit.model.architecture.is_plain_dense(site, self.fit.model.active[site])

    def independent_priors(self, sites: Iterable[str]) -> dict[str, Any]:
        """Each site's prior, or `None` if that is part of a joint factor."""
        model = self.fit.model
        return {name: None if name in model.correlated else model.priors[name] for name in sites}

    def step(self, batch: Data) -> float | Tensor:
        natural_rate = getattr(self.svi.optim, "rate", 0.0)
        natural = self.reparameterize.natural_sites
        self.reparameterize.frozen_variances = () if natural_rate else natural
        if self.graphs is None:
            return self._ordinary_step(batch)
        [(head, tensors)] = batch.items()
        kind = natural_rate, self.tally.reads_kl
        return self.graphs.take(lambda *rows: self._ordinary_step({head: rows}), tensors, kind)

    def _ordinary_step(self, batch: Any) -> Any:
        if augment := self.fit.model.architecture.augment:
            batch = {head: (augment(x.clone()), y) for head, (x, y) in batch.items()}
        with self.fit.model.in_training():
            return self.loss_of(self.svi.step, batch, *self.handlers) / self.rows

    def follow_latents(self) -> None:
        """Bring the model's fixed `priors` up to the scales that the guide has learned so far."""
        model, means = self.fit.model, site_means(self.guide)
        learned = {name: means[name] for name in model.latent_sites if name in means}
        model.follow_latents(
            Posterior([Diagonal(n, at, torch.ones_like(at)) for n, at in learned.items()])
        )

    def posterior(self) -> Posterior:
        self.follow_latents()
        known = {
            site: statistics.values.clone()
            for site, statistics in self.fit.model.statistics.items()
            if statistics.batches or not statistics.is_measured
        }
        known |= self.fit.model.updated_buffers()
        return super().posterior().updated(Posterior(statistics=known))

    def loss_of(self, run: Callable[..., Any], batch: Data, *handlers: Any) -> Any:
        """Call `run` on a batch, with the objective's weights and then `handlers` around it."""
        # A short last batch counts by its size, or its few rows would jolt the whole fit.
        share = count_rows(batch) / self.batch_size
        weights = [share * weight for weight in (*self.weights, 1)]
        with ExitStack() as stack:
            if weights != [1, 1, 1]:
                stack.enter_context(WeighTerms(*weights))
            for handler in handlers:
                stack.enter_context(handler)
            return run(batch, self.evidence) / share

    def run(self, on_step: OnStep | None, on_record: OnRecord | None) -> tuple[Posterior, History]:
        try:
            self.take_passes(0, self.schedule.passes(self.rows), on_step, on_record)
        finally:
            self.graphs = None  # now, for the garbage collector might free one during a recording
        posterior = self.posterior()
        return posterior, replace(
            self.history,
            converged=self._has_converged() if on_record and not self.is_cut_short else None,
            variances=self.schedule.variances,
            precision="bfloat16" if self.reparameterize.dtypes else "full",
        )

    def take_passes(
        self, done: int, passes: int, on_step: OnStep | None, on_record: OnRecord | None
    ) -> None:
        """Those that follow the first `done`, up to `passes` in all."""
        steps = (passes - done) * self.schedule.batches(self.rows)
        self.optimise(self._epochs(done, passes, on_record), steps, self.schedule, on_step)

    def _hold_new_scales(self, are_held: bool) -> None:
        """Or a hierarchical prior would shrink around weights that have not learned yet."""
        model, optimizer = self.fit.model, self.svi.optim
        of_priors = model.latent_sites.keys() - model.architecture.likelihood_sites.keys()
        new = latent_rates(self.guide, [site for site in of_priors if site not in self.fit.prior])
        if new and isinstance(optimizer, FusedAdam):
            self.usual_rates |= dict.fromkeys(new, 0.0) if are_held else new
            optimizer.lr_factors = self.usual_rates

    def before_epoch(self, done: int, passes: int) -> None:
        """A subclass's work once `done` of the fit's `passes` are over."""

    def before_step(self, batch: Data) -> None:
        """A subclass's work that reads values from the device, which a step itself may not."""

    def _epochs(
        self, done: int, passes: int, on_record: OnRecord | None
    ) -> Iterator[Iterable[Data]]:
        """Each epoch's batches. The code after a `yield` runs once they have been learned."""
        recorded, last = recorded_epochs(passes), max(self.history.epochs, default=0)
        for epoch in range(done + 1, passes + 1):
            self._hold_new_scales(epoch - 1 < HELD_SHARE * passes)
            self.before_epoch(epoch - 1, passes)
            if epoch in (done + 1, (done + passes) // 2 + 1):
                store = pyro.get_param_store().named_parameters()
                self._halfway = {parameter: parameter.detach().clone() for _, parameter in store}
            yield self._tallied_batches(is_recorded=epoch in recorded)
            if epoch in recorded:
                fit = (
                    self.mean_weight * self.tally.log_likelihood() / self.particles / (epoch - last)
                )
                kl = {site: nats / self.particles for site, nats in self.tally.kl().items()}
                self.history = extended(self.history, epoch, fit, kl)
                last = epoch
                with seeded(epoch, self.fit.model.device):  # its draws must not change the fit's
                    if on_record and on_record(self.history, self.posterior):
                        return

    def batches(self) -> Iterator[Data]:
        """One epoch's batches, as `step` and `loss_of` take them."""
        return self.shuffled(self.fit.data)

    def numbered_batches(self) -> Iterator[Data]:
        """With the rows' numbers in place of their targets."""
        data = self.fit.data.items()
        return self.shuffled({h: (x, torch.arange(len(y), device=y.device)) for h, (x, y) in data})

    def shuffled(self, data: Data) -> Iterator[Data]:
        # Among many heads, each would have too few rows of a mixed batch to normalise by.
        by_head = sum(map(self.fit.model.measures_statistics, data)) > 1
        return shuffled_batches(data, self.batch_size, by_head, self.fit.model.row_weights)

    def _tallied_batches(self, is_recorded: bool) -> Iterator[Data]:
        last = self.schedule.batches(self.rows)
        for number, batch in enumerate(self.batches(), 1):
            self.tally.reads_kl = is_recorded and number == last
            self.before_step(batch)
            yield batch

    def _has_converged(self) -> bool:
        self.reparameterize.frozen_variances = self.reparameterize.natural_sites
        device = self.fit.model.device

        def loss() -> float:
            with seeded(0, device):
                losses, sizes = [], []
                for batch in islice(self.batches(), TRIAL_BATCHES):
                    losses.append(self.loss_of(self.svi.evaluate_loss, batch, self.reparameterize))
                    sizes.append(count_rows(batch))
            return fmean(losses, weights=sizes)

        scales = {
            parameter: (transform, self._prior_scale(site))
            for site, (parameter, transform) in self.scales.items()
        }
        for parameter, (transform, sites) in flat_scales(self.guide).items():
            limits = torch.cat([self._prior_scale(site).flatten() for site in sites])
            scales[parameter] = transform, limits
        return has_converged(loss, self.history.kl[-1], scales, self._halfway, self.weights[1])

    def _prior_scale(self, site: str) -> Tensor:
        """A Normal prior's standard deviations, along those of the guide. Otherwise no limit."""
        model = self.fit.model
        if prior := normal_parameters(model.priors[site]):
            rotation = self.reparameterize.rotations.get(site, IDENTITY)
            return NormalPrior(*prior).precision_along(rotation).rsqrt()
        return torch.full(model.active[site].shape, math.inf, device=model.device)
