"""A task's rows from arrays, or from a torch `Dataset` or `DataLoader`, whose inputs stay lazy."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from ..errors import InputError, listing
from ..predictions import PADDING
from .model.architecture import Architecture
from .model.first_rows import settled
from .parts import Parts
from .rows.arrays import finite_tensor, with_parts
from .rows.lazy import READ_ROWS, LazyRows, on_disk

Check = Callable[[Any, Any, int], Tensor]
"""From a batch's inputs and targets as collated, and its first row's number, to checked inputs."""


def checked_rows(x: Any, y: Any, architecture: Architecture) -> tuple[Architecture, Any, Any]:
    """The probed architecture, a task's inputs as it takes them, and their unchecked targets."""

    def check(values: Any, targets: Any, first_row: int = 0) -> Any:
        nonlocal architecture
        architecture = settled(architecture, values, targets)
        return architecture.checked(values, first_row)

    if isinstance(x, Dataset | DataLoader):
        if y is not None:
            raise InputError("A dataset holds its own targets. Drop y, and name a head with head=.")
        x, y = _lazy_rows(x, check, architecture.device)
    elif y is None:
        raise InputError("Give the targets y too, or a Dataset or DataLoader of pairs.")
    else:
        if architecture.input_shape is None and isinstance(x, tuple):
            x = with_parts(x, rows=len(finite_tensor(y, "y")))
        x = check(x, y).to(architecture.device)
    return architecture, x, y


def _lazy_rows(source: Any, check: Check, device: torch.device) -> tuple[LazyRows, Tensor]:
    """Reads every row once, to check it and keep its target."""
    loader = source if isinstance(source, DataLoader) else DataLoader(source, READ_ROWS)
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return _from_stream(loader, check, device)
    indices = _sampled_indices(loader)
    generator = torch.Generator().manual_seed(torch.initial_seed())

    def pairs(wanted: Iterable[Tensor], use_workers: bool) -> Iterator[tuple[Tensor, Tensor]]:
        # With a generator of its own, starting a pass draws nothing from the fit's.
        batch_sampler = (indices[rows].tolist() for rows in wanted)
        batches = _rebuilt(loader, use_workers, batch_sampler=batch_sampler, generator=generator)
        return _pairs(batches, check)

    numbers, targets = torch.arange(len(indices), device="cpu"), []
    for x, y in pairs(numbers.split(READ_ROWS), use_workers=True):
        empty = x[:0].to(device, copy=True)
        targets.append(y.clone())  # a worker's tensor keeps a file open
    known = _joined(targets)

    def read(wanted: Iterable[Tensor], use_workers: bool) -> Iterator[Tensor]:
        wanted = list(wanted)
        for rows, (x, y) in zip(wanted, pairs(wanted, use_workers), strict=True):
            if not _padded(y, known.shape[1:]).equal(known[rows]):
                raise InputError(
                    "The dataset gave a row another target than before. Transforms may change "
                    "the inputs only, and labels may be padded only at their end."
                )
            yield x.to(device)

    return LazyRows(read, numbers, empty), known


def _joined(targets: list[Tensor]) -> Tensor:
    """Each batch's labels may have a length of their own."""
    longest = [max(sizes) for sizes in zip(*(y.shape[1:] for y in targets), strict=False)]
    targets = [_padded(y, longest) for y in targets]
    if len(shapes := {tuple(y.shape[1:]) for y in targets}) > 1:
        raise InputError(f"The dataset's targets need one shape, not {listing(sorted(shapes))}.")
    return torch.cat(targets)


def _padded(y: Tensor, shape: Sequence[int]) -> Tensor:
    """Only class labels have a value for padding."""
    if y.shape[1:] == tuple(shape) or y.is_floating_point() or y.ndim != len(shape) + 1:
        return y
    gaps = [size - own for size, own in zip(shape, y.shape[1:], strict=True)]
    return F.pad(y.long(), [side for gap in reversed(gaps) for side in (0, gap)], value=PADDING)


def _rebuilt(loader: DataLoader, use_workers: bool = True, **batching: Any) -> DataLoader:
    """A loader that reads and collates rows as `loader` does, in other batches."""
    return DataLoader(
        loader.dataset,
        num_workers=loader.num_workers if use_workers else 0,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context if use_workers else None,
        **batching,
    )


def _sampled_indices(loader: DataLoader) -> Tensor:
    """The rows that the loader's sampler covers. The fit chooses their order and batches."""
    if isinstance(loader.sampler, WeightedRandomSampler):
        raise InputError(
            "A WeightedRandomSampler would give the task some rows twice and others never. Pass "
            "the loader's dataset, and weights=sampler.weights / sampler.weights.mean()."
        )
    try:
        drawn: Any = loader.sampler
        if loader.batch_size is None:
            drawn = (index for batch in loader.batch_sampler or () for index in batch)
        indices = torch.tensor([int(index) for index in drawn], device="cpu").sort().values
    except (TypeError, ValueError) as error:
        raise InputError(f"The dataset needs a length, and numbered rows: {error}.") from error
    if not len(indices):
        raise InputError("The dataset has no rows.")
    if (indices.diff() == 0).any():
        raise InputError(
            f"The loader's {type(loader.sampler).__name__} draws some rows twice, which would "
            "count their evidence twice. Pass its dataset."
        )
    return indices


def _from_stream(loader: DataLoader, check: Check, device: torch.device) -> tuple[LazyRows, Tensor]:
    """A stream cannot be shuffled, and may not repeat, so it is copied to a temporary file."""
    targets: list[Tensor] = []
    if loader.drop_last:
        loader = _rebuilt(loader, batch_size=loader.batch_size)

    def inputs() -> Iterator[Tensor]:
        for x, y in _pairs(loader, check):
            targets.append(y.clone())
            yield x
        if not targets:
            raise InputError("The dataset has no rows.")

    stored = on_disk(inputs())

    def read(wanted: Iterable[Tensor], _: bool) -> Iterator[Tensor]:
        return (stored[rows].to(device) for rows in wanted)

    numbers = torch.arange(len(stored), device="cpu")
    return LazyRows(read, numbers, stored[:0].to(device, copy=True)), _joined(targets)


def _pairs(loader: DataLoader, check: Check) -> Iterator[tuple[Tensor, Tensor]]:
    done = 0
    try:
        for batch in loader:
            x, y = _pair(batch, check, done)
            done += len(y)
            yield x, y
    except (TypeError, RuntimeError) as error:
        if not re.search("default_collate|stack expects each tensor", str(error)):
            raise
        raise InputError(
            "The dataset must give tensors of one shape. For pictures, give it the transforms "
            f"Resize and ToTensor. torch says: {str(error).strip().splitlines()[-1]}"
        ) from error


def _pair(batch: Any, check: Check, first_row: int) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise InputError("Each row of the dataset must be a pair: its inputs, and its target.")
    x = with_parts(batch[0])
    if not isinstance(x, Tensor | Parts | Mapping):
        raise InputError(
            "The dataset must give each row's inputs as a tensor or an array, or as a dict or a "
            "tuple of those."
        )
    y = finite_tensor(batch[1], "y", first_row)
    return check(x, y, first_row), y
