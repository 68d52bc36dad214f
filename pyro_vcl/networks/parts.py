"""Inputs that come as a dict or a tuple of tensors, such as ids with their mask."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
RowShape = Shape | list[Shape] | dict[str, Shape]
"""Of one row: of a tensor, of each tensor of a tuple, or of each of a dict."""


@dataclass(frozen=True)
class Parts:
    """It stands in for one tensor of inputs. Its `tensors` have a row each for every example.

    Attributes:
        keys: Their keys if they came as a dict, and `None` if they came as a tuple.
    """

    tensors: tuple[Tensor, ...]
    keys: tuple[str, ...] | None = None
    dtype = None  # each has its own

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, tensors=tuple(map(function, self.tensors)))

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return self.map(lambda tensor: tensor[rows])

    def __setitem__(self, rows: Tensor, values: Self) -> None:
        for tensor, value in zip(self.tensors, values.tensors, strict=True):
            tensor[rows] = value

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def index_select(self, dim: int, rows: Tensor) -> Self:
        return self.map(lambda tensor: tensor.index_select(dim, rows))

    def split(self, size: int) -> list[Self]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def to(self, device: torch.device, copy: bool = False) -> Self:
        return self.map(lambda tensor: tensor.to(device, copy=copy))

    def cpu(self) -> Self:
        return self.map(Tensor.cpu)

    def clone(self) -> Self:
        return self.map(Tensor.clone)


def as_given(x: Any) -> Any:
    """Inputs in the form in which the user gave them."""
    if not isinstance(x, Parts):
        return x
    return x.tensors if x.keys is None else dict(zip(x.keys, x.tensors, strict=True))


def tensors_of(x: Tensor | Parts) -> tuple[Tensor, ...]:
    return x.tensors if isinstance(x, Parts) else (x,)


def are_whole(x: Tensor | Parts) -> bool:
    return not any(tensor.is_floating_point() for tensor in tensors_of(x))


def row_shape(x: Any) -> RowShape:
    if not isinstance(x, Parts):
        return tuple(x.shape[1:])
    shapes = [tuple(tensor.shape[1:]) for tensor in x.tensors]
    return shapes if x.keys is None else dict(zip(x.keys, shapes, strict=True))


def joined(xs: Sequence[Any]) -> Any:
    """`torch.cat`, for `Parts` too."""
    if not isinstance(xs[0], Parts):
        return torch.cat(list(xs))
    return replace(xs[0], tensors=tuple(map(torch.cat, zip(*(x.tensors for x in xs), strict=True))))


def as_points(x: Tensor | Parts) -> Tensor:
    """A new matrix of floats, with all of a row's values in each of its rows."""
    dtype = torch.promote_types(x.dtype or torch.float32, torch.float32)
    columns = [tensor.reshape(len(x), -1).to(dtype, copy=True) for tensor in tensors_of(x)]
    return columns[0] if len(columns) == 1 else torch.cat(columns, 1)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Parts):
        yield from value.tensors
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def takes_one_argument(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # which has no signature
        return False
    parameters = list(inspect.signature(module.forward).parameters.values())
    return len(parameters) == 1 and parameters[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD


def called(module: nn.Module, x: Any) -> Any:
    """`module(x)`. Parts are its separate arguments, unless it takes only one."""
    if not isinstance(x, Parts):
        return module(x)
    if isinstance(module, nn.Sequential) and not len(module):  # an empty stem passes them on
        return x
    if takes_one_argument(module):
        return module(as_given(x))
    return module(*x.tensors) if x.keys is None else module(**as_given(x))
