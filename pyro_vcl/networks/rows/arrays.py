"""Checking the arrays that a user hands to the learner."""

import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...errors import InputError, listing, require_count
from ..layers.latents import TypicalLatents
from ..likelihoods.base import Likelihood
from ..parts import Parts, RowShape, Shape, as_given, row_shape

LARGEST_DIVIDED_PIXEL = 25  # far above 1, so that noise may be added to one
MOST_UNDECLARED_CLASSES = 100_000


def column_names(x: Any) -> tuple[str, ...] | None:
    """A DataFrame's, if they tell its columns apart."""
    names = tuple(map(str, getattr(x, "columns", ())))
    return names if 0 < len(set(names)) == len(names) else None


def with_columns_ordered(x: Any, known: tuple[str, ...] | None) -> Any:
    """A DataFrame's columns that are `known`, in that order. Anything else stays as it is."""
    names = column_names(x)
    if known is None or names in (None, known):
        return x
    labels = dict(zip(map(str, x.columns), x.columns, strict=True))
    missing = [name for name in known if name not in labels]
    if not missing:
        return x[[labels[name] for name in known]]
    # Columns that were only renamed can be matched by position, unless a known one has moved.
    any_moved = any(new != old and new in known for new, old in zip(labels, known, strict=False))
    if len(labels) != len(known) or any_moved:
        raise InputError(f"x lacks the columns {listing(missing)}, which the learner was taught.")
    message = f"x has other names in the places of {listing(missing)}. They are taken by place."
    warnings.warn(message, stacklevel=4)
    return x


def _as_numbers(frame: Any) -> np.ndarray:
    """From pandas' mixed or nullable types. Text that looks like numbers is still text."""
    kinds = frame.dtypes if frame.ndim == 2 else [frame.dtype]
    if any(kind.kind not in "biuf" for kind in kinds):
        raise TypeError("A column is not numeric.")
    return frame.to_numpy(np.float64, na_value=np.nan)


def _as_tensor(values: Any, name: str) -> Tensor:
    if hasattr(values, "toarray") or getattr(values, "layout", torch.strided) != torch.strided:
        way = "to_dense" if isinstance(values, Tensor) else "toarray"
        raise InputError(
            f"{name} is sparse, and the learner takes dense rows. Pass {name}.{way}()."
        )
    if isinstance(values, Tensor):
        return values.detach()
    if isinstance(values, Dataset | DataLoader):
        raise InputError("Only observe takes a dataset or a loader. Pass one batch at a time.")
    try:
        if hasattr(values, "dtypes") and np.asarray(values[:1]).dtype == object:
            values = _as_numbers(values)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(np.ascontiguousarray(values))
    except (TypeError, ValueError) as error:
        remedy = "For text labels, use VCLClassifier."
        if name == "x":
            remedy = "For a table with text or dates, use pyro_vcl.Model, which encodes them."
        raise InputError(f"{name} must be an array of numbers. {remedy}") from error


def finite_tensor(values: Any, name: str, first_row: int = 0) -> Tensor:
    tensor = _as_tensor(values, name)
    if tensor.is_inference():  # autograd cannot use it
        tensor = tensor.clone()
    if tensor.is_complex() or tensor.ndim == 0 or tensor.numel() == 0:
        raise InputError(f"{name} must hold at least one row of real numbers.")
    if tensor.is_floating_point():
        tensor = tensor.to(torch.get_default_dtype())
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            row = first_row + int((~tensor.isfinite()).nonzero()[0, 0])
            raise InputError(f"Row {row} of {name} is not finite. Fill in or drop such values.")
    return tensor


def finite_inputs(values: Any, first_row: int = 0) -> Tensor | Parts:
    """A dict, or `Parts`, keeps its tensors apart. Their integers are ids, and never pixels."""
    if isinstance(values, Mapping):
        values = Parts(tuple(values.values()), tuple(map(str, values)))
    if not isinstance(values, Parts):
        x = finite_tensor(values, "x", first_row)
        if x.ndim < 2:
            raise InputError("x needs one row for each example. For one feature, pass x[:, None].")
        return x
    names = [f"x[{key!r}]" for key in values.keys or range(len(values.tensors))]
    tensors = list(map(partial(finite_tensor, first_row=first_row), values.tensors, names))
    if len(lengths := set(map(len, tensors))) != 1:
        raise InputError(f"The tensors in x need one number of rows, not {sorted(lengths)}.")
    kept = (t if t.is_floating_point() or t.dtype == torch.bool else t.long() for t in tensors)
    return Parts(tuple(kept), values.keys)


