"""A Bayesian network, as the learner of a table model."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from ...config.build import adjust, build_learner
from ...config.documents import Layer
from ...config.recipes import resolve
from ...config.settings import ModelConfig, differences
from ...core.history import Progress
from ...core.paired_losses import has_clearly_fallen, row_nlls
from ...errors import ForgettingError, InputError, expecting_early_stop, listing
from ...networks.internals import for_scaled_rows, from_file, serialise
from ...networks.learner import VCL
from ...predictions import ClassPrediction
from ...storage.container import ModelFile, Notes
from ..encoders.batches import Batch
from ..encoders.matrix import Encoded
from ..encoders.schema import Schema
from ..encoders.targets import TablePrediction, Target
from ..journal import Rates, Update

TRIAL_RATES = (1.0, 0.4, 0.05)  # the shares of old evidence that `forget="auto"` tries
HELD_OUT_SHARE, MIN_HELD_OUT_ROWS = 0.2, 10


@dataclass(frozen=True)
class NetworkLearner:
    """A `VCL` with a head for each task."""

    name: ClassVar[str] = "network"
    schema_type: ClassVar[type[Schema]] = Schema
    has_novelty: ClassVar[bool] = False

    config: ModelConfig
    vcl: VCL

    @classmethod
    def create(cls, config: ModelConfig, schema: Schema, device: str) -> Self:
        return cls(config, build_learner(config, len(schema.inputs), device, schema.regression))

    @classmethod
    def restore(cls, config: ModelConfig, file: ModelFile, device: str) -> Self:
        return cls(config, from_file(file, device))

    def serialise(self, notes: Notes) -> bytes:
        return serialise(self.vcl, notes)

    def configured(self, layers: Sequence[Layer], regression: bool) -> Self:
        config = resolve([self.config.model_dump(), *layers], ModelConfig, regression)
        fixed = self.config.model_copy(update=config.group("model"))
        if changed := differences(self.config, fixed):
            raise InputError(
                "A model's network, guide, prior and likelihood are fixed by its first batch: "
                f"{changed}. Drop those options, or start a new model."
            )
        if config == self.config:
            return self
        vcl = copy.copy(self.vcl)
        adjust(vcl, config)
        return replace(self, config=config, vcl=vcl)

    def learn(self, batch: Batch, update: Update, progress: Progress | None) -> tuple[Self, Rates]:
        rows, task, rate = _resampled(batch.weights), update["task"], update["forget"]
        vcl = for_scaled_rows(self.vcl)  # a copy, so that an interruption leaves nothing half done
        if self.config.kl_weight == "auto":
            adjust(vcl, self.config, len(rows))
        x, y = batch.x[rows], batch.y[rows]
        if batch.target.scaling:
            offset, scale = batch.target.scaling
            y = (y - offset) / scale
        coreset = vcl.coreset
        if coreset and not coreset.use and len(rows) <= (coreset.size or 0):
            vcl.coreset = replace(coreset, use="rehearse")  # holding out would leave none to learn
        options: Any = {"classes": len(batch.target.classes) or None, "progress": progress}
        if rate == "auto":
            rate = self._best_rate(vcl, x, y, task, options)
        vcl.forget = rate
        try:
            with expecting_early_stop(self.config.stops_early_unasked):
                vcl.observe(x, y, task, allow_forgetting=update["forget"] != 1, **options)
        except ForgettingError as error:
            names = list(batch.target.classes.values())
            raise InputError(
                f"This batch brings new classes and has no rows of "
                f"{listing(names[at] for at in error.classes)}, so a network would forget those. "
                "Start again with --size 200, or an estimator's size=200, which keeps some rows. "
                "Or give no network options: the default model forgets nothing."
            ) from None
        vcl.coreset = coreset
        for head in vcl.heads:  # saved with the model, so that predicting never has to train
            vcl.refine(head, progress=progress)
        return replace(self, vcl=vcl), [(rate, 1.0)]

    def _best_rate(self, vcl: VCL, x: Tensor, y: np.ndarray, task: str, options: Any) -> float:
        """Learn the batch at each rate of forgetting, and score it on its held-out last rows.

        A rate below 1 is chosen only if it does clearly better than forgetting nothing.
        """
        held = int(HELD_OUT_SHARE * len(y))
        if task not in vcl.heads or held < MIN_HELD_OUT_ROWS:
            return 1.0
        losses, truth = {}, torch.from_numpy(y[-held:])
        for rate in TRIAL_RATES:
            trial = copy.copy(vcl)
            trial.forget = rate
            with warnings.catch_warnings(action="ignore"):
                trial.observe(x[:-held], y[:-held], task, allow_forgetting=True, **options)
            guess = trial.predict(
                x[-held:], task, draws=self.config.draws, refine=False, seed=vcl.seed
            )
            if isinstance(guess, ClassPrediction):
                losses[rate] = row_nlls(guess.probs, truth)
            else:
                losses[rate] = (guess.mean.cpu() - truth[:, None]).square()
        best = min(losses, key=lambda rate: float(losses[rate].mean()))
        return best if has_clearly_fallen(losses[1.0], losses[best]) else 1.0

    def predictive(self, x: Encoded, task: str, target: Target, refine: bool) -> TablePrediction:
        options: Any = {"draws": self.config.draws, "refine": refine, "seed": self.vcl.seed}
        raw = self.vcl.predict(x[:], task, **options)
        if target.scaling:
            offset, scale = target.scaling
            parts = raw.mean, raw.stddev, raw.epistemic_stddev
            mean, stddev, epistemic = (part.cpu().double() * scale for part in parts)
            return type(raw)(mean + offset, stddev, epistemic)
        if len(target.classes) == 1:  # a head has at least two outputs
            return ClassPrediction(torch.ones(len(x), 1), torch.zeros(len(x)))
        return ClassPrediction(raw.probs.cpu(), raw.mutual_information.cpu())

    def coordinates(self, x: Encoded, task: str) -> Tensor:
        return x[:]

    def novelty_limit(self, task: str, share: float) -> NoReturn:
        raise InputError(
            "--reject-share needs the exact head, which knows the novelty of rows that it leaves "
            "out. For a network, use --max-novelty."
        )

    def ranges(self, task: str) -> Mapping[str, tuple[float, float]]:
        return {}

    def label_range(self, task: str) -> None:
        return None

    def as_exact(self, purpose: str) -> NoReturn:
        raise InputError(
            f"A network cannot {purpose}: its posterior is an approximation, in which the batches "
            "are not kept apart. `pyro-vcl restore` undoes its last update. For this, start a "
            "model with no network options."
        )

    def unwrapped(self, task: str) -> VCL:
        return self.vcl

    def summary(self) -> dict[str, Any]:
        units = f"{self.config.shared_layers}×{self.config.width} shared units"
        return {
            "description": f"a Bayesian network with the {self.config.guide} guide and {units}",
            "stored_rows": sum(len(y) for _, y in self.vcl.memory.values()),
            "config": self.config.model_dump(),
            "departures": self.config.departures(),
        }


def _resampled(weights: np.ndarray) -> np.ndarray:
    """Draw as many rows as there are, in proportion to their weights. Equal ones give each once."""
    order = np.random.default_rng(0).permutation(len(weights))  # so that no pattern biases it
    ends = np.cumsum(weights[order] / weights.mean())
    return np.sort(order[np.searchsorted(ends, np.arange(len(weights)) + 0.5)])
