"""The exact head, as the learner of a table model."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ...config.documents import Layer
from ...config.recipes import needs_network, resolve_for_tables
from ...config.settings import ModelConfig
from ...core.history import Progress
from ...devices import for_doubles, resolve_device
from ...errors import InputError
from ...exact.basis import Basis
from ...exact.blend import RATES, Blend
from ...exact.classes import ClassHead
from ...exact.founding import found_head
from ...exact.matrix import counting
from ...exact.merge import merged
from ...exact.quantities import QuantityHead
from ...exact.sums import CPU, Sums, symmetric
from ...storage import container
from ...storage.container import ModelFile, Notes
from ..encoders.batches import Batch
from ..encoders.matrix import Encoded
from ..encoders.schema import GrowingSchema, Schema
from ..encoders.targets import TablePrediction, Target
from ..journal import Rates, Update

FILE_KIND = "Model"
HEADS: dict[str, type[ClassHead | QuantityHead]] = {"classes": ClassHead, "quantity": QuantityHead}


@dataclass(frozen=True)
class ExactLearner:
    """An exact head for each task. They share the input columns, and nothing else."""

    name: ClassVar[str] = "exact-head"
    """What a config's `learner` and a model's summary call it."""
    schema_type: ClassVar[type[Schema]] = GrowingSchema
    """How it has columns encoded."""
    has_novelty: ClassVar[bool] = True
    """Whether its own predictions say how novel a row is, whatever the kinds of its columns."""

    config: ModelConfig
    blends: Mapping[str, Blend] = field(default_factory=dict)
    device: torch.device = CPU

    @classmethod
    def create(cls, config: ModelConfig, schema: Schema, device: str) -> Self:
        return cls(config, device=_device_named(device))

    @classmethod
    def restore(cls, config: ModelConfig, file: ModelFile, device: str) -> Self:
        try:
            found = _device_named(device)
        except InputError as error:  # a pickle names the device of the machine that made it
            warnings.warn(f"{error} The exact head runs on the CPU instead.", stacklevel=4)
            found = CPU
        blends: dict[str, Blend] = {}
        with file.explained():
            for number, stored in enumerate(file.document["heads"]):
                values = {**stored, "device": found}
                task, regret = values.pop("task"), values.pop("regret")
                blend, head = blends.get(task, Blend([], [])), _restore_head(values, file, number)
                blends[task] = Blend([*blend.heads, head], [*blend.regrets, regret])
            if any(len(blend.heads) not in (1, len(RATES)) for blend in blends.values()):
                raise ValueError("its heads do not fit its rates")
        return cls(config, blends, found)

    def serialise(self, notes: Notes) -> bytes:
        tensors: dict[str, Tensor] = {}
        heads: list[dict[str, Any]] = []
        for task, blend in self.blends.items():
            for head, regret in zip(blend.heads, blend.regrets, strict=True):
                values = {field.name: getattr(head, field.name) for field in fields(head)}
                sums, basis, _ = values.pop("sums"), values.pop("basis"), values.pop("device")
                own = {
                    "gram": sums.gram[_upper(len(basis))],
                    "cross": sums.cross,
                    "squares": sums.squares,
                    "records": values.pop("records").float(),
                    "sources": values.pop("sources"),
                    "novelties": values.pop("novelties").float(),
                }
                tensors |= {f"exact/{len(heads)}/{name}": tensor for name, tensor in own.items()}
                kind = next(name for name, kind in HEADS.items() if isinstance(head, kind))
                values.update(rows=sums.rows, squared_weights=sums.squared_weights, regret=regret)
                heads.append({"task": task, "kind": kind, "basis": basis.to_json(), **values})
        return container.serialise(FILE_KIND, {"heads": heads}, tensors, notes)

    @property
    def heads(self) -> dict[str, ClassHead | QuantityHead]:
        """Each task's head with the longest memory."""
        return {task: blend.heads[0] for task, blend in self.blends.items()}

    def configured(self, layers: Sequence[Layer], regression: bool) -> Self:
        """Apply these settings over its own, or refuse those that the first batch fixed."""
        if needs_network(layers):
            raise InputError(
                "This model is an exact head, which takes no network options. Drop them, or start "
                "a new model with --config network."
            )
        first = self.config.seed
        seed = resolve_for_tables([{"seed": first}, *layers]).seed
        if seed != first:
            raise InputError(
                f"The first batch fixed the seed: seed was {first}, not {seed}. Drop --seed."
            )
        return self

    def learn(self, batch: Batch, update: Update, progress: Progress | None) -> tuple[Self, Rates]:
        """Learn a batch, for the task and with the forgetting that its record `update` gives."""
        inputs, task, forget = batch.schema.inputs, update["task"], update["forget"]
        y, weights = _tensors(batch)
        blend = self.blends.get(task) or Blend(
            [found_head(batch.x, inputs, y, weights, self.config.seed, self.device)]
        )
        classes = {} if batch.schema.regression else {"classes": len(batch.target.classes)}
        # A regression passes over its rows again, for the sizes of their errors.
        passes = (2 if batch.schema.regression else 1) * (len(RATES) if forget == "auto" else 1)
        with counting(progress, "learn", passes * len(y)):
            blend = blend.learn(
                batch.x, inputs, y, forget, weights=weights, source=update["id"], **classes
            )
        rates = zip(RATES if forget == "auto" else [forget], blend.weights, strict=True)
        learner = replace(self, blends={**self.blends, task: blend})
        return learner, [(rate, round(weight, 4)) for rate, weight in rates]

    def unlearn(self, batch: Batch, update: Update, target: Target) -> tuple[Self, Target]:
        """Take back the batch that `update` learned. Classes that only it had go with it."""
        task, rates = update["task"], [rate for rate, _ in update["rates"]]
        blend = self.blends[task].unlearn(
            batch.x, batch.schema.inputs, *_tensors(batch), update["id"], rates
        )
        evidence, in_batch = blend.heads[0].sums.squares, set(batch.y.tolist())
        kept = {
            key: name
            for number, (key, name) in enumerate(target.classes.items())
            if number not in in_batch or evidence[number]
        }
        if kept != target.classes:
            heads = [_reordered(head, list(target.classes), list(kept)) for head in blend.heads]
            blend = replace(blend, heads=[head.fitted().calibrated() for head in heads])
        return replace(self, blends={**self.blends, task: blend}), replace(target, classes=kept)

    def merged(
        self,
        learners: Sequence[tuple["ExactLearner", Mapping[str, Target]]],
        targets: Mapping[str, Target],
    ) -> Self:
        """Merge this base and its copies, each with its own classes, into heads for `targets`."""
        blends = {}
        for task, target in targets.items():
            heads = [
                _reordered(learner.heads[task], list(own[task].classes), list(target.classes))
                for learner, own in learners
                if task in own
            ]
            first = replace(heads[0], device=self.device)
            # A task that the base lacks was started by one copy alone.
            blends[task] = Blend([merged(first, heads[1:]) if task in self.blends else first])
        return replace(self, blends=blends)

    def within(self, schema: Schema) -> Self:
        """Without the inputs that `schema` has lost, which no row that is left has."""

        def pruned(head: Any) -> Any:
            narrow = head.within(schema.inputs)
            return head if narrow is head else narrow.fitted().calibrated()

        blends = {k: replace(b, heads=list(map(pruned, b.heads))) for k, b in self.blends.items()}
        return replace(self, blends=blends)

    def predictive(self, x: Encoded, task: str, target: Target, refine: bool) -> TablePrediction:
        """Predict on the CPU, in the label's own units."""
        return self.blends[task].predict(x, x.schema.inputs)

    def coordinates(self, x: Encoded, task: str) -> Tensor:
        """A point for each row, such that rows that lie close together would teach the same."""
        head = self.blends[task].leader
        features = head.features(head.basis.aligned(x, x.schema.inputs)[:])
        return head.solution.whitened_rows(features[:, 1:]).T.cpu()

    def novelty_limit(self, task: str, share: float) -> float | None:
        """The novelty that this share of ordinary rows exceeds, if it has any to go by."""
        return self.blends[task].novelty_limit(share)

    def ranges(self, task: str) -> Mapping[str, tuple[float, float]]:
        """Any intervals that it knows to hold the standardised numbers learned, by their keys."""
        return self.heads[task].basis.ranges

    def label_range(self, task: str) -> tuple[float, float] | None:
        """A regression's least and greatest label, if it knows them."""
        head = self.heads[task]
        return (head.least, head.greatest) if isinstance(head, QuantityHead) else None

    def as_exact(self, purpose: str) -> Self:
        """Itself, if batches can be taken out of its posterior, or else an error for `purpose`."""
        return self

    def unwrapped(self, task: str) -> ClassHead | QuantityHead:
        """The object that holds the posterior, which is an estimator's `learner_`."""
        return self.blends[task].leader

    def summary(self) -> dict[str, Any]:
        """Its `description`, `stored_rows`, `config`, and `departures` from the VCL objective."""
        return {
            "description": "the exact head",
            "stored_rows": 0,
            "config": {"seed": self.config.seed},
            "departures": [],
        }


