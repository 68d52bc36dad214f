"""The start of a network that is the same for every draw, so need not be computed for each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...devices import total_memory
from ...errors import InputError, VCLError
from ..layers.affine import affine
from ..parts import called
from ..rows.batches import Data, as_float, count_rows
from ..rows.lazy import LazyRows
from .failures import NETWORK_ERRORS


@contextmanager
def explained() -> Iterator[None]:
    """The network has run on the first task's first rows, so blame an error on the present ones."""
    try:
        yield
    except (VCLError, torch.cuda.OutOfMemoryError, torch.linalg.LinAlgError):
        raise
    except NETWORK_ERRORS as error:
        raise InputError(
            f"The network failed on these rows: {error}. Check their shapes, and the range of any "
            "ids."
        ) from error


@dataclass(frozen=True)
class Stem:
    """A trunk's frozen first layers, then the rotation of its first Bayesian layer's inputs.

    Not a module itself, so that Pyro does not search it for parameters on every call. If it is the
    whole trunk, `select` picks the output that counts.
    """

    layers: nn.Module
    basis: Tensor | None
    edits_input: bool
    is_skipped: bool
    select: Callable[[Any], Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_skipped:
            return x
        with explained():
            x = called(self.layers, x.clone() if self.edits_input else x)
        x = self.select(x) if self.select else x
        return x if self.basis is None else affine(x, self.basis)

    def precomputed(self, data: Data, chunk_rows: int) -> Data | None:
        """The stem's output for all of `data`, if computing it is costly and it fits in memory."""
        if self.basis is None and not list(self.layers.buffers()):
            return None
        outputs = for_every_row(self, data, chunk_rows)
        return {head: (outputs[head], y) for head, (_, y) in data.items()} if outputs else None


def for_every_row(
    function: Callable[[Tensor], Tensor], data: Data, chunk_rows: int
) -> dict[str, Tensor] | None:
    """`function` of each head's inputs, if those are in memory and the results fit there."""
    if any(isinstance(x, LazyRows) for x, _ in data.values()):
        return None
    row = function(as_float(next(iter(data.values()))[0][:1]))
    if row.nbytes * count_rows(data) > total_memory(row.device) / 8:
        return None
    outputs = {head: row.new_empty(len(x), *row.shape[1:]) for head, (x, _) in data.items()}
    for head, (x, _) in data.items():
        for rows, part in zip(x.split(chunk_rows), outputs[head].split(chunk_rows), strict=True):
            part.copy_(function(as_float(rows)))
    return outputs
