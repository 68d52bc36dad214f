"""The guard of every learner's `save`, which never loses another writer's update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ..errors import InputError
from ..files import locked


class KnownFiles(dict[Path, tuple[int, int]]):
    """The time and the size of each file, when a learner last loaded or saved it.

    A shallow copy, such as a callback's learner, shares them. A deep copy is another writer.
    """

    def note(self, path: Path) -> Path:
        """Call it before reading the file, so that a write in between counts as a change."""
        if path.is_file():
            self[path.resolve()] = _stamp(path)
        return path

    @contextmanager
    def writing(
        self, path: Path, lock: Callable[[Path], AbstractContextManager[None]] = locked
    ) -> Iterator[None]:
        """Be the only writer of `path`, unless it has changed since it was noted."""
        with lock(path):
            if path.is_file() and self.get(path.resolve()) not in (None, _stamp(path)):
                raise InputError(
                    f"{path} has changed since this model read it, and saving would lose that "
                    "change. Save under another name, or load it and learn the batch again."
                )
            yield
            self.note(path)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size