def _device_named(name: str) -> torch.device:
    """`auto` is the CPU here, so that a small table never waits for a GPU to start."""
    return CPU if name == "auto" else for_doubles(resolve_device(name))


def _tensors(batch: Batch) -> tuple[Tensor, Tensor]:
    y = torch.from_numpy(batch.y)
    return y if batch.schema.regression else y.long(), torch.from_numpy(batch.weights)


def _reordered(head: Any, old: list[Any], new: list[Any]) -> Any:
    """`head`, whose outputs are the classes `old`, with outputs for the classes `new`."""
    places = {key: at for at, key in enumerate(new)}
    return head if old == new else head.with_classes([places.get(key) for key in old], len(new))


def _restore_head(values: dict[str, Any], file: ModelFile, number: int) -> ClassHead | QuantityHead:
    prefix, names = f"exact/{number}", ("gram", "cross", "squares", "records")
    packed, cross, squares, records = own = [file.tensors[f"{prefix}/{n}"].double() for n in names]
    basis = Basis.from_json(values.pop("basis"))
    size = len(basis)
    if len(packed) != size * (size + 1) // 2 or cross.shape != (size, len(squares)):
        raise ValueError("its sums do not fit its features")
    if not all(tensor.isfinite().all() for tensor in own):
        raise ValueError("its sums are not finite")
    gram = symmetric(packed.new_zeros(size, size).masked_scatter_(_upper(size), packed))
    sums = Sums(values.pop("rows"), values.pop("squared_weights"), gram, cross, squares)

    sources = file.tensors[f"{prefix}/sources"]
    values["novelties"] = file.tensors[f"{prefix}/novelties"].double()
    for name in values.keys() & {"ledger", "ranges", "squares"}:  # JSON's keys are text
        values[name] = {int(source): value for source, value in values[name].items()}
    return HEADS[values.pop("kind")](basis, sums, records=records, sources=sources, **values)


def _upper(size: int) -> torch.Tensor:
    """A mask of the upper triangle, which is all that is stored of the symmetric Gram matrix."""
    return torch.ones(size, size, dtype=torch.bool, device="cpu").triu_()
