"""The exact head, as the learner of a table model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ...config.recipes import Layer, needs_network, resolve_for_tables
from ...config.settings import ModelConfig, differences
from ...errors import InputError
from ...exact.basis import Basis
from ...exact.blend import RATES, Blend
from ...exact.classes import ClassHead
from ...exact.merge import merged
from ...exact.quantities import QuantityHead
from ...networks.recursion import Progress
from ...predictions import ClassPrediction, RealPrediction
from ...storage.container import Note
from ..encoders.batches import Batch
from ..encoders.matrix import Encoded
from ..encoders.targets import Target
from ..journal import Rates, Update
from . import exact_file


@dataclass(frozen=True)
class ExactLearner:
    """An exact head for each task. They share the input columns, and nothing else."""

    config: ModelConfig
    blends: Mapping[str, Blend] = field(default_factory=dict)
    stored_rows = 0

    @property
    def heads(self) -> dict[str, ClassHead | QuantityHead]:
        """Each task's head with the longest memory."""
        return {task: blend.heads[0] for task, blend in self.blends.items()}

    def configured(self, layers: Sequence[Layer], regression: bool) -> Self:
        if needs_network(layers):
            raise InputError(
                "This model is an exact head, which takes no network options. Drop them, or start "
                "a new model with --config network."
            )
        config = resolve_for_tables([{"seed": self.config.seed}, *layers])
        if changed := differences(self.config, config):
            raise InputError(f"The first batch fixed the model's seed: {changed}. Drop --seed.")
        return self

    def learn(
        self, batch: Batch, update: Update, known: Target, progress: Progress | None
    ) -> tuple[Self, Rates]:
        inputs, task, forget = batch.schema.inputs, update["task"], update["forget"]
        kind = QuantityHead if batch.schema.regression else ClassHead
        blend = self.blends.get(task) or Blend([kind(Basis.founded(inputs, self.config.seed))])
        classes = {"classes": len(batch.target.classes)} if kind is ClassHead else {}
        y, weights = _tensors(batch)
        blend = blend.learn(
            batch.x, inputs, y, forget, weights=weights, source=update["id"], **classes
        )
        rates = zip(RATES if forget == "auto" else [forget], blend.weights, strict=True)
        return self._with(task, blend), [(rate, round(weight, 4)) for rate, weight in rates]

    def unlearn(
        self, batch: Batch, task: str, target: Target, update: Update
    ) -> tuple[Self, Target]:
        """Classes that only this batch had go with it."""
        rates = [rate for rate, _ in update["rates"]]
        blend = self.blends[task].unlearn(
            batch.x, batch.schema.inputs, *_tensors(batch), update["id"], rates
        )
        gone = {
            at
            for at in set(batch.y.tolist())
            if target.classes and not blend.heads[0].sums.squares[at]
        }
        if gone:
            kept = {
                key: name for at, (key, name) in enumerate(target.classes.items()) if at not in gone
            }
            heads = [_reordered(head, list(target.classes), list(kept)) for head in blend.heads]
            blend = replace(blend, heads=[head.fitted().calibrated() for head in heads])
            target = replace(target, classes=kept)
        return self._with(task, blend), target

    def merged(
        self,
        copies: Sequence["ExactLearner"],
        classes: Sequence[Mapping[str, list[Any]]],
        targets: Mapping[str, Target],
    ) -> Self:
        """This is the base. `classes` has each task's in order, for it and then for each copy."""
        blends = {}
        learners: list[ExactLearner] = [self, *copies]
        for task, target in targets.items():
            found = [
                _reordered(learner.heads[task], own[task], list(target.classes))
                for learner, own in zip(learners, classes, strict=True)
                if task in own
            ]
            head = merged(found[0], found[1:]) if task in self.blends else found[0]
            blends[task] = Blend([head])
        return replace(self, blends=blends)

    def without(self, task: str) -> Self:
        return replace(self, blends={k: blend for k, blend in self.blends.items() if k != task})

    def _with(self, task: str, blend: Blend) -> Self:
        return replace(self, blends={**self.blends, task: blend})

    def predict(
        self, x: Encoded, task: str, target: Target, refine: bool
    ) -> ClassPrediction | RealPrediction:
        return self.blends[task].predict(x, x.schema.inputs)

    def places(self, x: Encoded, task: str) -> Tensor:
        """Rows that lie close together here would teach the same."""
        head = self.blends[task].leader
        features = head.basis(head.basis.aligned(x, x.schema.inputs)[:])
        return head.solution.whitened_rows(features[:, 1:]).T

    def has_one_value(self, task: str) -> bool:
        head = self.heads[task]
        return isinstance(head, QuantityHead) and head.least == head.greatest

    def serialise(self, note: Note) -> bytes:
        return exact_file.serialise(self.blends, note)


def _tensors(batch: Batch) -> tuple[Tensor, Tensor]:
    y = torch.from_numpy(batch.y)
    return y if batch.schema.regression else y.long(), torch.from_numpy(batch.weights)


def _reordered(head: Any, old: list[Any], new: list[Any]) -> Any:
    places = {key: at for at, key in enumerate(new)}
    return head if old == new else head.with_classes([places.get(key) for key in old], len(new))
