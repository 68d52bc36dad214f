"""A learner's private, Bayesian copy of the user's trunk."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from pyro.nn import PyroModule
from pyro.nn.module import to_pyro_module_
from torch import Tensor, nn
from torch.jit import ScriptModule

from ...core.model import Site
from ...errors import InputError
from ..layers.affine import Dense, Layer, Origin
from ..layers.embedding import Embedding, SomeRows
from ..layers.norms import TaskNorm
from ..layers.scripted import Scripted
from .conversion import Places, convert
from .copying import copy_module
from .modes import (
    buffers_of,
    has_hooks,
    has_modes,
    is_noisy,
    is_users_own,
    may_update_buffers,
    set_buffers,
)
from .network import BuiltinNetwork, Network, StoredNetwork

SHARED = "trunk"
"""Before a slash, it names an entry of `Posterior.statistics` that belongs to no one site."""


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
        network: Around a copy of the user's module, which is in the modes of a step. That shares
            its fixed tensors with the others.
        stem: The frozen layers at the start, which are the same for every draw.
        template: The rest. It never runs: each model gets a copy, and sets that copy's priors.
        first_site: The site of the template's first layer, if that is dense and only the stem
            feeds it. The stem can then rotate its inputs.
        training_modules: The template's modules that should be in training mode during a step.
        stateful: Those of them that may update their buffers, so each model has its own.
        frozen_parts: Its largest modules that have fixed tensors, and nothing that is learned.
        unreplaced: The layers that stay the user's own, although we have layers of their kind.
        marker: An empty parameter, with the trunk's device and type.
        some_rows: For each embedding whose site holds only some of its rows, which those are.
    """

    network: Network
    stem: nn.Module
    template: nn.Module
    sites: dict[str, NetworkSite]
    first_site: str
    training_modules: list[str]
    stateful: list[str]
    frozen_parts: list[str]
    unreplaced: list[str]
    marker: nn.Parameter
    some_rows: Mapping[str, SomeRows] = field(default_factory=dict)

    @classmethod
    def of(cls, network: Network, device: torch.device, unreplaced: Iterable[str] = ()) -> Self:
        stored = network.unreplaced if isinstance(network, StoredNetwork) else ()
        unreplaced, dtype = sorted({*unreplaced, *stored}), _dtype_of(network, device)
        try:
            source = copy_module(network.trunk).to(device, dtype)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The trunk must allow copy.deepcopy, which says: {error}") from error
        network = replace(network, trunk=source)
        scripts = {script: Scripted(script.eval()) for script in _outermost_scripts(source)}
        converted = copy_module(source, [*source.buffers(), *source.parameters()], scripts)
        places = convert(converted, network, unreplaced)
        learned = {module for holders in places.values() for module, _ in holders}
        stem, template = _split(converted.to(device, dtype), learned)
        training_modules = [name for name, module in template.named_modules() if has_modes(module)]
        stateful = [name for name, module in template.named_modules() if may_update_buffers(module)]
        frozen = _frozen_parts(template, learned)
        for module in (stem, template):
            module.eval()
        marker = nn.Parameter(torch.empty(0, device=device, dtype=dtype), requires_grad=False)
        _add_markers(stem.modules(), marker)

        root = PyroModule()
        root.trunk = _pyro_copy(template)  # which names its sites
        sites = {
            name: NetworkSite(x.shape, True, isinstance(x, Dense), x.initial, x.origin)
            for name, x in layers_by_site(root).items()
        }
        sites |= _parameter_sites(template, places)
        _, *parts = (module for _, module in root.trunk.named_modules(remove_duplicate=False))
        first_site = ""
        if parts and _is_chain(source):
            is_used_once = parts.count(parts[0]) == 1
            if isinstance(parts[0], Dense) and is_used_once:
                first_site = parts[0].site
        if network.own_head and not (sites or norms_of(template)):
            raise InputError("The network has its own head and nothing to learn. Unfreeze a part.")
        modules = training_modules, stateful, frozen, unreplaced
        return cls(network, stem, template, sites, first_site, *modules, marker)

    def leaving(self, layers: Iterable[str], device: torch.device) -> Self:
        """With these `layers` as the user's own too."""
        trunk = self.of(self.network, device, [*self.unreplaced, *layers])
        ours = {n: site for n, site in self.sites.items() if site.is_weight and not site.origin}
        return replace(trunk, sites=trunk.sites | ours)  # which a prior may have given a start

    @property
    def source(self) -> nn.Module:
        return self.network.trunk

    @property
    def dtype(self) -> torch.dtype:
        return self.marker.dtype

    @property
    def is_builtin(self) -> bool:
        """Whether it is one of ours, whose rows have one shape."""
        return isinstance(self.network, BuiltinNetwork)

    @property
    def is_fixed(self) -> bool:
        """Whether the stem is all of it."""
        return type(self.template) is nn.Sequential and not len(self.template)

    @property
    def replaced(self) -> set[str]:
        """The names of the user's layers that ours stand for."""
        tables = {n for n, part in self.template.named_modules() if isinstance(part, Embedding)}
        return tables | {site.origin.path for site in self.sites.values() if site.origin}

    @cached_property
    def norms(self) -> list[TaskNorm]:
        return norms_of(self.template)

    @cached_property
    def first_state(self) -> dict[str, Tensor]:
        return buffers_of(self.template, self.stateful)

    @cached_property
    def parameter_sites(self) -> dict[str, NetworkSite]:
        return {name: site for name, site in self.sites.items() if site.places}

    def new_module(self, statistics: Mapping[str, Tensor] | None = None) -> PyroModule:
        """With the state that earlier fits have left in a posterior's `statistics`."""
        module = _pyro_copy(self.template)
        if not self.is_builtin:
            _add_markers(module.modules(), self.marker)
        set_buffers(module, self.first_state | state_in(statistics or {}))
        for name, rows in self.some_rows.items():
            for place in self.sites[name].places:
                vars(holder_of(module, place)[0])["some_rows"] = rows
        return module

    def fixed_tensors(self) -> dict[str, Tensor]:
        """Everything that is not Bayesian, by its name in the user's module."""
        return dict(self.stem.named_buffers()) | dict(self.template.named_buffers())


