"""scikit-learn's `X`, `y` and `sample_weight`, as the tables and labels that a `Model` takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_X_y, validate_data

from ..errors import InputError
from .encoders.labels import Labelled
from .encoders.targets import Target
from .readers.cells import Cells
from .readers.columns import text_of
from .readers.frames import from_array, from_frame
from .readers.table import Table, name_key

NUMBERS: dict[str, Any] = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


def checked_table(estimator: BaseEstimator, x: Any, reset: bool, has_text: bool = False) -> Table:
    """A DataFrame keeps its types. So does an array, for a model that `has_text` or dates."""
    if isinstance(x, pd.DataFrame) and not x.empty:
        validate_data(estimator, x, reset=reset, skip_check_array=True)
        table = from_frame(x, flags_as_numbers=True)
    elif has_text:
        cells = validate_data(estimator, x, reset=reset, dtype=object, ensure_all_finite=False)
        table = from_frame(pd.DataFrame(cells).infer_objects(), flags_as_numbers=True)
    else:
        table = from_array(validate_data(estimator, x, reset=reset, **NUMBERS))
    names = [name.strip() for name in getattr(estimator, "feature_names_in_", ())]
    if len({*map(name_key, names)} - {""}) < len(table.names):
        # Padded, so that they sort in their order.
        names = [f"x{place:05}" for place in range(len(table.names))]
    return replace(table, names=names, is_ordered=True)


def checked_labels(estimator: BaseEstimator, y: Any, rows: int, numeric: bool) -> np.ndarray:
    if y is None:
        name = type(estimator).__name__
        raise InputError(f"{name} requires y to be passed, but the target y is None.")
    if isinstance(y, pd.Series | list) and np.any(pd.isna(y)):
        raise InputError("y contains NaN or a missing label. Drop those rows.")
    return check_X_y(np.zeros((rows, 1)), y, y_numeric=numeric, estimator=estimator)[1]


def checked_weights(weights: Any, rows: int) -> np.ndarray:
    if weights is None:
        return np.ones(rows)
    if np.isscalar(weights):
        weights = np.full(rows, weights)
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise InputError(f"sample_weight has the shape {weights.shape}, for {rows} rows of X.")
    if weights.min() < 0 or not weights.any():
        raise InputError("A sample_weight cannot be negative, and they cannot all be zero.")
    return weights


def label_name(y: Any, table: Table) -> str:
    """A Series' own name, unless a column has it."""
    name, taken = getattr(y, "name", None), {"", *map(name_key, table.names)}
    name = name.strip() if isinstance(name, str) else "y"
    while name_key(name) in taken:
        name += "_"
    return name


@dataclass(frozen=True)
class GivenLabels:
    """A `Labeller` whose labels are values, and not text to be parsed.

    Attributes:
        classes: Those to have outputs for, in the outputs' order. A regression has none.
    """

    y: np.ndarray
    weights: np.ndarray
    classes: Sequence[Any] = ()

    def __call__(self, table: Table, target: Target, cells: Cells, regression: bool) -> Labelled:
        is_used = self.weights > 0
        y, weights = self.y[is_used], self.weights[is_used]
        table = table if is_used.all() else table.take(is_used)
        if regression:
            return Labelled(table, target.scaled_to(y), y, y, weights)
        target = replace(target, is_categorical=True) if not target.classes else target
        new = self.classes[len(target.classes) :]
        # With the readers' keys where they can be had, the command line can go on with the model.
        codes, keys, _ = cells.names(table, text_of(new))
        for label, code in zip(new, codes, strict=True):
            key = keys[code]
            while not key or key in target.classes:  # such as 'NA', or '1.0' beside '1'
                key += f"'{label}'"
            target = target.with_classes({key: str(label)})
        numbers = {label: number for number, label in enumerate(self.classes)}
        y = np.array([numbers[label] for label in y.tolist()])
        return Labelled(table, target, y, (y, list(target.classes)), weights)
