"""Running the network at given weights."""

from collections.abc import Mapping
from typing import NamedTuple

from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ...errors import InputError
from .affine import Layer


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


class Record(NamedTuple):
    """One run of a layer. A gradient may be taken in its `output`."""

    layer: Layer
    inputs: Tensor
    output: Tensor


class Recorder(Substitute):
    """Also keeps a record of each run of a layer."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__(values)
        self.records: list[Record] = []

    def output_of(self, layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
        return layer.linear_map(x, weight)

    def _pyro_preactivation(self, msg: Message) -> None:
        layer, x, weight = msg["args"]
        output = self.output_of(layer, x, weight).requires_grad_()
        self.records.append(Record(layer, x.detach(), output))
        # A copy, because an in-place ReLU would turn the recorded output into its result.
        msg["value"] = output.clone()


def refusal(owner: str, problem: str) -> InputError:
    return InputError(
        f"The {owner} {problem}, which VCL would not infer. Give it a fixed value, or write the "
        "whole model in Pyro and learn it with Continual."
    )
