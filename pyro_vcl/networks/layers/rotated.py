"""A Gaussian over a layer's weights that is diagonal in a basis of its own."""

from torch import Tensor

from ...core.mean_field import LogScaleNormal


class RotatedNormal(LogScaleNormal):
    """Each column is N(m, U diag(s²) Uᵀ), for its means m and scales s, and the `rotation` U."""

    def __init__(self, loc: Tensor, log_scale: Tensor, rotation: Tensor) -> None:
        super().__init__(loc, log_scale)
        self.rotation = rotation

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.loc + self.rotation @ (super().rsample(sample_shape) - self.loc)

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(self.loc + self.rotation.T @ (value - self.loc))
