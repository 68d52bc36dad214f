"""Rows grouped by the head that they belong to, and minibatches of them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ..coresets import TaskRows
from ..parts import Parts, joined, row_shape
from .lazy import LazyRows

Rows = tuple[Tensor, Tensor]
Weights = Mapping[str, Tensor]
"""Each row's weight, by head. It is empty if every row counts once."""
Data = Mapping[str, tuple[Any, Tensor]]
"""Rows by head. A task has one head, but points evicted from a coreset bring their own.

The inputs are a tensor, `Parts` or `LazyRows`.
"""


def as_float(x: Tensor) -> Tensor:
    """Bytes are pixels. They stay bytes, a quarter of the size, until a batch needs them.

    Token ids stay as they are. Any other integers became floats when they were checked.
    """
    if x.dtype == torch.long or isinstance(x, Parts):
        return x
    floats = x.to(torch.get_default_dtype())
    return floats.div_(255) if x.dtype == torch.uint8 else floats


def count_rows(data: Data) -> int:
    return sum(len(y) for _, y in data.values())


def group_by_head(parts: Iterable[TaskRows]) -> dict[str, Rows]:
    grouped: dict[str, list[Rows]] = {}
    for head, x, y, *_ in parts:
        if len(y):
            grouped.setdefault(head, []).append((x, y))
    return {head: _concatenate(rows) for head, rows in grouped.items()}


def _concatenate(parts: list[Rows]) -> tuple[Any, Tensor]:
    if len(parts) == 1:
        return parts[0]
    xs, ys = zip(*parts, strict=True)
    shapes = [row_shape(x.empty if isinstance(x, LazyRows) else x) for x in xs]
    if others := [shape for shape in shapes if shape != shapes[0]]:
        raise InputError(
            f"The rows that are kept for one head need one shape, not {shapes[0]} and "
            f"{others[0]}. Pad them to one length, or keep no coreset."
        )
    if isinstance(xs[0], LazyRows):
        return xs[0].followed_by(_concatenate(parts[1:])[0], as_float), torch.cat(ys)
    if len({x.dtype for x in xs}) > 1:
        xs = tuple(as_float(x) for x in xs)
    return joined(xs), torch.cat(ys)


def shuffled_batches(
    data: Data, batch_size: int | None, by_head: bool = False, weights: Weights | None = None
) -> Iterator[Data]:
    """One pass over all heads' rows together, in random order. One batch may be short.

    With `by_head`, a batch has the rows of one head, except where that head's rows run out.
    With `weights`, a pass has as many rows, drawn in proportion to them.
    """
    total = count_rows(data)
    batch_size = min(batch_size or total, total)
    if batch_size == total and not weights:
        yield {head: (as_float(x[:]), y) for head, (x, y) in data.items()}
        return
    # The bookkeeping is on the CPU, so that a GPU gets one transfer a pass and never waits.
    drawn = draw_by_weight(weights) if weights else {}
    sizes = [len(drawn.get(head, y)) for head, (_, y) in data.items()]
    batches = math.ceil(total / batch_size)
    order = _order_by_head(sizes, batch_size) if by_head else torch.randperm(total, device="cpu")
    positions = order.split(sizes)
    indices = {}
    for (head, (x, _)), position in zip(data.items(), positions, strict=True):
        counts = torch.bincount(position // batch_size, minlength=batches)
        numbers = drawn[head][position.argsort()] if drawn else position.argsort()
        indices[head] = numbers.to(x.device).split(counts.tolist())
    inputs = {head: _rows_at(x, [*filter(len, indices[head])]) for head, (x, _) in data.items()}
    for batch in range(batches):
        rows = {head: indices[head][batch] for head in data}
        yield {
            head: (as_float(next(inputs[head])), y.index_select(0, rows[head]))
            for head, (_, y) in data.items()
            if len(rows[head])
        }


def _order_by_head(sizes: list[int], batch_size: int) -> Tensor:
    """Each row's position: shuffle each head's rows, cut them into batches, and shuffle those."""
    starts = accumulate(sizes[:-1], initial=0)
    own = (torch.randperm(size, device="cpu") for size in sizes)
    positions = torch.cat([rows + start for rows, start in zip(own, starts, strict=True)])
    batches = torch.randperm(math.ceil(sum(sizes) / batch_size), device="cpu")
    return batches[positions // batch_size] * batch_size + positions % batch_size


def _rows_at(x: Tensor | LazyRows, wanted: list[Tensor]) -> Iterator[Tensor]:
    if isinstance(x, LazyRows):
        return x.batches(wanted)
    return (x.index_select(0, rows) for rows in wanted)


def example_arguments(data: Data) -> tuple[Data, int]:
    """The least that the model can be called with: a row of each head, and their number."""
    return {head: (as_float(x[:1]), y[:1]) for head, (x, y) in data.items()}, len(data)


def chunks(data: Data, size: int) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Every row once, in order, at most `size` at a time."""
    for head, (x, y) in data.items():
        for inputs, targets in zip(x.split(size), y.split(size), strict=True):
            yield head, as_float(inputs), targets


def draw_by_weight(weights: Weights) -> dict[str, Tensor]:
    """The numbers of as many rows as there are, each as often as its share of the weight.

    One comb of evenly spaced points draws them all, so no row's count is off by more than one.
    """
    ends = torch.cat([*weights.values()]).cpu().double().cumsum(0)
    teeth = (ends * len(ends) / ends[-1] + torch.rand((), device="cpu")).floor()
    counts = teeth.diff(prepend=teeth.new_zeros(1)).long().split([*map(len, weights.values())])
    return {head: torch.repeat_interleave(each) for head, each in zip(weights, counts, strict=True)}
