"""The projection: the member of a guide's family nearest to prior × likelihood."""

import math
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import Tensor

from ..errors import DivergenceError, InputError, listing
from .batches import Data, count_rows, shuffled_batches
from .guides import Fit, check_guide, example_of, freeze, start_at
from .layers import Layer
from .model import MultiHead, Site
from .optimizer import FusedAdam
from .posterior import Diagonal, Posterior
from .reparam import LocalReparameterization, WeighTerms
from .schedule import Schedule

GuideFactory = Callable[[MultiHead], Any]
OnStep = Callable[[int, int, float], None]
"""Called with the steps done, the steps in all, and the loss for each row."""
Step = Callable[[Data, int, float], float]

RANDOM_START_SCALE = 0.1


def project(
    model: MultiHead,
    prior: Posterior,
    data: Data,
    guide_factory: GuideFactory,
    schedule: Schedule,
    *,
    point_scale: float,
    start: Posterior | None = None,
    on_step: OnStep | None = None,
) -> Posterior:
    """Maximise Σₙ E_q[log p(yₙ | θ, xₙ)] − KL(q ‖ prior) by SVI (Nguyen et al., 2018).

    Returns q, with the factors of `prior` for every site that `data` does not touch. The fit
    starts at `start` if given, else at `prior`.
    """
    fixed = {name: tensor.clone() for name, tensor in model.fixed_tensors().items()}
    with pyro.get_param_store().scope(), pyro.validation_enabled(False), torch.enable_grad():
        guide, step = started_svi(model, prior, data, guide_factory, schedule, start)
        with model.stem.computed_once(data, model.chunk_rows) as data:
            steps = _optimise(step, data, schedule, on_step)
            try:
                fitted = freeze(guide, Fit(model, data, prior, point_scale))
            except torch.linalg.LinAlgError as error:
                raise _diverged(steps, steps) from error
    if not fitted.is_finite():
        raise _diverged(steps, steps)
    if moved := [n for n, now in model.fixed_tensors().items() if not now.equal(fixed.get(n, now))]:
        raise InputError(
            f"The network changes {listing(moved)} even in eval mode, so old tasks would drift. "
            "Make it keep its buffers fixed when self.training is false."
        )
    return prior.updated(fitted)


def started_svi(
    model: MultiHead,
    prior: Posterior,
    data: Data,
    guide_factory: GuideFactory,
    schedule: Schedule,
    start: Posterior | None = None,
) -> tuple[Any, Step]:
    """A guide at its starting point, and the function that takes one step of SVI on it."""
    guide = checked_guide(model, prior, data, guide_factory, schedule)
    guide(*example_of(data))  # creates its parameters
    start_at(guide, _starting_point(model, start or prior, schedule))
    optimizer = FusedAdam(schedule.lr)
    svi = SVI(model, guide, optimizer, Trace_ELBO())
    weights = {name: prior for name, prior in model.priors.items() if name.endswith(".weight")}
    weigh_terms, reparameterize = WeighTerms(schedule), LocalReparameterization(weights)

    def step(batch: Data, total_rows: int, lr: float) -> float:
        optimizer.lr = lr
        # A short last batch counts by its size, or its few rows would jolt the whole fit.
        weigh_terms.share = count_rows(batch) / min(schedule.batch_size or total_rows, total_rows)
        with weigh_terms, reparameterize:
            return svi.step(batch, total_rows) / weigh_terms.share

    return guide, step


def _optimise(step: Step, data: Data, schedule: Schedule, on_step: OnStep | None) -> int:
    """Take all of the schedule's steps, and return their number."""
    rows = count_rows(data)
    steps = schedule.passes(rows) * schedule.batches(rows)
    passes = (shuffled_batches(data, schedule.batch_size) for _ in range(schedule.passes(rows)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Encountered NaN")  # reported below instead
        for done, batch in enumerate(chain.from_iterable(passes)):
            try:
                loss = step(batch, rows, schedule.lr_at(done, steps))
            except torch.linalg.LinAlgError:
                loss = math.nan
            if not math.isfinite(loss):
                raise _diverged(done + 1, steps)
            if on_step:
                on_step(done + 1, steps, loss / rows)
    return steps


def _diverged(step: int, steps: int) -> DivergenceError:
    return DivergenceError(
        f"diverged at step {step} of {steps}. Lower the learning rate, or scale the inputs."
    )


def checked_guide(
    model: MultiHead, prior: Posterior, data: Data, factory: GuideFactory, schedule: Schedule
) -> Any:
    """A guide that has not run yet, once it is known that the fit can work.

    Each fit needs a new one: a guide traces its model once, so would miss a new head.
    """
    model.require_room(data.keys(), min(count_rows(data), schedule.batch_size or math.inf))
    model.set_prior(prior, data.keys())
    guide = factory(model)
    check_guide(guide, model, example_of(data))
    return guide


def _starting_point(model: MultiHead, warm: Posterior, schedule: Schedule) -> Posterior:
    start = warm.covering(() if schedule.start == "random" else model.active)
    changed = []
    for name, site in model.active.items():
        if name not in start:
            loc = first_means(site, model.device)
            if schedule.start == "random":
                loc = torch.randn_like(loc) * RANDOM_START_SCALE
            changed.append(Diagonal(name, loc, torch.full_like(loc, schedule.start_scale)))
        elif schedule.start == "capped":
            loc, scale = start[name].marginal(name)
            changed.append(Diagonal(name, loc, scale.clamp_max(schedule.start_scale)))
    return start.updated(Posterior(changed))


def first_means(site: Site, device: torch.device) -> Tensor:
    """The user's own weights where there are some, else He's random initialisation."""
    if not isinstance(site.owner, Layer):
        return torch.zeros(site.shape, device=device)
    if site.owner.initial is not None:
        return site.owner.initial.to(device, torch.get_default_dtype())
    return torch.randn(site.shape, device=device) * (2 / site.shape[0]) ** 0.5
