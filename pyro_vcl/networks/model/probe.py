"""Running two rows through a user's trunk, to see how it behaves."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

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
from ..parts import Parts, RowShape, Shape, called, joined, row_shape, tensors_in
from ..rows.batches import as_float
from .checkpoints import without_checkpoints
from .copying import copy_module
from .failures import NETWORK_ERRORS, UnfaithfulError, failing_part
from .modes import DROPOUTS, training, warn_of_lost_dropout
from .readout import arranged, ends_in_sigmoid, ends_in_softmax, main_output, output_keys
from .trunk import Trunk, holder_of, layers_by_site, norms_of

EMBEDDINGS = (Embedding, nn.Embedding, nn.EmbeddingBag)


class Wanted(NamedTuple):
    """What the targets ask of a trunk's output.

    Attributes:
        positions: The shape of a row's labels, if it has one for each position.
        takes_classes, takes_labels: Whether the likelihood applies a softmax, or a sigmoid.
    """

    positions: Shape = ()
    takes_classes: bool = False
    takes_labels: bool = False


@dataclass(frozen=True)
class TrunkTraits:
    """What a trunk does with one row. The defaults stand for a trunk that has not run yet.

    Attributes:
        stem_sizes, trunk_sizes: The size of each activation, for one row.
        edits_input: Whether it works in place on its input, which may be the user's own tensor.
        reused: The sites of layers that one row meets several times.
        takes_ids: Whether its inputs must be integers, as an embedding's are.
        integers: What the first task's were: "pixels" if they were bytes, or else "numbers".
        needs_pairs: Whether a batch of one row breaks it, as a bare `squeeze()` does.
        stem_gives_tensor: Whether the stem's output is one tensor, and not a tuple or a dict.
        training_modules: Its modules that are in training mode during a step.
        tables: The sites that it reads only by looking up an embedding's rows.
        first_layers: The sites of the layers and embeddings that nothing learned feeds.
        last_site: The site of the last layer that runs.
        output_keys: The way to its features, if it returns a tuple or a dict.
        feature_axis: Where its output has each position's features, or 0 for one label a row.
        positions: How many labels a row has.
        link: The name of what undoes a softmax or a sigmoid at its end.
    """

    input_shape: RowShape | None = None
    features: int = 0
    stem_sizes: Sequence[int] = ()
    trunk_sizes: Sequence[int] = ()
    edits_input: bool = False
    reused: Collection[str] = ()
    takes_ids: bool = False
    integers: str = ""
    needs_pairs: bool = False
    stem_gives_tensor: bool = True
    training_modules: Sequence[str] = ()
    tables: Sequence[str] = ()
    first_layers: Sequence[str] = ()
    last_site: str = ""
    output_keys: Sequence[int | str] = ()
    feature_axis: int = 0
    positions: int = 1
    link: str = ""


def probe(trunk: Trunk, x: Tensor | Parts, device: torch.device, wanted: Wanted) -> TrunkTraits:
    """On the first of a user's rows `x`, whose integers have not become floats yet."""
    x = joined([x[:2], x[:1]])[:2].to(device)
    run = _Probe(trunk, device, wanted)
    if isinstance(x, Parts):
        return run.first_that_works([x])
    floats = as_float(x if x.dtype == torch.uint8 else x.to(torch.get_default_dtype()))
    if x.is_floating_point():  # if only ids work, the user will be told to pass those
        return run.first_that_works([floats, torch.ones_like(x, dtype=torch.long)])
    if run.looks_up(x.long()):
        return run.first_that_works([x.long()])
    integers = {torch.uint8: "pixels", torch.bool: ""}.get(x.dtype, "numbers")
    return replace(run.first_that_works([floats, x.long()]), integers=integers)


def probe_blank(trunk: Trunk, input_shape: tuple[int, ...], device: torch.device) -> TrunkTraits:
    """For a model whose file gives only the shape of a row."""
    zeros = torch.zeros(2, *input_shape, device=device)
    # An id of 0 may mean padding.
    candidates = [zeros, zeros.long(), zeros.long() + 1]
    return _Probe(trunk, device, Wanted()).first_that_works(candidates, False)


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
        self.last = ""

    def _pyro_preactivation(self, msg: Message) -> None:
        layer, x, weight = msg["args"]
        self.last = layer.site
        self.fed.update([layer.site] if x.requires_grad else ())
        msg["value"] = layer.linear_map(x, weight.detach() + self.mark)


