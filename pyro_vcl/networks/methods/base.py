"""What the recursion asks of a method. Nothing outside a method's file asks which one it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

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
from ..model.past import Past
from ..model.terms import Term
from ..rows.batches import Data, Weights, group_by_head
from ..rows.memory import Division, hold_out, keep_copies, to_rehearse

OnRecord = Callable[[History, Callable[[], Posterior]], bool]
"""Given the history so far and a way to get the posterior, it says whether to stop the fit."""


@dataclass(frozen=True)
class Problem:
    """One update: the posterior of `architecture` after `data`, under the ELBO and `terms`.

    Attributes:
        start: Where the search for it starts, if not at the `prior`.
        rehearsed: The coreset's rows that the prior has learned, or that `data` now brings.
    """

    architecture: Architecture
    prior: Posterior
    data: Data
    schedule: Schedule
    start: Posterior | None = None
    terms: Sequence[Term] = ()
    rehearsed: Sequence[TaskRows] = ()
    row_weights: Weights = field(default_factory=dict)


class Method(ABC):
    """A subclass is built from the user's `point_scale`, `loss` and `optim`, by keyword."""

    needs_network = True
    """`Continual` refuses a guide that has this mark."""
    default_likelihood: Likelihood = Categorical()
    coreset_use: str | None = None
    """The one use of a coreset that it allows, if it does not allow both."""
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
        self,
        coreset: Coreset | None,
        memory: Sequence[TaskRows],
        task: TaskRows,
        counts: Tensor,
        is_shared: bool,
    ) -> Division:
        """`counts` has the rows of each class that the task's head has had, with the task's."""
        if coreset is None:
            return Division(memory, [task], to_rehearse(memory))
        if not self.holds_out(coreset, len(memory) + 1, len(task.y), is_shared):
            return keep_copies(coreset, memory, task, counts)
        division = hold_out(coreset, memory, task)
        group_by_head(division.kept)  # refuses now what a refinement could not join
        return division

    def holds_out(self, coreset: Coreset, task_number: int, rows: int, is_shared: bool) -> bool:
        """Whether the kept rows of a task with this many `rows` stay out of the recursion."""
        use = self.coreset_use or coreset.use
        takes_all = coreset.budget and coreset.shares(task_number)[-1] >= rows
        return use == "refine" if use else not (is_shared or takes_all)

    def annotate(self, past: Past, memory: Sequence[TaskRows]) -> Sequence[TaskRows]:
        """The coreset, with whatever this method records of its rows once a fit has ended."""
        return memory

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
