"""Experience replay (Chaudhry et al., 2019): each step also learns some kept rows."""

import torch.nn.functional as F
from torch import Tensor

from ...model.past import Past
from ...model.terms import Step, Term
from .base import REPLAYED_ROWS, TermBaseline


def replay_loss(step: Step) -> Tensor:
    rows = step.sample(REPLAYED_ROWS)
    return step.rows * F.cross_entropy(step.outputs(rows.x, rows.head), rows.y)


class ExperienceReplay(TermBaseline):
    def terms(self, past: Past) -> list[Term]:
        return [lambda step: self.strength * replay_loss(step)] if past.kept else []
