"""Tables that are already in memory."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from ...errors import InputError
from .columns import Column, Text, text_of
from .parquet import from_arrow
from .table import Table, require_width

FRAME = Path("the DataFrame")  # what messages call it


def from_frame(frame: pd.DataFrame) -> Table:
    """Rows are numbered from 0, as `iloc` numbers them."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"Give a pandas DataFrame, not a {type(frame).__name__}.")
    if frame.empty:
        raise InputError("The DataFrame is empty. It needs columns, and at least one row.")
    require_width(FRAME, frame.shape[1])
    columns = [_column(column) for _, column in frame.items()]
    return Table(FRAME, [str(name).strip() for name in frame], columns, np.arange(len(frame)))


def _column(column: pd.Series) -> Column:
    kind = column.dtype
    if isinstance(kind, np.dtype) and kind.kind in "iuf":
        return column.to_numpy()
    if kind.kind == "f":
        return column.to_numpy(np.float64, na_value=np.nan)
    if kind.kind in "iuM" or getattr(kind, "storage", None) == "pyarrow":
        array = pa.array(column)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        return from_arrow(array, keeps_text=True)
    if isinstance(kind, pd.CategoricalDtype):
        names = text_of([*kind.categories, None])
        return Text(names.codes[column.cat.codes.to_numpy()], names.cells)[:]
    return text_of(column.astype(object).where(column.notna(), None).tolist())


def from_array(x: np.ndarray) -> Table:
    """The columns are named by their places, padded so that they sort in that order."""
    require_width(Path("X"), x.shape[1])
    names = [f"x{place:05}" for place in range(x.shape[1])]
    return Table(Path("X"), names, list(x.T), np.arange(len(x)))
