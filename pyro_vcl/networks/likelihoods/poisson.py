"""Regression on counts."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyro.distributions as dist
from torch import Tensor

from ...predictions import CountPrediction
from .base import Likelihood

MAX_LOG_RATE = 40.0  # the rate's square must fit single precision


@dataclass(frozen=True)
class Poisson(Likelihood):
    """Regression on one or more counts. Each output is the logarithm of a rate."""

    def __call__(self, outputs: Tensor, log_noise: Tensor | None = None) -> dist.Distribution:
        # Clamped in value only, so that an output beyond the limit is still pulled back.
        excess = (outputs - outputs.clamp(-MAX_LOG_RATE, MAX_LOG_RATE)).detach()
        return dist.Poisson((outputs - excess).exp(), validate_args=False).to_event(1)

    def average(self, draws: Iterable[dist.Distribution]) -> CountPrediction:
        return CountPrediction.average((draw.mean, draw.variance) for draw in draws)
