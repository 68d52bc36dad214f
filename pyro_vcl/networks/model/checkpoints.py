"""Running a checkpointed block as a plain one.

Torch would run it again in the backward pass, outside the handlers that gave it its weights and
its noise, and so take the gradient of another function.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.utils import checkpoint


class _Once(checkpoint.CheckpointFunction):
    @classmethod
    def apply(cls, function: Callable[..., Any], _preserves_noise: bool, *arguments: Any) -> Any:
        return function(*arguments)


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """Torch has no switch for this, and a user's code has imported its function already.

    So the part that drops activations is swapped, in each of the function's two variants.
    """
    parts = vars(checkpoint)
    plain = {"CheckpointFunction": _Once, "_checkpoint_hook": nullcontext}
    usual = {name: parts[name] for name in plain}
    parts.update(plain)
    try:
        yield
    finally:
        parts.update(usual)
