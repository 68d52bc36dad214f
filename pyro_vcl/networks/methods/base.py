"""What the recursion asks of a method. Nothing outside a method's file asks which one it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.bases import Bases
from ...core.history import History
from ...core.posterior import Posterior
from ...core.priors import moments
from ...core.projection import OnStep
from ...core.schedule import Schedule
from ..coresets import Coreset, TaskRows
from ..layers.latents import TypicalLatents
from ..likelihoods.base import Likelihood
from ..likelihoods.classes import Categorical
from ..model.architecture import Architecture
from ..model.terms import Term
from ..rows.batches import Data, group_by_head
from ..rows.lazy import divide_task

OnRecord = Callable[[History, Callable[[], Posterior]], bool]
"""Given the history so far and a way to get the posterior, it says whether to stop the fit."""


@dataclass(frozen=True)
class Problem:
    """One update: the posterior of `architecture` after `data`, under the ELBO and `terms`.

    Attributes:
        start: Where the search for it starts, if not at the `prior`.
    """

    architecture: Architecture
    prior: Posterior
    data: Data
    schedule: Schedule
    start: Posterior | None = None
    terms: Sequence[Term] = ()


class Method(ABC):
    """A subclass is built from the user's `point_scale`, `loss` and `optim`, by keyword."""

    needs_network = True
    """`Continual` refuses a guide that has this mark."""
    default_likelihood: Likelihood = Categorical()
    refines = True
    """Whether the memory holds rows that the posterior has not learned."""
    is_point = False
    """Whether it fits one value for each weight."""
    takes_steps = True
    """Whether it searches for the posterior, which needs data on an ordinary scale."""
    forgets = True
    """Whether learning a task can cost what earlier tasks taught."""

    @abstractmethod
    def check(self, problem: Problem) -> None:
        """Refuse an update that is known not to work, before anything slow starts."""

    @abstractmethod
    def update(
        self, problem: Problem, on_step: OnStep | None = None, on_record: OnRecord | None = None
    ) -> tuple[Posterior, History]:
        """A caller with no `on_record` drops the history, so convergence need not be checked."""

    def first_start(self, problem: Problem, on_step: OnStep) -> Posterior:
        """The maximum-likelihood weights, for a method whose result depends on its start."""
        return Posterior()

    def divide(
        self, coreset: Coreset | None, memory: Sequence[TaskRows], task: TaskRows
    ) -> tuple[list[TaskRows], Data]:
        """The rows to keep from each task so far, and the rows to learn now."""
        if coreset is None:
            nothing = TaskRows(task.head, task.x[:0].clone(), task.y[:0].clone())
            return [*memory, nothing], group_by_head([task])
        kept, rest = divide_task(coreset, memory, task)
        group_by_head(kept)  # refuses now what a refinement could not join
        return kept, group_by_head(rest)

    def grow(
        self, architecture: Architecture, posterior: Posterior, head: str, start_scale: float
    ) -> tuple[Posterior, Posterior]:
        """The prior and the start, once `architecture` has given `head` more outputs.

        The new columns get the mean and variance of the initial prior.
        """
        site = architecture.output_site(head)
        loc, variance = new_columns(architecture, posterior, head)
        bases = Bases(posterior.bases.get(site))
        loc, variance = bases.turn(loc), bases.squared().turn(variance)
        start = posterior.widened(site, loc, torch.full_like(loc, start_scale))
        return posterior.widened(site, loc, variance.sqrt()), start


def new_columns(
    architecture: Architecture, posterior: Posterior, head: str
) -> tuple[Tensor, Tensor]:
    """The initial prior's mean and variance, for the outputs of `head` that `posterior` lacks."""
    site = architecture.output_site(head)
    latents = TypicalLatents(architecture.device, posterior)
    prior = architecture.initial_prior(site, architecture.head_sites(head)[site], latents)
    loc, variance = moments(prior, site)
    known = posterior[site].shapes[site][1]
    return loc[:, known:], variance[:, known:]
