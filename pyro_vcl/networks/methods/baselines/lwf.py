"""Learning without forgetting (Li and Hoiem, 2017).

On the new task's rows, each old head keeps its softened probabilities of the classes that it knew.
"""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ...model.past import Past
from ...model.terms import Step, Term
from .base import TermBaseline

TEMPERATURE = 2.0


class LearningWithoutForgetting(TermBaseline):
    """`strength` is λₒ."""

    def terms(self, past: Past) -> list[Term]:
        known = {head: past.counts(head).nonzero()[:, 0] for head in past.heads}
        return [partial(self._distil, head, classes) for head, classes in known.items()]

    def _distil(self, head: str, classes: Tensor, step: Step) -> Tensor:
        [(x, _)] = step.batch.values()
        before, now = step.previous_outputs(x, head)[:, classes], step.outputs(x, head)[:, classes]
        loss = F.cross_entropy(now / TEMPERATURE, (before / TEMPERATURE).softmax(1))
        return self.strength * step.rows * loss
