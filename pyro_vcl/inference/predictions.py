"""What the learner says about new rows."""

from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from ..errors import InputError


@dataclass(frozen=True)
class ClassPrediction:
    """Class probabilities averaged over draws. Entropies are in nats, one for each row."""

    probs: Tensor
    mutual_information: Tensor
    """The part of the entropy that comes from doubt about the weights."""

    @property
    def labels(self) -> Tensor:
        return self.probs.argmax(-1)

    @property
    def entropy(self) -> Tensor:
        return torch.special.entr(self.probs).sum(-1)


@dataclass(frozen=True)
class RealPrediction:
    """Moments of the predictive distribution, with one column for each target."""

    mean: Tensor
    stddev: Tensor
    """Of a new observation: doubt about the weights, and the noise."""
    epistemic_stddev: Tensor
    """Of the function's value: doubt about the weights alone."""

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval of a Normal with these moments."""
        if not 0 < level < 1:
            raise InputError(f"An interval's level must lie between 0 and 1, but is {level}.")
        reach = NormalDist().inv_cdf((1 + level) / 2) * self.stddev
        return self.mean - reach, self.mean + reach


Prediction = ClassPrediction | RealPrediction
