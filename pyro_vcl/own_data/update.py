"""Updating a model file: locked, atomic, and with the previous version kept."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.recipes import Layer
from ..data.tasks import DEFAULT_HEAD
from ..errors import InputError, VCLError
from ..files import copy_access, locked, replacing
from ..recursion import Progress
from ..storage.container import DamagedModelError
from .encoders.batches import Reading, read_first
from .model import TableModel, first_batch


def previous_version(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f"{path.name}.previous")


def learn(
    path: Path,
    data: Path,
    reading: Reading,
    layers: Sequence[Layer] = (),
    *,
    force: bool = False,
    device: str = "auto",
    on_score: Callable[[dict[str, Any]], None] | None = None,
    progress: Progress | None = None,
) -> TableModel:
    """Create the model at `path`, or continue it. `layers` are settings, as for `resolve`."""
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent} for the model. Create it first.")
    with locked(path):
        if path.exists():
            copy_access(path, previous_version(path))  # also if this batch is then refused
            model = _load_to_update(path, device).configured(layers)
            task, batch = model.later_batch(model.read(data, reading), reading)
        else:
            model, batch = first_batch(*read_first(data, reading), reading, layers, device)
            task = reading.task or DEFAULT_HEAD
        model = model.update(batch, task, data, force, on_score, progress)
        _replace(path, model.serialise())
    return model


def _load_to_update(path: Path, device: str) -> TableModel:
    try:
        return TableModel.load(path, device)
    except DamagedModelError as error:
        hint = "The model comes first, then the data."
        if previous_version(path).is_file():
            hint = f"`pyro-vcl restore {path}` brings back its previous version."
        raise InputError(f"{error} {hint}") from error


def _replace(path: Path, content: bytes, like: Path | None = None) -> None:
    """The new model is written whole before anything moves, so a full disk changes nothing."""
    try:
        with replacing(path, None if path.exists() else like) as new:
            new.write_bytes(content)
            if path.exists():
                with replacing(previous_version(path), like=path) as old:
                    shutil.copyfile(path, old)
    except OSError as error:
        raise VCLError(
            f"Cannot write {path}: {error.strerror or error}. The model is as it was; free some "
            "space or check the folder's permissions, and run this again."
        ) from error


def restore(path: Path) -> TableModel:
    """Swap the model with its previous version, so that a second call undoes the first."""
    previous = previous_version(path)
    if not previous.is_file():
        raise InputError(f"{path} has no previous version. One is kept from its second update on.")
    with locked(path):
        model = TableModel.load(previous, "cpu")
        with suppress(DamagedModelError):
            if path.exists() and TableModel.load(path, "cpu").updates[0] != model.updates[0]:
                raise InputError(
                    f"{previous} belongs to an earlier model of the same name. Rename it to use it."
                )
        _replace(path, previous.read_bytes(), like=previous)
    return model
