"""The two values that `Continual` holds: what was asked for, and what has been learned."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from ..core.guides import GuideFactory
from ..core.history import History
from ..core.posterior import Posterior
from ..core.projection import Loss
from ..core.stored import restore_history, restore_posterior, store_history, store_posterior
from ..core.tempering import require_rate
from ..errors import InputError, require_count
from ..storage.container import ModelFile
from .amortised import LocalGuide


@dataclass(frozen=True, kw_only=True)
class ContinualSpec:
    """The arguments of `Continual`, which documents them. A file stores them by these names."""

    guide: GuideFactory | str | None
    forget: float
    local: Collection[str] | None
    local_guide: LocalGuide | None
    steps: int | None
    loss: Loss | None
    optim: PyroOptim | None
    point_scale: float
    seed: int

    def __post_init__(self) -> None:
        require_count("seed", self.seed, least=0)
        require_rate(self.forget)
        object.__setattr__(self, "forget", float(self.forget))
        if self.steps is not None:
            require_count("steps", self.steps)
        if isinstance(self.local_guide, type) or not (
            self.local_guide is None or callable(self.local_guide)
        ):
            raise InputError(
                "local_guide must be a Pyro guide: a function, or a module's instance."
            )
        if self.local is not None:
            names = [self.local] if isinstance(self.local, str) else list(self.local)
            if not all(isinstance(name, str) for name in names):
                raise InputError('local must list the names of sites, as in local=["z"].')
            object.__setattr__(self, "local", names)


@dataclass(frozen=True)
class ContinualState:
    """All that is kept of the batches so far.

    Attributes:
        posterior: The posterior over the global sites.
        landmarks: Each global site's `Latent.landmark`, to notice if its support changes.
        unreached: Masks over the plates of sites with entries that no data has reached yet.
        params: The unconstrained value of each `pyro.param`.
        parameters: The modules' tensors that those belong to, in case one is frozen later.
        buffers: The values that are written into the buffers of the model's modules.
        fixed_buffers: Those that the model only reads. They are saved, for a new module's sake.
        history: Each batch's fit.
    """

    posterior: Posterior = field(default_factory=Posterior)
    landmarks: Mapping[str, Tensor] = field(default_factory=dict)
    unreached: Mapping[str, Tensor] = field(default_factory=dict)
    params: Mapping[str, Tensor] = field(default_factory=dict)
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    fixed_buffers: Mapping[str, Tensor] = field(default_factory=dict)
    history: tuple[History, ...] = ()

    @property
    def batches(self) -> int:
        return len(self.history)


def store(state: ContinualState) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The JSON and the tensors of a file."""
    named = {
        "params": state.params,
        "landmarks": state.landmarks,
        "unreached": state.unreached,
        "buffers": {**state.fixed_buffers, **state.buffers},
    }
    tensors = {f"{kind}/{name}": t for kind, each in named.items() for name, t in each.items()}
    document = {
        "posterior": store_posterior(state.posterior, "posterior", tensors),
        "params": list(state.params),
        "history": store_history(state.history, tensors),
    }
    return document, tensors


def restore(file: ModelFile, device: torch.device) -> ContinualState:
    document = file.document
    tensors = {name: tensor.to(device) for name, tensor in file.tensors.items()}
    posterior = restore_posterior(document["posterior"], "posterior", tensors)

    def named(prefix: str) -> dict[str, Tensor]:
        return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}

    return ContinualState(
        posterior,
        landmarks={site: file.tensors[f"landmarks/{site}"] for site in posterior},
        unreached=named("unreached/"),
        params={name: tensors[f"params/{name}"] for name in document["params"]},
        buffers=named("buffers/"),
        history=restore_history(document["history"], file.tensors),
    )
