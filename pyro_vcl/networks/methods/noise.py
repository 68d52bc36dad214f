"""A regression's noise, where a fit's errors on its own rows can be near zero."""

import torch
from torch import Tensor

from ...core.factors import Diagonal, Factor
from ..layers.substitute import Substitute
from .projection import NetworkProjection

ONE_IN = 5
SMOOTHING = 0.1
RECENCY = 3  # row n's evidence counts in proportion to this power of n


def carried_noise(
    prior: Factor, before: Tensor, after: Tensor, rows: float, earlier: float
) -> Diagonal:
    """The posterior of `log_noise`, from a small batch's errors before and after it was learned.

    The fit leaves the share s of the errors, which is the noise's share of the predictive variance.
    So the batch's evidence has the slope Σ (after² / σ² − s) in log σ, and the information 2 Σ s²
    (MacKay, 1992). A batch that is fitted exactly therefore says nothing.

    A young network's errors are mostly its own, so the evidence of the `earlier` rows fades.
    """
    [site] = prior.shapes
    loc, scale = prior.marginal(site)
    left = ((before * after).sum(0) / before.square().sum(0)).nan_to_num(1).clamp(0, 1)
    kept = (earlier / (earlier + rows)) ** RECENCY
    precision = 1 + kept * (scale**-2 - 1) + 2 * rows * left.square()
    slope = after.square().sum(0) * (-2 * loc).exp() - rows * left
    return Diagonal(
        site, loc + (2 * slope / precision).clamp_min(-0.5).log1p() / 2, precision.rsqrt()
    )


class HeldOutNoise:
    """Hides one in five of a head's rows from the fit, and sets `log_noise` from their errors."""

    def __init__(self, projection: NetworkProjection, head: str, means: dict[str, Tensor]) -> None:
        self.model, self.head, self.means = projection.fit.model, head, means
        self.y = projection.fit.data[head][1]
        self.site = f"heads.{self.model.architecture.head_number(head)}.log_noise"
        prior = self.model.priors[self.site]
        self.information = 2 * (projection.evidence // ONE_IN)  # Fisher's, about a log-deviation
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
