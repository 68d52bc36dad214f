"""Changing a model file under its lock, from reading it to replacing it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..storage.container import DamagedModelError
from .api import Model
from .journal import Update, described, identity
from .versions import only_writer, previous_version, replace_model


def opened(path: Path, may_create: bool = False, **options: Any) -> Model:
    """The model at `path`, or with `may_create` a new one. `options` are those of `Model`."""
    try:
        return Model(**options) if may_create and not path.exists() else Model.load(path, **options)
    except DamagedModelError as error:
        hint = "The model comes first, then the data."
        if previous_version(path).is_file():
            hint = f"`pyro-vcl restore {path}` brings back its previous version."
        raise InputError(f"{error} {hint}") from error


@contextmanager
def updating(
    path: Path, may_create: bool = False, keep_previous: bool = True, **options: Any
) -> Iterator[Model]:
    """The model at `path`, which is written back if the block succeeds."""
    with only_writer(path):
        model = opened(path, may_create, **options)
        yield model
        replace_model(path, bytes(model), model.barriers, keep_previous=keep_previous)


def merge(paths: Sequence[Path], base: Path, out: Path, approximate: bool = False) -> list[Update]:
    """Merge model files into `out`, and return its updates. No batch of an old `out` is lost."""
    with only_writer(out):
        copies = [Model.load(path) for path in paths]
        model = Model.merge(copies, base=Model.load(base), approximate=approximate)
        updates = model.summary()["updates"]
        if out.exists():
            _require_nothing_lost(out, updates)
        replace_model(out, bytes(model), model.barriers, like=base)
    return updates


def _require_nothing_lost(out: Path, updates: Sequence[Update]) -> None:
    try:
        replaced = Model.load(out).summary()["updates"]
    except InputError:
        raise InputError(
            f"{out} exists, and is not a model to replace. Choose another --out."
        ) from None
    merged = {identity(update): update for update in updates}
    for number, update in enumerate(replaced, 1):
        if identity(update) not in merged:
            raise InputError(
                f"{out} exists, and its {described(number, update)} would be lost. Merge it too, "
                "or choose another --out."
            )
        if "unlearned" in update.keys() - merged[identity(update)]:
            raise InputError(
                f"{out} has unlearned its {described(number, update)}, which the merge would bring "
                "back. Unlearn it from the copy that has it, or choose another --out."
            )
