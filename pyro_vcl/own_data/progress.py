"""The progress bar of a `Model` that was given no callback."""

import math
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from tqdm import tqdm

DELAY_SECONDS = 1
Method = TypeVar("Method", bound=Callable[..., Any])


def silent(*_: object) -> None:
    pass


class Bar:
    """A callback that shows each phase in turn, once it has lasted a while."""

    counts_rows = True

    def __init__(self) -> None:
        self.shown: Any = None
        self.phase, self.done = "", 0

    def __call__(self, phase: str, done: int, steps: int, loss: float) -> None:
        if phase != self.phase or done < self.done:
            self.close()
            total = None if steps == math.inf else steps
            self.shown = tqdm(None, phase, total, leave=False, initial=done, delay=DELAY_SECONDS)
        else:
            self.shown.update(done - self.done)
        self.phase, self.done = phase, done

    def close(self) -> None:
        if self.shown is not None:
            self.shown.close()


def with_progress_bar(method: Method) -> Method:
    """In a terminal or a notebook, lend a `Bar` to a model that has no callback."""

    @wraps(method)
    def wrapped(model: Any, *arguments: Any, **options: Any) -> Any:
        is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        if model._embedder.progress or not is_watched:
            return method(model, *arguments, **options)
        model._embedder.progress = bar = Bar()
        try:
            return method(model, *arguments, **options)
        finally:
            model._embedder.progress = None
            bar.close()

    return cast(Method, wrapped)
