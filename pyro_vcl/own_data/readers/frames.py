"""Tables that are already in memory."""

from pathlib import Path

import numpy as np
import pandas as pd

from ...errors import InputError
from .binary import text_column
from .table import Table, require_width

FRAME = Path("the DataFrame")  # what messages call it


def from_frame(frame: pd.DataFrame) -> Table:
    """Rows are numbered from 0, as `iloc` numbers them."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"Give a pandas DataFrame, not a {type(frame).__name__}.")
    if frame.empty:
        raise InputError("The DataFrame is empty. It needs columns, and at least one row.")
    require_width(FRAME, frame.shape[1])
    columns = [
        column.to_numpy()
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"
        else text_column(column.astype(object).where(column.notna(), None).tolist())
        for _, column in frame.items()
    ]
    return Table(FRAME, [str(name).strip() for name in frame], columns, np.arange(len(frame)))


def from_array(x: np.ndarray) -> Table:
    """The columns are named by their places, padded so that they sort in that order."""
    require_width(Path("X"), x.shape[1])
    names = [f"x{place:05}" for place in range(x.shape[1])]
    return Table(Path("X"), names, list(x.T), np.arange(len(x)))
