"""Writing files so that a crash, a full disk or a second writer loses nothing."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import VCLError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only if the block succeeds."""
    path = path.resolve()  # write through a symbolic link, not over it
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    try:
        with replacing(path) as scratch:
            scratch.write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise VCLError(
            f"Cannot write {path}: {error.strerror or error}. Nothing was changed there; "
            "check the folder, its permissions and its free space."
        ) from error


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only writer of `path`. The system releases the lock if the process dies."""
    path = path.resolve()
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise VCLError(f"Another process is writing {path}. Try again when it ends.") from None
    try:
        for left in path.parent.iterdir():  # scratch files of a writer that was killed
            if left.name.startswith(f".{path.name}.") and left.suffix == ".partial":
                left.unlink()
        yield
    finally:
        lock.release()
