"""Which of a trunk's modules are in training mode during a step, so that their dropout acts."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from ..layers.norms import TaskNorm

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


def has_modes(module: nn.Module) -> bool:
    """A user's own class may drop units too. One with buffers might move them, so never trains."""
    if isinstance(module, (TaskNorm, *DROPOUTS)):
        return module.training
    return is_users_own(module) and module.training and not list(module.buffers(recurse=False))


def is_noisy(module: nn.Module) -> bool:
    reads_mode = "training" in _names_in_forward(module)
    return has_modes(module) and (isinstance(module, DROPOUTS) or reads_mode)


def _names_in_forward(module: nn.Module) -> Collection[str]:
    return getattr(getattr(module.forward, "__code__", None), "co_names", ())


def warn_of_lost_dropout(modules: Mapping[str, nn.Module], reason: str) -> None:
    """For modules that will stay in evaluation mode. An `nn.Dropout` inside one still acts."""
    for name, module in modules.items():
        names = () if isinstance(module, DROPOUTS) else _names_in_forward(module)
        drops = "training" in names and any("dropout" in each for each in names)
        own = getattr(module, "dropout", None)  # a rate, as in an LSTM, or a module
        if drops and own != 0 and not isinstance(own, nn.Module):
            warnings.warn(
                f"The dropout in {name or 'the trunk'!r} stays off, because {reason}. Use an "
                "nn.Dropout module in place of the function.",
                stacklevel=2,
            )
