"""Running a trunk's frozen modules once for a prediction, and not once for each draw."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor, nn


class FrozenOutputs:
    """Makes the `named` modules of `trunk` repeat their output while their inputs stay the same."""

    def __init__(self, trunk: nn.Module, named: Iterable[str]) -> None:
        self._calls: Counter[str] = Counter()
        self._kept: dict[tuple[str, int], tuple[Any, Any] | None] = {}  # None: its inputs vary
        for name in named:
            module = trunk.get_submodule(name)
            vars(module)["forward"] = self._remembering(name, module.forward)

    def forget(self) -> None:
        self._kept.clear()

    def next_pass(self) -> None:
        self._calls.clear()

    def _remembering(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def remembered(*arguments: Any, **keywords: Any) -> Any:
            call, inputs = (name, self._calls[name]), (arguments, keywords)
            self._calls[name] += 1
            # Everything is copied, since the network may go on to change it in place.
            if call not in self._kept and _are_equal(inputs, inputs):
                before, output = copy.deepcopy(inputs), forward(*arguments, **keywords)
                is_pure = _are_equal(inputs, before) and _are_equal(output, output)
                self._kept[call] = (before, copy.deepcopy(output)) if is_pure else None
                return output
            kept = self._kept.get(call)
            if kept and _are_equal(inputs, kept[0]):
                return copy.deepcopy(kept[1])
            self._kept[call] = None
            return forward(*arguments, **keywords)

        return update_wrapper(remembered, forward)


def _are_equal(a: Any, b: Any) -> bool:
    """False too for any object that is not plain data, as a module might change it unseen."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return not a.is_nested and torch.equal(a, b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_are_equal(a[key], b[key]) for key in a)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    return isinstance(a, int | float | str | None) and a == b
