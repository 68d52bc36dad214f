"""Tables that are already in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ...errors import InputError
from .columns import Column, Text, text_of
from .parquet import column_from_arrow
from .table import FRAME, Table, require_width


def from_frame(frame: pd.DataFrame, flags_as_numbers: bool = False) -> Table:
    """Rows are numbered from 0, as `iloc` numbers them."""
    if not isinstance(frame, pd.DataFrame):
        ways = {
            "to_frame": "data.to_frame() for a column, or data.to_frame().T for a row",
            "to_pandas": "data.to_pandas()",
            "toarray": "pandas.DataFrame(data.toarray())",
        }
        way = next((ways[name] for name in ways if hasattr(frame, name)), "pandas.DataFrame(data)")
        raise InputError(
            f"Give a pandas DataFrame or a path, not a {type(frame).__name__}. Try {way}."
        )
    if frame.empty:
        raise InputError("The DataFrame is empty. It needs columns, and at least one row.")
    require_width(FRAME, frame.shape[1])
    columns = [_column(column, flags_as_numbers) for _, column in frame.items()]
    return Table(FRAME, [str(name).strip() for name in frame], columns, np.arange(len(frame)))


def one_row(cells: Mapping[str, Any] | pd.Series) -> pd.DataFrame:
    """A Series keeps its name as the row's index."""
    if isinstance(cells, pd.Series) and isinstance(cells.index, pd.RangeIndex):
        raise InputError(
            "A Series is one row, by its columns' names. For a column, use to_frame()."
        )
    if any(pd.api.types.is_list_like(cell) for _, cell in cells.items()):
        raise InputError("A dict is one row. For several rows, give pandas.DataFrame(data).")
    return pd.DataFrame([cells])


def _column(column: pd.Series, flags_as_numbers: bool) -> Column:
    kind = column.dtype
    if isinstance(kind, np.dtype) and kind.kind in "iuf":
        return column.to_numpy()
    if isinstance(kind, pd.SparseDtype):
        return _column(column.sparse.to_dense(), flags_as_numbers)
    if kind.kind == "m":
        return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    if kind.kind == "f" or (kind.kind == "b" and flags_as_numbers):
        return column.to_numpy(np.float64, na_value=np.nan)
    if kind.kind in "iuM" or getattr(kind, "storage", None) == "pyarrow":
        array = pa.array(column)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        return column_from_arrow(array, keeps_text=True)
    if isinstance(kind, pd.CategoricalDtype):
        names = text_of([*kind.categories, None])
        return Text(names.codes[column.cat.codes.to_numpy()], names.cells)[:]  # drops unused ones
    return text_of(column.astype(object).where(column.notna(), None).tolist())
