"""Inputs that are read when a batch needs them, so that memory never holds them all."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ..parts import Parts, row_shape, tensors_of

READ_ROWS = 256


@dataclass(frozen=True)
class LazyRows:
    """It stands in for a tensor of inputs. Indexing it reads the rows.

    Attributes:
        read: Given tensors of indices in the source, it yields a batch for each. Its second
            argument says whether the pass is long enough to start worker processes for.
        indices: Of these rows in the source, on the CPU.
        empty: No rows, with their shape, type and device.
    """

    read: Callable[[Iterable[Tensor], bool], Iterator[Tensor]]
    indices: Tensor
    empty: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def device(self) -> torch.device:
        return self.empty.device

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        indices = self.indices[rows if isinstance(rows, slice) else rows.cpu()]
        # As one batch, so that a `collate_fn` that pads gives them one length.
        return next(self.read([indices], False)) if len(indices) else self.empty

    def batches(self, wanted: Sequence[Tensor]) -> Iterator[Tensor]:
        """The rows at each of the `wanted` indices, none of which is empty."""
        return self.read((self.indices[rows.cpu()] for rows in wanted), len(wanted) > 1)

    def split(self, size: int) -> Iterator[Tensor]:
        return self.batches(torch.arange(len(self), device="cpu").split(size))

    def followed_by(self, extra: Tensor, convert: Callable[[Tensor], Tensor]) -> Self:
        """With rows in memory after these. `convert` gives both parts one type."""
        count, extra = len(self), convert(extra)

        def read(wanted: Iterable[Tensor], _: bool) -> Iterator[Tensor]:
            wanted = list(wanted)
            own = self.batches([rows[rows < count] for rows in wanted if rows.min() < count])
            for rows in wanted:
                batch = extra[(rows - count).clamp_min(0)]
                if rows.min() < count:
                    lazy = convert(next(own))
                    _require_same_shape(lazy, extra)
                    batch[rows < count] = lazy
                yield batch

        return type(self)(read, torch.arange(count + len(extra), device="cpu"), extra[:0])


def on_disk(batches: Iterable[Any]) -> Any:
    """The batches joined, in temporary files that the system pages in as they are read."""
    with ExitStack() as stack:
        batches = iter(batches)
        first = next(batches)
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in tensors_of(first)]
        for batch in chain([first], batches):
            _require_same_shape(batch, first)
            for file, tensor in zip(files, tensors_of(batch), strict=True):
                file.write(tensor.cpu().contiguous().numpy().data)
        stored = []
        for file, tensor in zip(files, tensors_of(first), strict=True):
            file.flush()
            mapped = np.memmap(file, tensor[:0].cpu().numpy().dtype, "r+")
            stored.append(torch.from_numpy(mapped.reshape(-1, *tensor.shape[1:])))
    return Parts(tuple(stored), first.keys) if isinstance(first, Parts) else stored[0]


def _require_same_shape(batch: Any, other: Any) -> None:
    if row_shape(batch) != row_shape(other):
        raise InputError(
            "A stream, a k-center coreset and a coreset's budget need rows of one shape, but the "
            "loader gives several. Pad all rows to one length."
        )
