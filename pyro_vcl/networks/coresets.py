"""Choosing the few rows that are kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError, require_count, unknown
from .parts import are_whole, as_given, as_points

LOOKAHEAD = 15
USES = ("rehearse", "refine")

Selector = Callable[[Tensor, Tensor, int], Tensor | Sequence[int]]
"""From a task's inputs and targets, the indices of `count` distinct rows, the best first."""


def random(x: Tensor, y: Tensor, count: int) -> Tensor:
    return torch.randperm(len(x), device=x.device)[:count]


def kcenter(x: Tensor, y: Tensor, count: int) -> Tensor:
    """Greedy k-center: the first row, then each time the row farthest from all chosen."""
    return farthest_first(as_points(x), count, are_whole(x))


def farthest_first(points: Tensor, count: int, whole: bool) -> Tensor:
    """The indices that `kcenter` chooses. It overwrites `points`."""
    # ‖a‖² − 2a·b + ‖b‖² cancels badly far from the origin. Whole numbers stay whole, so exact.
    centre = points.mean(0)
    points -= centre.round() if whole else centre
    norms = torch.einsum("ij,ij->i", points, points)
    nearest = torch.full_like(norms, torch.inf)
    chosen: list[int] = []
    distances_from: dict[int, Tensor] = {}
    while len(chosen) < count:
        row = int(nearest.argmax())
        if row not in distances_from:
            # Reading the points costs more than the products, so measure the likely next rows too.
            rows = [row, *nearest.topk(min(LOOKAHEAD, len(points))).indices.tolist()]
            distances = torch.addmm(norms[rows, None] + norms, points[rows], points.T, alpha=-2)
            distances_from = dict(zip(rows, distances, strict=True))
        torch.minimum(nearest, distances_from[row], out=nearest)
        nearest[row] = -torch.inf
        chosen.append(row)
    return torch.tensor(chosen, device=points.device)


def balanced(x: Tensor, y: Tensor, count: int) -> Tensor:
    """Random rows, taking from each class in turn while it has any left."""
    if y.is_floating_point():
        raise InputError("A balanced coreset needs classes. For regression, use 'random'.")
    if y.ndim > 1:  # a row with a label for each position counts for its rarest
        _, found, counts = y.flatten(1).unique(return_inverse=True, return_counts=True)
        rarity = counts[found].masked_fill(y.flatten(1) < 0, y.numel() + 1)
        y = found.gather(1, rarity.argmin(1, keepdim=True))[:, 0]
    shuffled = torch.randperm(len(y), device=y.device)
    by_class = shuffled[y[shuffled].argsort(stable=True)]
    return by_class[ranks_in_class(y[by_class]).argsort(stable=True)[:count]]


def ranks_in_class(y: Tensor) -> Tensor:
    """For each row, how many of its class come before it."""
    labels, order = y.sort(stable=True)
    ranks = torch.arange(len(y), device=y.device) - torch.searchsorted(labels, labels)
    return torch.empty_like(ranks).scatter_(0, order, ranks)


SELECTORS: dict[str, Selector] = {"random": random, "kcenter": kcenter, "balanced": balanced}


class TaskRows(NamedTuple):
    """Some rows, and the head that they belong to. A new task's `x` may be lazy.

    Attributes:
        is_learned: Whether the recursion has learned these kept rows, or they are held out of it.
        outputs: What a baseline has recorded of the network's outputs for them.
        weights: How many times each row counts, if not once.
    """

    head: str
    x: Any
    y: Tensor
    is_learned: bool = False
    outputs: Tensor | None = None
    weights: Tensor | None = None

    def take(self, rows: Tensor | slice) -> "TaskRows":
        outputs = None if self.outputs is None else self.outputs[rows]
        weights = None if self.weights is None else self.weights[rows]
        return self._replace(x=self.x[rows], y=self.y[rows], outputs=outputs, weights=weights)


@dataclass(frozen=True)
class Coreset:
    """Which rows to keep, and how to use them.

    Args:
        select: `"random"`, `"kcenter"`, `"balanced"`, or a function `(x, y, count) -> indices`,
            which gets tensors on the CPU.
        size: Rows to keep from each task.
        budget: Or rows to keep in all. Under rehearsal it fills from batches of any size, and
            a head's classes share its part equally. Under refinement the tasks share it equally:
            each older one gives up the rows that were selected last, to the recursion.
        use: `"rehearse"` them in each step of later fits, which departs from the exact objective.
            Or keep them out of the recursion, to `"refine"` its predictions. By default a head's
            first task is for refinement, and a second one switches that head to rehearsal.

    Example:
        >>> vcl.Coreset("kcenter", budget=100).shares(tasks=3)
        [34, 33, 33]
    """

    select: str | Selector
    size: int | None = None
    budget: int | None = field(default=None, kw_only=True)
    use: Literal["rehearse", "refine"] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.use not in (None, *USES):
            raise unknown("use of a coreset", self.use, USES)
        if not callable(self.select) and self.select not in SELECTORS:
            raise unknown("coreset method", self.select, SELECTORS)
        if (self.size is None) == (self.budget is None):
            raise InputError("A coreset needs a size for each task or a total budget, not both.")
        require_count("A coreset's size", self.size if self.budget is None else self.budget)

    def shares(self, tasks: int) -> list[int]:
        """How many rows each task may keep, once `tasks` have arrived."""
        if self.budget is None:
            return [self.size or 0] * tasks
        share, spare = divmod(self.budget, tasks)
        return [share + 1] * spare + [share] * (tasks - spare)

    def require_room(self, task_number: int, rows: int, head: str) -> None:
        """Refuse to hold out all `rows` of task `task_number`, on `head`."""
        count = self.shares(task_number)[-1]
        if count >= rows:
            raise InputError(
                f"A coreset of {count:,} would take all {rows:,} rows of task {head!r}, and leave "
                f"none to learn from. Lower its {'size' if self.size else 'budget'}, or "
                "rehearse it."
            )

    def choose(self, x: Any, y: Tensor, count: int) -> Tensor:
        """The numbers of `count` of the rows with the inputs `x` and the targets `y`."""
        if count == 0:
            return y.new_zeros(0, dtype=torch.long)
        if isinstance(self.select, str):
            found = SELECTORS[self.select](x, y, count)
        else:  # on the CPU, so that it may use NumPy whatever the learner's device
            found = self.select(as_given(x.cpu()), y.cpu(), count)
        chosen = torch.as_tensor(found, device=x.device)
        are_indices = chosen.shape == (count,) and not chosen.is_floating_point()
        chosen = chosen.long()
        in_range = chosen[(chosen >= 0) & (chosen < len(y))]
        if not are_indices or len(in_range.unique()) != count:
            raise InputError(
                f"A coreset selector must return {count} distinct row numbers below {len(y)}."
            )
        return chosen
