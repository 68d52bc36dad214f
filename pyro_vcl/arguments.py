"""An assignment to one of a learner's arguments takes effect, or raises."""

import inspect
from typing import Any, TypeVar

from .errors import InputError

Learner = TypeVar("Learner")


def refuses_other_arguments(learner: type[Learner]) -> type[Learner]:
    """Refuse to set any argument of this class that it has no attribute for."""
    fixed = inspect.signature(learner).parameters.keys() - vars(learner).keys()

    def assign(self: Learner, name: str, value: Any) -> None:
        if name in fixed:
            raise InputError(
                f"A learner's {name} cannot be assigned. Pass {name}=... to a new "
                f"{learner.__name__}, or to {learner.__name__}.load."
            )
        object.__setattr__(self, name, value)

    learner.__setattr__ = assign  # type: ignore[assignment,method-assign]
    return learner
