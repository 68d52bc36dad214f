"""Inputs that are read when a batch needs them, so that memory never holds them all."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..coresets import Coreset, TaskRows, farthest_first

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
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.empty.shape[1:])

    @property
    def device(self) -> torch.device:
        return self.empty.device

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        indices = self.indices[rows if isinstance(rows, slice) else rows.cpu()]
        return torch.cat([self.empty, *self.read(filter(len, indices.split(READ_ROWS)), False)])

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
                    batch[rows < count] = convert(next(own))
                yield batch

        return type(self)(read, torch.arange(count + len(extra), device="cpu"), extra[:0])


def on_disk(batches: Iterable[Tensor]) -> Tensor:
    """The batches joined, in a temporary file that the system pages in as it is read."""
    with tempfile.TemporaryFile() as file:
        for batch in batches:
            rows = batch.cpu().contiguous().numpy()
            file.write(rows.data)
        file.flush()
        return torch.from_numpy(np.memmap(file, rows.dtype, "r+").reshape(-1, *rows.shape[1:]))


def divide_task(
    coreset: Coreset, memory: Sequence[TaskRows], task: TaskRows
) -> tuple[list[TaskRows], list[TaskRows]]:
    """`Coreset.divide`. Lazy inputs are divided by their numbers, and only the chosen are read."""
    x = task.x
    if not isinstance(x, LazyRows):
        return coreset.divide(memory, task)

    def select(_: Tensor, y: Tensor, count: int) -> Tensor | Sequence[int]:
        if callable(coreset.select):
            return coreset.select(on_disk(x.split(READ_ROWS)), y, count)
        dtype = torch.promote_types(x.empty.dtype, torch.float32)
        points = on_disk(rows.flatten(1).to(dtype) for rows in x.split(READ_ROWS))
        return farthest_first(points, count, are_whole=not x.empty.is_floating_point())

    reads_inputs = coreset.select not in ("random", "balanced")
    numbers = task._replace(x=torch.arange(len(x), device=x.device))
    selecting = replace(coreset, select=select) if reads_inputs else coreset
    (*kept, chosen), (left, *evicted) = selecting.divide(memory, numbers)
    rest = replace(x, indices=x.indices[left.x.cpu()])
    return [*kept, chosen._replace(x=x[chosen.x])], [left._replace(x=rest), *evicted]
