"""Terms that a fit adds to the ELBO, such as a penalty or a rehearsal of old rows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ...core.objective import IS_EXTRA
from ...errors import InputError, unknown
from ..coresets import TaskRows
from ..parts import as_given
from ..rows.batches import as_float


class Step:
    """What each of a learner's `terms` receives in a step of a fit.

    Where a layer draws its outputs, as by default, a term sees its mean weights, and moves only
    those. Elsewhere it sees the step's draw.

    Attributes:
        batch: The step's inputs and targets, by head.
        rows: How many rows the whole task has, counted by their weights.
    """

    def __init__(self, model: Any, batch: Mapping[str, tuple[Any, Any]], rows: float) -> None:
        self.batch = {head: (as_given(x), y) for head, (x, y) in batch.items()}
        self.rows, self._model = rows, model

    @property
    def memory(self) -> dict[str, tuple[Any, Tensor]]:
        """The inputs and targets that are kept for rehearsal, by head. At first there are none."""
        return {head: (as_given(rows.x), rows.y) for head, rows in self._model.past.kept.items()}

    def sample(self, count: int) -> TaskRows:
        """This `count` of random rows of `memory`, all of one head: their `head`, `x` and `y`.

        Bytes have become floats, as in `batch`.
        """
        parts = list(self._model.past.kept.values())
        if not parts:
            raise InputError("No rows are kept for rehearsal yet. Check step.memory first.")
        sizes = torch.tensor([float(len(part.y)) for part in parts], device="cpu")
        part = parts[int(torch.multinomial(sizes, 1))]
        rows = part.take(torch.randint(len(part.y), (count,), device=part.y.device))
        return rows._replace(x=as_given(as_float(rows.x)))

    def outputs(self, x: Any, head: str) -> Tensor:
        """The outputs of any `head`, such as its logits, for the rows `x`."""
        model, x = self._model, self._checked(x, head, self._model.architecture.heads)
        with pyro.poutine.block(hide_types=["preactivation", "matrix"]), model.in_training(False):
            return model.head_outputs(head, model.encode(head, x))[0]

    def previous_outputs(self, x: Any, head: str) -> Tensor:
        """Those of the mean network as it was before this fit, for an old `head` and rows `x`."""
        past = self._model.past
        return past.run(head, self._checked(x, head, past.heads))[1]

    def _checked(self, x: Any, head: str, heads: Collection[str]) -> Any:
        if head not in heads:
            raise unknown("head", head, heads)
        return as_float(self._model.architecture.checked(x).to(self._model.device))

    def weights(self, site: str) -> Tensor:
        """The value of a `site`, laid out as in `Posterior.mean`."""
        return self._model.weights(site)


Term = Callable[[Step], Tensor]
"""Its result is added to the loss, which is −ELBO in nats for the whole task."""


def add_terms(terms: Sequence[Term], step: Step) -> None:
    for number, term in enumerate(terms):
        loss = term(step)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(f"terms[{number}] must return its loss as a tensor of one number.")
        with loss.device:  # or `Unit` would move it to torch's default one
            unit = dist.Unit(-loss.reshape(()))
        pyro.sample(f"term.{number}", unit, obs=unit.sample(), infer={IS_EXTRA: True})
