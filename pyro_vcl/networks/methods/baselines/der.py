"""Dark experience replay, as DER++ (Buzzega et al., 2020).

It adds α · the mean squared change in some kept rows' logits, and β · the loss of others. The
paper records a row's logits when its one pass meets the row. We do so when the row's fit ends.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...coresets import TaskRows
from ...model.past import Past
from ...model.terms import Step, Term
from ...rows.batches import as_float
from .base import REPLAYED_ROWS, TermBaseline
from .er import replay_loss

BETA = 1.0


class DarkReplay(TermBaseline):
    """`strength` is α."""

    def terms(self, past: Past) -> list[Term]:
        return [self._logit_loss, lambda step: BETA * replay_loss(step)] if past.kept else []

    def _logit_loss(self, step: Step) -> Tensor:
        rows = step.sample(REPLAYED_ROWS)
        assert rows.outputs is not None
        now = step.outputs(rows.x, rows.head)[:, : rows.outputs.shape[1]]
        change = (now - rows.outputs.nan_to_num())[~rows.outputs.isnan()]
        return self.strength * step.rows * change.square().mean()

    def annotate(self, past: Past, memory: Sequence[TaskRows]) -> list[TaskRows]:
        return [_with_logits(past, part) if len(part.y) else part for part in memory]


def _with_logits(past: Past, rows: TaskRows) -> TaskRows:
    chunks = rows.x.split(past.architecture.chunk_rows)
    logits = torch.cat([past.run(rows.head, as_float(x))[1] for x in chunks])
    if rows.outputs is not None:
        is_old = ~rows.outputs[:, 0].isnan()
        logits[is_old] = torch.nan
        logits[is_old, : rows.outputs.shape[1]] = rows.outputs[is_old]
    return rows._replace(outputs=logits)
