"""The closed-form KL of a layer's weights, with gradients derived by hand to save memory traffic.

The tests check them against autograd.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from ...core.bases import IDENTITY, Bases


class NormalPrior:
    """The terms of KL(q ‖ N(loc, scale²)) that do not change during a fit."""

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc = loc.contiguous()
        self.precision = scale.pow(-2).contiguous()
        self.constant = scale.log().sum() - scale.numel() / 2
        self._rotated = IDENTITY, self.precision

    def precision_along(self, rotation: Bases) -> Tensor:
        """The precision along the directions of `rotation`, kept while that stays the same."""
        if self._rotated[0] is not rotation:
            self._rotated = rotation, rotation.squared().turn(self.precision)
        return self._rotated[1]


class Variances:
    """A layer's variances in the type `dtype`, and their part of −KL.

    That is Σ log_scale − ½ F variance − constant, where F is the prior's precision along the
    variances' directions, which `rotation` gives.
    """

    @torch.no_grad()
    def __init__(
        self, log_scale: Tensor, prior: NormalPrior, rotation: Bases, dtype: torch.dtype
    ) -> None:
        self.exact, self.precision = (2 * log_scale).exp_(), prior.precision_along(rotation)
        self.values, entropy = self.exact.to(dtype), log_scale.sum() - prior.constant
        self.minus_kl = torch.add(entropy, _dot(self.exact, self.precision), alpha=-0.5)
        self._source, self._edits = log_scale, log_scale._version  # noqa: SLF001 (torch's count)

    def still_follow(self, log_scale: Tensor) -> bool:
        is_same = log_scale.data_ptr() == self._source.data_ptr()  # it may be detached anew
        return is_same and log_scale._version == self._edits  # noqa: SLF001


class VarianceAndKL(Function):
    """The values and the −KL of `Variances`, as functions of their `log_scale`."""

    @staticmethod
    def forward(ctx: Any, log_scale: Tensor, variances: Variances) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(variances.exact, variances.precision)
        return variances.values.detach(), variances.minus_kl.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_variance: Tensor, d_minus_kl: Tensor) -> tuple[Any, ...]:
        variance, precision = ctx.saved_tensors
        total = d_variance.to(variance.dtype, copy=True).addcmul_(precision, d_minus_kl, value=-0.5)
        return torch.addcmul(d_minus_kl, total, variance, value=2, out=total), None


class MeanAndKL(Function):
    """The means in the type `dtype`, and −KL: the variances' part − ½ Σ P₀ (loc − μ₀)²."""

    @staticmethod
    def forward(
        ctx: Any, loc: Tensor, of_variances: Tensor, prior: NormalPrior, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        shift = loc - prior.loc
        pull = shift * prior.precision
        ctx.save_for_backward(pull)
        return loc.detach().to(dtype), torch.add(of_variances, _dot(shift, pull), alpha=-0.5)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mean: Tensor, d_minus_kl: Tensor) -> tuple[Any, ...]:
        [pull] = ctx.saved_tensors
        d_loc = torch.addcmul(d_mean.to(pull.dtype), pull, d_minus_kl, value=-1)
        return d_loc, d_minus_kl, None, None


def minus_kl(loc: Tensor, log_scale: Tensor, prior: NormalPrior, rotation: Bases) -> Tensor:
    """The same −KL through autograd, for a prior whose own parameters need gradients."""
    spread = (2 * log_scale).exp() * prior.precision_along(rotation)
    shift = (loc - prior.loc).square() * prior.precision
    return log_scale.sum() - prior.constant - (spread + shift).sum() / 2


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.view(-1), b.view(-1))
