"""The buffers of a model's modules, such as a batch norm's statistics, from batch to batch."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook


class _Buffer(NamedTuple):
    """Where a buffer is, and what it held before and after the carried value was written."""

    holder: nn.Module
    key: str
    original: Tensor
    start: Tensor

    def read(self) -> Tensor:
        return self.holder.get_buffer(self.key)

    def write(self, value: Tensor) -> None:
        self.read().data = value.to(self.read().device, copy=True)


class CarriedBuffers:
    """Writes `values` into the buffers of each module, when the wrapped code first calls it.

    Pyro's handlers never see a buffer, so this watches torch's calls. `leaves` has the parameters
    that Pyro has seen so far, whose names give their modules' names.
    """

    def __init__(self, values: Mapping[str, Tensor], leaves: Mapping[str, Tensor]) -> None:
        self.values, self.leaves = values, leaves
        self._found: dict[str, _Buffer] = {}
        self._seen: WeakSet[nn.Module] = WeakSet()
        self._thread = threading.get_ident()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            for buffer in self._found.values():
                if not buffer.read().isfinite().all():  # after a trial step that overflowed
                    buffer.write(buffer.start)
            with register_module_forward_pre_hook(self._find):
                return function(*args, **kwargs)

        return watched

    def _find(self, module: nn.Module, _: object) -> None:
        if module in self._seen or threading.get_ident() != self._thread:
            return
        stored = module.state_dict().keys() & dict(module.named_buffers()).keys()
        prefix = self._name_of(module) if stored else ""
        for path in sorted(stored):
            place, _, key = path.rpartition(".")
            holder = module.get_submodule(place)
            if holder not in self._seen:
                original = holder.get_buffer(key).detach().clone()
                buffer = _Buffer(holder, key, original, self.values.get(prefix + path, original))
                buffer.write(buffer.start)
                self._found[prefix + path] = buffer
        self._seen.update(module.modules())

    def _name_of(self, module: nn.Module) -> str:
        """As its parameters' names begin. One that Pyro does not know is named by its turn."""
        if isinstance(module, PyroModule) and module._pyro_name:  # noqa: SLF001 (no other way)
            return f"{module._pyro_name}."  # noqa: SLF001
        names = {leaf: name for name, leaf in self.leaves.items()}
        for key, parameter in module.named_parameters():
            if parameter in names:
                return names[parameter].removesuffix(key)
        return f"{type(module).__name__}#{len(self._found)}."

    def changed(self) -> dict[str, Tensor]:
        """The values to carry on: those that the model has changed, now or in earlier batches."""
        found = self._found.items()
        now = {name: b.read().detach().clone() for name, b in found if not b.read().equal(b.start)}
        return {**self.values, **now}

    def starts(self) -> dict[str, Tensor]:
        return {name: buffer.start for name, buffer in self._found.items()}

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        """On exit, give the user's modules their own values back."""
        try:
            yield
        finally:
            for buffer in self._found.values():
                buffer.write(buffer.original)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """On exit, undo whatever other code has written into the buffers."""
        present = [(buffer, buffer.read().detach().clone()) for buffer in self._found.values()]
        try:
            yield
        finally:
            for buffer, value in present:
                buffer.write(value)
