"""Variational Continual Learning (Nguyen, Li, Bui and Turner, 2018), as two pure functions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..core.history import History, Progress, with_newest
from ..core.posterior import Posterior
from ..core.schedule import Schedule, refinement_for_rows
from .codecs import has_own_code
from .coresets import TaskRows
from .forgetting import discounted
from .methods.base import Problem
from .model.past import COUNTS, Past, class_counts
from .rows.batches import count_rows, group_by_head
from .rows.memory import count_classes
from .rows.weights import mean_weight, weights_by_head
from .state import Spec, State

Watch = Callable[[History, Callable[[], State]], bool]
"""Given a fit's history so far and a way to get its state, it says whether to stop the fit."""


def observe(
    spec: Spec, state: State, task: TaskRows, outputs: int, progress: Progress, watch: Watch
) -> State:
    """The state after `task`, whose head needs this many `outputs`."""
    method, schedule, head = spec.method, _with_cuda_graph(spec, spec.fits.schedule), task.head
    network = state.architecture.with_heads({head: outputs})
    prior = start = discounted(state.architecture, state.posterior, spec.forget, head)
    if outputs > state.architecture.heads.get(head, outputs):  # new classes for an old head
        prior, start = method.grow(network, prior, head, schedule.start_scale)
    counts = class_counts(network, prior, head) + count_classes(task.y, outputs)

    # 1. Choose the coreset Cₜ from Cₜ₋₁ and Dₜ. No row enters the recursion twice.
    is_shared = head in state.architecture.heads
    memory, fresh, rehearsed = method.divide(spec.coreset, state.memory, task, counts, is_shared)
    fit = partial(Problem, network, data=group_by_head(fresh), row_weights=weights_by_head(fresh))

    # 2. On the first task, start the means at the maximum-likelihood weights.
    if not state.history and spec.fits.init_epochs:
        brief = fit(prior, schedule=replace(schedule, epochs=spec.fits.init_epochs))
        method.check(brief)
        start = method.first_start(brief, partial(progress, "start"))
        if spec.centre_prior:
            prior = start.covering(network.trunk.sites)

    # 3. Project: qₜ = proj(qₜ₋₁ · p(Dₜ ∪ Cₜ₋₁ \ Cₜ | θ)).
    def after(posterior: Posterior, history: History) -> State:
        counted = Posterior(statistics={network.output_site(head) + COUNTS: counts})
        posterior, fits = posterior.updated(counted), with_newest(state.history, history)
        kept = method.annotate(Past(network, posterior), memory)
        return State(network, posterior, tuple(kept), fits, state.columns)

    def on_record(history: History, posterior: Callable[[], Posterior]) -> bool:
        return watch(history, lambda: after(posterior(), history))

    problem = fit(prior, schedule=schedule, start=start, terms=spec.terms, rehearsed=rehearsed)
    return after(*method.update(problem, partial(progress, "fit"), on_record))


def refine(spec: Spec, state: State, head: str, progress: Progress) -> Posterior:
    """4. To predict, refine a copy: q′ₜ = proj(qₜ · p(Cₜ | θ)). It never becomes a prior."""
    kept = [rows for rows in state.memory if rows.head == head and not rows.is_learned]
    coreset = group_by_head(kept)
    if not coreset or not mean_weight(weights_by_head(kept)):
        return state.posterior
    network, schedule = state.architecture, _with_cuda_graph(spec, spec.fits.refinement)
    schedule = refinement_for_rows(schedule, count_rows(coreset), is_shared=len(kept) > 1)
    prior = state.posterior.covering(network.sites([head]))
    problem = Problem(network, prior, coreset, schedule, row_weights=weights_by_head(kept))
    refined, _ = spec.method.update(problem, partial(progress, "refine"))
    return refined


def _with_cuda_graph(spec: Spec, schedule: Schedule) -> Schedule:
    """A user's own code may do other work in each step, so it is recorded only on request."""
    if schedule.cuda_graph is None and has_own_code(spec):
        return replace(schedule, cuda_graph=False)
    return schedule
