"""The file of a `VCL` learner."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core import codecs
from ..core.posterior import Posterior
from ..core.stored import restore_history, restore_posterior, store_history, store_posterior
from ..errors import InputError, listing
from ..storage import container
from ..storage.container import ModelFile, Notes
from .codecs import CODECS
from .coresets import TaskRows
from .model.architecture import Architecture
from .model.network import BuiltinNetwork, Network, StoredNetwork
from .model.probe import TrunkTraits, probe_blank
from .model.trunk import Trunk
from .parts import Parts, RowShape, tensors_of
from .state import Spec, State

KIND = "VCL"
OPTIONAL = ("outputs", "weights")  # of a coreset's rows
Refined = dict[str, Posterior]


def serialise(spec: Spec, state: State, refined: Refined, notes: Notes) -> bytes:
    architecture = state.architecture
    sites = architecture.sites(architecture.heads)
    tensors = {f"fixed/{name}": t for name, t in architecture.trunk.fixed_tensors().items()}
    for number, rows in enumerate(state.memory):
        names = _input_names(number, architecture.input_shape)
        tensors |= dict(zip(names, tensors_of(rows.x), strict=True))
        tensors[f"coreset/{number}/y"] = rows.y
        for name in OPTIONAL:
            if (values := getattr(rows, name)) is not None:
                tensors[f"coreset/{number}/{name}"] = values
    document = {
        "settings": codecs.describe(spec, CODECS),
        "network": _how_it_runs(architecture.trunk),
        "input_shape": architecture.input_shape,
        "traits": {k: v for k, v in vars(architecture.traits).items() if k != "input_shape"},
        "pretrained": architecture.pretrained,
        "prior_latents": [site for site in state.posterior if site not in sites],
        "columns": state.columns,
        "heads": list(architecture.heads.items()),
        "coreset": [[rows.head, rows.is_learned] for rows in state.memory],
        "history": store_history(state.history, tensors),
        "posterior": store_posterior(state.posterior, "posterior", tensors),
        "refined": [
            [head, store_posterior(posterior, f"refined/{number}", tensors)]
            for number, (head, posterior) in enumerate(refined.items())
        ],
    }
    return container.serialise(KIND, document, tensors, notes)


def _how_it_runs(trunk: Trunk) -> dict[str, Any]:
    """The fields of a `StoredNetwork` that the file decides."""
    return {
        "own_head": trunk.network.own_head,
        "unreplaced": trunk.unreplaced,
        "is_double": trunk.dtype == torch.float64,
        "has_fast_path": isinstance(trunk.network, StoredNetwork) and trunk.network.has_fast_path,
    }


def restore(file: ModelFile, blank: State) -> tuple[State, Refined]:
    """The saved state and refinements. They take over `blank`, a new learner's state."""
    architecture, document = blank.architecture, file.document
    tensors = {
        name: t.to(
            architecture.device, torch.get_default_dtype() if t.is_floating_point() else None
        )
        for name, t in file.tensors.items()
    }
    fixed, own = _fixed(tensors), architecture.trunk.fixed_tensors()
    _require_same({n: t.shape for n, t in fixed.items()}, {n: t.shape for n, t in own.items()})
    for name, tensor in own.items():
        tensor.copy_(fixed[name])
    if document["input_shape"] is None:
        return blank, {}
    traits = _restore_traits(document, architecture)
    architecture = replace(architecture, traits=traits, pretrained=document["pretrained"])
    architecture = architecture.with_heads(dict(document["heads"]))
    posterior = restore_posterior(document["posterior"], "posterior", tensors)
    latents = document["prior_latents"]
    _require_same(
        {site: posterior[site].shapes[site] for site in posterior if site not in latents},
        {name: site.shape for name, site in architecture.sites(architecture.heads).items()},
    )
    memory = tuple(
        _restore_rows(number, head, is_learned, traits.input_shape, tensors)
        for number, (head, is_learned) in enumerate(document["coreset"])
    )
    refined = {
        head: restore_posterior(stored, f"refined/{number}", tensors)
        for number, (head, stored) in enumerate(document["refined"])
    }
    history = restore_history(document["history"], file.tensors)
    columns = tuple(document["columns"] or ()) or None
    return State(architecture, posterior, memory, history, columns), refined


def summary(file: ModelFile) -> dict[str, Any]:
    """What is learned and what is fixed, with their shapes. It needs none of the user's code."""
    with file.explained():
        factors = file.document["posterior"]["factors"]
        kept = (file.tensors[f"coreset/{at}/y"] for at in range(len(file.document["coreset"])))
        return {
            "heads": dict(file.document["heads"]),
            "stored_rows": sum(map(len, kept)),
            "learned": {site: list(shape) for factor in factors for site, shape in factor},
            "fixed": {name: list(tensor.shape) for name, tensor in _fixed(file.tensors).items()},
        }


def _fixed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    names = (name for name in tensors if name.startswith("fixed/"))
    return {name.removeprefix("fixed/"): tensors[name] for name in names}


def as_stored(network: Network | nn.Module, file: ModelFile) -> Network:
    """A user's network, with the parameters fixed that the file has fixed."""
    network = network if isinstance(network, Network) else Network(network)
    if isinstance(network, BuiltinNetwork):
        return network
    given = {field.name: getattr(network, field.name) for field in fields(Network)}
    return StoredNetwork(**given | file.document["network"], fixed=frozenset(_fixed(file.tensors)))


def _restore_traits(document: Mapping[str, Any], architecture: Architecture) -> TrunkTraits:
    """They were found on real rows, and the file may hold none."""
    stored, trunk = document["input_shape"], architecture.trunk
    if document["traits"] is None:
        return probe_blank(trunk, tuple(stored), architecture.device)
    shape: RowShape = tuple(stored)
    if isinstance(stored, dict):
        shape = {key: tuple(each) for key, each in stored.items()}
    elif isinstance(stored[0], list):
        shape = [tuple(each) for each in stored]
    traits = TrunkTraits(shape, **document["traits"])
    modules = [name for name in traits.training_modules if name in trunk.training_modules]
    return replace(traits, training_modules=modules)


def _input_names(task: int, shape: RowShape | None) -> list[str]:
    if isinstance(shape, dict | list):
        return [f"coreset/{task}/x/{part}" for part in range(len(shape))]
    return [f"coreset/{task}/x"]


def _restore_rows(
    task: int, head: str, is_learned: bool, shape: RowShape | None, tensors: Mapping[str, Tensor]
) -> TaskRows:
    parts = tuple(tensors[name] for name in _input_names(task, shape))
    keys = tuple(shape) if isinstance(shape, dict) else None
    x = Parts(parts, keys) if isinstance(shape, dict | list) else parts[0]
    optional = {name: tensors.get(f"coreset/{task}/{name}") for name in OPTIONAL}
    return TaskRows(head, x, tensors[f"coreset/{task}/y"], is_learned, **optional)


def _require_same(saved: Mapping[str, object], own: Mapping[str, object]) -> None:
    if differing := sorted(name for name in {*saved, *own} if saved.get(name) != own.get(name)):
        raise InputError(
            f"the network differs from the saved one at {listing(differing)}. Pass the same one, "
            "with the same `frozen` and `task_norms`."
        )
