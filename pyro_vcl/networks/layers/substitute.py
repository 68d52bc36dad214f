"""Running the network at given weights."""

from collections.abc import Mapping

from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ...errors import InputError


class Substitute(Messenger):
    """Give each latent site its value from `values`, and refuse any other site or parameter."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] not in self.values:
            raise refusal("network", f"has a Pyro site of its own, {msg['name']!r}")
        msg["value"] = self.values[msg["name"]]

    def _pyro_param(self, msg: Message) -> None:
        raise refusal("network", f"has a Pyro parameter of its own, {msg['name']!r}")


def refusal(owner: str, problem: str) -> InputError:
    return InputError(
        f"The {owner} {problem}, which VCL would not infer. Give it a fixed value, or write the "
        "whole model in Pyro and learn it with Continual."
    )
