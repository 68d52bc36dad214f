"""A model's `pyro.param` values, which have no posterior but are carried from batch to batch."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

import pyro
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InputError

# Learners may share a module. For each parameter, this names the handler whose values it holds.
_WRITERS = WeakIdKeyDictionary()


class CarriedParams(Messenger):
    """A handler that writes unconstrained `values` into the model's parameters.

    It writes in place, because a module reads its own tensors and ignores what a handler returns.
    It writes each parameter only once, or it would undo the optimizer's steps.
    `leaves` collects the unconstrained tensor of each parameter that the model uses and fits.
    Pyro does not report a frozen parameter, so `known` has the tensors of earlier batches.
    """

    def __init__(self, values: Mapping[str, Tensor], known: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values, self.known = values, known
        self.leaves: dict[str, Tensor] = {}
        self._originals: dict[Tensor, tuple[Tensor, object]] = {}
        self._token = object()  # stands for `self` in _WRITERS, which must not keep it alive

    def __enter__(self) -> Self:
        stored = dict(pyro.get_param_store().named_parameters())
        forget_modules([n for n in self.values if stored.get(n) is not self.leaves.get(n)])
        for name, leaf in self.known.items():
            if not leaf.requires_grad:
                self._write_once(name, leaf)
        return super().__enter__()

    def _pyro_param(self, msg: Message) -> None:
        name, *given = msg["args"]
        # The store would turn a frozen parameter's gradient on.
        is_frozen = given and isinstance(given[0], nn.Parameter) and not given[0].requires_grad
        value = given[0] if is_frozen else msg["fn"](*msg["args"], **msg["kwargs"])
        leaf = value.unconstrained() if hasattr(value, "unconstrained") else value
        self._write_once(name, leaf)
        if leaf.requires_grad:
            self.leaves[name] = leaf
        else:
            msg.update(value=value if is_frozen else msg["fn"](*msg["args"]), stop=True)

    def _write_once(self, name: str, leaf: Tensor) -> None:
        if _WRITERS.get(leaf) is self._token:
            return
        self._originals.setdefault(leaf, (leaf.detach().clone(), _WRITERS.get(leaf)))
        _WRITERS[leaf] = self._token
        if name in self.values:
            if self.values[name].shape != leaf.shape:
                raise InputError(
                    f"The parameter {name!r} has changed shape since the last batch. Give it a "
                    "fixed shape, or make it a latent site and list it in local=[...]."
                )
            leaf.data.copy_(self.values[name])

    def of_modules(self) -> dict[str, Tensor]:
        return {name: leaf for name, leaf in self.leaves.items() if isinstance(leaf, nn.Parameter)}

    def learned(self) -> dict[str, Tensor]:
        """The values to carry on, including those of parameters that this batch did not use."""
        current = {name: leaf.detach().clone() for name, leaf in self.leaves.items()}
        return {**self.values, **current}

    def restore(self) -> None:
        """Give the user's modules and parameter store their own values back."""
        _write(self._originals)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """On exit, undo whatever another handler has written into the parameters."""
        present = {leaf: (leaf.detach().clone(), _WRITERS[leaf]) for leaf in self._originals}
        try:
            yield
        finally:
            _write(present)


def _write(values: Mapping[Tensor, tuple[Tensor, object]]) -> None:
    for leaf, (value, writer) in values.items():
        leaf.data.copy_(value)
        leaf.grad = None
        _WRITERS[leaf] = writer


def forget_modules(names: Collection[str] | None = None) -> None:
    """Take modules' parameters out of the store: those of these names, or all.

    Pyro gives a module whatever the store has under its name, which may be another module's. A
    module that runs puts its own back.
    """
    store = pyro.get_param_store()
    for name, leaf in list(store.named_parameters()):
        if isinstance(leaf, nn.Parameter) and (names is None or name in names):
            del store[name]


@contextmanager
def scoped_params(names: Collection[str] | None = None) -> Iterator[None]:
    """Work in a temporary parameter store, which starts with these parameters, or with all."""
    store = pyro.get_param_store()
    state = {
        kind: {name: entry for name, entry in entries.items() if names is None or name in names}
        for kind, entries in store.get_state().items()
    }
    with store.scope(state):
        yield
