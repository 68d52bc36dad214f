"""Choosing the reader for a path."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import InputError
from .binary import read_npz, read_parquet, read_xlsx
from .delimited import read_delimited
from .images import ImageShape, read_images
from .table import Table

READERS = {
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".xlsx": read_xlsx,
    ".xlsm": read_xlsx,
    ".npz": read_npz,
}


def read_chunks(path: Path, expected: Sequence[str], images: ImageShape | None) -> Iterator[Table]:
    """The rows of a file or an image folder. `expected` names help to find the header."""
    if not path.exists():
        raise InputError(f"There is no file or folder at {path}. Check the path.")
    if path.is_dir() != (images is not None):
        kind = "a folder of images" if images else "a table"
        raise InputError(f"This model learned from {kind}, and {path} is not one.")
    if images:
        chunks = read_images(path, images)
    elif path.is_file():
        chunks = READERS.get(path.suffix.lower(), read_delimited)(path, expected)
    else:
        raise InputError(f"{path} is a pipe or a device. Save the data in a file first.")
    is_empty = True
    for chunk in filter(len, chunks):
        is_empty = False
        yield chunk
    if is_empty:
        if images:
            raise InputError(f"{path} holds no readable images. Give tables one file at a time.")
        raise InputError(f"{path} is empty. It needs a header, and at least one row below it.")
