"""Any number of labels a row."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyro.distributions as dist
from torch import Tensor

from ...predictions import LabelsPrediction
from .base import Likelihood, logistic_bound, random_signs


@dataclass(frozen=True)
class MultiLabel(Likelihood):
    """Independent yes-or-no labels. Targets are 0 or 1, with a column for each label."""

    observed_curvature = True

    def __call__(self, outputs: Tensor, log_noise: Tensor | None = None) -> dist.Distribution:
        return dist.Bernoulli(logits=outputs, validate_args=False).to_event(1)

    def average(self, draws: Iterable[dist.Distribution]) -> LabelsPrediction:
        return LabelsPrediction.average(draw.mean for draw in draws)

    def fisher_root(self, outputs: Tensor, log_noise: Tensor | None, temperature: float) -> Tensor:
        probs = (outputs / temperature).sigmoid()
        return (probs * (1 - probs)).sqrt() * random_signs(outputs)

    def curvature_root(self, outputs: Tensor, log_noise: Tensor | None, y: Tensor) -> Tensor:
        return logistic_bound(outputs).sqrt() * random_signs(outputs)
