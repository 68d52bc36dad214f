"""The rows that the exact head is given. It only ever asks for some of them at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

CHUNK_ROWS = 2048
_count: ContextVar[Callable[[int], None] | None] = ContextVar("count", default=None)


class Matrix(Protocol):
    """A tensor, or anything that makes its rows on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Rearranged:
    """Some of a matrix's rows, or some of its columns."""

    x: Matrix
    rows: Tensor | None = None
    columns: list[int] | None = None

    def __len__(self) -> int:
        return len(self.x if self.rows is None else self.rows)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        x = self.x[rows if self.rows is None else self.rows[rows]]
        return x if self.columns is None else x[:, self.columns]


@runtime_checkable
class Mixtures(Matrix, Protocol):
    """Rows whose variances may be estimated, if `run` is not 0.

    They then come in runs of that length, which all start with the same row. Each row has some
    inputs from that row, and the others from the last of its run.
    """

    run: int


def chunks_of(x: Matrix) -> Iterator[Tensor]:
    return (x[at : at + CHUNK_ROWS] for at in range(0, len(x), CHUNK_ROWS))


def counted_chunks_of(x: Matrix) -> Iterator[Tensor]:
    """For the passes that take the time: those that make features."""
    for chunk in chunks_of(x):
        if count := _count.get():
            count(len(chunk))
        yield chunk


def row_counter(progress: Any, phase: str, total: float) -> Callable[[int], None]:
    """A function that adds rows to those that `progress` has been told of, up to the `total`.

    Only our own bars ask for that, by `counts_rows`. A user's callback may know no such phase.
    """
    done: float = 0

    def count(rows: int) -> None:
        nonlocal done
        done = min(done + rows, total)
        if getattr(progress, "counts_rows", False):
            progress(phase, done, total, math.nan)

    return count


@contextmanager
def counting(progress: Any, phase: str, total: int) -> Iterator[None]:
    """Count the rows that this block's passes reach."""
    token = _count.set(row_counter(progress, phase, total))
    try:
        yield
    finally:
        _count.reset(token)
