"""Running two rows through a user's trunk, to see how it behaves."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from pyro.poutine.runtime import Message
from torch import Tensor, nn

from ...devices import seeded
from ...errors import InputError, listing
from ..layers.affine import Dense, Layer
from ..layers.embedding import Embedding
from ..layers.norms import Statistics, TaskNorm
from ..layers.substitute import Substitute
from ..parts import Parts, RowShape, called, joined, row_shape
from ..rows.batches import as_float
from .copying import copy_module
from .modes import DROPOUTS, training, warn_of_lost_dropout
from .trunk import Trunk, holder_of, layers_by_site, norms_of

NETWORK_ERRORS = (RuntimeError, ValueError, LookupError, AttributeError, TypeError, AssertionError)
EMBEDDINGS = (Embedding, nn.Embedding, nn.EmbeddingBag)
READS_WEIGHTS = (
    "The network must call its layers, not read their weights. To read them, use a subclass of "
    "the layer's class, or an nn.Parameter."
)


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
        tables: The sites that it reads only by looking up an embedding's rows.
        first_layers: The sites of the layers and embeddings that nothing learned feeds.
    """

    input_shape: RowShape | None = None
    features: int = 0
    stem_sizes: Sequence[int] = ()
    trunk_sizes: Sequence[int] = ()
    edits_input: bool = False
    reused: Collection[str] = ()
    takes_ids: bool = False
    needs_pairs: bool = False
    stem_gives_tensor: bool = True
    training_modules: Sequence[str] = ()
    tables: Sequence[str] = ()
    first_layers: Sequence[str] = ()


def probe(trunk: Trunk, x: Tensor | Parts, device: torch.device) -> TrunkTraits:
    """On the first of a user's rows `x`, whose integers have not become floats yet."""
    x = joined([x[:2], x[:1]])[:2].to(device)
    run = _Probe(trunk, device)
    if isinstance(x, Parts):
        return run.first_that_works([x])
    floats = as_float(x if x.dtype == torch.uint8 else x.to(torch.get_default_dtype()))
    if x.is_floating_point():  # if only ids work, the user will be told to pass those
        return run.first_that_works([floats, torch.ones_like(x, dtype=torch.long)])
    if run.looks_up(x.long()):
        return run.first_that_works([x.long()])
    return run.first_that_works([floats, x.long()])


def probe_blank(trunk: Trunk, input_shape: tuple[int, ...], device: torch.device) -> TrunkTraits:
    """For a model whose file gives only the shape of a row."""
    zeros = torch.zeros(2, *input_shape, device=device)
    # An id of 0 may mean padding.
    return _Probe(trunk, device).first_that_works([zeros, zeros.long(), zeros.long() + 1], False)


class _UnsuitedError(Exception):
    """The trunk failed on these rows, and may yet take others."""


class _DetachedLayers(Substitute):
    """A gradient then reaches a site only if the network reads it outside its layer.

    It reaches the `mark` from whatever a layer feeds.
    """

    def __init__(self, values: Mapping[str, Tensor], mark: Tensor) -> None:
        super().__init__(values)
        self.mark = mark
        self.fed: set[str] = set()

    def _pyro_preactivation(self, msg: Message) -> None:
        layer, x, weight = msg["args"]
        self.fed.update([layer.site] if x.requires_grad else ())
        msg["value"] = layer.linear_map(x, weight.detach() + self.mark)


