"""A Bayesian network, as the learner of a table model."""

import copy
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ...config.build import adjust, build_learner
from ...config.recipes import Layer, resolve
from ...config.settings import ModelConfig, differences
from ...errors import InputError, expecting_early_stop, listing
from ...networks.learner import VCL, forgetful, may_forget, serialise
from ...networks.recursion import Progress
from ...predictions import ClassPrediction, RealPrediction
from ...storage.container import Note
from ..encoders.batches import Batch
from ..encoders.matrix import Encoded
from ..encoders.schema import Schema
from ..encoders.targets import Target
from ..journal import Rates, Update

TRIAL_RATES = (1.0, 0.4, 0.05)
HELD_OUT_SHARE, MIN_HELD_OUT_ROWS, LEAST_DEVIATIONS = 0.2, 10, 2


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
        if config == self.config:
            return self
        adjust(vcl := copy.copy(self.vcl), config)
        return replace(self, config=config, vcl=vcl)

    def learn(
        self, batch: Batch, update: Update, known: Target, progress: Progress | None
    ) -> tuple[Self, Rates]:
        rows, task, rate = _resampled(batch.weights), update["task"], update["forget"]
        vcl = copy.copy(self.vcl)  # so that an interrupted refinement leaves nothing half done
        if self.config.kl_weight == "auto":
            adjust(vcl, self.config, len(rows))
        if coreset := self.vcl.coreset:
            coreset.require_room(len(self.vcl.history) + 1, len(rows), task)
        self._warn_of_fading(known, batch)
        x, y = batch.x[rows], batch.target.standardised(batch.y)[rows]
        options: dict[str, Any] = {
            "classes": len(batch.target.classes) or None,
            "progress": progress,
        }
        if rate == "auto":
            rate = self._best_rate(vcl, x, y, task, options)
        vcl = forgetful(vcl, rate, task)
        with expecting_early_stop(self.config.stops_early_unasked):
            vcl.observe(x, y, task, **options)
        for head in vcl.heads:  # saved with the model, so that predicting never has to train
            vcl.refine(head, progress=progress)
        vars(self.vcl).update(vars(vcl))  # an estimator's `learner_` stays one object
        return self, [(rate, 1.0)]

    def _best_rate(
        self, vcl: VCL, x: Tensor, y: np.ndarray, task: str, options: dict[str, Any]
    ) -> float:
        """Each rate learns the batch but for its end. To forget, one must clearly do best there."""
        held = int(HELD_OUT_SHARE * len(y))
        if task not in vcl.heads or held < MIN_HELD_OUT_ROWS:
            return 1.0
        losses, truth = {}, torch.from_numpy(y[-held:])[:, None]
        for rate in TRIAL_RATES:
            trial = forgetful(vcl, rate, task)
            trial.coreset = None
            with warnings.catch_warnings(action="ignore"):
                trial.observe(x[:-held], y[:-held], task, **options)
            guess = trial.predict(x[-held:], task, draws=self.config.draws, refine=False)
            if isinstance(guess, ClassPrediction):
                losses[rate] = -guess.probs.cpu().gather(1, truth).clamp_min(1e-9).log()
            else:
                losses[rate] = (guess.mean.cpu() - truth).square()
        best = min(losses, key=lambda rate: float(losses[rate].mean()))
        gains = losses[1.0] - losses[best]
        return best if gains.mean() > LEAST_DEVIATIONS * gains.std() / math.sqrt(held) else 1.0

    def places(self, x: Encoded, task: str) -> Tensor:
        """Rows that lie close together here would teach the same."""
        return x[:]

    def predict(
        self, x: Encoded, task: str, target: Target, refine: bool
    ) -> ClassPrediction | RealPrediction:
        return target.decoded(self.vcl.predict(x[:], task, draws=self.config.draws, refine=refine))

    def has_one_value(self, task: str) -> bool:
        return False  # its prior on the noise keeps the intervals open

    def serialise(self, note: Note) -> bytes:
        return serialise(self.vcl, note)

    def _warn_of_fading(self, known: Target, batch: Batch) -> None:
        if not may_forget(self.vcl) or not known.classes:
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
