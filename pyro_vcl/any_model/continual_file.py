"""The file of a `Continual` learner."""

import torch

from ..core import codecs
from ..core.stored import restore_posterior, store_posterior
from ..storage import container
from ..storage.container import ModelFile
from .update import ContinualSpec, ContinualState

KIND = "Continual"


def serialise(spec: ContinualSpec, state: ContinualState) -> bytes:
    tensors = {f"params/{name}": value for name, value in state.params.items()}
    tensors |= {f"landmarks/{site}": value for site, value in state.landmarks.items()}
    document = {
        "settings": codecs.describe(spec, codecs.INFERENCE_CODECS),
        "batches": state.batches,
        "posterior": store_posterior(state.posterior, "posterior", tensors),
        "params": list(state.params),
    }
    return container.serialise(KIND, document, tensors)


def restore(file: ModelFile, device: torch.device) -> ContinualState:
    document, tensors = file.document, {name: t.to(device) for name, t in file.tensors.items()}
    posterior = restore_posterior(document["posterior"], "posterior", tensors)
    return ContinualState(
        posterior,
        {site: file.tensors[f"landmarks/{site}"] for site in posterior},
        {name: tensors[f"params/{name}"] for name in document["params"]},
        int(document["batches"]),
    )
