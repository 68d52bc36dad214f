"""How a user's network fails, and at which of its parts."""

from collections.abc import Iterable
from traceback import walk_tb
from typing import Any

from torch import nn

from ...errors import InputError

NETWORK_ERRORS = (RuntimeError, ValueError, LookupError, AttributeError, TypeError, AssertionError)


class UnfaithfulError(InputError):
    """Our copy does not compute what the user's module does on these `rows`."""

    def __init__(self, difference: str, rows: Any) -> None:
        super().__init__(
            f"The learner's copy of the network {difference}, unlike your own module. Freeze that "
            "part, or keep its state in buffers and reach its parameters only by their names."
        )
        self.difference, self.rows = difference, rows

    def __reduce__(self) -> tuple[Any, ...]:  # for a worker's process to raise
        return type(self), (self.difference, None)


def failing_part(error: BaseException, parts: Iterable[tuple[str, nn.Module]]) -> str:
    """The name of the innermost of `parts` that was running when `error` arose."""
    names = {id(module): name for name, module in parts}
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    running = [
        names.get(id(f.f_locals.get("self"))) for f in frames if f.f_code.co_name == "forward"
    ]
    return next((repr(name) for name in reversed(running) if name), "the trunk's own forward")
