"""One head of a learner as an ordinary Pyro model."""

from typing import Any

from pyro.poutine.runtime import get_plates
from torch import Tensor

from ...devices import default_dtype
from ...errors import InputError
from ..rows.arrays import checked_targets
from ..rows.batches import as_float
from .multi_head import MultiHead


class HeadModel:
    """`model(x, y=None)`. Its sites are the weights, the head's `outputs`, and the targets `y`."""

    def __init__(self, network: MultiHead, head: str) -> None:
        self.network, self.head = network, head

    def __call__(self, x: Any, y: Any = None) -> Tensor:
        with default_dtype(self.network.architecture.trunk.dtype):
            return self._run(x, y)

    def _run(self, x: Any, y: Any) -> Tensor:
        architecture = self.network.architecture
        if any(frame.vectorized for frame in get_plates()):
            raise InputError(
                "The network cannot run many draws at once. Drop parallel=True or "
                "vectorize_particles=True."
            )
        x = architecture.checked(x)
        x = as_float(x.to(architecture.device))
        if y is not None:
            outputs = architecture.heads[self.head]
            y, needed = checked_targets(y, len(x), architecture.likelihood, outputs, None, x.device)
            if needed > outputs:
                raise InputError(f"This head has {outputs} classes. Add one with observe first.")
        return self.network.one_head(self.head, x, y)
