"""Regression with the same noise for every row."""

from dataclasses import dataclass

import pyro.distributions as dist
from torch import Tensor

from ...errors import require_positive
from .base import Likelihood, random_signs


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """Regression on one or more real targets.

    Args:
        noise: The standard deviation of the targets around the outputs. By default each head
            infers its own. Its logarithm then has the prior N(0, 1), so standardise the targets.

    Example:
        >>> x = torch.randn(200, 1)
        >>> learner = vcl.VCL(vcl.mlp(1), likelihood=vcl.Gaussian(noise=0.1)).observe(x, x)
        >>> low, high = learner.predict(x[:3]).interval(0.9)
        >>> bool((low < high).all())
        True
    """

    noise: float | None = None

    def __post_init__(self) -> None:
        if self.noise is not None:
            require_positive("noise", self.noise)

    @property
    def learns_noise(self) -> bool:  # type: ignore[override]
        return self.noise is None

    def _scale(self, outputs: Tensor, log_noise: Tensor | None) -> Tensor:
        return outputs.new_full((), self.noise or 0) if log_noise is None else log_noise.exp()

    def __call__(self, outputs: Tensor, log_noise: Tensor | None = None) -> dist.Distribution:
        scale = self._scale(outputs, log_noise)
        return dist.Normal(outputs, scale, validate_args=False).to_event(1)

    def fisher_root(self, outputs: Tensor, log_noise: Tensor | None, temperature: float) -> Tensor:
        return random_signs(outputs) / self._scale(outputs, log_noise)
