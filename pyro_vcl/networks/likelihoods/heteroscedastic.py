"""Regression whose noise depends on the input."""

from dataclasses import dataclass

import pyro.distributions as dist
import torch.nn.functional as F
from torch import Tensor

from .base import Likelihood

MIN_NOISE = 1e-3  # or one row that is fitted exactly would have an unbounded density


@dataclass(frozen=True)
class Heteroscedastic(Likelihood):
    """Regression with input-dependent noise. Standardise the targets.

    A head has two outputs for each target: first the means, then the values whose softplus,
    plus 0.001, is the noise's standard deviation.
    """

    outputs_per_target = 2

    def __call__(self, outputs: Tensor, log_noise: Tensor | None = None) -> dist.Distribution:
        mean, free = outputs.chunk(2, -1)
        return dist.Normal(mean, F.softplus(free) + MIN_NOISE, validate_args=False).to_event(1)
