"""A model's `pyro.param` values, which have no posterior but are carried from batch to batch."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import pyro
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InputError

# Learners may share a module. For each parameter, this names the handler whose values it holds.
_WRITERS = WeakIdKeyDictionary()


class CarriedParams(Messenger):
    """A handler that writes unconstrained `values` into the model's parameters.

    It writes in place, because a module reads its own tensors and ignores what a handler returns.
    It writes each parameter only once, or it would undo the optimizer's steps.
    `leaves` collects the unconstrained tensor of each parameter that the model has used.
    """

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values
        self.leaves: dict[str, Tensor] = {}
        self._originals: dict[Tensor, tuple[Tensor, object]] = {}
        self._token = object()  # stands for `self` in _WRITERS, which must not keep it alive

    def _pyro_param(self, msg: Message) -> None:
        name = msg["name"]
        value = msg["fn"](*msg["args"], **msg["kwargs"])
        leaf = value.unconstrained() if hasattr(value, "unconstrained") else value
        self.leaves[name] = leaf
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

    def learned(self) -> dict[str, Tensor]:
        """The values to carry on, including those of parameters that this batch did not use."""
        current = {name: leaf.detach().clone() for name, leaf in self.leaves.items()}
        return {**self.values, **current}

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        """On exit, give the user's modules and parameter store their own values back."""
        try:
            yield
        finally:
            for leaf, (original, writer) in self._originals.items():
                leaf.data.copy_(original)
                leaf.grad = None
                _WRITERS[leaf] = writer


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
