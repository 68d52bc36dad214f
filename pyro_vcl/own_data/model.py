"""A learner together with how it reads tables, and the record of what it has learned."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from ..catalogue import DEFAULT_HEAD, LIKELIHOODS
from ..config.recipes import Layer, needs_network, resolve_for_tables
from ..config.settings import ModelConfig, from_format_1
from ..devices import resolve_device
from ..errors import InputError, listing, require_format, unknown
from ..networks import vcl_file
from ..networks.learner import from_file
from ..networks.recursion import Progress
from ..predictions import ClassPrediction, RealPrediction
from ..storage.container import TABLE_NOTE, ModelFile
from .drift import Forget, calibration, checked_forget, require_score, surprise
from .encoders.batches import (
    Batch,
    Reading,
    find_label,
    first_schema,
    later_schema,
    read_later,
    require_not_an_input,
    to_batch,
)
from .encoders.labels import Labeller, labelled
from .encoders.matrix import Encoded
from .encoders.schema import Schema
from .encoders.targets import Target
from .journal import Update, described, new_update, standing
from .learners import exact_file
from .learners.exact import ExactLearner
from .learners.network import NetworkLearner
from .readers.cells import Cells
from .readers.images import ImageShape
from .readers.sources import shown
from .readers.table import Table, joined, name_key
from .scores import scores_beside_baseline, scores_by_class

FORMAT = 5
Learner = ExactLearner | NetworkLearner


def new_target(label: str, config: ModelConfig) -> Target:
    entry = LIKELIHOODS.get(config.likelihood or "")
    return Target(label, is_count=entry is not None and entry.label == "counts")


@dataclass(frozen=True)
class TableNote:
    """What a model file holds beside the learner."""

    key: ClassVar[str] = TABLE_NOTE
    config: ModelConfig
    schema: Schema
    targets: Mapping[str, Target]
    updates: Sequence[Update]
    forget: Forget

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "config": self.config.model_dump(),
            "schema": self.schema.to_json(),
            "targets": {task: asdict(target) for task, target in self.targets.items()},
            "updates": self.updates,
            "forget": self.forget,
        }

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        require_format("its table", stored["format"], FORMAT)
        settings = from_format_1(stored["config"]) if stored["format"] == 1 else stored["config"]
        targets = {task: Target(**target) for task, target in stored["targets"].items()}
        schema, forget = Schema.from_json(stored["schema"]), checked_forget(stored.get("forget", 1))
        return cls(ModelConfig.checked(settings), schema, targets, list(stored["updates"]), forget)


@dataclass(frozen=True)
class TableModel:
    """Learning a batch returns a new one."""

    learner: Learner
    schema: Schema
    targets: Mapping[str, Target] = field(default_factory=dict)
    updates: Sequence[Update] = ()
    forget: Forget = 1.0

    @classmethod
    def create(cls, config: ModelConfig, schema: Schema, device: str) -> Self:
        """A schema that grows gets the exact head, which runs on the CPU."""
        if schema.grows:
            resolve_device("cpu" if device == "auto" else device)  # to refuse a mistaken one
            return cls(ExactLearner(config), schema)
        return cls(NetworkLearner.create(config, schema, device), schema)

    @classmethod
    def load(cls, path: Path, device: str, content: bytes | None = None) -> Self:
        """With `content`, the path is only its name."""
        if content is None and path.is_dir():
            raise InputError(f"{path} is a folder. Give a model file that `pyro-vcl learn` made.")
        file = ModelFile.read(path, vcl_file.KIND, exact_file.KIND, content=content)
        if (note := file.note(TableNote)) is None:
            raise InputError(
                f"{path} was not made by `pyro-vcl learn`, so it does not know how to read files. "
                "Use evaluate on its run folder, or VCL.load in Python."
            )
        learner: Learner
        if file.document["kind"] == exact_file.KIND:
            learner = ExactLearner(note.config, exact_file.restore(file))
        else:
            learner = NetworkLearner(note.config, from_file(file, device))
        return cls(learner, note.schema, note.targets, note.updates, note.forget)

    def serialise(self) -> bytes:
        note = TableNote(self.learner.config, self.schema, self.targets, self.updates, self.forget)
        return self.learner.serialise(note)

    def configured(self, layers: Sequence[Layer]) -> Self:
        """With these settings over its own, for this and later batches."""
        return replace(self, learner=self.learner.configured(layers, self.schema.regression))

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

    def target_for(self, reading: Reading) -> tuple[str, Target]:
        """The task that a later batch is for, and its target, which may be new."""
        if reading.regression and not self.schema.regression:
            raise InputError("This model predicts classes. Start a new one for --regression.")
        task = reading.task or self.known_task(None)
        usual = self.targets.get(task) or next(iter(self.targets.values()))
        label = usual.label if self.schema.images else reading.label or usual.label
        target = self.targets.get(task) or new_target(label, self.learner.config)
        if name_key(label) != name_key(target.label):
            raise InputError(
                f"Task {task!r} predicts {target.label!r}, not {label!r}. Rename the column, or "
                "give the new label a --task of its own."
            )
        return task, replace(target, weight=reading.weight or target.weight)

    def read(self, path: Path, reading: Reading) -> Table:
        _, target = self.target_for(reading)
        reading = replace(reading, weight=target.weight)
        return joined(read_later(path, self.schema, reading, target.label))

    def cells(self, reading: Reading) -> Cells:
        return Cells(reading.dialect, self.schema.habits, reading.embedder)

    def later_batch(
        self, table: Table, reading: Reading, labeller: Labeller = labelled
    ) -> tuple[str, Batch]:
        (task, target), cells = self.target_for(reading), self.cells(reading)
        require_not_an_input(target, self.schema)
        rows = labeller(table, target, cells, self.schema.regression)
        spoken_for = [name for t in (target, *self.targets.values()) for name in t.columns]
        schema, columns = later_schema(rows.table, self.schema, spoken_for, reading, cells)
        return task, to_batch(rows, schema, columns, cells)

    def checked(
        self,
        batch: Batch,
        task: str,
        source: Path,
        force: bool = False,
        min_score: float | None = None,
        on_score: Callable[[dict[str, Any]], None] | None = None,
    ) -> Update:
        """Check a batch and score it. The result is the record that learning it would add."""
        if not force:
            self._require_unseen(batch, source)
        scores, bins = None, None
        if task in self.targets:
            prediction = self._predict(batch.x, task)
            scores, bins = (
                scores_beside_baseline(prediction, batch.y),
                calibration(prediction, batch.y),
            )
            if on_score:
                on_score(scores)
            require_score(scores, min_score)
            if message := surprise(bins, self.schema.regression, self.forget):
                warnings.warn(message, stacklevel=3)
            if scores.get("unknown_rows") == len(batch.y) and self._has_settled_classes(task):
                warnings.warn(
                    "No row of this batch has a class that the model knows. If its labels are only "
                    "spelled another way, `pyro-vcl restore` the model, and correct them.",
                    stacklevel=3,
                )
        return new_update(source, task, len(batch.y)) | {
            "new_classes": self._new_classes(batch, task),
            "late_columns": batch.schema.late_columns,
            "weight": batch.target.weight,
            "forget": self.forget,
            "score_before": scores,
            "calibration": bins,
            **batch.fingerprint.to_json(),
        }

    def updated(self, batch: Batch, update: Update, progress: Progress | None = None) -> Self:
        task = update["task"]
        known = self.targets.get(task) or Target(batch.target.label)
        learner, rates = self.learner.learn(batch, update, known, progress)
        targets, updates = (
            {**self.targets, task: batch.target},
            [*self.updates, {**update, "rates": rates}],
        )
        return replace(self, learner=learner, schema=batch.schema, targets=targets, updates=updates)

    def warn_of_one_label(self, task: str) -> None:
        if len(classes := self.targets[task].classes) == 1:
            warnings.warn(
                f"The model has seen one class, {listing(classes.values())}, so it predicts that "
                "with certainty for every row. Learn a batch that has another.",
                stacklevel=2,
            )
        elif self.learner.has_one_value(task):
            warnings.warn(
                f"{self.targets[task].label!r} has had one value so far, so the model's intervals "
                "have no width. Learn a batch in which it varies.",
                stacklevel=2,
            )

    def predict(
        self, table: Table, task: str, cells: Cells, allow_missing: bool = False
    ) -> ClassPrediction | RealPrediction:
        return self._predict(self.encoded(table, cells, allow_missing), task)

    def encoded(self, table: Table, cells: Cells, allow_missing: bool) -> Encoded:
        columns = self.schema.read(table, cells, allow_missing)
        return Encoded(self.schema.grown(columns, to_learn=False), columns, len(table))

    def _predict(
        self, x: Encoded, task: str, refine: bool = True
    ) -> ClassPrediction | RealPrediction:
        return self.learner.predict(x, task, self.targets[task], refine)

    def evaluate(self, table: Table, reading: Reading, refine: bool = True) -> dict[str, Any]:
        task, schema, cells = self.known_task(reading.task), self.schema, self.cells(reading)
        target = replace(self.targets[task], weight=None)
        rows = labelled(table, target, cells, schema.regression)
        columns = schema.read(rows.table, cells, reading.allow_missing)
        schema = schema.grown(columns, to_learn=False)
        batch = to_batch(rows, schema, columns, cells)
        if weight := self.targets[task].weight:
            message = (
                f"These scores count every row once, but the model was weighted by {weight!r}."
            )
            warnings.warn(message, stacklevel=2)
        self.warn_of_one_label(task)
        prediction = self._predict(batch.x, task, refine)
        scores = scores_beside_baseline(prediction, batch.y)
        if isinstance(prediction, ClassPrediction):
            scores |= scores_by_class(prediction, batch.y, list(batch.target.classes.values()))
        return scores

    def summary(self) -> dict[str, Any]:
        def describe(target: Target) -> dict[str, Any]:
            classes = list(target.classes.values())
            return {"label": target.label, "weight": target.weight, "classes": classes}

        names, units = [f.name for f in self.schema.features], self.schema.habits.units
        config, is_exact = self.learner.config, self.schema.grows
        return {
            "kind": "regression" if self.schema.regression else "classification",
            "learner": "exact-head" if is_exact else "network",
            "stored_rows": self.learner.stored_rows,
            "tasks": {task: describe(target) for task, target in self.targets.items()},
            "columns": [asdict(feature) for feature in self.schema.features],
            "ignored": self.schema.ignored,
            "awaited": self.schema.awaited,
            "dialect": asdict(self.schema.habits.dialect),
            "units": {name: units[name_key(name)] for name in names if name_key(name) in units},
            "images": self.schema.images and asdict(self.schema.images),
            "updates": deepcopy(list(self.updates)),
            "forget": self.forget,
            "config": {"seed": config.seed} if is_exact else config.model_dump(),
            "departures": [] if is_exact else config.departures(),
        }

    def _require_unseen(self, batch: Batch, source: Path) -> None:
        for number, update in standing(self.updates):
            if batch.fingerprint.matches(update):
                raise InputError(
                    f"{shown(source)} has the same rows as {described(number, update)}, and "
                    "would count their evidence twice. To learn it anyway, add --force."
                )

    def _has_settled_classes(self, task: str) -> bool:
        """Where classes keep arriving, a batch of new ones alone is usual."""
        own = [update for _, update in standing(self.updates) if update["task"] == task]
        return len(own) > 1 and not any(update["new_classes"] for update in own[1:])

    def _new_classes(self, batch: Batch, task: str) -> list[str]:
        old = self.targets[task].classes if task in self.targets else {}
        new = [name for key, name in batch.target.classes.items() if key not in old]
        folded = [key.casefold() for key in batch.target.classes]
        if alike := [name for name in new if folded.count(name.casefold()) > 1]:
            warnings.warn(
                f"Letter case alone makes {listing(alike)} a separate class.", stacklevel=2
            )
        return new


def first_batch(
    table: Table,
    images: ImageShape | None,
    reading: Reading,
    layers: Sequence[Layer],
    device: str,
    labeller: Labeller = labelled,
) -> tuple[TableModel, Batch]:
    """A model that has learned nothing yet, and `table` as its first batch."""
    config = resolve_for_tables(layers, reading.regression)
    cells = Cells(reading.dialect, embedder=reading.embedder)
    regression = reading.regression or config.predicts_numbers
    target = new_target(find_label(table, reading.label, images), config)
    target = replace(target, weight=reading.weight)
    rows = labeller(table, target, cells, regression)
    blank = Schema([], regression, images=images, grows=not needs_network(layers))
    schema, columns = first_schema(rows.table, blank, target, reading, cells)
    batch = to_batch(rows, schema, columns, cells)
    return TableModel.create(config, schema, device), batch
