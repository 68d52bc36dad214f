"""A learner's private, Bayesian copy of the user's trunk."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from pyro.nn import PyroModule
from pyro.nn.module import to_pyro_module_
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from ...core.model import Site
from ...errors import InputError, listing
from ..layers.affine import Dense, Layer, as_bayesian, has_hooks
from ..layers.norms import NORMS, TaskNorm
from .network import Network

DROPOUTS = (_DropoutNd, nn.RReLU)


@dataclass(frozen=True)
class NetworkSite(Site):
    """A layer's weight matrix, or a head's `log_noise` or the offsets of one of its norms.

    Attributes:
        initial: The weights of the user's own layer, where a first fit starts.
    """

    is_weight: bool = True
    is_dense: bool = True
    initial: Tensor | None = None


@dataclass(frozen=True)
class Trunk:
    """The shared layers. Neither module has parameters: what is not Bayesian is a buffer.

    Attributes:
        stem: The frozen layers at the start, which are the same for every draw.
        template: The rest. It never runs: each model gets a copy, and sets that copy's priors.
        first_site: The site of the template's first layer, if that is dense and only the stem
            feeds it. The stem can then rotate its inputs.
        training_modules: The template's modules that should be in training mode during a step.
    """

    stem: nn.Module
    template: nn.Module
    sites: dict[str, NetworkSite]
    first_site: str
    training_modules: list[str]

    @classmethod
    def of(cls, network: Network, device: torch.device) -> Self:
        stem, template = (m.to(device, torch.get_default_dtype()) for m in _bayesian_copy(network))
        training_modules = [name for name, module in template.named_modules() if _has_modes(module)]
        stem.eval()
        template.eval()
        root = PyroModule()
        root.trunk = _pyro_copy(template)  # which names its sites
        sites = {
            name: NetworkSite(layer.shape, True, isinstance(layer, Dense), layer.initial)
            for name, layer in layers_by_site(root).items()
        }
        _, *parts = (module for _, module in root.trunk.named_modules(remove_duplicate=False))
        first_site = ""
        if parts and type(network.trunk) is nn.Sequential:
            is_used_once = parts.count(parts[0]) == 1
            if isinstance(parts[0], Dense) and is_used_once:
                first_site = parts[0].site
        return cls(stem, template, sites, first_site, training_modules)

    @cached_property
    def norms(self) -> list[TaskNorm]:
        return norms_of(self.template)

    def new_module(self) -> PyroModule:
        return _pyro_copy(self.template)

    def fixed_tensors(self) -> dict[str, Tensor]:
        """Everything that is not Bayesian, by its name in the user's module."""
        return dict(self.stem.named_buffers()) | dict(self.template.named_buffers())


def layers_by_site(module: nn.Module) -> dict[str, Layer]:
    return {layer.site: layer for layer in module.modules() if isinstance(layer, Layer)}


def norms_of(module: nn.Module) -> list[TaskNorm]:
    return [part for part in module.modules() if isinstance(part, TaskNorm)]


@contextmanager
def training(modules: Collection[nn.Module]) -> Iterator[None]:
    """Put these modules in training mode for a while, but not their children."""
    for module in modules:
        vars(module)["training"] = True
    try:
        yield
    finally:
        for module in modules:
            vars(module)["training"] = False


def _has_modes(module: nn.Module) -> bool:
    """A user's own class may drop units too. One with buffers might move them, so never trains."""
    if isinstance(module, (TaskNorm, *DROPOUTS)):
        return module.training
    is_own = not isinstance(module, Layer) and not type(module).__module__.startswith("torch.")
    return is_own and module.training and not list(module.buffers(recurse=False))


def _is_noisy(module: nn.Module) -> bool:
    reads_mode = "training" in _names_in_forward(module)
    return _has_modes(module) and (isinstance(module, DROPOUTS) or reads_mode)


def _names_in_forward(module: nn.Module) -> Collection[str]:
    return getattr(getattr(module.forward, "__code__", None), "co_names", ())


def warn_of_lost_dropout(modules: Mapping[str, nn.Module], reason: str) -> None:
    """For modules that will stay in evaluation mode. An `nn.Dropout` inside one still acts."""
    for name, module in modules.items():
        names = () if isinstance(module, DROPOUTS) else _names_in_forward(module)
        drops = "training" in names and any("dropout" in each for each in names)
        own = getattr(module, "dropout", None)  # a rate, as in an LSTM, or a module
        if drops and own != 0 and not isinstance(own, nn.Module):
            warnings.warn(
                f"The dropout in {name or 'the trunk'!r} stays off, because {reason}. Use an "
                "nn.Dropout module in place of the function.",
                stacklevel=2,
            )


