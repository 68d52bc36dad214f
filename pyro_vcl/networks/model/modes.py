"""Which of a trunk's modules are in training mode during a step, and the state that they update."""

import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from ..layers.affine import Layer
from ..layers.norms import TaskNorm
from ..layers.scripted import Scripted

DROPOUTS = (_DropoutNd, nn.RReLU)


@contextmanager
def training(modules: Collection[nn.Module], mode: bool = True) -> Iterator[None]:
    """Put these modules in training mode, or out of it, for a while, but not their children."""
    for module in modules:
        vars(module)["training"] = mode
    try:
        yield
    finally:
        for module in modules:
            vars(module)["training"] = not mode


def is_users_own(module: nn.Module) -> bool:
    return not type(module).__module__.startswith(("torch.", "pyro_vcl."))


def has_hooks(module: nn.Module) -> bool:
    """They are part of what it computes, so no other module can take its place."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(vars(module).get(kind) for kind in kinds)


def is_shared_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and not isinstance(module, TaskNorm)


def has_modes(module: nn.Module) -> bool:
    """A shared batch norm never trains, for its statistics would drift from the old tasks'."""
    is_exempt = isinstance(module, Layer | Scripted) or is_shared_batch_norm(module)
    return module.training and not is_exempt


def is_noisy(module: nn.Module) -> bool:
    """Whether it may act otherwise in a step than in a prediction."""
    return has_modes(module) and "training" in _names_in(module)


def may_update_buffers(module: nn.Module) -> bool:
    if type(module).__module__.startswith("pyro_vcl."):
        return False
    return is_noisy(module) or (has_modes(module) and (is_users_own(module) or has_hooks(module)))


def buffers_of(root: nn.Module, modules: Collection[str]) -> dict[str, Tensor]:
    """The named modules' own buffers, by their names in `root`."""
    each = (root.get_submodule(name).named_buffers(name, False, False) for name in modules)
    return {name: buffer for buffers in each for name, buffer in buffers}


def set_buffers(root: nn.Module, values: Mapping[str, Tensor]) -> None:
    """To copies of `values`, which a module may then change in place."""
    for name, value in values.items():
        path, _, key = name.rpartition(".")
        module = root.get_submodule(path)
        if isinstance(parameter := getattr(module, key, None), nn.Parameter):
            parameter.data = value.clone()
        else:
            module._buffers[key] = value.clone()  # noqa: SLF001 (so that it stays as persistent)


def _names_in(module: nn.Module) -> frozenset[str]:
    """The attributes and functions that its methods name."""
    classes = (each for each in type(module).__mro__ if each is not nn.Module)
    members = (value for each in classes for key, value in vars(each).items() if key != "__init__")
    functions = map(inspect.unwrap, filter(inspect.isfunction, members))
    codes = (function.__code__ for function in functions if inspect.isfunction(function))
    return frozenset(name for code in codes for name in code.co_names)


def warn_of_lost_dropout(modules: Mapping[str, nn.Module]) -> None:
    """For modules that will stay in evaluation mode. An `nn.Dropout` inside one still acts."""
    for name, module in modules.items():
        names = () if isinstance(module, DROPOUTS) else _names_in(module)
        drops = "training" in names and any("dropout" in each for each in names)
        own = getattr(module, "dropout", None)  # a rate, as in an LSTM, or a module
        if drops and own != 0 and not isinstance(own, nn.Module):
            warnings.warn(
                f"The dropout in {name or 'the trunk'!r} stays off, because the network gives no "
                "features in training mode. Use an nn.Dropout module in place of the function.",
                stacklevel=2,
            )
