"""Tasks, and how a labelled data set is divided into them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..errors import InputError, unknown

Rows = tuple[Tensor, Tensor]
SHARED_HEAD = "shared"
VALIDATION_SHARE = 6  # one training row in six


@dataclass(frozen=True)
class Dataset:
    """Flat inputs, and labels that index `classes`."""

    train: Rows
    test: Rows
    classes: Sequence[str]

    def for_validation(self) -> "Dataset":
        """A fixed sixth of the training rows in place of the test rows, which go unused."""
        train, test = hold_out(self.train, VALIDATION_SHARE)
        return replace(self, train=train, test=test)


def hold_out(rows: Rows, one_in: int) -> tuple[Rows, Rows]:
    """Split off every `one_in`-th row of each class. It needs no seed, so it never changes."""
    x, y = rows
    labels, order = y.sort(stable=True)
    rank_in_class = torch.arange(len(y)) - torch.searchsorted(labels, labels)
    held = torch.zeros(len(y), dtype=torch.bool)
    held[order] = rank_in_class % one_in == one_in - 1
    return (x[~held], y[~held]), (x[held], y[held])


@dataclass(frozen=True)
class Task:
    """One step of a benchmark.

    Attributes:
        name: Such as `"0/1"`.
        head: The head that learns it: its name, or `"shared"` in a one-head benchmark.
        classes: The number of that head's outputs.
    """

    name: str
    head: str
    classes: int
    _train: Rows = field(repr=False)
    _test: Rows = field(repr=False)
    _permutation: Tensor | None = field(default=None, repr=False)

    @property
    def train(self) -> Rows:
        """Inputs and labels. Permuted tasks share their pixels, and shuffle a copy here."""
        return self._permuted(self._train)

    @property
    def test(self) -> Rows:
        return self._permuted(self._test)

    def __len__(self) -> int:
        return len(self._train[1])

    def _permuted(self, rows: Rows) -> Rows:
        x, y = rows
        return rows if self._permutation is None else (x[:, self._permutation], y)


def parse_order(order: str, classes: Sequence[str]) -> list[list[int]]:
    """`"0/8,1/3"` as the indices of each task's classes."""
    groups, seen = [], set()
    for text in order.split(","):
        group = []
        for name in (name.strip() for name in text.split("/")):
            matches = [c for c in classes if c == name] or [
                c for c in classes if c.casefold() == name.casefold()
            ]
            if len(matches) != 1:
                raise unknown("class in the order", name, classes)
            if matches[0] in seen:
                raise InputError(f"The order repeats class {name!r}. Give each class once.")
            seen.add(matches[0])
            group.append(classes.index(matches[0]))
        groups.append(group)
    return groups


def split_tasks(dataset: Dataset, groups: list[list[int]], one_head: bool) -> list[Task]:
    """A task for each group of classes. Labels count from 0 in each head, in the given order."""
    tasks, total, offset = [], sum(map(len, groups)), 0
    for group in groups:
        name = "/".join(dataset.classes[index] for index in group)
        if len(group) == 1 and not one_head:
            raise InputError(
                f"Task {name!r} has one class, so a head of its own has nothing to tell apart. "
                "Group it with another, or use a single head."
            )
        relabel = torch.full((len(dataset.classes),), -1)
        relabel[group] = torch.arange(len(group)) + offset
        train, test = (_select(rows, relabel) for rows in (dataset.train, dataset.test))
        if not len(train[1]) or not len(test[1]):
            raise InputError(f"Task {name!r} has too few rows to train and test on. Leave it out.")
        head, classes = (SHARED_HEAD, total) if one_head else (name, len(group))
        tasks.append(Task(name, head, classes, train, test))
        offset += len(group) * one_head
    return tasks


def _select(rows: Rows, relabel: Tensor) -> Rows:
    x, y = rows
    labels = relabel[y]
    return x[labels >= 0], labels[labels >= 0]


def permuted_tasks(dataset: Dataset, count: int, one_head: bool) -> list[Task]:
    """Task t shuffles the pixels by a permutation that depends on t alone."""
    tasks = []
    for number in range(1, count + 1):
        generator = torch.Generator().manual_seed(number)
        permutation = torch.randperm(dataset.train[0].shape[1], generator=generator)
        name = f"perm-{number}"
        head = SHARED_HEAD if one_head else name
        rows = dataset.train, dataset.test
        tasks.append(Task(name, head, len(dataset.classes), *rows, permutation))
    return tasks
