"""A learner together with how it reads files, and the record of what it has learned."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import checkpoint, metrics
from ..errors import InputError, listing, require_format, unknown
from ..experiments.build import adjustable_parts, build_learner
from ..experiments.config import ModelConfig, differences
from ..inference.likelihoods import Gaussian
from ..inference.predictions import ClassPrediction, Prediction, RealPrediction
from ..learner import DEFAULT_HEAD, VCL, Progress
from .cells import Cells
from .schema import Batch, Schema
from .table import joined, name_key
from .targets import Target

FORMAT = 1
FIXED_SETTINGS = (
    *("shared_layers", "head_layers", "width", "guide", "rank", "curvature_weight", "temperature"),
    *("prior", "prior_scale", "centre_prior"),
)


def warn_of_fading(
    new: Sequence[object], absent: Sequence[object], config: ModelConfig, remedy: str
) -> None:
    """For a later batch that brings `new` classes, or has no rows of the `absent` ones."""
    if config.guide == "exact" or not (new or (absent and config.coreset == "none")):
        return
    event = (
        f"New classes arrive ({listing(new)})" if new else f"No rows of {listing(absent)} arrive"
    )
    warnings.warn(
        f"{event}, and under these settings old classes that a batch lacks will fade. "
        f"A model started with {remedy} keeps them.",
        stacklevel=3,
    )


@dataclass
class TableModel:
    learner: VCL
    config: ModelConfig
    schema: Schema
    targets: dict[str, Target] = field(default_factory=dict)
    updates: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def create(cls, config: ModelConfig, schema: Schema, device: str) -> "TableModel":
        if schema.regression and config.guide == "exact":
            raise InputError("--guide exact is for classes. Drop it, or --regression.")
        likelihood = Gaussian() if schema.regression else None
        return cls(build_learner(config, schema.inputs, device, likelihood), config, schema)

    @classmethod
    def load(cls, path: Path, device: str) -> "TableModel":
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a model file that `pyro-vcl learn` made.")
        learner, notes = checkpoint.load(VCL, path, device, {})
        if "table" not in notes:
            raise InputError(
                f"{path} was not made by `pyro-vcl learn`, so it does not know how to read files. "
                "Use evaluate on its run folder, or VCL.load in Python."
            )
        try:
            stored = notes["table"]
            require_format(path, stored["format"], FORMAT)
            targets = {task: Target(**target) for task, target in stored["targets"].items()}
            config, schema = (
                ModelConfig.checked(stored["config"]),
                Schema.from_json(stored["schema"]),
            )
            return cls(learner, config, schema, targets, stored["updates"])
        except (KeyError, TypeError, AttributeError) as error:
            raise checkpoint.damaged(path, repr(error)) from error

    def serialise(self) -> bytes:
        stored = {
            "format": FORMAT,
            "config": self.config.model_dump(),
            "schema": self.schema.to_json(),
            "targets": {task: asdict(target) for task, target in self.targets.items()},
            "updates": self.updates,
        }
        return checkpoint.serialise(self.learner, {"table": stored})

    def reconfigure(self, config: ModelConfig) -> None:
        """Adopt another schedule or coreset for this and later batches."""
        fixed = self.config.model_copy(update={k: getattr(config, k) for k in FIXED_SETTINGS})
        if changed := differences(self.config, fixed):
            raise InputError(
                f"A model's network, guide and prior are fixed by its first batch: {changed}. "
                "Drop those options, or start a new model."
            )
        self.config = config
        vars(self.learner).update(adjustable_parts(config))

    def known_task(self, task: str | None) -> str:
        if task is None and len(self.targets) == 1:
            [task] = self.targets
        elif task is None and DEFAULT_HEAD not in self.targets:
            raise InputError(
                f"Choose one of the model's tasks with --task: {listing(self.targets)}."
            )
        if (task := task or DEFAULT_HEAD) not in self.targets:
            raise unknown("task", task, self.targets)
        return task

    def require_same_label(self, task: str, label: str) -> None:
        if name_key(label) != name_key(own := self.targets[task].label):
            raise InputError(
                f"Task {task!r} predicts {own!r}, not {label!r}. Rename the column, or give the "
                "new label a --task of its own."
            )

    def require_unseen(self, batch: Batch, path: Path) -> None:
        for number, update in enumerate(self.updates, 1):
            if update["fingerprint"] == batch.fingerprint:
                raise InputError(
                    f"{path} has the same rows as update {number} ({update['file']}), and would "
                    "count their evidence twice. To learn it anyway, add --force."
                )

    def warn_of_new_classes(self, batch: Batch, task: str) -> list[str]:
        old = self.targets[task].classes if task in self.targets else {}
        new = [name for key, name in batch.target.classes.items() if key not in old]
        if old:
            present = set(batch.y.tolist())
            absent = [name for number, name in enumerate(old.values()) if number not in present]
            warn_of_fading(new, absent, self.config, "--config new-classes")
        folded = [key.casefold() for key in batch.target.classes]
        if alike := [name for name in new if folded.count(name.casefold()) > 1]:
            warnings.warn(
                f"Letter case alone makes {listing(alike)} a separate class.", stacklevel=2
            )
        return new

    def learn(
        self, batch: Batch, task: str, record: Mapping[str, Any], progress: Progress | None
    ) -> None:
        classes = len(batch.target.classes) or None
        self.learner.observe(batch.x, batch.y, task, classes=classes, progress=progress)
        self.targets[task] = batch.target
        for head in self.targets:  # saved with the model, so that predicting never has to train
            self.learner.refine(head, progress=progress)
        time = datetime.now(UTC).isoformat(timespec="seconds")
        facts = {"task": task, "rows": len(batch.y), "time": time, "fingerprint": batch.fingerprint}
        self.updates.append({**record, **facts})

    def predict(self, x: np.ndarray, task: str, refine: bool = True) -> Prediction:
        """On the CPU, in the label's own units, with one probability for each known class."""
        raw = self.learner.predict(x, task, draws=self.config.draws, refine=refine)
        target = self.targets[task]
        if target.scaling:
            offset, scale = target.scaling
            mean, stddev, epistemic = (t.cpu().double() * scale for t in vars(raw).values())
            return RealPrediction(mean + offset, stddev, epistemic)
        if len(target.classes) == 1:  # a head has at least two outputs
            return ClassPrediction(torch.ones(len(x), 1), torch.zeros(len(x)))
        return ClassPrediction(raw.probs.cpu(), raw.mutual_information.cpu())

    def score(self, batch: Batch, task: str, refine: bool = True) -> dict[str, Any]:
        prediction, y = self.predict(batch.x, task, refine), torch.from_numpy(batch.y)
        if isinstance(prediction, RealPrediction):
            offset, scale = batch.target.scaling or (0, 1)
            y = y[:, None] * scale + offset
            low, high = prediction.interval(0.9)
            return {
                "rows": len(y),
                "rmse": float((prediction.mean - y).square().mean().sqrt()),
                "coverage": float(((low <= y) & (y <= high)).double().mean()),
            }
        probs = prediction.probs
        known = y < probs.shape[1]
        scores: dict[str, Any] = {"rows": len(y), "accuracy": metrics.accuracy(probs, y)}
        scores |= {"unknown_rows": int((~known).sum()), "nll": None, "calibration_error": None}
        if known.any():
            scores["nll"] = metrics.nll(probs[known], y[known])
            scores["calibration_error"] = metrics.calibration_error(metrics.reliability(probs, y))
        return scores

    def evaluate(
        self, path: Path, task: str | None, decimal: str | None, refine: bool = True
    ) -> dict[str, Any]:
        task = self.known_task(task)
        target = self.targets[task]
        table = joined(self.schema.chunks(path, target.label))
        return self.score(self.schema.batch(table, target, Cells(decimal)), task, refine)

    def summary(self) -> dict[str, Any]:
        def describe(target: Target) -> dict[str, Any]:
            return {"label": target.label, "classes": list(target.classes.values())}

        columns: Sequence[dict[str, Any]] = [asdict(feature) for feature in self.schema.features]
        return {
            "kind": "regression" if self.schema.regression else "classification",
            "stored_rows": sum(len(y) for _, y in self.learner.memory.values()),
            "tasks": {task: describe(target) for task, target in self.targets.items()},
            "columns": columns,
            "ignored": self.schema.ignored,
            "images": self.schema.images and asdict(self.schema.images),
            "updates": self.updates,
            "config": self.config.model_dump(),
            "departures": self.config.departures(),
        }
