"""Running one blank row through a user's trunk, to see how it behaves."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from torch import Tensor, nn

from ..errors import InputError
from .layers import Dense, Layer
from .substitute import Substitute
from .trunk import Trunk, layers_by_site


@dataclass(frozen=True)
class Findings:
    """What a trunk does with one row. The defaults stand for a trunk that has not run yet.

    Attributes:
        stem_sizes, trunk_sizes: Of each activation.
        edits_input: Whether it works in place on its input, which may be the user's own tensor.
        reused: The sites of layers that one row meets several times.
    """

    input_shape: tuple[int, ...] | None = None
    features: int = 0
    stem_sizes: Sequence[int] = ()
    trunk_sizes: Sequence[int] = ()
    edits_input: bool = False
    reused: Collection[str] = ()


def probe(trunk: Trunk, input_shape: tuple[int, ...], device: torch.device) -> Findings:
    root, zero = PyroModule(), torch.zeros((), device=device)
    root.trunk = trunk.new_module()
    weights = {name: zero.expand(site.shape) for name, site in trunk.sites.items()}
    for layer in layers_by_site(root).values():
        layer.weight = PyroSample(dist.Delta(zero, validate_args=False))
    with Substitute(weights):
        return _run(trunk.stem, root.trunk, zero.new_zeros(1, *input_shape))


def _run(stem: nn.Module, trunk: nn.Module, row: Tensor) -> Findings:
    shape, stem_sizes, trunk_sizes = tuple(row.shape[1:]), [row.numel()], [1]
    uses: Counter[str] = Counter()

    def record(sizes: list[int], module: nn.Module, inputs: tuple[Tensor], output: object) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel())
            if isinstance(module, Layer):
                is_plain = output.ndim == 2 or not isinstance(module, Dense)
                uses[module.site] += len(output) if is_plain else 2

    hooks = [
        part.register_forward_hook(partial(record, sizes))
        for sizes, module in ((stem_sizes, stem), (trunk_sizes, trunk))
        for part in module.modules()
    ]
    try:
        row_version, stemmed = _edits(row), stem(row)
        version = _edits(stemmed)
        features = trunk(stemmed).flatten(1).shape[1]
    except InputError:
        raise
    except (RuntimeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(
            f"The network cannot turn rows of shape {shape} into features: {error}"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    edits_input = (_edits(row), _edits(stemmed)) != (row_version, version)
    reused = {site for site, count in uses.items() if count > 1}
    return Findings(shape, features, stem_sizes, trunk_sizes, edits_input, reused)


def _edits(tensor: Tensor) -> int:
    return tensor._version  # noqa: SLF001 (torch's only count of in-place changes)
