"""The baselines that train a plain network on stored rows."""

from collections.abc import Sequence
from typing import Any

from pyro.infer.autoguide import AutoDelta

from ..coresets import Coreset, TaskRows
from ..networks.batches import Data, group_by_head
from ..networks.lazy import divided
from .svi import SVIMethod


class Replay(SVIMethod):
    """Trains on everything stored: the coreset alone or, with no coreset, all rows so far."""

    refines = False

    def __init__(self, **options: Any) -> None:
        super().__init__(AutoDelta, **options)

    def divide(
        self, coreset: Coreset | None, memory: Sequence[TaskRows], task: TaskRows
    ) -> tuple[list[TaskRows], Data]:
        kept = divided(coreset, memory, task)[0] if coreset else [*memory, task.take(slice(None))]
        return kept, group_by_head(kept)
