"""Rows that count more or less than once. A weight of 2 is the same row twice."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ..coresets import TaskRows
from .arrays import finite_tensor
from .batches import Weights


def validate_weights(values: Any, y: Tensor) -> Tensor | None:
    if values is None:
        return None
    weights = finite_tensor(values, "weights").detach().to(y.device, torch.get_default_dtype())
    if weights.shape not in ((len(y),), (len(y), 1)):
        raise InputError(
            f"weights needs one number for each of the {len(y):,} rows, not the shape "
            f"{tuple(weights.shape)}. For a weight of each class, pass class_weights[y]."
        )
    if weights.min() < 0 or not weights.any():
        raise InputError("weights may not be negative, and some must be above zero.")
    return weights.flatten().clone()


def weights_by_head(parts: Sequence[TaskRows]) -> Weights:
    """In the order of `group_by_head`."""
    if all(part.weights is None for part in parts):
        return {}
    grouped: dict[str, list[Tensor]] = {}
    for part in (part for part in parts if len(part.y)):
        ones = part.y.new_ones(len(part.y), dtype=torch.get_default_dtype())
        grouped.setdefault(part.head, []).append(ones if part.weights is None else part.weights)
    return {head: torch.cat(weights) for head, weights in grouped.items()}


def mean_weight(weights: Weights) -> float:
    return float(torch.cat([*weights.values()]).mean()) if weights else 1.0


def weigh_roots(rows: Tensor, weights: Tensor | None) -> Tensor:
    """Each of the `rows`, scaled so that its square counts by its weight."""
    if weights is None:
        return rows
    return rows * weights.to(rows).sqrt().view(-1, *[1] * (rows.ndim - 1))
