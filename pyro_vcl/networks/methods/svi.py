"""The default method: the core's SVI projection, on minibatches with local reparameterization."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyro
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch import Tensor

from ...catalogue import guide_entry
from ...core.guides import GuideFactory, checked_guide
from ...core.history import History
from ...core.mean_field import AutoMeanField
from ...core.posterior import Posterior
from ...core.projection import Inference, OnStep, fitting
from ...core.schedule import Schedule, resolve_fits
from ...errors import InputError, listing
from ..model.multi_head import MultiHead
from ..model.past import Past
from ..model.terms import Term
from ..parts import Parts
from ..rows.batches import Data, count_rows, example_arguments
from .base import Method, OnRecord, Problem
from .precision import bfloat16_sites
from .projection import NetworkProjection, network_fit
from .quick_fits import MEAN_FIELD, Family, gaussian_prior, is_linear, is_small
from .rehearsal import Rehearsal
from .running_bases import without_sums
from .small_batch import SmallBatch
from .used_rows import UsedRows

DRAWS = 3  # of the old network, for its answers on rehearsed rows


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
        family = self._family(problem)
        prior = gaussian_prior(problem) if family else None
        past = Past(problem.architecture, problem.prior, problem.rehearsed)
        with pyro.get_param_store().scope(), fitting(), _without_trace_shapes():
            if family is None or prior is None:
                return self._long_fit(problem, on_step, on_record)
            warm, gaussian = problem.start or problem.prior, replace(problem, prior=prior)
            if is_small(problem, family) and not past.is_outweighed_by(problem.data):
                posterior, history = self._small_batch(gaussian, family, past).run(warm, on_step)
                if on_record:
                    on_record(history, lambda: posterior)
                return posterior, history
            posterior, history = self._long_fit(problem, on_step, on_record)
            if family == MEAN_FIELD and is_linear(problem):
                posterior = self._at_peak(gaussian, posterior, history)
            return posterior, history

    def _long_fit(
        self, problem: Problem, on_step: OnStep | None, on_record: OnRecord | None
    ) -> tuple[Posterior, History]:
        trunk, traits = problem.architecture.trunk, problem.architecture.traits
        fixed = {name: tensor.clone() for name, tensor in trunk.fixed_tensors().items()}
        problem = replace(problem, prior=without_sums(problem.prior))
        rows = UsedRows(problem, traits.tables if self.fits_used_rows else ())
        projection = self.projection(rows.problem)
        posterior, history = projection.run(on_step, on_record and rows.widening(on_record))
        _require_unchanged(fixed, projection.fit.model.fixed_tensors())
        return rows.whole(posterior), history

    def _family(self, problem: Problem) -> Family | None:
        """That of our guide, if the user has left its steps to us."""
        inference, schedule = self.inference, problem.schedule
        kind, usual = getattr(inference.guide, "func", inference.guide), self._usual_schedule
        steps = ("epochs", "lr", "variances", "start", "objective")
        is_usual = all(getattr(schedule, name) == getattr(usual, name) for name in steps)
        if not is_usual or inference.loss or inference.optim:
            return None
        if problem.terms or problem.architecture.augment:
            return None
        return MEAN_FIELD if kind is AutoMeanField else getattr(kind, "__dict__", {}).get("_family")

    @cached_property
    def _usual_schedule(self) -> Schedule:
        return resolve_fits(guide=guide_entry(self.inference.guide)).schedule

    def _small_batch(self, problem: Problem, family: Family, past: Past) -> SmallBatch:
        terms = [
            term.on_same_rows()
            for term in self.rehearsal(problem, past)
            if isinstance(term, Rehearsal)
        ]
        model, problem = _model_for(problem, [*problem.data, *past.kept])
        return SmallBatch(model, problem, self.inference, family, terms)

    def _at_peak(self, problem: Problem, fitted: Posterior, history: History) -> Posterior:
        """Adam stops well short where a linear model's inputs are correlated."""
        is_stopped = history.epochs[-1] < problem.schedule.passes(count_rows(problem.data))
        if is_stopped or problem.rehearsed:
            return fitted
        model, problem = _model_for(problem, problem.data)
        with pyro.get_param_store().scope():
            return SmallBatch(model, problem, self.inference, MEAN_FIELD).fit_means(fitted, None)[0]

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
        model, problem = _model_for(problem, heads, keeps_inputs=bool(is_open))
        model.past, guide = past, self._guide_for(model, problem)
        # A guide that has work to do between epochs names its own kind of projection.
        kind = getattr(guide, "_projection", NetworkProjection)
        projection = kind(
            model, prior, problem.data, self.inference, problem.schedule, problem.start, guide
        )
        projection.reparameterize.use_bfloat16(lowered)
        # Only now, for a guide first runs its model on blank weights.
        model.terms = (*terms, *own)
        return projection

    def rehearsal(self, problem: Problem, past: Past) -> list[Term]:
        """The terms by which this method remembers earlier tasks, beside its prior."""
        draws = 0 if self.is_point or guide_entry(self.inference.guide).is_from_curvature else DRAWS
        return [Rehearsal(past, problem, draws)] if past.kept else []

    def _guide_for(self, model: MultiHead, problem: Problem) -> Any:
        fit = network_fit(model, problem.data, problem.prior, self.inference)
        return checked_guide(self.inference.guide, fit)

    def first_start(self, problem: Problem, on_step: OnStep) -> Posterior:
        schedule = replace(problem.schedule, objective="likelihood")
        point = SVIMethod(AutoDelta, point_scale=schedule.start_scale, optim=self.inference.optim)
        start, _ = point.update(replace(problem, schedule=schedule), on_step)
        deviations = problem.architecture.pretrained.items()
        return start.updated(Posterior([start[site].capped(most) for site, most in deviations]))


def _model_for(
    problem: Problem, heads: Collection[str], keeps_inputs: bool = False
) -> tuple[MultiHead, Problem]:
    """The model, and the problem with its rows through the stem already, if that saves work."""
    architecture, traits = problem.architecture, problem.architecture.traits
    model = MultiHead(architecture, problem.prior, heads)
    model.row_weights = problem.row_weights
    is_fixed = traits.stem_gives_tensor and not (traits.needs_pairs or architecture.augment)
    if not is_fixed or keeps_inputs:
        return model, problem
    if stemmed := model.stem.precomputed(problem.data, architecture.chunk_rows):
        model.stem = replace(model.stem, is_skipped=True)
    return model, replace(problem, data=stemmed or problem.data)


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
