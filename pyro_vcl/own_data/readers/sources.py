"""Choosing the reader for a path."""

import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from ...errors import InputError
from .delimited import read_delimited
from .images import ImageShape, is_image_file, read_images
from .json_lines import read_json_lines
from .npz import read_npz
from .packing import ZIP, Source
from .parquet import SUFFIXES, parquet_parts, read_parquet
from .request import Request
from .table import Table, require_unpacked
from .xlsx import read_xlsx

Reader = Callable[[Source, Request], Iterator[Table]]
READERS: dict[str, Reader] = {
    **dict.fromkeys(SUFFIXES, read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), read_xlsx),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    ".npz": read_npz,
}
STDIN = Path("-")


def shown(path: Path) -> Path:
    """What messages call `path`."""
    return Path("standard input") if path == STDIN else path


def holds_images(path: Path) -> bool:
    return path.is_dir() and not parquet_parts(path)


def read_chunks(path: Path, request: Request, images: ImageShape | None) -> Iterator[Table]:
    """The rows of a file, a pipe, or a folder of images or of Parquet parts."""
    if path != STDIN and not path.exists():
        raise InputError(f"There is no file or folder at {path}. Check the path.")
    if images and not (path.is_dir() or is_image_file(path)):
        raise InputError(
            f"This model learned from a folder of images, and {shown(path)} is not one."
        )
    if not images and holds_images(path):
        raise InputError(f"This model learned from a table, and {path} is not one.")
    is_empty = True
    with _on_disk(path) as source:
        chunks = read_images(path, images) if images else _choose_reader(source)(source, request)
        for chunk in filter(len, chunks):
            is_empty = False
            yield chunk
    if is_empty and images:
        raise InputError(f"{path} holds no readable images. Give tables one file at a time.")
    if is_empty:
        raise InputError(
            f"{source.name} is empty. It needs a header, and at least one row below it."
        )


@contextmanager
def _on_disk(path: Path) -> Iterator[Source]:
    """A pipe is copied to a private folder, since readers go over a file's start several times."""
    if path != STDIN and (path.is_file() or path.is_dir()):
        yield Source(path, path)
        return
    is_pipe = (sys.stdin and not sys.stdin.isatty()) if path == STDIN else path.is_fifo()
    if not is_pipe:
        raise InputError(f"{shown(path)} is a terminal or a device. Give a file, or pipe one in.")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "data")
        stream = nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")
        with stream as pipe, copy.open("wb") as file:
            while block := pipe.read(2**20):
                require_unpacked(shown(path), file.tell())
                file.write(block)
        yield Source(copy, shown(path))


def _choose_reader(source: Source) -> Reader:
    """By the name's ending, or else by the first bytes."""
    if source.file.is_dir():
        return read_parquet
    if reader := READERS.get(source.file.suffix.lower()):
        return reader
    if source.first_bytes(5) == b"PAR1\x15":
        return read_parquet
    if source.first_bytes(3) == ZIP:
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(source.file) as archive:
            if "xl/workbook.xml" in archive.namelist():
                return read_xlsx
            if all(name.endswith(".npy") for name in archive.namelist()):
                return read_npz
    with source.open() as stream:
        start = b"".join(stream.read(64).split()).removeprefix(b"\xef\xbb\xbf")
    return read_json_lines if start.startswith((b'{"', b'[{"')) else read_delimited
