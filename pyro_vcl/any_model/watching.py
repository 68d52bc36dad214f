"""How a user follows the fit to a batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ..core.history import History, Progress
from ..core.projection import OnStep
from .state import ContinualState


class Watchers(NamedTuple):
    """`on_record` gets the history so far and a way to its state, and says whether to stop."""

    on_step: OnStep | None
    on_record: Callable[[History, Callable[[], ContinualState]], bool] | None


@contextmanager
def showing(progress: Progress | bool, title: str) -> Iterator[OnStep | None]:
    """The user's own function, or for `True` a bar that goes away when the fit ends."""
    if progress is not True:
        yield partial(progress, "fit") if progress else None
        return
    from rich.console import Console
    from rich.progress import Progress as Bar

    with Bar(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, steps, loss: bar.update(
            task, completed=done, total=steps, description=f"{title}, ELBO {-loss:,.1f}"
        )
