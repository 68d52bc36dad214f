"""Draws of a layer's outputs, with gradients derived by hand to save memory traffic.

The tests check them against autograd.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from .affine import affine

MIN_VARIANCE = 1e-16  # the gradient of a square root is infinite at zero
LEAST_GRADIENT = 1e-10  # the square of a smaller one could be subnormal, which slows some CPUs


VarianceGradient = Callable[[Tensor], Tensor]
"""From the gradient of a layer's outputs, it estimates that of their variances."""


class NoisyAffine(Function):
    """A dense layer's output, drawn from N(x·mean, x²·variance) independently for each row.

    An `estimate` changes the gradient of the weights' variances, and no other. If the variances
    have bases of their own, they meet `rotated`, the inputs in theirs, and the noise is turned back
    from the outputs' `basis`. The products have the type of `mean`, and the output that of `x`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mean: Tensor,
        variance: Tensor,
        estimate: VarianceGradient | None = None,
        rotated: Tensor | None = None,
        basis: Tensor | None = None,
    ) -> Tensor:
        inputs = x.to(mean.dtype)
        noisy = inputs if rotated is None else rotated
        squares = noisy * noisy
        output = affine(inputs, mean).to(x.dtype)
        stddev = affine(squares, variance).to(x.dtype).clamp_min_(MIN_VARIANCE).sqrt_()
        noise = torch.randn_like(stddev)
        if basis is None:
            output.addcmul_(stddev, noise)
        else:
            output.add_((stddev * noise).to(basis.dtype) @ basis.T)
        ctx.estimate = estimate
        ctx.save_for_backward(inputs, rotated, basis, squares, mean, variance, noise, stddev)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Any, ...]:
        inputs, rotated, basis, squares, mean, variance, noise, stddev = ctx.saved_tensors
        needs_x, _, needs_variance, *_ = ctx.needs_input_grad
        d_output = F.hardshrink(d_output, LEAST_GRADIENT)
        d_means = d_output.to(mean.dtype)
        d_x = d_variance = d_rotated = None
        if basis is not None and (needs_x or needs_variance):
            d_output = (d_means @ basis).to(d_output.dtype)
        if needs_x or (needs_variance and not ctx.estimate):
            doubled = (d_output * noise).div_(stddev).to(mean.dtype)  # the variances' gradient × 2
        if needs_x:
            d_x = d_means @ mean[: inputs.shape[1]].T
            d_squares = doubled @ variance[: squares.shape[1]].T
            if rotated is None:
                d_x.addcmul_(inputs, d_squares)
            else:
                d_rotated = d_squares.mul_(rotated)
        if needs_variance:
            d_variances = ctx.estimate(d_output).to(mean.dtype) if ctx.estimate else doubled / 2
            d_variance = _matrix_gradient(squares, d_variances, like=variance)
        return d_x, _matrix_gradient(inputs, d_means, like=mean), d_variance, None, d_rotated, None


def _matrix_gradient(x: Tensor, d_output: Tensor, like: Tensor) -> Tensor:
    """Of the matrix in `affine`, whose last row may be a bias."""
    gradient, width = torch.empty_like(like, memory_format=torch.contiguous_format), x.shape[1]
    torch.mm(x.T, d_output, out=gradient[:width])
    if len(gradient) > width:
        torch.sum(d_output, 0, out=gradient[width])
    return gradient
