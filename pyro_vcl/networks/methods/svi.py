"""The default method: the core's SVI projection, on minibatches with local reparameterization."""

import math
from collections.abc import Callable, Iterator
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
from ...errors import InputError, listing
from ..model.multi_head import MultiHead
from ..model.past import Past
from ..model.terms import Term
from ..parts import Parts
from ..rows.batches import Data, count_rows, example_arguments
from .base import Method, OnRecord, Problem
from .precision import bfloat16_sites
from .projection import NetworkProjection, network_fit
from .rehearsal import Rehearsal
from .used_rows import UsedRows


class SVIMethod(Method):
    def __init__(self, guide: GuideFactory, **options: Any) -> None:
        self.inference = Inference(guide, **options)
        kind = getattr(guide, "func", guide)
        self.is_point = isinstance(kind, type) and issubclass(kind, AutoDelta)
        self.fits_used_rows = isinstance(kind, type) and issubclass(kind, AutoNormal | AutoDelta)
        loss = self.inference.loss
        if getattr(loss, "vectorize_particles", False) or type(loss).__name__.startswith("Jit"):
            raise InputError(
                "The network cannot run under a Jit loss, or with vectorize_particles=True. "
                "Use a plain one, such as Trace_ELBO(num_particles=4)."
            )

    def check(self, problem: Problem) -> None:
        _require_feasible(problem)
        self._guide_for(MultiHead(problem.architecture, problem.prior, problem.data), problem)

    def update(
        self, problem: Problem, on_step: OnStep | None = None, on_record: OnRecord | None = None
    ) -> tuple[Posterior, History]:
        _require_feasible(problem)
        trunk, traits = problem.architecture.trunk, problem.architecture.traits
        fixed = {name: tensor.clone() for name, tensor in trunk.fixed_tensors().items()}
        with pyro.get_param_store().scope(), fitting(), _without_trace_shapes():
            rows = UsedRows(problem, traits.tables if self.fits_used_rows else ())
            projection = self.projection(rows.problem)
            posterior, history = projection.run(on_step, on_record and rows.widening(on_record))
        _require_unchanged(fixed, projection.fit.model.fixed_tensors())
        return rows.whole(posterior), history

    def projection(self, problem: Problem) -> NetworkProjection:
        """A fit that is ready for its first step. Call it as `Projection` says."""
        architecture, prior, terms = problem.architecture, problem.prior, problem.terms
        lowered = bfloat16_sites(architecture, problem.data, problem.schedule)
        past = Past(architecture, prior, problem.rehearsed)
        own = self.rehearsal(problem, past)
        # Any term but our rehearsal may use any head, and any inputs as they were given.
        is_open = terms or not all(isinstance(term, Rehearsal) for term in own)
        heads = architecture.heads if is_open else [*problem.data, *past.kept]
        if own:  # which runs Python of its own in each step
            problem = replace(problem, schedule=replace(problem.schedule, cuda_graph=False))
        model, traits = MultiHead(architecture, prior, heads), architecture.traits
        if traits.stem_gives_tensor and not (traits.needs_pairs or architecture.augment or is_open):
            stemmed = model.stem.precomputed(problem.data, architecture.chunk_rows)
            if stemmed:
                model = MultiHead(architecture, prior, heads, skips_stem=True)
                problem = replace(problem, data=stemmed)
        guide = self._guide_for(model, problem)
        # A guide that has work to do between epochs names its own kind of projection.
        kind = getattr(guide, "_projection", NetworkProjection)
        projection = kind(
            model, prior, problem.data, self.inference, problem.schedule, problem.start, guide
        )
        projection.reparameterize.use_bfloat16(lowered)
        # Only now, for a guide first runs its model on blank weights.
        model.terms, model.past = (*terms, *own), past
        return projection

    def rehearsal(self, problem: Problem, past: Past) -> list[Term]:
        """The terms by which this method remembers earlier tasks, beside its prior."""
        return [Rehearsal(past, problem.data)] if past.kept else []

    def _guide_for(self, model: MultiHead, problem: Problem) -> Any:
        fit = network_fit(model, problem.data, problem.prior, self.inference)
        return checked_guide(self.inference.guide, fit)

    def first_start(self, problem: Problem, on_step: OnStep) -> Posterior:
        schedule = replace(problem.schedule, objective="likelihood")
        point = SVIMethod(AutoDelta, point_scale=schedule.start_scale, optim=self.inference.optim)
        start, _ = point.update(replace(problem, schedule=schedule), on_step)
        deviations = problem.architecture.pretrained.items()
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


def _require_feasible(problem: Problem) -> None:
    architecture, data, schedule = problem.architecture, problem.data, problem.schedule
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
