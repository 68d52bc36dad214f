"""A model's own `pyro.param` values, which have no posterior but go on from batch to batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pyro
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InputError

_WRITERS = WeakIdKeyDictionary()  # whose values each parameter holds, as learners may share one


class CarriedParams(Messenger):
    """Write unconstrained `values` into the model's parameters, unless they are there already.

    They are written in place, because a module reads its own tensors and not the handler's.
    """

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values
        self.leaves: dict[str, Tensor] = {}
        self._originals: dict[Tensor, tuple[Tensor, object]] = {}
        self._token = object()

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
        return {**self.values, **{n: leaf.detach().clone() for n, leaf in self.leaves.items()}}

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards, the user's modules and parameter store hold their own values again."""
        try:
            yield
        finally:
            for leaf, (original, writer) in self._originals.items():
                leaf.data.copy_(original)
                leaf.grad, _WRITERS[leaf] = None, writer


@contextmanager
def only_params(names: Mapping[str, object] | None = None) -> Iterator[None]:
    """A copy of Pyro's parameter store, which shares the tensors of `names`, or of all."""
    store = pyro.get_param_store()
    state = {
        kind: {name: entry for name, entry in entries.items() if names is None or name in names}
        for kind, entries in store.get_state().items()
    }
    with store.scope(state):
        yield
