"""The two costly parts of a step, with gradients derived by hand to make few passes over memory.

tests/test_elbo.py checks both against autograd.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

MIN_VARIANCE = 1e-16  # the gradient of a square root is infinite at zero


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
        d_log_scale = torch.addcmul(d_variance, precision, d_kl, value=0.5)
        torch.addcmul(-d_kl, d_log_scale, moments[1], value=2, out=d_log_scale)
        return torch.addcmul(d_mean, pull, d_kl), d_log_scale, None


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.view(-1), b.view(-1))


class NoisyAffine(Function):
    """A dense layer's output, drawn from N(x·mean, x²·variance) independently for each row.

    Means and variances go through each product as a batch of two, bias included. That halves
    the calls, and two threads take one product each.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, moments: Tensor) -> Tensor:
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
        d_products = d_output.expand(2, -1, -1).clone(memory_format=torch.contiguous_format)
        d_products[1].mul_(slope).mul_(0.5)
        d_x = None
        if ctx.needs_input_grad[0]:
            d_first, d_second = torch.bmm(d_products, moments[:, : x.shape[1]].mT).unbind()
            d_x = d_first.addcmul_(x, d_second, value=2)
        return d_x, torch.bmm(powers.mT, d_products)