def _pyro_copy(template: nn.Module) -> PyroModule:
    """New modules around the same tensors."""
    held = (value for module in template.modules() for value in vars(module).values())
    tensors = [*template.buffers(), *(value for value in held if isinstance(value, Tensor))]
    module = copy.deepcopy(template, {id(tensor): tensor for tensor in tensors})
    to_pyro_module_(module)
    for part in module.modules():
        if type(part) is PyroModule[nn.Sequential]:
            part.__class__ = _Sequential
    return module


class _Sequential(PyroModule[nn.Sequential]):
    def __getitem__(self, index: int | slice) -> nn.Module:
        """A slice is plain: a new `PyroModule` would adopt the layers, and rename their sites."""
        layers = list(self)
        return nn.Sequential(*layers[index]) if isinstance(index, slice) else layers[index]


def _bayesian_copy(network: Network) -> tuple[nn.Module, nn.Module]:
    """Copy the trunk, as a fixed stem and the rest, which holds every Bayesian layer.

    The copy has no parameters: what is not Bayesian becomes a buffer, so nothing can train it.
    """
    try:
        trunk = copy.deepcopy(network.trunk)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The trunk must allow copy.deepcopy, which says: {error}") from error
    frozen = {part for name in network.frozen for part in trunk.get_submodule(name).modules()}
    for module in trunk.modules():
        parameters = list(module.parameters())
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            frozen.add(module)
    for module in frozen:
        module.eval()
    _refuse_unsupported(trunk, frozen, network.task_norms)
    trunk = _make_bayesian(trunk, frozen, network.task_norms, {})
    left_out, has_norms = [], False
    for name, module in trunk.named_modules():
        own = list(module.named_parameters(recurse=False))
        if own and module not in frozen:
            left_out.append(name or type(module).__name__)
            has_norms |= _is_norm(module)
        for key, parameter in own:
            delattr(module, key)
            module.register_buffer(key, parameter.detach())
    if left_out:
        remedy = " For norms that train, pass Network(trunk, task_norms=True)." if has_norms else ""
        warnings.warn(
            f"Only plain linear and convolutional layers become Bayesian, so {listing(left_out)} "
            f"will stay fixed. List them in Network(frozen=...) to confirm that.{remedy}",
            stacklevel=6,
        )
    stuck = {n: m for n, m in trunk.named_modules() if m.training and not _has_modes(m)}
    warn_of_lost_dropout(stuck, "that module has tensors of its own, which must not move")
    if not _varies(trunk):
        return trunk, nn.Sequential()
    if type(trunk) is not nn.Sequential:
        is_one_layer = isinstance(trunk, Layer | TaskNorm)
        return nn.Sequential(), nn.Sequential(trunk) if is_one_layer else trunk
    parts = _children(trunk)
    first = next(i for i, (_, part) in enumerate(parts) if _varies(part))
    return nn.Sequential(OrderedDict(parts[:first])), nn.Sequential(OrderedDict(parts[first:]))


def _refuse_unsupported(trunk: nn.Module, frozen: set[nn.Module], task_norms: bool) -> None:
    owners: dict[nn.Parameter, str] = {}
    for name, module in trunk.named_modules():
        own, problem = list(module.parameters(recurse=False)), None
        if any(map(nn.parameter.is_lazy, own)):
            problem = "has no shape yet. Run a batch through it first."
        elif task_norms and _is_norm(module) and module not in frozen:
            continue
        elif isinstance(module, _BatchNorm) and not module.track_running_stats:
            problem = (
                "normalises by its batch, so rows would affect each other. Track its statistics."
            )
        elif module in frozen:
            continue
        elif isinstance(module, nn.TransformerEncoderLayer):
            problem = "reads its layers' weights directly. List it in Network(frozen=...)."
        else:
            sharers = [owners[parameter] for parameter in own if parameter in owners]
            owners |= dict.fromkeys(own, name)
            if sharers:
                problem = f"shares a parameter with {sharers[0]!r}. Use one module in both places."
        if problem:
            raise InputError(f"{name or 'The trunk'!r} {problem}")


def _varies(module: nn.Module) -> bool:
    """Whether its output can differ from one step of a fit to the next."""
    return any(isinstance(part, Layer | TaskNorm) or _is_noisy(part) for part in module.modules())


def _is_norm(module: nn.Module) -> bool:
    return type(module) in NORMS and not has_hooks(module)


def _make_bayesian(
    module: nn.Module, frozen: set[nn.Module], task_norms: bool, replaced: dict[nn.Module, Any]
) -> Any:
    """`replaced` remembers each replacement, so that a module used twice is still one module."""
    if module in frozen:
        return module
    if module not in replaced:
        is_task_norm = task_norms and _is_norm(module)
        replaced[module] = TaskNorm(module) if is_task_norm else as_bayesian(module)
    if replaced[module] is not None:
        return replaced[module]
    for name, child in _children(module):
        setattr(module, name, _make_bayesian(child, frozen, task_norms, replaced))
    return module


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this lists a repeated module under each of its names."""
    named = module.named_modules(remove_duplicate=False)
    return [(name, child) for name, child in named if name and "." not in name]
