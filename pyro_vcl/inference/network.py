"""Describing a network, and making a private Bayesian copy of its trunk."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..devices import require_memory
from ..errors import InputError, listing, require_count, unknown
from .layers import Dense, Layer, bayesian_twin


@dataclass(frozen=True)
class Network:
    """A shared trunk, and the shape of the heads that will sit on it.

    Attributes:
        trunk: Maps a batch of inputs to features. The learner works on a copy, in eval mode.
        frozen: Names of submodules to keep as they are; `""` names the whole trunk. Every
            other `nn.Linear` and `nn.ConvNd` that requires gradients becomes Bayesian.
        head: Widths of each head's hidden layers, before its output layer.
    """

    trunk: nn.Module
    frozen: Sequence[str] = field(default=(), kw_only=True)
    head: Sequence[int] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.trunk, nn.Module):
            raise InputError(f"A trunk must be an nn.Module, not {type(self.trunk).__name__}.")
        if isinstance(self.frozen, str):
            object.__setattr__(self, "frozen", (self.frozen,))
        names = [name for name, _ in self.trunk.named_modules(remove_duplicate=False)]
        for name in self.frozen:
            if name not in names:
                raise unknown("part of the trunk", name, names)
        for width in self.head:
            require_count("A layer's width", width)


@dataclass(frozen=True)
class BuiltinNetwork(Network):
    """A network that a saved model can rebuild from `recipe`."""

    recipe: dict[str, Any] = field(default_factory=dict, kw_only=True)


def relu_layers(widths: Sequence[int]) -> list[nn.Module]:
    return [m for a, b in pairwise(widths) for m in (Dense(a, b), nn.ReLU(inplace=True))]


def mlp(inputs: int, *hidden: int, head: Sequence[int] = ()) -> Network:
    """Shared ReLU layers on flattened inputs. With no `hidden` widths, a linear model."""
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


def random_features(inputs: int, width: int = 2000, *, seed: int = 0) -> Network:
    """A frozen random layer under a linear head: the network for `guide="exact"`."""
    require_count("inputs", inputs)
    require_count("width", width)
    require_memory(3 * inputs * width, torch.device("cpu"), "This network", "Lower its width.")
    recipe = {"kind": "random-features", "widths": [int(inputs), int(width)]}
    return BuiltinNetwork(RandomFeatures(inputs, width, seed), frozen=("",), recipe=recipe)


def rebuild(recipe: dict[str, Any]) -> Network:
    if recipe["kind"] == "mlp":
        return mlp(*recipe["widths"], head=recipe["head"])
    return random_features(*recipe["widths"])  # the saved tensors replace the random ones


def bayesian_copy(network: Network) -> tuple[nn.Module, nn.Module]:
    """Copy the trunk, as a fixed stem and the rest, which holds every Bayesian layer.

    The copy has no parameters: what is not Bayesian becomes a buffer, so nothing can train it.
    """
    try:
        trunk = copy.deepcopy(network.trunk).eval()
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The trunk must allow copy.deepcopy, which says: {error}") from error
    frozen = {part for name in network.frozen for part in trunk.get_submodule(name).modules()}
    for module in trunk.modules():
        parameters = list(module.parameters())
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            frozen.add(module)
    _refuse_unsupported(trunk, frozen)
    trunk = _make_bayesian(trunk, frozen, {})
    left_out = []
    for name, module in trunk.named_modules():
        own = list(module.named_parameters(recurse=False))
        if own and module not in frozen:
            left_out.append(name or type(module).__name__)
        for key, parameter in own:
            delattr(module, key)
            module.register_buffer(key, parameter.detach())
    if left_out:
        warnings.warn(
            f"Only plain linear and convolutional layers become Bayesian, so {listing(left_out)} "
            "will stay fixed. List them in Network(frozen=...) to confirm that.",
            stacklevel=4,
        )
    if not _is_bayesian(trunk):
        return trunk, nn.Sequential()
    if type(trunk) is not nn.Sequential:
        return nn.Sequential(), nn.Sequential(trunk) if isinstance(trunk, Layer) else trunk
    parts: list[Any] = list(trunk._modules.items())  # named_children() drops repeated modules
    first = next(i for i, (_, part) in enumerate(parts) if _is_bayesian(part))
    return nn.Sequential(OrderedDict(parts[:first])), nn.Sequential(OrderedDict(parts[first:]))


def _refuse_unsupported(trunk: nn.Module, frozen: set[nn.Module]) -> None:
    owners: dict[nn.Parameter, str] = {}
    for name, module in trunk.named_modules():
        own, problem = list(module.parameters(recurse=False)), None
        if any(map(nn.parameter.is_lazy, own)):
            problem = "has no shape yet. Run a batch through it first."
        elif isinstance(module, _BatchNorm) and not module.track_running_stats:
            problem = (
                "normalises by its batch, so rows would affect each other. Track its statistics."
            )
        elif module in frozen:
            continue
        elif isinstance(module, nn.TransformerEncoderLayer):
            problem = "reads its layers' weights directly. List it in Network(frozen=...)."
        elif twins := [owners[p] for p in own if owners.setdefault(p, name) != name]:
            problem = f"shares a parameter with {twins[0]!r}. Use one module in both places."
        if problem:
            raise InputError(f"{name or 'The trunk'!r} {problem}")


def _is_bayesian(module: nn.Module) -> bool:
    return any(isinstance(part, Layer) for part in module.modules())


def _make_bayesian(module: nn.Module, frozen: set[nn.Module], twins: dict[int, Any]) -> Any:
    if module in frozen:
        return module
    if (twin := twins.setdefault(id(module), (module, bayesian_twin(module)))[1]) is not None:
        return twin
    for name, child in list(module._modules.items()):
        if child is not None:
            setattr(module, name, _make_bayesian(child, frozen, twins))
    return module
