"""Turning a user's layer into ours, so that code which asks about the layer cannot tell."""

from functools import cache
from typing import Any

from torch import nn

# Torch's own versions of these read parameters that our layers lack.
OUR_METHODS = ("_apply", "__getstate__", "__setstate__", "extra_repr")


def become(module: nn.Module, replacement: nn.Module) -> None:
    """In place, so that a list or a lambda that holds the module holds its replacement.

    It keeps its attributes, such as `kernel_size`, and is still an instance of its class.
    """
    kept = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    for name, parameter in module._parameters.items():  # noqa: SLF001 (no other list has `None`)
        kept[name] = None if parameter is None else parameter.detach().new_empty(0)
    kept = {name: value for name, value in kept.items() if not hasattr(replacement, name)}
    attributes = kept | vars(replacement) | {"training": module.training}
    ours: type = type(replacement)
    theirs: type = type(module)
    object.__setattr__(module, "__class__", _both(ours, theirs))
    object.__setattr__(module, "__dict__", attributes)


@cache
def _both(ours: type, theirs: type) -> type:
    def reduce(self: nn.Module) -> tuple[Any, ...]:  # pickle cannot find this class by its name
        return _blank, (ours, theirs), self.__getstate__()

    methods = {name: getattr(ours, name) for name in OUR_METHODS}
    namespace = {**methods, "__reduce__": reduce, "__module__": ours.__module__}
    return type(theirs.__name__, (ours, theirs), namespace)


def _blank(ours: type, theirs: type) -> Any:
    return object.__new__(_both(ours, theirs))
