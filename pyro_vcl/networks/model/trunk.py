"""A learner's private, Bayesian copy of the user's trunk."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from pyro.nn import PyroModule
from pyro.nn.module import to_pyro_module_
from torch import Tensor, nn

from ...core.model import Site
from ...errors import InputError
from ..layers.affine import Dense, Layer, Origin
from ..layers.embedding import SomeRows
from ..layers.norms import TaskNorm
from .conversion import Places, convert
from .copying import copy_module
from .modes import has_modes, is_noisy, is_users_own, warn_of_lost_dropout
from .network import BuiltinNetwork, Network


@dataclass(frozen=True)
class NetworkSite(Site):
    """A layer's matrix, any other parameter of the trunk, or a head's `log_noise` or norm.

    Attributes:
        is_weight: Whether it is a layer's matrix.
        initial: The user's own values, where a first fit starts.
        origin: Where the user's module has a layer's matrix.
        places: The names in the trunk of a parameter that is no layer's matrix.
    """

    is_weight: bool = True
    is_dense: bool = True
    initial: Tensor | None = None
    origin: Origin | None = None
    places: tuple[str, ...] = ()


def first_means(site: NetworkSite, device: torch.device) -> Tensor:
    """The user's own weights where there are some, else He's random initialisation."""
    if site.initial is not None:
        return site.initial.to(device, torch.get_default_dtype())
    if not site.is_weight:
        return torch.zeros(site.shape, device=device)
    return torch.randn(site.shape, device=device) * (2 / site.shape[0]) ** 0.5


@dataclass(frozen=True)
class Trunk:
    """The shared layers. In the stem and the template, whatever is fixed is a buffer.

    Attributes:
        source: The user's module as it was given. It shares its fixed tensors with the others.
        stem: The frozen layers at the start, which are the same for every draw.
        template: The rest. It never runs: each model gets a copy, and sets that copy's priors.
        first_site: The site of the template's first layer, if that is dense and only the stem
            feeds it. The stem can then rotate its inputs.
        training_modules: The template's modules that should be in training mode during a step.
        frozen_parts: Its largest modules that have fixed tensors, and nothing that is learned.
        is_builtin: Whether it is one of ours, whose rows have one shape.
        some_rows: For each embedding whose site holds only some of its rows, which those are.
    """

    source: nn.Module
    stem: nn.Module
    template: nn.Module
    sites: dict[str, NetworkSite]
    first_site: str
    training_modules: list[str]
    frozen_parts: list[str]
    is_builtin: bool
    some_rows: Mapping[str, SomeRows] = field(default_factory=dict)

    @classmethod
    def of(cls, network: Network, device: torch.device) -> Self:
        try:
            source = copy_module(network.trunk).to(device, torch.get_default_dtype())
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The trunk must allow copy.deepcopy, which says: {error}") from error
        converted = copy_module(source, [*source.buffers(), *source.parameters()])
        places = convert(converted, network)
        stuck = {n: m for n, m in converted.named_modules() if m.training and not has_modes(m)}
        warn_of_lost_dropout(stuck, "that module has tensors of its own, which must not move")
        learned = {module for holders in places.values() for module, _ in holders}
        stem, template = _split(converted.to(device, torch.get_default_dtype()), learned)
        training_modules = [name for name, module in template.named_modules() if has_modes(module)]
        for module in (source, stem, template):
            module.eval()
        _add_markers(filter(is_users_own, stem.modules()), list(stem.buffers()))

        root = PyroModule()
        root.trunk = _pyro_copy(template)  # which names its sites
        sites = {
            name: NetworkSite(x.shape, True, isinstance(x, Dense), x.initial, x.origin)
            for name, x in layers_by_site(root).items()
        }
        sites |= _parameter_sites(template, places)
        _, *parts = (module for _, module in root.trunk.named_modules(remove_duplicate=False))
        first_site = ""
        if parts and type(network.trunk) is nn.Sequential:
            is_used_once = parts.count(parts[0]) == 1
            if isinstance(parts[0], Dense) and is_used_once:
                first_site = parts[0].site
        is_builtin = isinstance(network, BuiltinNetwork)
        frozen = _frozen_parts(template, learned)
        return cls(source, stem, template, sites, first_site, training_modules, frozen, is_builtin)

    @cached_property
    def norms(self) -> list[TaskNorm]:
        return norms_of(self.template)

    @cached_property
    def parameter_sites(self) -> dict[str, NetworkSite]:
        return {name: site for name, site in self.sites.items() if site.places}

    def new_module(self) -> PyroModule:
        module = _pyro_copy(self.template)
        for name, rows in self.some_rows.items():
            for place in self.sites[name].places:
                vars(holder_of(module, place)[0])["some_rows"] = rows
        return module

    def fixed_tensors(self) -> dict[str, Tensor]:
        """Everything that is not Bayesian, by its name in the user's module."""
        return dict(self.stem.named_buffers()) | dict(self.template.named_buffers())