def with_parts(values: Any, rows: int | None = None) -> Any:
    """A tuple or a list of arrays as `Parts`, unless it is itself a sequence of `rows` rows."""
    if not isinstance(values, tuple | list) or not all(hasattr(v, "shape") for v in values):
        return values
    are_rows = len(values) == rows and len({tuple(value.shape) for value in values}) == 1
    return values if are_rows or not values else Parts(tuple(values))


def checked_inputs(
    values: Any,
    shape: RowShape | None,
    takes_ids: bool = False,
    first_row: int = 0,
    may_vary: bool = False,
    integers: str = "",
) -> Any:
    """With `may_vary`, rows may be longer or shorter than `shape`, and the network decides.

    Whole numbers of any type are what the first task's `integers` were: "pixels" or "numbers".
    """
    x = finite_inputs(with_parts(values) if isinstance(shape, list) else values, first_row)
    if isinstance(x, Parts) and isinstance(shape, dict) and set(x.keys or ()) == set(shape):
        x = Parts(tuple(map(as_given(x).get, shape)), tuple(shape))
    if shape is not None and not _is_like(row_shape(x), shape, may_vary):
        raise InputError(f"The learner takes rows of shape {shape}, not {row_shape(x)}.")
    if isinstance(x, Parts):
        return x
    if takes_ids:
        if x.is_floating_point():
            raise InputError("The network takes integer ids, and x holds floats. Pass x.long().")
        return x.long()
    if integers == "pixels" and x.dtype not in (torch.uint8, torch.bool):
        return _as_pixels(x)
    are_pixels = x.dtype == torch.uint8 and integers != "numbers"
    return x if are_pixels else x.to(torch.get_default_dtype())


def _as_pixels(x: Tensor) -> Tensor:
    """Integers become bytes. Floats must have been divided by 255 already."""
    is_float = x.is_floating_point()
    low, high = map(float, (x if is_float else x.long()).aminmax())
    if high > LARGEST_DIVIDED_PIXEL if is_float else not 0 <= low <= high <= 255:
        raise InputError(
            f"The learner was taught uint8 pixels, which it divides by 255, and x runs from "
            f"{low:g} to {high:g}. Pass integers from 0 to 255, or floats that are divided already."
        )
    return x if is_float else x.to(torch.uint8)


def _is_like(shape: Any, known: Any, may_vary: bool) -> bool:
    if type(shape) is not type(known) or len(shape) != len(known):
        return False
    if isinstance(known, dict):
        are_named_alike = shape.keys() == known.keys()
        return are_named_alike and all(_is_like(shape[k], known[k], may_vary) for k in known)
    if isinstance(known, list):
        return all(_is_like(a, b, may_vary) for a, b in zip(shape, known, strict=True))
    # A network that flattens its rows would take the same values in another order without a word.
    return shape == known or (may_vary and math.prod(shape) != math.prod(known))


def label_positions(values: Any, likelihood: Likelihood) -> Shape:
    """The shape of a row's labels, if it has one for each position."""
    if not getattr(likelihood, "takes_positions", False):
        return ()
    return tuple(likelihood.targets(finite_tensor(values, "y"))[0].shape[1:])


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
    with TypicalLatents(device):
        y, needed = likelihood.targets(y)
    if not getattr(likelihood, "has_classes", False):
        if outputs not in (None, needed):
            raise InputError(
                f"This head has {outputs} outputs, but y needs {needed}. Use a new head."
            )
        return y, needed
    if classes is not None:
        require_count("classes", classes)
    known = max(outputs or 0, int(classes or 0))
    if needed > max(known, MOST_UNDECLARED_CLASSES):
        raise InputError(
            f"y has the class label {needed - 1}, so its head would need {needed:,} outputs. "
            "Number the classes from 0 with no gaps, or use VCLClassifier, which takes any labels. "
            "If there are so many, say so with classes=."
        )
    return y, max(needed, known)
