"""Writing files so that a crash, a full disk or a second writer loses nothing."""

import os
import platform
import re
import stat
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from .errors import InputError, VCLError

HOST = f"{zlib.crc32(platform.node().encode()):08x}"


def copy_access(source: Path, target: Path, extra_mode: int = 0) -> None:
    """Give `target` the owner, group and permissions of `source`, as far as this user may."""
    if not source.exists() or not target.exists() or target.is_symlink():
        return
    status = source.stat()
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(target, owner, group, follow_symlinks=False)
    with suppress(PermissionError):
        target.chmod(stat.S_IMODE(status.st_mode) | extra_mode)


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only if the block succeeds.

    It gets the permissions of `like`, or else those that `path` had.
    """
    path = path.resolve()  # write through a symbolic link, not over it
    _remove_abandoned(path.parent)
    scratch = path.with_name(f".{path.name}.{HOST}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    like = like or path
    try:
        if like.exists():
            scratch.touch(0o600)  # so that nobody else can open it meanwhile
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        copy_access(like, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """The scratch files of this machine's writers that were killed."""
    for scratch in folder.glob(f".*.{HOST}-*-*.partial"):
        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(scratch.name.split("-")[-2])):
                scratch.unlink()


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
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent} for {path.name}. Create it first.")
    path = path.resolve()
    lock = path.with_name(f".{path.name}.lock")
    with ExitStack() as stack:
        try:
            _acquire(lock, stack)
        except (Timeout, BlockingIOError):
            raise VCLError(f"Another process is writing {path}. Try again when it ends.") from None
        # Whoever may write the file may take its lock. A new file exists only afterwards.
        stack.callback(copy_access, path, lock, stat.S_IRUSR | stat.S_IWUSR)
        copy_access(path, lock, stat.S_IRUSR | stat.S_IWUSR)
        own = re.compile(rf"\.{re.escape(path.name)}(\.displaced)?\.[\da-f-]+\.partial")
        for scratch in path.parent.iterdir():  # of a writer that was killed, on any machine
            if own.fullmatch(scratch.name):
                scratch.unlink(missing_ok=True)
        yield


def _acquire(lock: Path, stack: ExitStack) -> None:
    try:
        stack.enter_context(FileLock(lock).acquire(timeout=0))
    except PermissionError:
        if sys.platform == "win32" or not lock.exists():
            raise
        import fcntl

        # Another user made it before the model was shared. Locking needs only to read it.
        try:
            fcntl.flock(stack.enter_context(lock.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except PermissionError:
            raise VCLError(
                f"The lock {lock} belongs to another user. Ask them to share it, or delete it "
                "while nobody is writing."
            ) from None


def user_path(text: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown user)
