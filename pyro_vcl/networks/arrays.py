"""Checking the arrays that a user hands to the learner."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, require_count
from .likelihoods.base import Likelihood
from .substitute import Substitute


def finite_tensor(values: Any, name: str) -> Tensor:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            is_tensor = isinstance(values, Tensor)
            tensor = (
                values.detach() if is_tensor else torch.from_numpy(np.ascontiguousarray(values))
            )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be an array of numbers. For text labels, use VCLClassifier."
        ) from error
    if tensor.is_inference():  # autograd cannot use it
        tensor = tensor.clone()
    if tensor.is_complex() or tensor.ndim == 0 or tensor.numel() == 0:
        raise InputError(f"{name} must hold at least one row of real numbers.")
    if tensor.is_floating_point():
        tensor = tensor.to(torch.get_default_dtype())
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            row = int((~tensor.isfinite()).nonzero()[0, 0])
            raise InputError(f"Row {row} of {name} is not finite. Fill in or drop such values.")
    return tensor


def checked_inputs(values: Any, row_shape: tuple[int, ...] | None) -> Tensor:
    x = finite_tensor(values, "x")
    if x.ndim < 2:
        raise InputError("x needs one row for each example. For one feature, pass x[:, None].")
    if row_shape is not None and x.shape[1:] != row_shape:
        raise InputError(f"The learner takes rows of shape {row_shape}, not {tuple(x.shape[1:])}.")
    return x if x.dtype == torch.uint8 else x.to(torch.get_default_dtype())


def checked_targets(
    values: Any,
    rows: int,
    likelihood: Likelihood,
    outputs: int | None,
    classes: int | None,
    device: torch.device,
) -> tuple[Tensor, int]:
    """The targets, and the outputs that their head needs, given those that it has."""
    y = finite_tensor(values, "y").to(device)
    if len(y) != rows:
        raise InputError(f"x has {rows:,} rows but y has {len(y):,}. Give one target a row.")
    with Substitute({}, where="likelihood"):
        y, needed = likelihood.targets(y)
    if not getattr(likelihood, "has_classes", False):
        if outputs not in (None, needed):
            raise InputError(
                f"This head has {outputs} outputs, but y needs {needed}. Use a new head."
            )
        return y, needed
    if classes is not None:
        require_count("classes", classes)
    return y, max(needed, outputs or 0, int(classes or 0))
