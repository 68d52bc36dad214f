"""A regression's noise, for a fit at the means, whose errors on its own rows can be near zero."""

import torch
from torch import Tensor

from ..layers.substitute import Substitute
from .projection import NetworkProjection

ONE_IN = 5
SMOOTHING = 0.1


class HeldOutNoise:
    """Hides one in five of a head's rows from the fit, and sets `log_noise` from their errors."""

    def __init__(self, projection: NetworkProjection, head: str, means: dict[str, Tensor]) -> None:
        self.model, self.head, self.means = projection.fit.model, head, means
        self.y = projection.fit.data[head][1]
        self.site = f"heads.{self.model.architecture.head_number(head)}.log_noise"
        prior = self.model.priors[self.site]
        self.information = 2 * (len(self.y) // ONE_IN)  # Fisher's, about a log-deviation
        self.precision = 1 / prior.variance + self.information
        self.pull = prior.mean / prior.variance
        self.squares = (2 * prior.mean).exp()
        log_scale, _ = projection.scales[self.site]
        log_scale.data.copy_(self.precision.log() / -2)

    @torch.no_grad()
    def targets(self, x: Tensor, rows: Tensor) -> Tensor:
        """Of the numbered `rows`. A hidden one gets its own prediction, so it teaches nothing."""
        with Substitute(self.means):
            outputs, _ = self.model.head_outputs(self.head, self.model.encode(self.head, x))
        y, is_hidden = self.y[rows], (rows % ONE_IN == ONE_IN - 1)[:, None]
        count = is_hidden.sum()  # which may be zero, but to ask would make a GPU wait
        squares = ((outputs - y).square() * is_hidden).sum(0) / count.clamp_min(1)
        self.squares += SMOOTHING * count.sign() * (squares - self.squares)
        measured = self.squares.log() / 2
        self.means[self.site].copy_((self.pull + self.information * measured) / self.precision)
        return outputs.where(is_hidden, y)
