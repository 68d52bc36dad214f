"""A learner together with how it reads files, and the record of what it has learned."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from ..catalogue import GUIDES, LIKELIHOODS
from ..config.build import adjust, build_learner
from ..config.settings import ModelConfig, differences, from_format_1
from ..data.tasks import DEFAULT_HEAD
from ..errors import InputError, expecting_early_stop, listing, require_format, unknown
from ..learner import VCL, load_with_note, serialise
from ..predictions import ClassPrediction, RealPrediction
from ..recursion import Progress
from .encoders.schema import Batch, Schema
from .encoders.targets import Target
from .readers.cells import Cells
from .readers.table import joined, name_key

FORMAT = 3


def new_target(label: str, config: ModelConfig) -> Target:
    entry = LIKELIHOODS.get(config.likelihood or "")
    return Target(label, is_count=entry is not None and entry.label == "counts")


def warn_of_fading(
    before: Target, after: Target, y: np.ndarray, config: ModelConfig, remedy: str
) -> None:
    """For a later batch `y` that brings new classes, or has no rows of some old ones."""
    present = set(y.tolist())
    new = list(after.classes.values())[len(before.classes) :]
    absent = [name for number, name in enumerate(before.classes.values()) if number not in present]
    never_forgets = GUIDES[config.guide].fixed_features
    if never_forgets or not before.classes or not (new or (absent and config.coreset == "none")):
        return
    event = (
        f"New classes arrive ({listing(new)})" if new else f"No rows of {listing(absent)} arrive"
    )
    warnings.warn(
        f"{event}, and under these settings old classes that a batch lacks will fade. "
        f"A model started with {remedy} keeps them.",
        stacklevel=3,
    )


@dataclass(frozen=True)
class TableNote:
    """What a model file holds beside the learner: all of a `TableModel`'s other fields."""

    key: ClassVar[str] = "table"
    config: ModelConfig
    schema: Schema
    targets: dict[str, Target]
    updates: list[dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "config": self.config.model_dump(),
            "schema": self.schema.to_json(),
            "targets": {task: asdict(target) for task, target in self.targets.items()},
            "updates": self.updates,
        }

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        require_format("its table", stored["format"], FORMAT)
        settings = from_format_1(stored["config"]) if stored["format"] == 1 else stored["config"]
        targets = {task: Target(**target) for task, target in stored["targets"].items()}
        schema = Schema.from_json(stored["schema"])
        return cls(ModelConfig.checked(settings), schema, targets, list(stored["updates"]))


@dataclass
class TableModel:
    learner: VCL
    config: ModelConfig
    schema: Schema
    targets: dict[str, Target] = field(default_factory=dict)
    updates: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def create(cls, config: ModelConfig, schema: Schema, device: str) -> "TableModel":
        return cls(build_learner(config, schema.inputs, device, schema.regression), config, schema)

    @classmethod
    def load(cls, path: Path, device: str) -> "TableModel":
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a model file that `pyro-vcl learn` made.")
        learner, note = load_with_note(path, device, TableNote)
        if note is None:
            raise InputError(
                f"{path} was not made by `pyro-vcl learn`, so it does not know how to read files. "
                "Use evaluate on its run folder, or VCL.load in Python."
            )
        return cls(learner, **vars(note))

    def serialise(self) -> bytes:
        return serialise(
            self.learner, TableNote(self.config, self.schema, self.targets, self.updates)
        )

    def reconfigure(self, config: ModelConfig) -> None:
        """Adopt another schedule or coreset for this and later batches."""
        fixed = self.config.model_copy(update=config.group("model"))
        if changed := differences(self.config, fixed):
            raise InputError(
                "A model's network, guide, prior and likelihood are fixed by its first batch: "
                f"{changed}. Drop those options, or start a new model."
            )
        self.config = config
        adjust(self.learner, config)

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
        old = self.targets.get(task, Target(batch.target.label))
        new = [name for key, name in batch.target.classes.items() if key not in old.classes]
        warn_of_fading(old, batch.target, batch.y, self.config, "--config new-classes")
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
        with expecting_early_stop(self.config.stops_early_unasked):
            self.learner.observe(batch.x, batch.y, task, classes=classes, progress=progress)
        self.targets[task] = batch.target
        for head in self.targets:  # saved with the model, so that predicting never has to train
            self.learner.refine(head, progress=progress)
        time = datetime.now(UTC).isoformat(timespec="seconds")
        facts = {"task": task, "rows": len(batch.y), "time": time, "fingerprint": batch.fingerprint}
        self.updates.append({**record, **facts})

    def predict(
        self, x: np.ndarray, task: str, refine: bool = True
    ) -> ClassPrediction | RealPrediction:
        raw = self.learner.predict(x, task, draws=self.config.draws, refine=refine)
        return self.targets[task].decoded(raw)

    def score(self, batch: Batch, task: str, refine: bool = True) -> dict[str, Any]:
        offset, scale = batch.target.scaling or (0, 1)
        y = torch.from_numpy(batch.y) * scale + offset
        scores = self.predict(batch.x, task, refine).score(y)
        scores.pop("reliability", None)
        return {"rows": len(y), **scores}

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