class _Probe:
    """A copy of the trunk at its first weights."""

    def __init__(self, trunk: Trunk, device: torch.device, wanted: Wanted) -> None:
        self.trunk, self.device, self.root = trunk, device, PyroModule()
        self.wanted, self.feature_axis = wanted, 0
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
        self.last_layer: nn.Module | None = None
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
            if self.wanted.positions:
                self.feature_axis = self._feature_axis(x, output)
                traits, output = self.run(x)
            traits = replace(traits, link=self._link(output))
            tables = self._tables(x, output, is_strict)
            traits = replace(traits, tables=tables, first_layers=[*traits.first_layers, *tables])
            if self.trunk.training_modules:
                modules = self._training_modules(x, traits.features)
                traits = replace(traits, training_modules=modules)
            with suppress(_UnsuitedError):
                if self.run(x[:1])[0].features == traits.features:
                    return traits
            return replace(traits, needs_pairs=True)
        x, cause = failures[min(1, len(failures) - 1) if self.embeddings else 0]
        if cause and self._runs_as_given(x):
            parts = [*self.trunk.stem.named_modules(), *self.root.trunk.named_modules()]
            raise UnfaithfulError(f"fails at {failing_part(cause, parts)} ({cause})", x) from cause
        raise InputError(
            f"The network cannot turn rows of shape {row_shape(x)} into features: {cause}"
        ) from cause

    def _runs_as_given(self, x: Any) -> bool:
        source = self.trunk.source
        with suppress(*NETWORK_ERRORS), torch.no_grad():
            self._selected(
                called(copy_module(source, source.parameters()).eval(), x.clone()), len(x)
            )
            return True
        return False

    def _selected(self, returned: Any, rows: int) -> Tensor:
        output = main_output(returned, bool(self.wanted.positions))
        least = 1 if self.trunk.network.own_head else 2
        if not isinstance(output, Tensor) or output.ndim < least or len(output) != rows:
            raise ValueError("its first output must be a tensor, with a row for each input")
        return output

    def _feature_axis(self, x: Any, output: Tensor) -> int:
        """Last as in a sequence, or first as in an image."""
        shape, positions = tuple(output.shape[1:]), self.wanted.positions
        is_last, is_first = shape[:-1] == positions, shape[1:] == positions
        if not (is_last or is_first):
            raise InputError(
                f"y has labels of shape {positions} for each row, but the network gives {shape}, "
                "and not features for each of those positions. Give one class number a row, or "
                "for several yes-or-no labels use likelihood=MultiLabel()."
            )
        if not (is_last and is_first and self.last_layer):
            return -1 if is_last else 1

        # The sizes cannot tell, so see along which axis one unit of the last layer shows.
        def raise_unit(layer: nn.Module, _: Any, result: Tensor) -> Tensor:
            result = result.clone()
            unit = result.select(1 if hasattr(layer, "out_channels") else -1, 0)
            unit += 1 + 10 * result.detach().abs().max()
            return result

        with self.last_layer.register_forward_hook(raise_unit):
            change = (self.run(x)[1] - output).detach().abs()
        first, last = (change.movedim(axis, 0).flatten(1).mean(1).max() for axis in (1, -1))
        return 1 if first > last else -1

    def _link(self, output: Tensor) -> str:
        """Probabilities are no logits, and a head learns little from them."""
        features, is_own = arranged(output, self.feature_axis), self.trunk.network.own_head
        if features.is_meta:
            return ""
        is_learned = features.requires_grad and bool((features > 0).all())
        if self.wanted.takes_classes and (is_own or is_learned) and ends_in_softmax(features):
            return "log"
        return "logit" if self.wanted.takes_labels and is_own and ends_in_sigmoid(output) else ""

    def _tables(self, x: Any, output: Tensor, is_strict: bool) -> list[str]:
        """Also refuse a network that would use some weight as other than the posterior's draw."""
        names = {value: name for name, value in self.values.items()}
        read = {names.get(leaf) for leaf in _leaves(output) if leaf is not self.mark}
        if is_strict and None in read:
            raise InputError(
                "The network uses a trainable parameter that is not one of its own. Make its "
                "module an attribute, or hold it in an nn.ModuleList."
            )
        if is_strict and (layers := [name for name in self.layers if name in read]):
            raise UnfaithfulError(f"reads the matrix {listing(layers)}", x)
        return [
            name
            for name, site in self.trunk.parameter_sites.items()
            if name not in read
            and all(isinstance(holder_of(self.root.trunk, p)[0], Embedding) for p in site.places)
        ]

    def _training_modules(self, x: Any, features: int) -> list[str]:
        """Some networks give other outputs in training mode. Then only dropout and norms get it."""
        names = self.trunk.training_modules
        modules = {name: self.root.trunk.get_submodule(name) for name in names}
        with suppress(_UnsuitedError), seeded(0, self.device), training(modules.values()):
            if self.run(x)[0].features == features:
                return names
        warn_of_lost_dropout(modules)
        return [name for name, part in modules.items() if isinstance(part, (TaskNorm, *DROPOUTS))]

    def run(self, x: Any) -> tuple[TrunkTraits, Tensor]:
        x, rows, stem, trunk = x.clone(), len(x), self.trunk.stem, self.root.trunk
        stem_sizes, trunk_sizes = [sum(part[0].numel() for part in tensors_in(x))], [1]
        uses: Counter[str] = Counter()
        self.lookups = []

        def record(sizes: list[int], module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
            sizes += [tensor.numel() // rows for tensor in tensors_in(output)]
            if isinstance(module, Layer) and isinstance(output, Tensor):
                is_plain = output.ndim == 2 or not isinstance(module, Dense)
                uses[module.site] += len(output) if is_plain and not module.is_reused else 2 * rows
            if hasattr(module, "out_features") or hasattr(module, "out_channels"):
                is_leaf = isinstance(output, Tensor) and not list(module.children())
                self.last_layer = module if is_leaf else self.last_layer
            if isinstance(module, EMBEDDINGS):
                self.lookups += inputs[:1]
            return output.detach() + self.mark if isinstance(module, Embedding) else None

        hooks = [
            part.register_forward_hook(partial(record, sizes))
            for sizes, module in ((stem_sizes, stem), (trunk_sizes, trunk))
            for part in module.modules()
        ]
        try:
            with (
                _DetachedLayers(self.values, self.mark) as layers,
                torch.enable_grad(),
                without_checkpoints(),
            ):
                x_edits, stemmed = _edits(x), called(stem, x)
                stemmed_edits, returned = _edits(stemmed), called(trunk, stemmed)
            output = self._selected(returned, rows)
            features = arranged(output, self.feature_axis)
        except InputError:
            raise
        except NETWORK_ERRORS as error:
            raise _UnsuitedError from error
        finally:
            for hook in hooks:
                hook.remove()
        traits = TrunkTraits(
            input_shape=row_shape(x),
            features=features.shape[-1],
            stem_sizes=stem_sizes,
            trunk_sizes=trunk_sizes,
            edits_input=(_edits(x), _edits(stemmed)) != (x_edits, stemmed_edits),
            reused=[site for site, count in uses.items() if count > rows],
            takes_ids=x.dtype == torch.long,
            stem_gives_tensor=isinstance(stemmed, Tensor) or self.trunk.is_fixed,
            first_layers=[site for site in self.layers if site not in layers.fed],
            last_site=layers.last,
            output_keys=output_keys(returned, bool(self.wanted.positions)),
            feature_axis=self.feature_axis,
            positions=features.shape[1:-1].numel(),
        )
        return traits, output


def _leaves(output: Tensor) -> set[Tensor]:
    """The tensors that a gradient of `output` would reach."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _edits(value: object) -> int:
    """How many times its tensors have been changed in place."""
    return sum(t._version for t in tensors_in(value))  # noqa: SLF001 (torch's only count of them)
