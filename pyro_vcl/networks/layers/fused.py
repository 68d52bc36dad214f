"""The costly parts of a step, with gradients derived by hand to make few passes over memory.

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


class Variances:
    """A layer's variances in the type `dtype`, and their part of −KL.

    That is Σ log_scale − ½ F variance − constant, where F is the prior's precision along the
    variances' directions, the columns of `rotation`.
    """

    @torch.no_grad()
    def __init__(
        self, log_scale: Tensor, prior: NormalPrior, rotation: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.exact, self.precision = (2 * log_scale).exp_(), prior.precision_along(rotation)
        self.values, entropy = self.exact.to(dtype), log_scale.sum() - prior.constant
        self.minus_kl = torch.add(entropy, _dot(self.exact, self.precision), alpha=-0.5)
        self._source, self._edits = log_scale, log_scale._version  # noqa: SLF001 (torch's count)

    def still_follow(self, log_scale: Tensor) -> bool:
        return log_scale is self._source and log_scale._version == self._edits  # noqa: SLF001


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
        d_loc = d_mean.to(pull.dtype, copy=True).addcmul_(pull, d_minus_kl, value=-1)
        return d_loc, d_minus_kl, None, None


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.view(-1), b.view(-1))


class NoisyAffine(Function):
    """A dense layer's output, drawn from N(x·mean, x²·variance) independently for each row.

    An `estimate` changes the gradient of the weights' variances, and no other. If the variances
    have a basis of their own, they meet `rotated`, the inputs in that basis. The products have the
    type of `mean`, and the output has that of `x`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mean: Tensor,
        variance: Tensor,
        estimate: VarianceGradient | None = None,
        rotated: Tensor | None = None,
    ) -> Tensor:
        inputs = x.to(mean.dtype)
        noisy = inputs if rotated is None else rotated
        squares = noisy * noisy
        output = affine(inputs, mean).to(x.dtype)
        stddev = affine(squares, variance).to(x.dtype).clamp_min_(MIN_VARIANCE).sqrt_()
        noise = torch.randn_like(stddev)
        output.addcmul_(stddev, noise)
        ctx.estimate = estimate
        ctx.save_for_backward(inputs, rotated, squares, mean, variance, noise, stddev)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Any, ...]:
        inputs, rotated, squares, mean, variance, noise, stddev = ctx.saved_tensors
        needs_x, _, needs_variance, *_ = ctx.needs_input_grad
        d_output = F.hardshrink(d_output, LEAST_GRADIENT)
        d_means = d_output.to(mean.dtype)
        d_x = d_variance = d_rotated = None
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
        return d_x, _matrix_gradient(inputs, d_means, like=mean), d_variance, None, d_rotated


def _matrix_gradient(x: Tensor, d_output: Tensor, like: Tensor) -> Tensor:
    """Of the matrix in `affine`, whose last row may be a bias."""
    gradient, width = torch.empty_like(like, memory_format=torch.contiguous_format), x.shape[1]
    torch.mm(x.T, d_output, out=gradient[:width])
    if len(gradient) > width:
        torch.sum(d_output, 0, out=gradient[width])
    return gradient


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
