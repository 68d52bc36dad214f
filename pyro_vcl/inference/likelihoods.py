"""How a head's outputs explain the targets."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError, require_positive
from .predictions import ClassPrediction, Prediction, RealPrediction


class Likelihood(ABC):
    learns_noise = False
    """Whether each head has a latent `log_noise`, which its outputs' distribution then uses."""

    @abstractmethod
    def targets(self, y: Tensor) -> tuple[Tensor, int]:
        """Check and convert targets, and say how many outputs a head needs for them."""

    @abstractmethod
    def __call__(self, outputs: Tensor, log_noise: Tensor | None) -> dist.Distribution:
        """The distribution of the targets, with one batch entry for each row."""

    @abstractmethod
    def average(self, draws: Iterable[dist.Distribution]) -> Prediction:
        """Combine the distributions of many weight draws, holding only one at a time."""

    @abstractmethod
    def fisher_root(self, outputs: Tensor, log_noise: Tensor | None, temperature: float) -> Tensor:
        """For each row a vector g, with E[g gᵀ] the Fisher information of its outputs."""


class _Softmax(dist.TorchDistribution):
    """`dist.Categorical`, scored by one fused kernel."""

    arg_constraints: dict[str, object] = {}  # noqa: RUF012

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        super().__init__(logits.shape[:-1], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return -F.cross_entropy(self.logits, value, reduction="none")


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Softmax classification. Targets are class numbers, from 0."""

    def targets(self, y: Tensor) -> tuple[Tensor, int]:
        y = y if y.is_floating_point() else y.long()
        if y.ndim != 1 or (y < 0).any() or (y.is_floating_point() and (y != y.round()).any()):
            raise InputError(
                "Class labels must be one whole number from 0 for each row. "
                "For real-valued targets, use likelihood=Gaussian()."
            )
        return y.long(), max(int(y.max()) + 1, 2)

    def __call__(self, outputs: Tensor, log_noise: Tensor | None) -> dist.Distribution:
        return _Softmax(outputs)

    def average(self, draws: Iterable[dist.Distribution]) -> ClassPrediction:
        return _average_probabilities(draw.logits.softmax(-1) for draw in draws)

    def fisher_root(self, outputs: Tensor, log_noise: Tensor | None, temperature: float) -> Tensor:
        probs = (outputs / temperature).softmax(-1)
        if probs.shape[1] == 2:  # the Fisher matrix has rank one, so no draw is needed
            root = probs.prod(-1).sqrt()
            return torch.stack([root, -root], -1)
        return probs - F.one_hot(torch.multinomial(probs, 1)[:, 0], probs.shape[1])


def _average_probabilities(draws: Iterable[Tensor]) -> ClassPrediction:
    count, total, entropy = 0, torch.zeros((), device="cpu"), torch.zeros((), device="cpu")
    for probs in draws:
        count += 1
        total = total + probs
        entropy = entropy - probs * probs.clamp_min(torch.finfo(probs.dtype).tiny).log()
    probs = total / count
    information = (torch.special.entr(probs) - entropy / count).sum(-1)
    return ClassPrediction(probs, information.clamp_min(0))


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """Regression. With no `noise` deviation given, each head infers its own.

    The logarithm of an inferred deviation has the prior N(0, 1), so standardise the targets.
    """

    noise: float | None = None

    def __post_init__(self) -> None:
        if self.noise is not None:
            require_positive("noise", self.noise)

    @property
    def learns_noise(self) -> bool:  # type: ignore[override]
        return self.noise is None

    def targets(self, y: Tensor) -> tuple[Tensor, int]:
        y = y.to(torch.get_default_dtype()).reshape(len(y), -1)
        return y, y.shape[1]

    def _scale(self, outputs: Tensor, log_noise: Tensor | None) -> Tensor:
        return outputs.new_full((), self.noise or 0) if log_noise is None else log_noise.exp()

    def __call__(self, outputs: Tensor, log_noise: Tensor | None) -> dist.Distribution:
        scale = self._scale(outputs, log_noise)
        return dist.Normal(outputs, scale, validate_args=False).to_event(1)

    def average(self, draws: Iterable[dist.Distribution]) -> RealPrediction:
        count = 0
        mean = spread = noise = torch.zeros((), device="cpu")
        for draw in draws:  # Welford's update: a sum of squares would cancel for large targets
            count += 1
            step = draw.mean - mean
            mean = mean + step / count
            spread = spread + step * (draw.mean - mean)
            noise = noise + draw.variance
        return RealPrediction(mean, ((spread + noise) / count).sqrt(), (spread / count).sqrt())

    def fisher_root(self, outputs: Tensor, log_noise: Tensor | None, temperature: float) -> Tensor:
        signs = torch.randint_like(outputs, 2) * 2 - 1
        return signs / self._scale(outputs, log_noise)


class _NoisyOneHot(dist.Normal):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(F.one_hot(value, self.loc.shape[-1]).to(self.loc)).sum(-1)

    @property
    def batch_shape(self) -> torch.Size:
        return self.loc.shape[:-1]


@dataclass(frozen=True)
class OneHot(Categorical):
    """Classification as regression on one-hot targets, which `guide="exact"` solves exactly.

    Attributes:
        noise: The deviation of the targets around the outputs.
        sharpness: Probabilities are the softmax of the outputs times this.
    """

    noise: float = 0.1
    sharpness: float = 12.0

    def __post_init__(self) -> None:
        require_positive("noise", self.noise)
        require_positive("sharpness", self.sharpness)

    def __call__(self, outputs: Tensor, log_noise: Tensor | None) -> dist.Distribution:
        return _NoisyOneHot(outputs, outputs.new_full((), self.noise), validate_args=False)

    def average(self, draws: Iterable[dist.Distribution]) -> ClassPrediction:
        return _average_probabilities((draw.loc * self.sharpness).softmax(-1) for draw in draws)

    def fisher_root(self, outputs: Tensor, log_noise: Tensor | None, temperature: float) -> Tensor:
        return Gaussian(self.noise).fisher_root(outputs, None, temperature)
