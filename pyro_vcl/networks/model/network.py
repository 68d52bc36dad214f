"""Describing a network: a trunk, and the shape of its heads."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...devices import require_memory
from ...errors import InputError, require_count, unknown
from ..layers.affine import Dense


@dataclass(frozen=True)
class Network:
    """A shared trunk, and the shape of the heads that will sit on it.

    Args:
        trunk: Maps a batch of inputs to features. The learner works on a copy. That is in
            training mode during a fit, except where it is frozen or in eval mode.
        frozen: Names of submodules to keep as they are; `""` names the whole trunk. Every
            other parameter that requires gradients gets a posterior.
        head: Widths of each head's hidden layers, before its output layer.
        task_norms: Give each head its own scale, shift and statistics in every batch, group and
            layer norm that is not frozen. Otherwise all heads share each norm, and a batch norm
            keeps the statistics that it has.
        own_head: The module is a finished model. Its outputs are the logits, or whatever the
            likelihood takes, and no head is added.

    Example:
        >>> trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU())
        >>> vcl.VCL(vcl.Network(trunk, frozen=["0"])).sites()
        ['trunk.2.weight']
    """

    trunk: nn.Module
    frozen: Sequence[str] = field(default=(), kw_only=True)
    head: Sequence[int] = field(default=(), kw_only=True)
    task_norms: bool = field(default=False, kw_only=True)
    own_head: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.trunk, nn.Module):
            raise InputError(f"A trunk must be an nn.Module, not {type(self.trunk).__name__}.")
        if isinstance(self.frozen, str):
            object.__setattr__(self, "frozen", (self.frozen,))
        names = [name for name, _ in self.trunk.named_modules(remove_duplicate=False)]
        for name in self.frozen:
            if name not in names:
                raise unknown("part of the trunk", name, names)
        if self.own_head and self.head:
            raise InputError("A network with its own head takes no head=[...]. Drop one of them.")
        for width in self.head:
            require_count("A layer's width", width)


@dataclass(frozen=True)
class BuiltinNetwork(Network):
    """A network that a saved model can rebuild from `recipe`."""

    recipe: dict[str, Any] = field(default_factory=dict, kw_only=True)


@dataclass(frozen=True)
class StoredNetwork(Network):
    """A user's network in a saved model, which decides what is `fixed`, and how it runs.

    Attributes:
        unreplaced: The layers that stay the user's own, because their parameters are read.
        is_double: Whether it computes in double precision, whatever torch's default is.
        has_fast_path: Whether a frozen transformer encoder zeroes its padded positions.
    """

    fixed: frozenset[str] = field(default=frozenset(), kw_only=True)
    unreplaced: Sequence[str] = field(default=(), kw_only=True)
    is_double: bool = field(default=False, kw_only=True)
    has_fast_path: bool = field(default=False, kw_only=True)


def relu_layers(widths: Sequence[int]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [Dense(inputs, outputs), nn.ReLU(inplace=True)]
    return layers


def mlp(inputs: int, *hidden: int, head: Sequence[int] = ()) -> Network:
    """A multi-layer perceptron: shared ReLU layers on flattened inputs.

    Args:
        inputs: The number of values in a row.
        hidden: The width of each shared layer. With none, the model is linear.
        head: The widths of each head's hidden layers, before its output layer.

    Example:
        >>> vcl.VCL(vcl.mlp(784, 256, 256)).sites()
        ['trunk.0.weight', 'trunk.2.weight']
    """
    for width in (inputs, *hidden):
        require_count("A layer's width", width)
    layers = OrderedDict((str(i), m) for i, m in enumerate(relu_layers([inputs, *hidden])))
    trunk = nn.Sequential(OrderedDict(flatten=nn.Flatten(), **layers))
    recipe = {"kind": "mlp", "widths": [int(inputs), *map(int, hidden)], "head": [*map(int, head)]}
    return BuiltinNetwork(trunk, head=tuple(head), recipe=recipe)


class RandomFeatures(nn.Module):
    """ReLU units with fixed random weights, scaled so that their number does not matter."""

    matrix: Tensor
    offset: Tensor

    def __init__(self, inputs: int, width: int, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        draws = torch.randn(inputs + 1, width, generator=generator, device="cpu")
        draws *= (2 / inputs / width) ** 0.5
        self.register_buffer("matrix", draws[:-1].clone())
        self.register_buffer("offset", draws[-1].clone())

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.offset, x.flatten(1), self.matrix).relu_()

    def plain(self) -> nn.Module:
        """The same function, from torch's own classes."""
        return fx.symbolic_trace(self)


def random_features(inputs: int, width: int = 2000, *, seed: int = 0) -> Network:
    """A frozen layer of random ReLU units under a linear head: the network for `guide="exact"`.

    Args:
        inputs: The number of values in a row.
        width: The number of units.
        seed: Fixes their weights.

    Example:
        >>> learner = vcl.VCL(vcl.random_features(2, 50), guide="exact")
        >>> x = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]])
        >>> learner.observe(x[:2], [0, 1]).observe(x[2:], [2]).predict(x).labels
        tensor([0, 1, 2])
    """
    require_count("inputs", inputs)
    require_count("width", width)
    require_memory(3 * inputs * width, torch.device("cpu"), f"A width of {width:,}", "Lower it.")
    recipe = {"kind": "random-features", "widths": [int(inputs), int(width)]}
    return BuiltinNetwork(RandomFeatures(inputs, width, seed), frozen=("",), recipe=recipe)
