"""The default method: the core's SVI projection, on minibatches with local reparameterization."""

import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO
from pyro.infer.autoguide import AutoDelta
from torch import Tensor

from ..core.guides import Fit, GuideFactory, checked_guide, mean_field_sites, start_at
from ..core.objective import WeighTerms
from ..core.posterior import Diagonal, Posterior
from ..core.projection import Inference, OnStep, Projection, fitting
from ..core.schedule import Schedule
from ..errors import InputError, listing
from ..networks.architecture import Architecture
from ..networks.batches import Data, count_rows, example_of, shuffled_batches
from ..networks.model import MultiHead
from ..networks.reparam import LocalReparameterization
from ..networks.substitute import Substitute
from ..networks.trunk import NetworkSite
from .base import Method

RANDOM_START_SCALE = 0.1
# Losses that only average log-densities, so that the KL's expectation may replace its draws.
PLAIN_ELBOS = (Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO)


class SVIMethod(Method):
    def __init__(self, guide: GuideFactory, **options: Any) -> None:
        self.inference = Inference(guide, **options)
        loss = self.inference.loss
        if getattr(loss, "vectorize_particles", False) or type(loss).__name__.startswith("Jit"):
            raise InputError(
                "The network cannot run under a Jit loss, or with vectorize_particles=True. "
                "Use a plain one, such as Trace_ELBO(num_particles=4)."
            )

    def check(
        self, architecture: Architecture, prior: Posterior, data: Data, schedule: Schedule
    ) -> None:
        _require_feasible(architecture, data, schedule)
        model = MultiHead(architecture, prior, data.keys())
        checked_guide(self.inference.guide, _fit(model, data, prior, self.inference))

    def update(
        self,
        architecture: Architecture,
        prior: Posterior,
        data: Data,
        schedule: Schedule,
        start: Posterior | None = None,
        on_step: OnStep | None = None,
    ) -> Posterior:
        _require_feasible(architecture, data, schedule)
        model = MultiHead(architecture, prior, data.keys())
        fixed = {name: tensor.clone() for name, tensor in model.fixed_tensors().items()}
        if stemmed := model.stem.computed_once(data, architecture.chunk_rows):
            model, data = MultiHead(architecture, prior, data.keys(), skips_stem=True), stemmed
        rows = count_rows(data)
        passes = schedule.passes(rows)
        with pyro.get_param_store().scope(), fitting():
            projection = NetworkProjection(model, prior, data, self.inference, schedule, start)
            epochs = (shuffled_batches(data, schedule.batch_size) for _ in range(passes))
            projection.optimise(epochs, passes * schedule.batches(rows), schedule, on_step)
            posterior = projection.posterior()
        _require_unchanged(fixed, model.fixed_tensors())
        return posterior

    def first_start(
        self, architecture: Architecture, data: Data, schedule: Schedule, on_step: OnStep | None
    ) -> Posterior:
        own = self.inference
        point = SVIMethod(AutoDelta, point_scale=schedule.start_scale, optim=own.optim)
        schedule = replace(schedule, objective="likelihood")
        return point.update(architecture, Posterior(), data, schedule, on_step=on_step)


class NetworkProjection(Projection):
    """A step takes one minibatch of `data`, and returns the loss for each row."""

    def __init__(
        self,
        model: MultiHead,
        prior: Posterior,
        data: Data,
        inference: Inference,
        schedule: Schedule,
        start: Posterior | None = None,
    ) -> None:
        super().__init__(_fit(model, data, prior, inference), inference)
        start_at(self.guide, _starting_point(model, start or prior, schedule))
        self.rows, self.weights = count_rows(data), schedule.weights
        self.batch_size = min(schedule.batch_size or self.rows, self.rows)
        sites = mean_field_sites(self.guide) if isinstance(self.loss, PLAIN_ELBOS) else []
        self.reparameterize = LocalReparameterization(
            {
                name: None if name in model.correlated else model.priors[name]
                for name in sites
                if model.active[name].is_weight
            }
        )

    def step(self, batch: Data) -> float:
        # A short last batch counts by its size, or its few rows would jolt the whole fit.
        share = count_rows(batch) / self.batch_size
        likelihood, kl = (share * weight for weight in self.weights)
        with ExitStack() as handlers:
            if (likelihood, kl) != (1, 1):
                handlers.enter_context(WeighTerms(likelihood, kl))
            handlers.enter_context(self.reparameterize)
            return self.svi.step(batch, self.rows) / share / self.rows


def _fit(model: MultiHead, data: Data, prior: Posterior, inference: Inference) -> Fit:
    return Fit(model, data, prior, inference.point_scale, example_of(data))


def _require_feasible(architecture: Architecture, data: Data, schedule: Schedule) -> None:
    architecture.require_room(data.keys(), min(count_rows(data), schedule.batch_size or math.inf))
    likelihood = architecture.likelihood
    with Substitute({}, where="likelihood"):
        for head in data:
            outputs = torch.full((2, architecture.heads[head]), 0.5, device=architecture.device)
            likelihood(outputs, outputs[:1] if likelihood.learns_noise else None)


def _require_unchanged(before: dict[str, Tensor], after: dict[str, Tensor]) -> None:
    if moved := [name for name, now in after.items() if not now.equal(before.get(name, now))]:
        raise InputError(
            f"The network changes {listing(moved)} even in eval mode, so old tasks would drift. "
            "Make it keep its buffers fixed when self.training is false."
        )


def _starting_point(model: MultiHead, warm: Posterior, schedule: Schedule) -> Posterior:
    start = warm.covering(() if schedule.start == "random" else model.active)
    if schedule.start == "capped":
        start = start.capped(schedule.start_scale)
    new = []
    for name, site in model.active.items():
        if name not in start:
            loc = _first_means(site, model.device)
            if schedule.start == "random":
                loc = torch.randn_like(loc) * RANDOM_START_SCALE
            new.append(Diagonal(name, loc, torch.full_like(loc, schedule.start_scale)))
    return start.updated(Posterior(new))


def _first_means(site: NetworkSite, device: torch.device) -> Tensor:
    """The user's own weights where there are some, else He's random initialisation."""
    if not site.is_weight:
        return torch.zeros(site.shape, device=device)
    if site.initial is not None:
        return site.initial.to(device, torch.get_default_dtype())
    return torch.randn(site.shape, device=device) * (2 / site.shape[0]) ** 0.5
