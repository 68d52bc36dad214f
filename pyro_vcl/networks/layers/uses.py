"""The curvature of a layer whose weights serve several positions of a row."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from .affine import Layer
from .draws import VarianceGradient

MOST_USES = 512  # in one batch; rotating every patch of an image would cost several steps' work


def curvature_rows(
    layer: Layer, x: Tensor, curvature: Tensor
) -> Iterator[tuple[Tensor, Tensor, slice]]:
    """As `layer.as_rows`, but many positions are thinned to a sample with the same expected sums.

    A position's chance is in proportion to its curvature, so the few that matter are not missed.
    """
    by_use, chosen = layer.output_rows(curvature), None
    if len(by_use) > max(MOST_USES, len(x)):
        sizes = by_use.sum(1).clamp_min_(torch.finfo(by_use.dtype).tiny)
        ends = sizes.cumsum(0)
        spacing = ends[-1] / MOST_USES
        points = torch.arange(MOST_USES, device=x.device) + torch.rand((), device=x.device)
        chosen = torch.searchsorted(ends, points * spacing).clamp_max_(len(ends) - 1)
        by_use = by_use[chosen] / sizes[chosen, None] * spacing
    for inputs, columns in layer.input_rows(x, chosen):
        yield inputs, by_use[:, columns], columns


class CurvatureByUse(Function):
    """Passes on the `output` of drawn weights, and gives their variances a gradient.

    That is the gradient they would have if each use were a row under local reparameterization.
    """

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        variance: Tensor,
        layer: Layer,
        x: Tensor,
        rotation: Tensor | None,
        estimate: VarianceGradient,
    ) -> Tensor:
        ctx.layer, ctx.estimate = layer, estimate
        ctx.save_for_backward(x, rotation)
        ctx.mark_dirty(output)  # so that an in-place ReLU may follow, with no copy
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Any, ...]:
        x, rotation = ctx.saved_tensors
        d_variance = x.new_empty(ctx.layer.shape)
        for inputs, gradient, columns in curvature_rows(ctx.layer, x, ctx.estimate(d_output)):
            inputs = inputs if rotation is None else inputs @ rotation
            d_variance[:, columns] = inputs.square().T @ gradient
        return d_output, d_variance, None, None, None, None
