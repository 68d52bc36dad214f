"""The start of a network that is the same for every draw, so need not be computed for each."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ..devices import total_memory
from .batches import Data, as_float, count_rows
from .layers import affine


class Stem:
    """A trunk's frozen first layers, then the rotation of its first Bayesian layer's inputs.

    Not a module itself, so that Pyro does not search it for parameters on every call.
    """

    def __init__(self, layers: nn.Module) -> None:
        self.layers = layers
        self.basis: Tensor | None = None
        self.edits_input = False
        self._is_done = False

    def __call__(self, x: Tensor) -> Tensor:
        if self._is_done:
            return x
        x = self.layers(x.clone() if self.edits_input else x)
        return x if self.basis is None else affine(x, self.basis)

    @contextmanager
    def computed_once(self, data: Data, chunk_rows: int) -> Iterator[Data]:
        """The data to fit in this block: the stem's output, if that is costly and fits."""
        is_costly = self.basis is not None or any(True for _ in self.layers.buffers())
        row = self(as_float(next(iter(data.values()))[0][:1]))
        if not is_costly or row.nbytes * count_rows(data) > total_memory(row.device) / 8:
            yield data
            return
        stemmed = {}
        for head, (x, y) in data.items():
            output = row.new_empty(len(x), *row.shape[1:])
            for rows, place in zip(x.split(chunk_rows), output.split(chunk_rows), strict=True):
                place.copy_(self(as_float(rows)))
            stemmed[head] = output, y
        self._is_done = True
        try:
            yield stemmed
        finally:
            self._is_done = False
