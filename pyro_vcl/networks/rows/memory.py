"""Dividing rows between the coreset and the recursion, which learns each of them at most once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..coresets import Coreset, TaskRows, balanced, farthest_first, ranks_in_class
from ..parts import are_whole, as_given, as_points
from .batches import group_by_head
from .lazy import READ_ROWS, LazyRows, on_disk
from .weights import weights_by_head


class Division(NamedTuple):
    """The new coreset, the rows to learn now, and the old coreset's rows to rehearse."""

    kept: Sequence[TaskRows]
    fresh: Sequence[TaskRows]
    rehearsed: Sequence[TaskRows] = ()


def classes_of(y: Tensor) -> Tensor:
    """Each row's class. Rows with any other kind of target are all of one."""
    is_class = y.ndim == 1 and not y.is_floating_point()
    return y if is_class else y.new_zeros(len(y), dtype=torch.long)


def count_classes(y: Tensor, outputs: int) -> Tensor:
    """How many targets are of each class. Those that are no classes all count in the first."""
    classes = classes_of(y) if y.is_floating_point() else y[y >= 0]
    return classes.bincount(minlength=outputs).to(torch.get_default_dtype())


def rows_by_class(counts: Tensor, y: Tensor) -> Tensor:
    """Those `counts`, for `classes_of`. With a label at each position, `y` shows a row's number."""
    if y.ndim == 1 or y.is_floating_point():
        return counts
    return counts.sum()[None] * len(y) / (y >= 0).sum().clamp_min(1)


def hold_out(coreset: Coreset, memory: Sequence[TaskRows], task: TaskRows) -> Division:
    """For refinement: the task's kept rows stay out of the recursion."""
    coreset.require_room(len(memory) + 1, len(task.y), task.head)
    older, evicted, count = _make_room(coreset, memory)
    chosen = _select(coreset, task, count)
    is_left = task.y.new_ones(len(task.y), dtype=torch.bool)
    is_left[chosen] = False
    return Division(
        [*older, task.take(chosen)], [_unread(task, is_left), *evicted], to_rehearse(memory)
    )


def keep_copies(
    coreset: Coreset, memory: Sequence[TaskRows], task: TaskRows, counts: Tensor
) -> Division:
    """For rehearsal: the recursion learns the whole task, and all that its head had held out.

    `counts` has the number of rows of each class that the head has had, with the task's.
    """
    waiting = [part for part in memory if part.head == task.head and not part.is_learned]
    memory = [p._replace(is_learned=True) if p.head == task.head else p for p in memory]
    task = task._replace(is_learned=True)
    if coreset.size:
        chosen = task.take(_select(coreset, task, min(coreset.size, len(task.y))))
        return Division([*memory, chosen], [task, *waiting], to_rehearse(memory))
    older, evicted, _ = _make_room(coreset, [part for part in memory if part.head != task.head])
    room = (coreset.budget or 0) - sum(len(part.y) for part in older)
    own = [part for part in to_rehearse(memory) if part.head == task.head]
    sample = _resampled(coreset, own, task, counts, room)
    return Division([*older, sample], [task, *waiting, *evicted], to_rehearse(memory))


def to_rehearse(memory: Sequence[TaskRows]) -> list[TaskRows]:
    return [part for part in memory if part.is_learned and len(part.y)]


def _make_room(
    coreset: Coreset, memory: Sequence[TaskRows]
) -> tuple[list[TaskRows], list[TaskRows], int]:
    """What stays of `memory`, the held-out rows that leave it, and the next part's share."""
    *shares, count = coreset.shares(len(memory) + 1)
    if coreset.size:  # one that was lowered since applies to new tasks only
        return list(memory), [], count
    pairs = list(zip(memory, shares, strict=True))
    evicted = [part.take(slice(share, None)) for part, share in pairs if not part.is_learned]
    return [part.take(slice(share)) for part, share in pairs], evicted, count


def _resampled(
    coreset: Coreset, own: Sequence[TaskRows], task: TaskRows, counts: Tensor, room: int
) -> TaskRows:
    """A reservoir for each class. The classes share `room` equally, as far as they have rows."""
    counts = rows_by_class(counts, task.y)
    old, new = pooled(own or [task.take(slice(0))]), classes_of(task.y)
    old = old.take(torch.randperm(len(old.y), device=new.device))
    classes = torch.cat([classes_of(old.y), new])
    had, arrived, places = (
        each.bincount(minlength=len(counts))
        for each in (classes_of(old.y), new, classes[balanced(classes, classes, room)])
    )
    fair = places * arrived / counts.clamp_min(1)
    taken = (fair + torch.rand_like(fair)).long().clamp(places - had, arrived.minimum(places))
    parts = [old.take(ranks_in_class(classes_of(old.y)) < (places - taken)[classes_of(old.y)])]
    for label in taken.nonzero()[:, 0]:
        rows = _unread(task, new == label)
        parts.append(rows.take(_select(coreset, rows, int(taken[label]))))
    sample = pooled(parts)
    # The classes take turns, so that each is kept if another head needs some of the room.
    return sample.take(ranks_in_class(classes_of(sample.y)).argsort(stable=True))


def pooled(parts: Sequence[TaskRows]) -> TaskRows:
    """One head's rows together. Outputs that were not recorded are NaN."""
    first, parts = parts[0], [part for part in parts if len(part.y)]
    if not parts:
        return first
    x, y = group_by_head(parts)[first.head]
    width = max(0 if part.outputs is None else part.outputs.shape[1] for part in parts)
    outputs = None
    if width:
        blank = torch.empty(len(y), 0, device=y.device)
        known = (blank[: len(p.y)] if p.outputs is None else p.outputs for p in parts)
        outputs = torch.cat([F.pad(o, (0, width - o.shape[1]), value=torch.nan) for o in known])
    weights = weights_by_head(parts).get(first.head)
    return first._replace(x=x, y=y, outputs=outputs, weights=weights)


def _unread(task: TaskRows, is_wanted: Tensor) -> TaskRows:
    """Some of a task's rows, whose inputs stay lazy if they were."""
    if not isinstance(task.x, LazyRows):
        return task.take(is_wanted)
    x = replace(task.x, indices=task.x.indices[is_wanted.cpu()])
    return task._replace(x=task.y).take(is_wanted)._replace(x=x)


def _select(coreset: Coreset, task: TaskRows, count: int) -> Tensor:
    """Lazy inputs are read only for a selector that looks at them, into a temporary file."""
    x = task.x
    if not isinstance(x, LazyRows):
        return coreset.choose(x, task.y, count)

    def select(_: Tensor, y: Tensor, count: int) -> Tensor | Sequence[int]:
        if callable(coreset.select):
            return coreset.select(as_given(on_disk(x.split(READ_ROWS))), y, count)
        points = on_disk(map(as_points, x.split(READ_ROWS)))
        return farthest_first(points, count, are_whole(x.empty))

    reads_inputs = coreset.select not in ("random", "balanced")
    selecting = replace(coreset, select=select) if reads_inputs else coreset
    return selecting.choose(torch.arange(len(x), device=x.device), task.y, count)
