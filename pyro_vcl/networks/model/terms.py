"""Terms that a fit adds to the ELBO, such as a penalty or a rehearsal of old rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from ...core.objective import IS_EXTRA
from ...errors import InputError, unknown
from ..parts import as_given
from ..rows.batches import as_float


class Step:
    """What each of a learner's `terms` receives in a step of a fit.

    Where a layer draws its outputs, as by default, a term sees its mean weights, and moves only
    those. Elsewhere it sees the step's draw.

    Attributes:
        batch: The step's inputs and targets, by head.
        rows: How many rows the whole task has.
    """

    def __init__(self, model: Any, batch: Mapping[str, tuple[Any, Any]], rows: int) -> None:
        self.batch = {head: (as_given(x), y) for head, (x, y) in batch.items()}
        self.rows, self._model = rows, model

    def outputs(self, x: Any, head: str) -> Tensor:
        """The outputs of any `head`, such as its logits, for the rows `x`."""
        model, architecture = self._model, self._model.architecture
        if head not in architecture.heads:
            raise unknown("head", head, architecture.heads)
        x = as_float(architecture.checked(x).to(model.device))
        with pyro.poutine.block(hide_types=["preactivation"]), model.in_training(False):
            return model.head_outputs(head, model.encode(head, x))[0]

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
        unit = dist.Unit(-loss.reshape(()))
        pyro.sample(f"term.{number}", unit, obs=unit.sample(), infer={IS_EXTRA: True})
