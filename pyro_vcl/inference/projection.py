"""The projection: the member of a guide's family nearest to prior × likelihood."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import Tensor

from ..devices import require_memory
from ..errors import DivergenceError, InputError, listing
from .batches import Data, as_float, count_rows, shuffled_batches
from .guides import COPIES_IN_A_FIT, Fit, check_guide, freeze, start_at
from .layers import Layer
from .model import MultiHead, Site
from .optimizer import FusedAdam
from .posterior import Diagonal, Posterior
from .reparam import LocalReparameterization, WeighTerms
from .schedule import Schedule

GuideFactory = Callable[[MultiHead], Any]
OnStep = Callable[[int, int, float], None]
"""Called with the steps done, the steps in all, and the loss for each row."""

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
    """Maximise Σₙ E_q[log p(yₙ | θ, xₙ)] − KL(q ‖ prior) by SVI (Nguyen et al., 2018, eq. 4).

    Returns q, with the factors of `prior` for every site that `data` does not touch. The fit
    starts at `start` if given, else at `prior`.
    """
    rows = count_rows(data)
    passes = schedule.passes(rows)
    steps, step = passes * schedule.batches(rows), 0
    fixed = {name: tensor._version for name, tensor in model.fixed_tensors().items()}
    with pyro.get_param_store().scope(), pyro.validation_enabled(False), torch.enable_grad():
        priors = model.set_prior(prior, data.keys())
        guide = _started_guide(model, guide_factory, data, start or prior, schedule)
        optimizer = FusedAdam(schedule.lr)
        svi = SVI(model, guide, optimizer, Trace_ELBO())
        weights = {name: p for name, p in priors.items() if model.active[name].attribute == "weight"}
        try:
            with WeighTerms(schedule), LocalReparameterization(weights), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Encountered NaN")  # reported below instead
                for _ in range(passes):
                    for batch in shuffled_batches(data, schedule.batch_size):
                        optimizer.lr = schedule.lr_at(step, steps)
                        step += 1
                        loss = svi.step(batch, rows)
                        if not math.isfinite(loss):
                            raise _diverged(step, steps)
                        if on_step:
                            on_step(step, steps, loss / rows)
            fitted = freeze(guide, Fit(model, data, prior, point_scale))
        except torch.linalg.LinAlgError as error:
            raise _diverged(step, steps) from error
    if not fitted.is_finite():
        raise _diverged(step, steps)
    if moved := [n for n, tensor in model.fixed_tensors().items() if tensor._version != fixed.get(n)]:
        raise InputError(
            f"The network changes {listing(moved)} even in eval mode, so old tasks would drift. "
            "Make it keep its buffers fixed when self.training is false."
        )
    return prior.updated(fitted)


def _diverged(step: int, steps: int) -> DivergenceError:
    return DivergenceError(
        f"diverged at step {step} of {steps}. Lower the learning rate, or scale the inputs."
    )


def require_room(model: MultiHead, heads: Data, batch_rows: int) -> None:
    weights = sum(math.prod(site.shape) for site in model.sites(heads).values())
    require_memory(
        2 * COPIES_IN_A_FIT * weights + 4 * batch_rows * model.row_floats,
        model.device,
        f"Fitting {weights:,} weights to batches of {batch_rows:,} rows",
        "Lower the width, the number of layers or the batch size.",
    )


def _started_guide(
    model: MultiHead, factory: GuideFactory, data: Data, warm: Posterior, schedule: Schedule
) -> Any:
    """A new guide: one traces its model only once, so an old one would miss a new head."""
    example = {head: (as_float(x[:1]), y[:1]) for head, (x, y) in data.items()}, len(data)
    guide = factory(model)
    check_guide(guide, model, example)
    guide(*example)
    start_at(guide, _starting_point(model, warm, schedule))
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
