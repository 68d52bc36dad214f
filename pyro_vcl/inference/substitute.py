"""Running the network at given weights."""

from collections.abc import Mapping

from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor


class Substitute(Messenger):
    """Give each latent site its value from `values`, which may change between passes."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Message) -> None:
        msg["value"] = self.values[msg["name"]]
