"""Tasks, and how a labelled data set is divided into them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...catalogue import DEFAULT_HEAD, Scenario
from ...errors import InputError, unknown
from ...networks.rows.batches import Rows

SHARED_HEAD = "shared"
VALIDATION_SHARE = 6  # one training row in six


@dataclass(frozen=True)
class Dataset:
    """Flat inputs, and labels that index `classes`. Images have channels, a height and a width."""

    train: Rows
    test: Rows
    classes: Sequence[str]
    image_shape: tuple[int, int, int] | None = None

    def as_images(self) -> "Dataset":
        assert self.image_shape
        train, test = ((x.view(-1, *self.image_shape), y) for x, y in (self.train, self.test))
        return replace(self, train=train, test=test)

    def for_validation(self) -> "Dataset":
        """Test on a fixed sixth of the training rows, and leave the test rows unused."""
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


@dataclass(frozen=True, init=False)
class Task:
    """One step of a benchmark, for `run_tasks`.

    Args:
        name: Such as `"0/1"`. Results number the tasks that have none.
        head: The head that learns it: by default its name. Tasks with neither share a head.
        classes: The least number of classes that the head should have.
        train: Inputs and targets to learn from, as tensors or arrays.
        test: Inputs and targets to score on.
        _permutation: Internal: the order in which a permuted task gives its pixels.
        **stored: Internal: `dataclasses.replace` passes the unchanged rows here.

    Example:
        >>> x, y = torch.randn(30, 4), torch.arange(30) % 2
        >>> task = vcl.Task("monday", train=(x[:20], y[:20]), test=(x[20:], y[20:]))
        >>> task.head, len(task)
        ('monday', 20)
    """

    name: str
    head: str
    classes: int | None
    _train: Rows = field(repr=False)
    _test: Rows = field(repr=False)
    _permutation: Tensor | None = field(default=None, repr=False)

    def __init__(
        self,
        name: str = "",
        head: str | None = None,
        classes: int | None = None,
        train: Any = None,
        test: Any = None,
        _permutation: Tensor | None = None,
        **stored: Rows,
    ) -> None:
        if head is None:
            head = name or DEFAULT_HEAD
        vars(self).update(name=name, head=head, classes=classes, _permutation=_permutation)
        if stored and (train is not None or test is not None):
            # New rows must not be permuted, so apply the permutation to the kept ones and drop it.
            stored = {key: self._permuted(rows) for key, rows in stored.items()}
            vars(self).update(_permutation=None)
        for key, given in {"_train": train, "_test": test}.items():
            kept = stored.pop(key, None)
            rows = kept if given is None else given
            if not isinstance(rows, tuple | list) or len(rows) != 2:
                raise InputError(f"A task needs {key[1:]}=(inputs, targets).")
            vars(self)[key] = tuple(rows)
        if stored:
            raise TypeError(f"Task takes no argument {next(iter(stored))!r}")

    @property
    def train(self) -> Rows:
        """Inputs and targets to learn from. A permuted task shuffles a copy of shared pixels."""
        return self._permuted(self._train)

    @property
    def test(self) -> Rows:
        """Inputs and targets to score on."""
        return self._permuted(self._test)

    def __len__(self) -> int:
        return len(self._train[1])

    def _permuted(self, rows: Rows) -> Rows:
        x, y = rows
        if self._permutation is None:
            return rows
        return x.flatten(1)[:, self._permutation].view(x.shape), y


class Group(NamedTuple):
    """One task's name, and the indices of its classes."""

    name: str
    indices: list[int]

    @classmethod
    def of(cls, indices: list[int], classes: Sequence[str]) -> "Group":
        return cls("/".join(classes[index] for index in indices), indices)


def parse_order(order: str, classes: Sequence[str]) -> list[Group]:
    """The tasks of an order such as `"0/8,1/3"`. `"0-9"` stands for ten numbers."""
    groups, seen = [], set()
    for text in order.split(","):
        group, parts = [], [part.strip() for part in text.split("/")]
        for name in chain.from_iterable(_expanded(part, classes) for part in parts):
            matches = [name]
            if name not in classes:
                matches = [known for known in classes if known.casefold() == name.casefold()]
            if len(matches) != 1:
                raise unknown("class in the order", name, classes)
            if matches[0] in seen:
                raise InputError(f"The order repeats class {name!r}. Give each class once.")
            seen.add(matches[0])
            group.append(classes.index(matches[0]))
        has_range = len(parts) < len(group)  # which keeps its short name
        groups.append(Group("/".join(parts), group) if has_range else Group.of(group, classes))
    return groups


def _expanded(part: str, classes: Sequence[str]) -> list[str]:
    """The names in a range such as `0-9`. Anything else is one name."""
    ends = re.fullmatch(r"([0-9]{1,4})-([0-9]{1,4})", part)
    if part in classes or not ends or int(ends[1]) >= int(ends[2]):
        return [part]
    return [str(number) for number in range(int(ends[1]), int(ends[2]) + 1)]


def split_tasks(dataset: Dataset, groups: list[Group], scenario: Scenario) -> list[Task]:
    """A task for each group of classes. Labels count from 0 in each head, in the given order."""
    tasks, sizes, offset = [], [len(group.indices) for group in groups], 0
    outputs = sum(sizes) if scenario == "class" else max(sizes)
    for name, group in groups:
        head, classes = (name, len(group)) if scenario == "task" else (SHARED_HEAD, outputs)
        if classes == 1 and scenario != "class":
            raise InputError(
                f"Task {name!r} has one class, so its head has nothing to tell apart. "
                "Group it with another, or use a single head with --scenario class."
            )
        relabel = torch.full((len(dataset.classes),), -1)
        relabel[group] = torch.arange(len(group)) + offset
        train, test = (_select(rows, relabel) for rows in (dataset.train, dataset.test))
        if not len(train[1]) or not len(test[1]):
            raise InputError(f"Task {name!r} has too few rows to train and test on. Leave it out.")
        tasks.append(Task(name, head, classes, train, test))
        if scenario == "class":
            offset += len(group)
    return tasks


def _select(rows: Rows, relabel: Tensor) -> Rows:
    x, y = rows
    labels = relabel[y]
    return x[labels >= 0], labels[labels >= 0]


def permuted_tasks(dataset: Dataset, count: int, scenario: Scenario) -> list[Task]:
    """Task t shuffles the pixels by a permutation that depends on t alone."""
    tasks, classes = [], len(dataset.classes)
    # In the class scenario, each digit under each permutation is a class of its own.
    outputs = classes * count if scenario == "class" else classes
    for number in range(count):
        generator = torch.Generator().manual_seed(number + 1)
        permutation = torch.randperm(dataset.train[0][0].numel(), generator=generator)
        name = f"perm-{number + 1}"
        head = name if scenario == "task" else SHARED_HEAD
        offset = number * classes if scenario == "class" else 0
        train, test = ((x, y + offset) for x, y in (dataset.train, dataset.test))
        tasks.append(Task(name, head, outputs, train, test, permutation))
    return tasks
