"""Writing files so that a crash, a full disk or a second writer loses nothing, and none leaks."""

import os
import platform
import re
import stat
import sys
import uuid
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from .errors import InputError, VCLError

HOST = f"{zlib.crc32(platform.node().encode()):08x}"
NO_GROUP = -1

Barriers = frozenset[tuple[str, int]]
"""What keeps other users from some data. Each is a closed folder around it, or "" for the data's
own permissions, with the group that may pass."""


def barriers_of(paths: Iterable[Path], with_folders: bool = True) -> Barriers:
    """Of these files or folders, all that is in them, and the folders around. `-` is stdin."""
    found: set[tuple[str, int]] = set()

    def note(status: os.stat_result, folder: str = "") -> None:
        is_folder = stat.S_ISDIR(status.st_mode)
        group, others = (stat.S_IXGRP, stat.S_IXOTH) if is_folder else (stat.S_IRGRP, stat.S_IROTH)
        is_open = status.st_mode & group and status.st_mode & others
        if not is_open and (is_folder or stat.S_ISREG(status.st_mode)):  # a pipe's say nothing
            found.add((folder, status.st_gid if status.st_mode & group else NO_GROUP))

    folders: set[Path] = set()
    for path in paths:
        with suppress(OSError, AttributeError):  # reading it gives the message
            if path == Path("-"):
                note(os.fstat(sys.stdin.fileno()))
                continue
            note(path.stat())
            folders.update(path.resolve().parents if with_folders else ())
            for inner in path.rglob("[!.]*"):
                with suppress(OSError):
                    note(inner.stat())
    for folder in folders:
        with suppress(OSError):
            note(folder.stat(), str(folder))
    return frozenset(found)


def make_private(file: Path | int, barriers: Barriers) -> None:
    """Close a path or a descriptor to those whom the `barriers` keep out."""
    if barriers:
        _set_mode(file, stat.S_IMODE(os.stat(file).st_mode), barriers)  # noqa: PTH116


def make_output_private(data: Path) -> None:
    """If the shell has just made a file for standard output, make it as private as `data`."""
    with suppress(OSError):  # there may be no descriptor
        status = os.fstat(sys.stdout.fileno())
        if stat.S_ISREG(status.st_mode) and not status.st_size:
            make_private(sys.stdout.fileno(), barriers_of([data], with_folders=False))


def _set_mode(file: Path | int, mode: int, barriers: Barriers) -> None:
    around = set(map(str, file.resolve().parents)) if isinstance(file, Path) else set()
    if groups := {group for folder, group in barriers if folder not in around}:
        is_in_group = groups == {os.stat(file).st_gid}  # noqa: PTH116
        mode &= ~(stat.S_IRWXO if is_in_group else stat.S_IRWXO | stat.S_IRWXG)
    with suppress(OSError):  # it may be another's, or on a file system without permissions
        os.chmod(file, mode)  # noqa: PTH101


def copy_access(
    source: Path, target: Path, extra_mode: int = 0, barriers: Barriers = frozenset()
) -> None:
    """Give `target` the owner, group and permissions of `source`, as far as this user may."""
    if not source.exists() or not target.exists() or target.is_symlink():
        return
    status = source.stat()
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(target, owner, group, follow_symlinks=False)
    _set_mode(target, stat.S_IMODE(status.st_mode) | extra_mode, barriers)


@contextmanager
def replacing(
    path: Path, like: Path | None = None, barriers: Barriers = frozenset()
) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only if the block succeeds.

    It gets the permissions of `like`, or else those that `path` had, within the `barriers`.
    """
    path = path.resolve()  # write through a symbolic link, not over it
    _remove_abandoned(path.parent)
    scratch = path.with_name(f".{path.name}.{HOST}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    like = like or path
    try:
        scratch.touch()  # which shows the permissions of a new file here
        usual = stat.S_IMODE(scratch.stat().st_mode)
        scratch.unlink()
        scratch.touch(0o600)  # so that nobody else can open it meanwhile
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if like.exists():
            copy_access(like, scratch, barriers=barriers)
        else:
            _set_mode(scratch, usual, barriers)
        is_narrower = path.exists() and path.stat().st_mode & ~scratch.stat().st_mode & 0o044
        scratch.replace(path)
        if is_narrower and barriers:
            warnings.warn(
                f"{path} is now as private as the data that it was made from. To share it again, "
                "change its permissions.",
                stacklevel=1,
            )
    finally:
        scratch.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """The scratch files of this machine's writers that were killed."""
    for scratch in folder.glob(f".*.{HOST}-*-*.partial"):
        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(scratch.name.split("-")[-2])):
                scratch.unlink()


def write_atomically(path: Path, content: bytes | str, barriers: Barriers = frozenset()) -> None:
    try:
        with replacing(path, barriers=barriers) as scratch:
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
