"""Updating a model file: locked, atomic, and with the previous version kept."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.recipes import Layer, resolve
from ..config.settings import ModelConfig
from ..data.tasks import DEFAULT_HEAD
from ..errors import InputError, VCLError
from ..files import locked, replacing
from ..recursion import Progress
from ..storage.container import DamagedModelError
from .encoders.schema import Batch, column_list, fit_schema, read_first
from .encoders.targets import Target
from .model import TableModel, new_target
from .readers.cells import Cells
from .readers.table import joined, name_key


@dataclass(frozen=True)
class Reading:
    """How to read a batch. A model remembers all of it but the task and the decimal mark."""

    task: str | None = None
    label: str | None = None
    regression: bool = False
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    decimal: str | None = None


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
            model = _load_to_update(path, device)
            stack = [model.config.model_dump(), *layers]
            model.reconfigure(resolve(stack, ModelConfig, model.schema.regression))
            task, batch = _later_batch(model, data, reading)
        else:
            config = resolve(layers, ModelConfig, reading.regression)
            model, batch = _first_batch(config, data, reading, device)
            task = reading.task or DEFAULT_HEAD
        if not force:
            model.require_unseen(batch, data)
        if coreset := model.learner.coreset:
            coreset.require_room(len(model.updates) + 1, len(batch.y), task)
        scores = model.score(batch, task) if task in model.targets else None
        if scores and on_score:
            on_score(scores)
        new_classes = model.warn_of_new_classes(batch, task)
        record = {"file": data.resolve().name, "new_classes": new_classes, "score_before": scores}
        model.learn(batch, task, record, progress)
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


def _first_batch(
    config: ModelConfig, data: Path, reading: Reading, device: str
) -> tuple[TableModel, Batch]:
    cells = Cells(reading.decimal)
    table, label, images = read_first(data, reading.label)
    columns = {"ignore": reading.ignore, "categorical": reading.categorical}
    regression = reading.regression or config.predicts_numbers
    schema = fit_schema(table, label, images, cells, regression=regression, **columns)
    model = TableModel.create(config, schema, device)
    return model, schema.batch(table, new_target(label, config), cells)


def _later_batch(model: TableModel, data: Path, reading: Reading) -> tuple[str, Batch]:
    schema = model.schema
    if reading.regression and not schema.regression:
        raise InputError("This model predicts classes. Start a new one for --regression.")
    task = reading.task or model.known_task(None)
    target = model.targets.get(task) or Target(next(iter(model.targets.values())).label)
    label = target.label if schema.images else reading.label or target.label
    table = joined(schema.chunks(data, label))
    if task in model.targets:
        model.require_same_label(task, label)
    else:
        target = new_target(label, model.config)
    ignore = column_list(reading.ignore, table)
    table.require([name for name in ignore if name_key(name) not in map(name_key, schema.ignored)])
    schema.require_unchanged(ignore, column_list(reading.categorical, table))
    batch = schema.batch(table, target, Cells(reading.decimal))
    schema.warn_of_unused(table, label, *ignore, *(t.label for t in model.targets.values()))
    return task, batch


def _replace(path: Path, content: bytes) -> None:
    """The new model is written whole before anything moves, so a full disk changes nothing."""
    try:
        with replacing(path) as new:
            new.write_bytes(content)
            if path.exists():
                with replacing(previous_version(path)) as old:
                    shutil.copy(path, old)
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
        _replace(path, previous.read_bytes())
    return model
