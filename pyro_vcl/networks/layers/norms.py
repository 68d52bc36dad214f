"""Normalisation layers that belong to a task."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
NORMS = (*BATCH_NORMS, nn.GroupNorm, nn.LayerNorm)
LEAST_MOMENTUM = 0.1


@dataclass
class Statistics:
    """One head's means and variances at one batch norm, as the two rows of `values`.

    The head's first fit measures them. Later fits, and refinement, use them as they are.
    """

    values: Tensor
    is_measured: bool
    batches: int = 0

    @classmethod
    def of(cls, known: Tensor | None, norm: "TaskNorm") -> Self:
        if known is not None:
            return cls(known, False)
        ones = torch.ones_like(norm.initial[0])
        return cls(torch.stack([0 * ones, ones]), True)


class TaskNorm(nn.Module):
    """Before the trunk runs, the model gives this one head's `offsets` and `statistics`.

    `offsets` are a sample site. Its two rows are added to the replaced layer's scale and shift.
    """

    initial: Tensor
    offsets: Tensor
    statistics: Statistics | None
    is_batch: bool

    def __init__(self, source: Any, path: str = "") -> None:
        super().__init__()
        self.path = path  # its name in the user's module
        self.eps, self.has_statistics = source.eps, isinstance(source, BATCH_NORMS)
        self.groups = getattr(source, "num_groups", 0)
        channels = getattr(source, "num_channels", getattr(source, "num_features", 0))
        self.shape = getattr(source, "normalized_shape", (channels,))
        ones = torch.ones(math.prod(self.shape), device="cpu")
        rows = ((source.weight, ones), (source.bias, 0 * ones))
        initial = [plain if own is None else own.detach().flatten().cpu() for own, plain in rows]
        self.register_buffer("initial", torch.stack(initial))

    def use(self, offsets: Tensor, statistics: Statistics | None, is_batch: bool = True) -> None:
        """One row alone is no batch to measure, even if it was doubled to suit the network."""
        vars(self).update(offsets=offsets, statistics=statistics, is_batch=is_batch)

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = (self.initial + self.offsets).view(2, *self.shape)
        if self.groups:
            return F.group_norm(x, self.groups, scale, shift, self.eps)
        own = self.statistics
        if own is None:
            return F.layer_norm(x, self.shape, scale, shift, self.eps)
        measures = self.training and own.is_measured and self.is_batch
        if measures:
            own.batches += 1
        momentum = max(1 / max(own.batches, 1), LEAST_MOMENTUM)
        mean, variance = own.values
        return F.batch_norm(x, mean, variance, scale, shift, measures, momentum, self.eps)