class _Probe:
    """A copy of the trunk at its first weights."""

    def __init__(self, trunk: Trunk, device: torch.device) -> None:
        self.trunk, self.device, self.root = trunk, device, PyroModule()
        self.root.trunk = module = trunk.new_module()
        zero = torch.zeros((), device=device)
        self.mark = zero.clone().requires_grad_()
        self.values = {
            name: (zero.expand(site.shape) if site.initial is None else site.initial)
            .detach()
            .requires_grad_()
            for name, site in trunk.sites.items()
        }
        self.layers = layers_by_site(self.root)
        for layer in self.layers.values():
            layer.weight = PyroSample(dist.Delta(zero, validate_args=False))
        for name, site in trunk.parameter_sites.items():
            for place in site.places:
                setattr(*holder_of(module, place), self.values[name])
        for norm in norms_of(module):
            statistics = Statistics.of(None, norm) if norm.has_statistics else None
            norm.use(torch.zeros_like(norm.initial), statistics)
        self.lookups: list[Tensor] = []
        parts = (*trunk.stem.modules(), *module.modules())
        self.embeddings = [part for part in parts if isinstance(part, EMBEDDINGS)]

    def looks_up(self, ids: Tensor) -> bool:
        """Whether the rows that its embeddings look up depend on the inputs."""
        if not self.embeddings:
            return False
        try:
            self.run(ids)
        except _UnsuitedError:
            return False
        lookups = self.lookups
        with suppress(_UnsuitedError):
            self.run((ids == 0).long())
            return not all(map(torch.equal, lookups, self.lookups))
        return True

    def first_that_works(self, candidates: list[Any], is_strict: bool = True) -> TrunkTraits:
        failures = []
        for x in candidates:
            try:
                traits, output = self.run(x)
            except _UnsuitedError as failure:
                failures.append((x, failure.__cause__))
                continue
            tables = self._tables(output, is_strict)
            traits = replace(traits, tables=tables, first_layers=[*traits.first_layers, *tables])
            if self.trunk.training_modules:
                traits = replace(traits, training_modules=self._training_modules(x))
            with suppress(_UnsuitedError):
                if self.run(x[:1])[0].features == traits.features:
                    return traits
            return replace(traits, needs_pairs=True)
        x, cause = failures[min(1, len(failures) - 1) if self.embeddings else 0]
        remedy = f". {READS_WEIGHTS}" if self._runs_as_given(x) else ""
        raise InputError(
            f"The network cannot turn rows of shape {row_shape(x)} into features: {cause}{remedy}"
        ) from cause

    def _runs_as_given(self, x: Any) -> bool:
        source = self.trunk.source
        with suppress(*NETWORK_ERRORS), torch.no_grad():
            _require_features(called(copy_module(source, source.parameters()), x.clone()), len(x))
            return True
        return False

    def _tables(self, output: Tensor, is_strict: bool) -> list[str]:
        """Also refuse a network that would use some weight as other than the posterior's draw."""
        names = {value: name for name, value in self.values.items()}
        read = {names.get(leaf) for leaf in _leaves(output) if leaf is not self.mark}
        if is_strict and None in read:
            raise InputError(
                "The network uses a trainable parameter that is not one of its own. Make its "
                "module an attribute, or hold it in an nn.ModuleList."
            )
        if is_strict and (layers := [name for name in self.layers if name in read]):
            raise InputError(f"{READS_WEIGHTS} It reads {listing(layers)}.")
        return [
            name
            for name, site in self.trunk.parameter_sites.items()
            if name not in read
            and all(isinstance(holder_of(self.root.trunk, p)[0], Embedding) for p in site.places)
        ]

    def _training_modules(self, x: Any) -> list[str]:
        """Some networks give more outputs in training mode. Then only dropout and norms get it."""
        names = self.trunk.training_modules
        modules = {name: self.root.trunk.get_submodule(name) for name in names}
        try:
            with seeded(0, self.device), training(modules.values()):
                self.run(x)
        except _UnsuitedError:
            warn_of_lost_dropout(modules, "the network gives other outputs in training mode")
            return [n for n, module in modules.items() if isinstance(module, (TaskNorm, *DROPOUTS))]
        return names

    def run(self, x: Any) -> tuple[TrunkTraits, Tensor]:
        x, rows, stem, trunk = x.clone(), len(x), self.trunk.stem, self.root.trunk
        stem_sizes, trunk_sizes = [sum(part[0].numel() for part in _tensors(x))], [1]
        uses: Counter[str] = Counter()
        self.lookups = []

        def record(sizes: list[int], module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
            sizes += [tensor.numel() // rows for tensor in _tensors(output)]
            if isinstance(module, Layer) and isinstance(output, Tensor):
                is_plain = output.ndim == 2 or not isinstance(module, Dense)
                uses[module.site] += len(output) if is_plain and not module.is_reused else 2 * rows
            if isinstance(module, EMBEDDINGS):
                self.lookups += inputs[:1]
            return output.detach() + self.mark if isinstance(module, Embedding) else None

        hooks = [
            part.register_forward_hook(partial(record, sizes))
            for sizes, module in ((stem_sizes, stem), (trunk_sizes, trunk))
            for part in module.modules()
        ]
        try:
            with _DetachedLayers(self.values, self.mark) as layers, torch.enable_grad():
                x_edits, stemmed = _edits(x), called(stem, x)
                stemmed_edits, output = _edits(stemmed), called(trunk, stemmed)
            _require_features(output, rows)
        except InputError:
            raise
        except NETWORK_ERRORS as error:
            raise _UnsuitedError from error
        finally:
            for hook in hooks:
                hook.remove()
        traits = TrunkTraits(
            input_shape=row_shape(x),
            features=output[0].numel(),
            stem_sizes=stem_sizes,
            trunk_sizes=trunk_sizes,
            edits_input=(_edits(x), _edits(stemmed)) != (x_edits, stemmed_edits),
            reused=[site for site, count in uses.items() if count > rows],
            takes_ids=x.dtype == torch.long,
            stem_gives_tensor=isinstance(stemmed, Tensor),
            first_layers=[site for site in self.layers if site not in layers.fed],
        )
        return traits, output


def _require_features(output: object, rows: int) -> None:
    if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != rows:
        raise ValueError("its last layer must give one tensor, with a row for each input")


def _leaves(output: Tensor) -> set[Tensor]:
    """The tensors that a gradient of `output` would reach."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Parts):
        yield from value.tensors
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def _edits(value: object) -> int:
    """How many times its tensors have been changed in place."""
    return sum(t._version for t in _tensors(value))  # noqa: SLF001 (torch's only count of them)
