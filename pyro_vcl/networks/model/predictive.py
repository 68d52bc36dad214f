"""The one path of a network's predictions, in memory that does not grow with the draws."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ...core.posterior import Posterior
from ...errors import InputError, require_count
from ...predictions import Prediction
from ..rows.batches import as_float
from .architecture import Architecture
from .multi_head import MultiHead

MOST_DRAWS = 10**6

Draw = tuple[Tensor, dist.Distribution]
"""A head's outputs, and the targets' distribution. The next draw may overwrite them."""
Pushforward = Callable[[MultiHead, Posterior, str, Iterable[Tensor]], Iterator[Iterator[Draw]]]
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
    posterior = posterior.covering(architecture.sites([head]))
    chunks = (as_float(part.to(architecture.device)) for part in x.split(architecture.chunk_rows))
    kept: list[list[Tensor]] = []  # by chunk, then draw

    def distributions(draws: Iterator[Draw]) -> Iterator[dist.Distribution]:
        kept.append([])
        for outputs, distribution in draws:
            if keep_outputs:
                kept[-1].append(outputs.clone())
            yield distribution

    with pyro.validation_enabled(False):
        model = MultiHead(architecture, posterior, [head])
        average = model.likelihood_of(head).average
        parts = [average(distributions(draws)) for draws in push(model, posterior, head, chunks)]
    columns = ([getattr(part, field.name) for part in parts] for field in fields(parts[0]))
    prediction = type(parts[0])(*map(torch.cat, columns))
    if keep_outputs:
        vars(prediction)["outputs"] = torch.cat([torch.stack(draws) for draws in kept], 1)
    return prediction
