"""Replacing a model file: atomically, and with the previous version kept."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import InputError, VCLError
from ..files import Barriers, copy_access, locked, replacing
from ..storage.container import DamagedModelError
from .journal import identity
from .model import TableModel


def previous_version(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f"{path.name}.previous")


@contextmanager
def only_writer(path: Path) -> Iterator[None]:
    with locked(path):
        _finish_replacing(path)
        copy_access(path, previous_version(path))  # also if the change is then refused
        yield


def _displaced(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f"{path.name}.displaced")


def _finish_replacing(path: Path) -> None:
    """After a writer was killed, its copy is the previous version only if the model has changed."""
    displaced = _displaced(path)
    if not displaced.exists():
        return
    if path.exists() and filecmp.cmp(path, displaced, shallow=False):
        displaced.unlink()
    else:
        displaced.replace(previous_version(path))


def replace_model(
    path: Path,
    content: bytes,
    barriers: Barriers = frozenset(),
    like: Path | None = None,
    keep_previous: bool = True,
) -> None:
    """Two files cannot change at once, so the old model waits under a third name meanwhile.

    The new model is written whole before anything moves, so a full disk changes nothing.
    """
    try:
        with replacing(path, None if path.exists() else like, barriers) as new:
            new.write_bytes(content)
            if has_old := keep_previous and path.exists():
                with replacing(_displaced(path), like=path) as old:
                    shutil.copyfile(path, old)
    except OSError as error:
        raise VCLError(
            f"Cannot write {path}: {error.strerror or error}. The model is as it was; free some "
            "space or check the folder's permissions, and run this again."
        ) from error
    if has_old:
        _displaced(path).replace(previous_version(path))
    elif not keep_previous:
        previous_version(path).unlink(missing_ok=True)


def restore(path: Path) -> TableModel:
    """Swap the model with its previous version, so that a second call undoes the first."""
    previous = previous_version(path)
    if not previous.is_file() and not _displaced(path).is_file():
        raise InputError(f"{path} has no previous version. One is kept from its second update on.")
    with only_writer(path):
        model = TableModel.load(previous, "cpu")
        with suppress(DamagedModelError):
            current = TableModel.load(path, "cpu") if path.exists() else model
            if identity(current.updates[0]) != identity(model.updates[0]):
                raise InputError(
                    f"{previous} belongs to an earlier model of the same name. Rename it to use it."
                )
        replace_model(path, previous.read_bytes(), like=previous)
    return model
