"""Settling a network on the first task's rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...devices import seeded
from ..parts import called, joined, tensors_in
from ..rows.batches import as_float
from .architecture import Architecture
from .copying import copy_module
from .failures import NETWORK_ERRORS, UnfaithfulError
from .fidelity import require_faithful
from .trunk import Trunk

CHECKED_ROWS = 4
KIND_OF_TENSOR = (Tensor.dtype, Tensor.device)  # which a layer's matrix shares with its weights


def settled(architecture: Architecture, x: Any, y: Any) -> Architecture:
    """Probed on a user's rows, with a trunk that computes what the user's module does.

    A layer whose parameters are read from outside it stays the user's own, with those as sites.
    """
    if architecture.input_shape is not None:
        return architecture
    try:
        return _checked(architecture, x, y)
    except UnfaithfulError as error:
        with seeded(0, architecture.device):
            read = _layers_read(architecture.trunk, error.rows)
        if not read:
            raise
    trunk = architecture.trunk.leaving(read, architecture.device)
    return _checked(replace(architecture, trunk=trunk), x, y)


def _checked(architecture: Architecture, x: Any, y: Any) -> Architecture:
    architecture = architecture.probed(x, y)
    if not architecture.trunk.is_builtin:
        x = architecture.checked(x)
        rows = joined([x[:CHECKED_ROWS], x[:1]])[:CHECKED_ROWS]
        require_faithful(architecture, as_float(rows.to(architecture.device)))
    return architecture


class _Reads(TorchFunctionMode):
    """Finds the `owners` of tensors that are used while their owner is not running."""

    def __init__(self, owners: dict[int, str]) -> None:
        super().__init__()
        self.owners = owners
        self.running: Counter[str] = Counter()
        self.found: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not any(getattr(func, "__self__", None) is kind for kind in KIND_OF_TENSOR):
            owners = (self.owners.get(id(tensor)) for tensor in tensors_in([args, kwargs]))
            self.found.update(o for o in owners if o is not None and not self.running[o])
        return func(*args, **(kwargs or {}))


def _layers_read(trunk: Trunk, x: Any) -> set[str]:
    """The replaced layers whose tensors the user's module reads directly, in either mode."""
    module, reads = copy_module(trunk.source), _Reads({})
    for path in trunk.replaced:
        layer = module.get_submodule(path)
        reads.owners |= {id(tensor): path for tensor in (*layer.parameters(), *layer.buffers())}
        layer.register_forward_pre_hook(lambda *_, path=path: reads.running.update([path]))
        layer.register_forward_hook(lambda *_, path=path: reads.running.subtract([path]))
    for _ in range(2):
        with suppress(*NETWORK_ERRORS), torch.no_grad(), reads:
            called(module, x.clone())
        reads.running.clear()
        module.eval()
    return reads.found
