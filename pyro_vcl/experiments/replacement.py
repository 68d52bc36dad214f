"""Replacing the run in a folder, so that a kill at any moment leaves the old run or the new one.

The new run waits in a folder inside. Removing the old model commits to it, and its own model moves
last. So a waiting model is the run's if there is no other, and is abandoned if there is.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from ..errors import VCLError
from ..files import locked

CONFIG, MODEL, VERSIONS, PLOT = "config.toml", "model.safetensors", "versions.json", "accuracy.png"
RESULTS = "results.json"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Be the only writer of `folder`, with a place for a run that is to replace the one there."""
    with locked(folder / MODEL):
        _settle(folder)
        try:
            yield folder / f".new-{uuid4().hex}"
        finally:
            _settle(folder)


def take_over(folder: Path) -> None:
    """Put the waiting run in place of the old one. That needs no free space."""
    (folder / MODEL).unlink()
    _settle(folder)


def recover(folder: Path) -> None:
    """Tidy up after a writer that was killed, unless the folder is in use or read-only."""
    if any(folder.glob(".new-*")) or any(folder.glob(".*.partial")):
        with suppress(VCLError, OSError), locked(folder / MODEL):
            _settle(folder)


def _settle(folder: Path) -> None:
    for waiting in list(folder.glob(".new-*")):
        if (waiting / MODEL).exists() and not (folder / MODEL).exists():
            if (waiting / CONFIG).exists():  # nothing has moved, and the new run may have no plot
                for name in (RESULTS, PLOT):
                    (folder / name).unlink(missing_ok=True)
            for name in (CONFIG, VERSIONS, PLOT, RESULTS, MODEL):
                with suppress(FileNotFoundError):
                    (waiting / name).replace(folder / name)
        shutil.rmtree(waiting, ignore_errors=True)
    for name in (CONFIG, VERSIONS, PLOT, RESULTS):
        for scratch in folder.glob(f".{name}.*.partial"):
            scratch.unlink()
