"""The two learners behind a table model: the exact head, and the Bayesian network."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch

from ..catalogue import GUIDES
from ..config.build import adjust, build_learner
from ..config.recipes import Layer, needs_network, resolve, resolve_for_tables
from ..config.settings import ModelConfig, differences
from ..errors import InputError, expecting_early_stop, listing
from ..exact.basis import Basis
from ..exact.classes import ClassHead
from ..exact.quantities import QuantityHead
from ..learner import VCL, serialise
from ..predictions import ClassPrediction, RealPrediction
from ..recursion import Progress
from ..storage import exact_file
from ..storage.container import Note
from .encoders.batches import Batch
from .encoders.matrix import Encoded
from .encoders.schema import Schema
from .encoders.targets import Target


@dataclass(frozen=True)
class ExactLearner:
    """An exact head for each task. They share the input columns, and nothing else."""

    config: ModelConfig
    heads: Mapping[str, ClassHead | QuantityHead] = field(default_factory=dict)
    stored_rows = 0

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

    def learn(self, batch: Batch, task: str, known: Target, progress: Progress | None) -> Self:
        inputs, head = batch.schema.inputs, self.heads.get(task)
        x, y, weights = batch.x, torch.from_numpy(batch.y), torch.from_numpy(batch.weights)
        if head is None:
            kind = QuantityHead if batch.schema.regression else ClassHead
            head = kind(Basis.founded(inputs, self.config.seed))
        if isinstance(head, QuantityHead):
            head = head.learn(x, inputs, y, weights)
        else:
            head = head.learn(x, inputs, y.long(), weights, len(batch.target.classes))
        return replace(self, heads={**self.heads, task: head})

    def predict(
        self, x: Encoded, task: str, target: Target, refine: bool
    ) -> ClassPrediction | RealPrediction:
        return self.heads[task].predict(x, x.schema.inputs)

    def has_one_value(self, task: str) -> bool:
        head = self.heads[task]
        return isinstance(head, QuantityHead) and head.least == head.greatest

    def serialise(self, note: Note) -> bytes:
        return exact_file.serialise(self.heads, note)


@dataclass(frozen=True)
class NetworkLearner:
    """A `VCL` with a head for each task. Unlike the exact head, it changes as it learns."""

    config: ModelConfig
    vcl: VCL

    @classmethod
    def create(cls, config: ModelConfig, schema: Schema, device: str) -> Self:
        return cls(config, build_learner(config, len(schema.inputs), device, schema.regression))

    @property
    def stored_rows(self) -> int:
        return sum(len(y) for _, y in self.vcl.memory.values())

    def configured(self, layers: Sequence[Layer], regression: bool) -> Self:
        """With another schedule or coreset, for this and later batches."""
        config = resolve([self.config.model_dump(), *layers], ModelConfig, regression)
        fixed = self.config.model_copy(update=config.group("model"))
        if changed := differences(self.config, fixed):
            raise InputError(
                "A model's network, guide, prior and likelihood are fixed by its first batch: "
                f"{changed}. Drop those options, or start a new model."
            )
        adjust(self.vcl, config)
        return replace(self, config=config)

    def learn(self, batch: Batch, task: str, known: Target, progress: Progress | None) -> Self:
        rows = _resampled(batch.weights)
        if self.config.kl_weight == "auto":
            adjust(self.vcl, self.config, len(rows))
        if coreset := self.vcl.coreset:
            coreset.require_room(len(self.vcl.history) + 1, len(rows), task)
        self._warn_of_fading(known, batch)
        x, y = batch.x[rows], batch.target.standardised(batch.y)[rows]
        with expecting_early_stop(self.config.stops_early_unasked):
            self.vcl.observe(
                x, y, task, classes=len(batch.target.classes) or None, progress=progress
            )
        for head in self.vcl.heads:  # saved with the model, so that predicting never has to train
            self.vcl.refine(head, progress=progress)
        return self

    def predict(
        self, x: Encoded, task: str, target: Target, refine: bool
    ) -> ClassPrediction | RealPrediction:
        return target.decoded(self.vcl.predict(x[:], task, draws=self.config.draws, refine=refine))

    def has_one_value(self, task: str) -> bool:
        return False  # its prior on the noise keeps the intervals open

    def serialise(self, note: Note) -> bytes:
        return serialise(self.vcl, note)

    def _warn_of_fading(self, known: Target, batch: Batch) -> None:
        if GUIDES[self.config.guide].fixed_features or not known.classes:
            return
        present = set(batch.y.tolist())
        new = list(batch.target.classes.values())[len(known.classes) :]
        absent = [name for at, name in enumerate(known.classes.values()) if at not in present]
        if new:
            event = f"New classes arrive ({listing(new)})"
        elif absent and self.config.coreset == "none":
            event = f"No rows of {listing(absent)} arrive"
        else:
            return
        warnings.warn(
            f"{event}, and a network forgets old classes that a batch lacks. A model started "
            "with no network options keeps them.",
            stacklevel=4,
        )


def _resampled(weights: np.ndarray) -> np.ndarray:
    """As many rows, each in proportion to its weight. Equal weights give every row once."""
    order = np.random.default_rng(0).permutation(len(weights))  # or a pattern could bias it
    ends = np.cumsum(weights[order] / weights.mean())
    return np.sort(order[np.searchsorted(ends, np.arange(len(weights)) + 0.5)])


Learner = ExactLearner | NetworkLearner
