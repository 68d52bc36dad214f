"""The one path of a network's predictions, in memory that does not grow with the draws."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import NamedTuple
from weakref import WeakKeyDictionary

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ...core.posterior import Posterior
from ...errors import InputError, require_count
from ...predictions import ClassPrediction, Prediction
from ..layers.substitute import Substitute
from ..likelihoods.classes import Categorical
from ..rows.batches import as_float
from .architecture import Architecture
from .multi_head import MultiHead

MOST_DRAWS = 10**6

Values = Mapping[str, Tensor]

_last_models: WeakKeyDictionary[Posterior, tuple[str, MultiHead]] = WeakKeyDictionary()


class Draws(NamedTuple):
    """Some drawn networks.

    Attributes:
        outputs: A head's, by draw and then by row. The next `Draws` may overwrite them.
        values: What each drew, which includes every site of the likelihood.
    """

    outputs: Tensor
    values: Sequence[Values]


Pushforward = Callable[[MultiHead, Posterior, str, Iterable[Tensor]], Iterator[Iterator[Draws]]]
"""How a posterior is pushed through the network: for a head, the draws for each chunk of rows."""


def require_draws(draws: int) -> None:
    require_count("draws", draws, least=0)
    if draws > MOST_DRAWS:
        raise InputError(
            f"draws={draws} would run the network {draws:,} times. A hundred are usually enough, "
            f"and the most is {MOST_DRAWS:,}."
        )


@torch.no_grad()
def predictive(
    architecture: Architecture,
    posterior: Posterior,
    x: Tensor,
    head: str,
    push: Pushforward,
    keep_outputs: bool = False,
) -> Prediction:
    """Average the likelihood over the draws of `push`."""
    chunks = (as_float(part.to(architecture.device)) for part in x.split(architecture.chunk_rows))
    kept: list[list[Tensor]] = []  # by chunk, then group of draws

    def keeping(groups: Iterator[Draws]) -> Iterator[Draws]:
        kept.append([])
        for group in groups:
            if keep_outputs:
                kept[-1].append(group.outputs.clone())
            yield group

    with pyro.validation_enabled(False):
        model = _model_for(architecture, posterior, head)
        by_chunk = push(model, posterior.covering(architecture.sites([head])), head, chunks)
        parts = [_average(model, head, keeping(groups)) for groups in by_chunk]
    columns = ([getattr(part, field.name) for part in parts] for field in fields(parts[0]))
    prediction = type(parts[0])(*map(torch.cat, columns))
    if keep_outputs:
        vars(prediction)["outputs"] = torch.cat([torch.cat(groups) for groups in kept], 1)
    return prediction


def _model_for(architecture: Architecture, posterior: Posterior, head: str) -> MultiHead:
    """Building it costs more than running a row, so the last one is used again.

    A user's network might remember its earlier rows, so each prediction has a new copy of that.
    """
    last_head, model = _last_models.get(posterior, (None, None))
    if model is None or last_head != head or model.architecture is not architecture:
        model = MultiHead(architecture, posterior.covering(architecture.sites([head])), [head])
        if architecture.trunk.is_builtin and not architecture.trunk.frozen_parts:
            _last_models[posterior] = head, model
    return model


def _average(model: MultiHead, head: str, groups: Iterator[Draws]) -> Prediction:
    likelihood, noise_site = model.likelihood_of(head), model.architecture.noise_site(head)
    if type(likelihood) is Categorical:
        return ClassPrediction.pooled(group.outputs.softmax(-1) for group in groups)

    def distribution(outputs: Tensor, values: Values) -> dist.Distribution:
        model.latents.forget()
        with Substitute(values), model.latents.of(""):
            return likelihood(outputs, values.get(noise_site))

    draws = (draw for group in groups for draw in zip(*group, strict=True))
    return likelihood.average(distribution(*draw) for draw in draws)
