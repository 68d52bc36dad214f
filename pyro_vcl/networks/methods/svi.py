"""The default method: the core's SVI projection, on minibatches with local reparameterization."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyro
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch import Tensor

from ...core.guides import GuideFactory, checked_guide
from ...core.history import History
from ...core.posterior import Posterior
from ...core.projection import Inference, OnStep, fitting
from ...core.schedule import Schedule
from ...errors import InputError, listing
from ..model.architecture import Architecture
from ..model.multi_head import MultiHead
from ..model.terms import Term
from ..parts import Parts
from ..rows.batches import Data, count_rows, example_arguments
from .base import Method, OnRecord
from .precision import bfloat16_sites
from .projection import NetworkProjection, network_fit
from .used_rows import UsedRows


class SVIMethod(Method):
    def __init__(self, guide: GuideFactory, **options: Any) -> None:
        self.inference = Inference(guide, **options)
        kind = getattr(guide, "func", guide)
        self.is_point = isinstance(kind, type) and issubclass(kind, AutoDelta)
        self._is_factorised = isinstance(kind, type) and issubclass(kind, AutoNormal | AutoDelta)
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
        checked_guide(self.inference.guide, network_fit(model, data, prior, self.inference))

    def update(
        self,
        architecture: Architecture,
        prior: Posterior,
        data: Data,
        schedule: Schedule,
        start: Posterior | None = None,
        on_step: OnStep | None = None,
        on_record: OnRecord | None = None,
        terms: Sequence[Term] = (),
    ) -> tuple[Posterior, History]:
        _require_feasible(architecture, data, schedule)
        fixed = {
            name: tensor.clone() for name, tensor in architecture.trunk.fixed_tensors().items()
        }
        with pyro.get_param_store().scope(), fitting(), _without_trace_shapes():
            start = start or prior
            tables = architecture.traits.tables if self._is_factorised and not terms else ()
            rows = UsedRows(architecture, tables, prior, start, data, schedule)
            projection = self.projection(
                rows.architecture, rows.prior, data, schedule, rows.start, terms
            )
            posterior, history = projection.run(on_step, on_record and rows.widening(on_record))
        _require_unchanged(fixed, projection.fit.model.fixed_tensors())
        return rows.whole(posterior), history

    def projection(
        self,
        architecture: Architecture,
        prior: Posterior,
        data: Data,
        schedule: Schedule,
        start: Posterior | None = None,
        terms: Sequence[Term] = (),
    ) -> NetworkProjection:
        """A fit that is ready for its first step. Call it as `Projection` says."""
        lowered = bfloat16_sites(architecture, data, schedule)
        heads = architecture.heads if terms else data.keys()  # a term may use any head or row
        model, traits = MultiHead(architecture, prior, heads), architecture.traits
        if traits.stem_gives_tensor and not (traits.needs_pairs or architecture.augment or terms):
            stemmed = model.stem.precomputed(data, architecture.chunk_rows)
            if stemmed:
                model, data = MultiHead(architecture, prior, data.keys(), skips_stem=True), stemmed
        guide = checked_guide(self.inference.guide, network_fit(model, data, prior, self.inference))
        # A guide that has work to do between epochs names its own kind of projection.
        kind = getattr(guide, "_projection", NetworkProjection)
        projection = kind(model, prior, data, self.inference, schedule, start, guide)
        projection.reparameterize.use_bfloat16(lowered)
        model.terms = terms  # only now, for a guide first runs its model on blank weights
        return projection

    def first_start(
        self, architecture: Architecture, data: Data, schedule: Schedule, on_step: OnStep | None
    ) -> Posterior:
        point = SVIMethod(AutoDelta, point_scale=schedule.start_scale, optim=self.inference.optim)
        schedule = replace(schedule, objective="likelihood")
        start, _ = point.update(architecture, Posterior(), data, schedule, on_step=on_step)
        deviations = architecture.pretrained.items()
        return start.updated(Posterior([start[site].capped(most) for site, most in deviations]))


@contextmanager
def _without_trace_shapes() -> Iterator[None]:
    """Pyro's trace raises an error again, with a table of every site's shape after its message."""
    try:
        yield
    except InputError as error:
        first = error.__cause__
        if isinstance(first, InputError):
            raise first from first.__cause__
        raise


def _require_feasible(architecture: Architecture, data: Data, schedule: Schedule) -> None:
    architecture.require_room(data.keys(), min(count_rows(data), schedule.batch_size or math.inf))
    if architecture.augment:
        _require_same_shape(architecture.augment, data)


def _require_same_shape(augment: Callable[[Tensor], Tensor], data: Data) -> None:
    x, _ = next(iter(example_arguments(data)[0].values()))
    if isinstance(x, Parts):
        raise InputError("augment takes one tensor. Perturb a dict or a tuple in its dataset.")
    try:
        shape = augment(x.clone()).shape
        if shape != x.shape:
            raise ValueError(f"it gives {tuple(shape[1:])}")
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"augment must take a batch of rows of shape {tuple(x.shape[1:])}, and give one like "
            f"it: {error}"
        ) from error


def _require_unchanged(before: dict[str, Tensor], after: dict[str, Tensor]) -> None:
    moved = [name for name, now in after.items() if not now.equal(before.get(name, now))]
    if moved:
        raise InputError(
            f"The network changes {listing(moved)} as it runs, so old tasks would drift. Freeze "
            "that part, and make it keep its buffers fixed when self.training is false."
        )
