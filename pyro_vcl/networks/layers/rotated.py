"""A Gaussian over a layer's weights that is diagonal in bases of its own."""

from torch import Tensor

from ...core.bases import Bases
from ...core.mean_field import LogScaleNormal


class RotatedNormal(LogScaleNormal):
    """Its draws are m + U (s ∘ ε) Vᵀ, for means m and scales s, and the `rotation` U and V."""

    def __init__(self, loc: Tensor, log_scale: Tensor, rotation: Bases) -> None:
        super().__init__(loc, log_scale)
        self.rotation = rotation

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.loc + self.rotation.turn_back(super().rsample(sample_shape) - self.loc)

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(self.loc + self.rotation.turn(value - self.loc))
