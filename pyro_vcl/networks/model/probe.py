"""Running blank rows through a user's trunk, to see how it behaves."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from torch import Tensor, nn

from ...devices import seeded
from ...errors import InputError
from ..layers.affine import Dense, Layer
from ..layers.norms import Statistics, TaskNorm
from ..layers.substitute import Substitute
from .trunk import DROPOUTS, Trunk, layers_by_site, norms_of, training, warn_of_lost_dropout


@dataclass(frozen=True)
class TrunkTraits:
    """What a trunk does with one row. The defaults stand for a trunk that has not run yet.

    Attributes:
        stem_sizes, trunk_sizes: The size of each activation, for one row.
        edits_input: Whether it works in place on its input, which may be the user's own tensor.
        reused: The sites of layers that one row meets several times.
        takes_ids: Whether its inputs must be integers, as an embedding's are.
        needs_pairs: Whether a batch of one row breaks it, as a bare `squeeze()` does.
        stem_gives_tensor: Whether the stem's output is one tensor, and not a tuple or a dict.
        training_modules: Its modules that are in training mode during a step.
    """

    input_shape: tuple[int, ...] | None = None
    features: int = 0
    stem_sizes: Sequence[int] = ()
    trunk_sizes: Sequence[int] = ()
    edits_input: bool = False
    reused: Collection[str] = ()
    takes_ids: bool = False
    needs_pairs: bool = False
    stem_gives_tensor: bool = True
    training_modules: Sequence[str] = ()


def probe(trunk: Trunk, input_shape: tuple[int, ...], device: torch.device) -> TrunkTraits:
    root, zero = PyroModule(), torch.zeros((), device=device)
    root.trunk = trunk.new_module()
    weights = {name: zero.expand(site.shape) for name, site in trunk.sites.items()}
    for layer in layers_by_site(root).values():
        layer.weight = PyroSample(dist.Delta(zero, validate_args=False))
    for norm in norms_of(root):
        statistics = Statistics.of(None, norm) if norm.has_statistics else None
        norm.use(torch.zeros_like(norm.initial), statistics)

    def run(rows: int, value: Tensor) -> TrunkTraits:
        with Substitute(weights):
            return _run(trunk.stem, root.trunk, value.repeat(rows, *input_shape))

    def training_modules(value: Tensor) -> list[str]:
        """Some networks give more outputs in training mode. Then only dropout and norms get it."""
        modules = {name: root.trunk.get_submodule(name) for name in trunk.training_modules}
        try:
            with seeded(0, device), training(modules.values()):
                run(2, value)
        except _UnsuitedError:
            warn_of_lost_dropout(modules, "the network gives other outputs in training mode")
            return [n for n, module in modules.items() if isinstance(module, (TaskNorm, *DROPOUTS))]
        return trunk.training_modules

    failures = []
    for value in (zero, zero.long(), zero.long() + 1):  # an id of 0 may mean padding
        try:
            traits = run(2, value)
            if trunk.training_modules:
                traits = replace(traits, training_modules=training_modules(value))
        except _UnsuitedError as failure:
            failures.append(failure)
            continue
        with suppress(_UnsuitedError):
            if run(1, value).features == traits.features:
                return traits
        return replace(traits, needs_pairs=True)
    has_embedding = any(
        isinstance(part, nn.Embedding | nn.EmbeddingBag)
        for part in (*trunk.stem.modules(), *root.modules())
    )
    with_floats, with_ids, _ = failures
    cause = with_ids if has_embedding else with_floats
    raise InputError(
        f"The network cannot turn rows of shape {input_shape} into features: {cause}"
    ) from cause


class _UnsuitedError(Exception):
    """The trunk failed on these rows, and may yet take others."""


def _run(stem: nn.Module, trunk: nn.Module, x: Tensor) -> TrunkTraits:
    rows, stem_sizes, trunk_sizes = len(x), [x[0].numel()], [1]
    uses: Counter[str] = Counter()

    def record(sizes: list[int], module: nn.Module, inputs: tuple[Tensor], output: object) -> None:
        sizes += [tensor.numel() // rows for tensor in _tensors(output)]
        if isinstance(module, Layer) and isinstance(output, Tensor):
            is_plain = output.ndim == 2 or not isinstance(module, Dense)
            uses[module.site] += len(output) if is_plain else 2 * rows

    hooks = [
        part.register_forward_hook(partial(record, sizes))
        for sizes, module in ((stem_sizes, stem), (trunk_sizes, trunk))
        for part in module.modules()
    ]
    try:
        x_edits, stemmed = _edits(x), stem(x)
        stemmed_edits, output = _edits(stemmed), trunk(stemmed)
        if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != rows:
            raise ValueError("its last layer must give one tensor, with a row for each input.")
    except InputError:
        raise
    except (RuntimeError, ValueError, IndexError, AttributeError, TypeError) as error:
        raise _UnsuitedError(error) from error
    finally:
        for hook in hooks:
            hook.remove()
    return TrunkTraits(
        input_shape=tuple(x.shape[1:]),
        features=output[0].numel(),
        stem_sizes=stem_sizes,
        trunk_sizes=trunk_sizes,
        edits_input=(_edits(x), _edits(stemmed)) != (x_edits, stemmed_edits),
        reused={site for site, count in uses.items() if count > rows},
        takes_ids=not x.is_floating_point(),
        stem_gives_tensor=isinstance(stemmed, Tensor),
    )


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def _edits(value: object) -> int:
    """How many times its tensors have been changed in place."""
    return sum(t._version for t in _tensors(value))  # noqa: SLF001 (torch's only count of them)
