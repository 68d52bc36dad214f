"""Baselines that train on stored rows. Fine-tuning and EWC need only another guide."""

from ..coresets import Kept
from ..inference.batches import Data, group_by_head
from ..inference.posterior import Posterior
from ..learner import VCL, Progress


class Replay(VCL):
    """Trains on everything stored: the coreset alone or, with no coreset, all rows so far."""

    def _divide(self, task: Kept) -> tuple[list[Kept], Data]:
        kept = self.coreset.divide(self._kept, task)[0] if self.coreset else [*self._kept, task]
        return kept, group_by_head(kept)

    def refine(self, head: str | None = None, *, progress: Progress | None = None) -> Posterior:
        return self.posterior
