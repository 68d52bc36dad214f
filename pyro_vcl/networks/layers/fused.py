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


class MomentsAndKL(Function):
    """For q = N(loc, e^(2·log_scale)): its stacked mean and variance, and its KL to a prior.

    KL = Σ ½ P ((loc − μ)² + variance) − log_scale + constant, for a prior mean μ and precision P.
    """

    @staticmethod
    def forward(ctx: Any, loc: Tensor, log_scale: Tensor, prior: NormalPrior) -> tuple[Tensor, ...]:
        moments = loc.new_empty(2, *loc.shape)
        mean, variance = moments.unbind()
        shift = torch.sub(loc, prior.loc, out=mean)  # borrows the mean's place, to stay in cache
        pull = shift * prior.precision
        quadratic = _dot(shift, pull)
        mean.copy_(loc)
        torch.add(log_scale, log_scale, out=variance).exp_()
        quadratic += _dot(variance, prior.precision)
        ctx.save_for_backward(moments, pull, prior.precision)
        return moments, torch.add(prior.constant - log_scale.sum(), quadratic, alpha=0.5)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_moments: Tensor, d_kl: Tensor) -> tuple[Any, ...]:
        moments, pull, precision = ctx.saved_tensors
        d_mean, d_variance = d_moments.unbind()
        d_log_scale = None
        if ctx.needs_input_grad[1]:
            d_log_scale = torch.addcmul(d_variance, precision, d_kl, value=0.5)
            torch.addcmul(-d_kl, d_log_scale, moments[1], value=2, out=d_log_scale)
        return torch.addcmul(d_mean, pull, d_kl), d_log_scale, None


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.view(-1), b.view(-1))


class NoisyAffine(Function):
    """A dense layer's output, drawn from N(x·mean, x²·variance) independently for each row.

    Means and variances go through each product as a batch of two, bias included. That halves
    the calls, and two threads take one product each. An `estimate` changes the gradient of the
    weights' variances, and no other. With `skips_variances`, that gradient is meaningless.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        moments: Tensor,
        estimate: VarianceGradient | None = None,
        skips_variances: bool = False,
    ) -> Tensor:
        ctx.estimate, ctx.skips_variances = estimate, skips_variances
        width = x.shape[1]
        powers = x.new_empty(2, len(x), moments.shape[1])
        powers[:, :, width:].fill_(1)
        first, second = powers[:, :, :width].unbind()
        first.copy_(x)
        torch.mul(x, x, out=second)
        mean, variance = torch.bmm(powers, moments).unbind()
        stddev = variance.clamp_min_(MIN_VARIANCE).sqrt_()
        noise = torch.randn_like(stddev)
        output = torch.addcmul(mean, stddev, noise)
        ctx.save_for_backward(x, powers, moments, noise.div_(stddev))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Any, ...]:
        x, powers, moments, slope = ctx.saved_tensors
        d_x, d_products = None, d_output.new_empty(2, *d_output.shape)
        d_means, d_variances = d_products.unbind()
        if ctx.needs_input_grad[0] or not ctx.skips_variances:
            d_means.copy_(d_output)
        if ctx.needs_input_grad[0] or not (ctx.skips_variances or ctx.estimate):
            torch.mul(d_output, slope, out=d_variances).mul_(0.5)
        if ctx.needs_input_grad[0]:
            d_first, d_second = torch.bmm(d_products, moments[:, : x.shape[1]].mT).unbind()
            d_x = d_first.addcmul_(x, d_second, value=2)
        if ctx.skips_variances:
            return d_x, torch.mm(powers[0].T, d_output).expand_as(moments), None, None
        if ctx.estimate:
            ctx.estimate(d_output, d_variances)
        return d_x, torch.bmm(powers.mT, d_products), None, None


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
