"""Running rows through many drawn networks at once, which saves Python's time for each."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .failures import NETWORK_ERRORS
from .predictive import Draws, Values

MOST_FLOATS = 2**21  # drawn for a group
FEWEST_DRAWS = 4  # a smaller group is slower than a loop


def group_size(most: int, drawn: Values) -> int:
    """How many draws like `drawn` to run together, if the rows leave room for `most`."""
    floats = max(sum(value.numel() for value in drawn.values()), 1)
    size = min(most, MOST_FLOATS // floats)
    return size if size >= FEWEST_DRAWS else 1


def in_groups(
    run: Callable[[Values], Tensor], draws: Iterator[Values], size: int
) -> Iterator[Draws]:
    """What `run` gives for each of `draws`. A network that `vmap` cannot take runs in a loop."""
    while group := list(islice(draws, size)):
        outputs = None
        if len(group) >= FEWEST_DRAWS and group[0]:
            with suppress(*NETWORK_ERRORS), transformable():
                stacked = {name: torch.stack([each[name] for each in group]) for name in group[0]}
                outputs = torch.vmap(run)(stacked)
        if outputs is None:
            size = 1
            yield from (Draws(run(drawn)[None], [drawn]) for drawn in group)
        else:
            yield Draws(outputs, group)


@contextmanager
def transformable() -> Iterator[None]:
    """Attention's fused kernels can be neither batched nor differentiated forwards."""
    with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.script`")  # torch's own use of it
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield
