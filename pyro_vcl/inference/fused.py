"""The two costly parts of a step, with gradients derived by hand to make few passes over memory.

tests/test_elbo.py checks both against autograd.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from .layers import affine

MIN_VARIANCE = 1e-16  # the gradient of a square root is infinite at zero


class NormalPrior:
    """The terms of KL(q ‖ N(loc, scale²)) that do not change during a fit."""

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc = loc.contiguous()
        self.precision = scale.pow(-2).contiguous()
        self.constant = scale.log().sum() - scale.numel() / 2


class VarianceAndKL(Function):
    """For q = N(loc, e^(2·log_scale)): `loc`, the variance, and the KL from q to a Normal prior.

    KL = Σ ½ P ((loc − μ)² + variance) − log_scale + constant, for a prior mean μ and precision
    P. `loc` passes through so that its two gradients are added here, in one pass.
    """

    @staticmethod
    def forward(ctx: Any, loc: Tensor, log_scale: Tensor, prior: NormalPrior) -> tuple[Tensor, ...]:
        shift = loc - prior.loc
        pull = shift * prior.precision
        quadratic = _dot(shift, pull)
        variance = torch.add(log_scale, log_scale, out=shift).exp_()
        quadratic += _dot(variance, prior.precision)
        ctx.save_for_backward(variance, pull, prior.precision)
        return loc.view_as(loc), variance, quadratic / 2 - log_scale.sum() + prior.constant

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loc: Tensor, d_variance: Tensor, d_kl: Tensor) -> tuple[Any, ...]:
        variance, pull, precision = ctx.saved_tensors
        d_log_scale = torch.addcmul(d_variance, precision, d_kl, value=0.5)
        torch.addcmul(-d_kl, d_log_scale, variance, value=2, out=d_log_scale)
        return torch.addcmul(d_loc, pull, d_kl), d_log_scale, None


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.reshape(-1), b.reshape(-1))


class NoisyAffine(Function):
    """A dense layer's output, drawn from N(x·loc, x²·variance) independently for each row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loc: Tensor, variance: Tensor) -> Tensor:
        squares = x * x
        stddev = affine(squares, variance).clamp_min_(MIN_VARIANCE).sqrt_()
        noise = torch.randn_like(stddev)
        output = affine(x, loc).addcmul_(stddev, noise)
        ctx.save_for_backward(x, squares, loc, variance, noise.div_(stddev))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Any, ...]:
        x, squares, loc, variance, slope = ctx.saved_tensors
        d_spread = torch.addcmul(slope.new_zeros(()), d_output, slope, value=0.5)
        d_x = None
        if ctx.needs_input_grad[0]:
            inputs = x.shape[1]
            d_x = (d_output @ loc[:inputs].T).addcmul_(x, d_spread @ variance[:inputs].T, value=2)
        return d_x, _matrix_gradient(x, d_output, loc), _matrix_gradient(squares, d_spread, loc)


def _matrix_gradient(x: Tensor, d_output: Tensor, like: Tensor) -> Tensor:
    """The gradient of `affine(x, matrix)` in its matrix, written straight into place."""
    gradient, inputs = like.new_empty(like.shape), x.shape[1]
    torch.mm(x.T, d_output, out=gradient[:inputs])
    if len(gradient) > inputs:
        torch.sum(d_output, 0, out=gradient[inputs])
    return gradient
