"""The costly parts of a step, with gradients derived by hand to make few passes over memory.

The tests check them against autograd.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

MIN_VARIANCE = 1e-16  # the gradient of a square root is infinite at zero


VarianceGradient = Callable[[Tensor, Tensor], None]
"""From the gradient of a layer's outputs, it writes that of their variances into its second
argument."""


class NormalPrior:
    """The terms of KL(q ‖ N(loc, scale²)) that do not change during a fit."""

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc = loc.contiguous()
        self.precision = scale.pow(-2).contiguous()
        self.constant = scale.log().sum() - scale.numel() / 2
        self._rotated: tuple[Tensor | None, Tensor] = None, self.precision

    def precision_along(self, rotation: Tensor | None) -> Tensor:
        """The precision along each column of `rotation`. It is kept while that stays the same."""
        if rotation is None:
            return self.precision
        if self._rotated[0] is not rotation:
            self._rotated = rotation, rotation.T.square() @ self.precision
        return self._rotated[1]


class MomentsAndKL(Function):
    """For q = N(loc, e^(2·log_scale)): its stacked mean and variance, and its KL to a prior.

    KL = Σ ½ P (loc − μ)² + ½ F variance − log_scale + constant, for a prior mean μ and precision P.
    F is the prior's precision along the directions of the variances, so P if there is no
    `rotation`. The moments have the type `dtype`, which never affects the KL.
    """

    @staticmethod
    def forward(
        ctx: Any,
        loc: Tensor,
        log_scale: Tensor,
        prior: NormalPrior,
        rotation: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, ...]:
        moments = loc.new_empty(2, *loc.shape, dtype=dtype)
        shift = loc - prior.loc
        pull, precision = shift * prior.precision, prior.precision_along(rotation)
        quadratic = _dot(shift, pull)
        moments[0] = loc
        moments[1] = variance = torch.add(log_scale, log_scale, out=shift).exp_()  # still in cache
        quadratic += _dot(variance, precision)
        ctx.save_for_backward(variance, pull, precision)
        return moments, torch.add(prior.constant - log_scale.sum(), quadratic, alpha=0.5)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_moments: Tensor, d_kl: Tensor) -> tuple[Any, ...]:
        variance, pull, precision = ctx.saved_tensors
        d_mean, d_variance = d_moments.unbind()
        d_log_scale = None
        if ctx.needs_input_grad[1]:
            d_log_scale = torch.addcmul(d_variance, precision, d_kl, value=0.5)
            torch.addcmul(-d_kl, d_log_scale, variance, value=2, out=d_log_scale)
        return torch.addcmul(d_mean, pull, d_kl), d_log_scale, None, None, None


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.view(-1), b.view(-1))


class NoisyAffine(Function):
    """A dense layer's output, drawn from N(x·mean, x²·variance) independently for each row.

    Means and variances go through each product as a batch of two, bias included. That halves
    the calls, and two threads take one product each. An `estimate` changes the gradient of the
    weights' variances, and no other. With `skips_variances`, that gradient is meaningless.
    If the variances have a basis of their own, they meet `rotated`, the inputs in that basis.
    The products have the type of `moments`, and everything else has that of `x`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        moments: Tensor,
        estimate: VarianceGradient | None = None,
        skips_variances: bool = False,
        rotated: Tensor | None = None,
    ) -> Tensor:
        ctx.estimate, ctx.skips_variances = estimate, skips_variances
        width = x.shape[1]
        powers = moments.new_empty(2, len(x), moments.shape[1])
        powers[:, :, width:].fill_(1)
        powers[0, :, :width] = x
        noisy = powers[0] if rotated is None else rotated
        torch.mul(noisy, noisy, out=powers[1])
        mean, variance = torch.bmm(powers, moments).to(x.dtype).unbind()
        stddev = variance.clamp_min_(MIN_VARIANCE).sqrt_()
        noise = torch.randn_like(stddev)
        output = torch.addcmul(mean, stddev, noise)
        ctx.save_for_backward(x, rotated, powers, moments, noise.div_(stddev))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Any, ...]:
        x, rotated, powers, moments, slope = ctx.saved_tensors
        d_x = d_rotated = None
        d_products = moments.new_empty(2, *d_output.shape)
        d_means, d_variances = d_products.unbind()
        d_means.copy_(d_output)
        if ctx.needs_input_grad[0] or not (ctx.skips_variances or ctx.estimate):
            torch.mul(d_output, slope, out=d_variances).mul_(0.5)
        if ctx.needs_input_grad[0] and rotated is None:
            d_powers = torch.bmm(d_products, moments[:, : x.shape[1]].mT).to(x.dtype)
            d_x = d_powers[0].addcmul_(x, d_powers[1], value=2)
        elif ctx.needs_input_grad[0]:
            d_first, d_second = torch.bmm(d_products, moments.mT).unbind()
            d_x, d_rotated = d_first[:, : x.shape[1]], d_second.mul_(rotated).mul_(2)
        if ctx.skips_variances:
            d_moments = torch.mm(powers[0].T, d_means).expand_as(moments)
        else:
            if ctx.estimate:
                ctx.estimate(d_output, d_variances)
            d_moments = torch.bmm(powers.mT, d_products)
        return d_x, d_moments, None, None, d_rotated


class NormalDraw(Function):
    """A draw from N(mean, variance). It overwrites both, which must be fresh tensors."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor) -> Tensor:
        stddev, noise = variance.clamp_min_(MIN_VARIANCE).sqrt_(), torch.empty_like(variance)
        # Filled in memory's order: torch is ten times slower on a tensor with its channels last.
        noise.as_strided((noise.numel(),), (1,)).normal_()
        mean.addcmul_(stddev, noise)
        ctx.mark_dirty(mean)
        ctx.save_for_backward(noise.div_(stddev).mul_(0.5))
        return mean

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor]:
        return d_output, d_output * ctx.saved_tensors[0]
