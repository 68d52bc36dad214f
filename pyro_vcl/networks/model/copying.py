"""Copying a user's module, together with the lambdas that it holds."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def copy_module(
    module: Module, shared: Iterable[Tensor] = (), swaps: Mapping[Any, Any] | None = None
) -> Module:
    """A deep copy, around the same `shared` tensors, and with `swaps` in place of their keys.

    `copy.deepcopy` leaves functions as they are, so the copy's lambdas would still call the
    original's layers.
    """
    own = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
    # `deepcopy` refuses a tensor that was computed, such as the weight under `weight_norm`'s hook.
    held = (value for part in module.modules() for value in vars(part).values())
    memo: dict[int, Any] = {id(t): t.detach() for t in held if isinstance(t, Tensor) and t.grad_fn}
    memo |= {id(tensor): tensor for tensor in shared}
    memo |= {id(original): other for original, other in (swaps or {}).items()}
    functions = {
        function: _with_own_cells(function, own)
        for part in module.modules()
        for function in _functions_in(vars(part), set())
        if any(id(value) in own for value in _captured(function))
    }
    memo |= {id(original): function for original, function in functions.items()}
    copied = copy.deepcopy(module, memo)

    def counterpart(value: Any) -> Any:
        return memo.get(id(value), value) if id(value) in own else value

    for function in functions.values():
        function.__defaults__ = tuple(map(counterpart, function.__defaults__ or ()))
        for cell in function.__closure__ or ():
            if id(_contents(cell)) in own:
                cell.cell_contents = counterpart(cell.cell_contents)
    return copied


def _functions_in(value: object, seen: set[int]) -> Iterator[FunctionType]:
    if isinstance(value, FunctionType):
        yield value
    elif isinstance(value, partial):
        yield from _functions_in(value.func, seen)
    elif isinstance(value, list | tuple | dict) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _functions_in(item, seen)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has not been assigned
        return None


def _captured(function: FunctionType) -> list[object]:
    return [*map(_contents, function.__closure__ or ()), *(function.__defaults__ or ())]


def _with_own_cells(function: FunctionType, own: set[int]) -> FunctionType:
    """A copy that shares the original's variables, except those that hold one of `own`."""
    cells = tuple(
        CellType(cell.cell_contents) if id(_contents(cell)) in own else cell
        for cell in function.__closure__ or ()
    )
    copied = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
    )
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied
