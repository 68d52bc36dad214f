"""The baselines that train a plain network on stored rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyro.infer.autoguide import AutoDelta
from torch import Tensor

from ....core.history import History
from ....core.posterior import Posterior
from ...coresets import Coreset, TaskRows
from ...rows.memory import Division, hold_out
from ..base import Problem
from ..svi import SVIMethod


class Replay(SVIMethod):
    """Trains on everything stored: the coreset alone or, with no coreset, all rows so far."""

    coreset_use = "refine"  # in that it takes the same rows

    def __init__(self, **options: Any) -> None:
        super().__init__(AutoDelta, **options)

    def divide(
        self, coreset: Coreset | None, memory: Sequence[TaskRows], task: TaskRows, counts: Tensor
    ) -> Division:
        kept = (
            hold_out(coreset, memory, task).kept if coreset else [*memory, task.take(slice(None))]
        )
        kept = [part._replace(is_learned=True) for part in kept]
        return Division(kept, kept)

    def update(self, problem: Problem, *args: Any, **kwargs: Any) -> tuple[Posterior, History]:
        """Old heads' rows are at hand, so their batch norms follow the trunk as it moves."""
        stale = {site for head in problem.data for site in problem.architecture.norm_sites(head)}
        kept = {s: values for s, values in problem.prior.statistics.items() if s not in stale}
        prior = replace(problem.prior, statistics=kept)
        return super().update(replace(problem, prior=prior), *args, **kwargs)