def holder_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The submodule and the attribute that a dotted name stands for."""
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


def layers_by_site(module: nn.Module) -> dict[str, Layer]:
    return {layer.site: layer for layer in module.modules() if isinstance(layer, Layer)}


def norms_of(module: nn.Module) -> list[TaskNorm]:
    return [part for part in module.modules() if isinstance(part, TaskNorm)]


def _pyro_copy(template: nn.Module) -> PyroModule:
    """New modules around the same tensors."""
    held = (value for module in template.modules() for value in vars(module).values())
    tensors = [*template.buffers(), *(value for value in held if isinstance(value, Tensor))]
    module = copy_module(template, tensors)
    own = [part for part in module.modules() if is_users_own(part)]
    for kind in {type(part) for part in own}:
        _allow_metaclass(kind)
    to_pyro_module_(module)
    for part in module.modules():
        if type(part) is PyroModule[nn.Sequential]:
            part.__class__ = _Sequential
    _add_markers(own, tensors)
    return module


def _allow_metaclass(kind: type) -> None:
    """`PyroModule[kind]` fails for a class with a metaclass, such as peft's abstract classes."""
    known = type(PyroModule)._pyro_mixin_cache  # noqa: SLF001 (Pyro has no other way)
    if type(kind) is not type and not issubclass(kind, PyroModule) and kind not in known:
        both = type("Both", (type(PyroModule), type(kind)), {})
        known[kind] = both(f"Pyro{kind.__name__}", (kind, PyroModule), {})


def _add_markers(modules: Iterable[nn.Module], tensors: Sequence[Tensor]) -> None:
    """Networks ask `next(self.parameters())` for their device, so each gets an empty one."""
    if tensors:
        marker = nn.Parameter(torch.empty(0, device=tensors[0].device), requires_grad=False)
        for module in modules:
            module._parameters["_marker"] = marker  # noqa: SLF001 (or Pyro would register it)


class _Sequential(PyroModule[nn.Sequential]):
    def __getitem__(self, index: int | slice) -> nn.Module:
        """A slice is plain: a new `PyroModule` would adopt the layers, and rename their sites."""
        layers = list(self)
        return nn.Sequential(*layers[index]) if isinstance(index, slice) else layers[index]


def _varies(module: nn.Module, learned: Collection[nn.Module]) -> bool:
    """Whether its output can differ from one step of a fit to the next."""
    parts = module.modules()
    return any(isinstance(p, Layer | TaskNorm) or p in learned or is_noisy(p) for p in parts)


def _frozen_parts(template: nn.Module, learned: Collection[nn.Module]) -> list[str]:
    found: list[str] = []
    for name, module in template.named_modules():
        is_inside = any(name.startswith(f"{other}.") for other in found)
        is_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        is_fixed = is_called and not is_inside and not _varies(module, learned)
        if is_fixed and list(module.buffers()):
            found.append(name)
    return found


def _split(trunk: nn.Module, learned: Collection[nn.Module]) -> tuple[nn.Module, nn.Module]:
    """A fixed stem, and the rest, which holds everything that varies from step to step."""
    if not _varies(trunk, learned):
        return trunk, nn.Sequential()
    if type(trunk) is not nn.Sequential:
        is_one_layer = isinstance(trunk, Layer | TaskNorm)
        return nn.Sequential(), nn.Sequential(trunk) if is_one_layer else trunk
    # Unlike `named_children`, this lists a repeated module under each of its names.
    named = trunk.named_modules(remove_duplicate=False)
    parts = [(name, child) for name, child in named if name and "." not in name]
    first = next(i for i, (_, part) in enumerate(parts) if _varies(part, learned))
    return nn.Sequential(OrderedDict(parts[:first])), nn.Sequential(OrderedDict(parts[first:]))


def _parameter_sites(template: nn.Module, places: Places) -> dict[str, NetworkSite]:
    """A tied parameter takes the name of its first place."""
    paths = {module: f"{path}." if path else "" for path, module in template.named_modules()}
    sites = {}
    for parameter, holders in places.items():
        names = tuple(paths[module] + key for module, key in holders)
        site = NetworkSite(tuple(parameter.shape), False, False, parameter.detach(), places=names)
        sites[f"trunk.{names[0]}"] = site
    return sites