def state_name(buffer: str) -> str:
    return f"{SHARED}/buffer.{buffer}"


def state_in(statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The buffers that fits have updated, by their names in the user's module."""
    prefix = state_name("")
    return {n.removeprefix(prefix): t for n, t in statistics.items() if n.startswith(prefix)}


def _dtype_of(network: Network, device: torch.device) -> torch.dtype:
    """Torch's default, unless the user's module is in double precision."""
    if isinstance(network, StoredNetwork):
        is_double = network.is_double
    else:
        tensors: list[Tensor] = [*network.trunk.parameters()] or [*network.trunk.buffers()]
        kinds = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        is_double = kinds == {torch.float64} and not isinstance(network, BuiltinNetwork)
    return torch.float64 if is_double and device.type != "mps" else torch.get_default_dtype()


def _outermost_scripts(module: nn.Module) -> list[ScriptModule]:
    if isinstance(module, ScriptModule):
        return [module]
    return [*dict.fromkeys(s for child in module.children() for s in _outermost_scripts(child))]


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
    for kind in {type(part) for part in module.modules() if is_users_own(part)}:
        _allow_metaclass(kind)
    to_pyro_module_(module)
    for part in module.modules():
        part.__class__ = SLICED.get(type(part), type(part))
    return module


def _allow_metaclass(kind: type) -> None:
    """`PyroModule[kind]` fails for a class with a metaclass, such as peft's abstract classes."""
    known = type(PyroModule)._pyro_mixin_cache  # noqa: SLF001 (Pyro has no other way)
    if type(kind) is not type and not issubclass(kind, PyroModule) and kind not in known:
        both = type("Both", (type(PyroModule), type(kind)), {})
        known[kind] = both(f"Pyro{kind.__name__}", (kind, PyroModule), {})


def _add_markers(modules: Iterable[nn.Module], marker: nn.Parameter) -> None:
    """Networks ask `next(layer.parameters())` for a device and a type, so each module gets one."""
    for module in modules:
        module._parameters["_marker"] = marker  # noqa: SLF001 (or Pyro would register it)


class _Sequential(PyroModule[nn.Sequential]):
    def __getitem__(self, index: int | slice) -> nn.Module:
        """A slice is plain: a new `PyroModule` would adopt the layers, and rename their sites."""
        layers = list(self)
        return nn.Sequential(*layers[index]) if isinstance(index, slice) else layers[index]


class _ModuleList(PyroModule[nn.ModuleList]):
    def __getitem__(self, index: int | slice) -> nn.Module:
        layers = list(self)
        return nn.ModuleList(layers[index]) if isinstance(index, slice) else layers[index]


SLICED: dict[type, Any] = {
    PyroModule[nn.Sequential]: _Sequential,
    PyroModule[nn.ModuleList]: _ModuleList,
}


def _is_chain(module: nn.Module) -> bool:
    """Whether all that it does is to call its children in turn."""
    return type(module) is nn.Sequential and not has_hooks(module)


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
    if not _is_chain(trunk):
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
