"""The buffers of a model's modules, such as a batch norm's statistics, from batch to batch."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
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

    Pyro's handlers never see a buffer, so this watches torch's calls. A buffer is named by its path
    in the `model` or the `guide`, if those are modules or their methods. Otherwise its name follows
    those of its module's parameters in `leaves`. A module with neither is left alone.
    """

    def __init__(
        self, values: Mapping[str, Tensor], leaves: Mapping[str, Tensor], model: Any, guide: Any
    ) -> None:
        self.values, self.leaves = values, leaves
        roots = {"model/": model, "guide/": guide}
        self._roots = {name: getattr(root, "__self__", root) for name, root in roots.items()}
        self._found: dict[str, _Buffer] = {}
        self._nameless: WeakKeyDictionary[nn.Module, list[_Buffer]] = WeakKeyDictionary()
        self._named: WeakSet[nn.Module] = WeakSet()
        self._thread = threading.get_ident()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            for prefix, root in self._roots.items():
                if isinstance(root, nn.Module) and root not in self._named:
                    self._carry(root, prefix)
            for buffer in self._found.values():
                if not buffer.read().isfinite().all():  # after a trial step that overflowed
                    buffer.write(buffer.start)
            with register_module_forward_pre_hook(self._on_call):
                return function(*args, **kwargs)

        return watched

    def _on_call(self, module: nn.Module, _: object) -> None:
        is_known = module in self._named or module in self._nameless
        if is_known or threading.get_ident() != self._thread:
            return
        prefix = self._name_of(module)
        if prefix is None:
            self._nameless[module] = [b for _, b in self._buffers(module) if b.holder is module]
        else:
            self._carry(module, prefix)

    def _carry(self, module: nn.Module, prefix: str) -> None:
        for path, buffer in self._buffers(module):
            buffer = buffer._replace(start=self.values.get(prefix + path, buffer.original))
            buffer.write(buffer.start)
            self._found[prefix + path] = buffer
        self._named.update(module.modules())

    def _buffers(self, module: nn.Module) -> Iterator[tuple[str, _Buffer]]:
        """Those that torch would save, and that have no name yet. A file holds no sparse tensor."""
        saved = module.state_dict().keys()
        for path, tensor in module.named_buffers():
            place, _, key = path.rpartition(".")
            holder = module.get_submodule(place)
            if path in saved and tensor.layout == torch.strided and holder not in self._named:
                original = tensor.detach().clone()
                yield path, _Buffer(holder, key, original, original)

    def _name_of(self, module: nn.Module) -> str | None:
        if isinstance(module, PyroModule):
            return f"{module._pyro_name or type(module).__name__}."  # noqa: SLF001 (no other way)
        names = {leaf: name for name, leaf in self.leaves.items()}
        for key, parameter in module.named_parameters():
            if parameter in names:
                return names[parameter].removesuffix(key)
        return None

    def changed_without_name(self) -> set[str]:
        buffers = (buffer for each in self._nameless.values() for buffer in each)
        return {type(b.holder).__name__ for b in buffers if not b.read().equal(b.original)}

    def changed(self) -> dict[str, Tensor]:
        """The values to carry on: those that the model has changed, now or in earlier batches."""
        found = self._found.items()
        now = {name: b.read().detach().clone() for name, b in found if not b.read().equal(b.start)}
        return {**self.values, **now}

    def starts(self) -> dict[str, Tensor]:
        return {name: buffer.start for name, buffer in self._found.items()}

    def restore(self) -> None:
        """Give the user's modules their own values back."""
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
