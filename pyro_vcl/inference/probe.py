"""Running one blank row through a user's trunk, to see how it behaves."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from ..errors import InputError
from .layers import Dense, Layer


@dataclass(frozen=True)
class Findings:
    features: int
    stem_sizes: list[int]
    trunk_sizes: list[int]
    """Of each activation, for one row."""
    edits_input: bool
    """Whether it works in place on what it is given, which may be the user's own tensor."""


def probe(stem: nn.Module, trunk: nn.Module, row: Tensor) -> Findings:
    """This also marks each layer that `is_reused`."""
    stem_sizes, trunk_sizes = [row.numel()], [1]
    uses: Counter[Layer] = Counter()

    def record(sizes: list[int], module: nn.Module, inputs: tuple[Tensor], output: object) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel())
            if isinstance(module, Layer):
                is_plain = output.ndim == 2 or not isinstance(module, Dense)
                uses[module] += len(output) if is_plain else 2

    hooks = [
        part.register_forward_hook(partial(record, sizes))
        for sizes, module in ((stem_sizes, stem), (trunk_sizes, trunk))
        for part in module.modules()
    ]
    try:
        row_version, stemmed = row._version, stem(row)
        version = stemmed._version
        features = trunk(stemmed).flatten(1).shape[1]
    except (RuntimeError, ValueError, IndexError, AttributeError) as error:
        shape = tuple(row.shape[1:])
        raise InputError(
            f"The network cannot turn rows of shape {shape} into features: {error}"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    for layer, count in uses.items():
        layer.is_reused = count > 1
    edits_input = (row._version, stemmed._version) != (row_version, version)
    return Findings(features, stem_sizes, trunk_sizes, edits_input)
