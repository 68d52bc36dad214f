"""NumPy's archives of arrays."""

import math
from collections.abc import Iterator

import numpy as np

from ...errors import InputError, listing
from .columns import Column, text_of
from .packing import Source
from .request import Request
from .table import Table, require_batch, require_width


def read_npz(source: Source, request: Request) -> Iterator[Table]:
    """A vector is a column. An array `x` of more dimensions is the columns x0, x1, and so on."""
    path, arrays = source.name, _arrays(source, request)
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = listing(f"{key} has {len(array):,}" for key, array in arrays.items())
        raise InputError(f"The arrays in {path} differ in their rows: {lengths}. Save one batch.")
    require_width(path, sum(math.prod(array.shape[1:]) for array in arrays.values()))
    names, columns = list[str](), list[Column]()
    for key, array in arrays.items():
        flat = array.reshape(len(array), math.prod(array.shape[1:]))
        names += [key] if flat.shape[1] == 1 else [f"{key}{i}" for i in range(flat.shape[1])]
        columns += map(_column, flat.T)
    if columns:
        rows = np.arange(len(columns[0])) + 1
        yield Table(path, names, columns, rows, pixel_row=_pixel_row(arrays))


def _pixel_row(arrays: dict[str, np.ndarray]) -> int:
    """How many numbers make a row of an image, or 0 unless one array alone holds images."""
    shapes = [array.shape for array in arrays.values() if array.size > len(array)]
    if len(shapes) != 1 or len(shapes[0]) < 3:
        return 0
    [shape] = shapes
    has_colours_last = len(shape) > 3 and shape[-1] <= 4
    return shape[-2] * shape[-1] if has_colours_last else shape[-1]


def _column(values: np.ndarray) -> Column:
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] == "ns":
        values = values.astype("datetime64[us]")  # or tolist gives whole numbers
    return values if values.dtype.kind in "iuf" else text_of(values.tolist())


def _arrays(source: Source, request: Request) -> dict[str, np.ndarray]:
    with source.reporting_damage("NPZ"):
        size = source.archive_size()
        if request.is_batch:
            require_batch(source.name, size=size)
        with np.load(source.file, allow_pickle=False) as archive:
            try:
                arrays = {key: np.asarray(archive[key]) for key in archive.files}
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise InputError(
                    f"{source.name} holds Python objects, which are unsafe to load. Save numbers, "
                    "and text with .astype(str)."
                ) from None
    return {key: array for key, array in arrays.items() if array.ndim}
