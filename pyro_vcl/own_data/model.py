"""A learner together with how it reads tables, and the record of what it has learned."""

import secrets
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from ..catalogue import DEFAULT_HEAD, LIKELIHOODS
from ..config.documents import Layer
from ..config.recipes import needs_network, resolve_for_tables
from ..config.settings import ModelConfig
from ..core.history import Progress
from ..errors import InputError, NoTableError, listing, unknown
from ..exact.matrix import counting
from ..predictions import ClassPrediction, RealPrediction
from ..storage.container import TABLE_NOTE, ModelFile
from . import caution, drift
from .effects import Effects
from .encoders import batches, repeats
from .encoders.batches import Batch, Data, Reading
from .encoders.features import LEAST_NAMED_ROWS, Feature
from .encoders.labels import Labeller, labelled
from .encoders.matrix import Encoded
from .encoders.schema import Schema
from .encoders.targets import TablePrediction, Target
from .journal import Update, described, now, standing
from .learners.exact import FILE_KIND, ExactLearner
from .profiles import Profile, rows_by_category
from .readers.cells import Cells
from .readers.frames import from_frame
from .readers.images import ImageShape
from .readers.table import Table, joined, name_key
from .scores import scores_beside_baseline, scores_by_class

if TYPE_CHECKING:
    from .learners.network import NetworkLearner

Learner: TypeAlias = "ExactLearner | NetworkLearner"
"""A posterior for each task. `ExactLearner` documents the members that both have."""


def _network_learner() -> type[Learner]:
    from .learners.network import NetworkLearner  # it imports Pyro, which is slow

    return NetworkLearner


def _new_target(label: str, config: ModelConfig, reading: Reading) -> Target:
    entry = LIKELIHOODS.get(config.likelihood or "")
    is_count = entry is not None and entry.label == "counts"
    return Target(label, is_count=is_count, is_categorical=reading.is_categorical(label))


@dataclass(frozen=True)
class TableModel:
    """The state of a `Model`, as a value: learning a batch returns a new one."""

    learner: Learner
    schema: Schema
    targets: Mapping[str, Target] = field(default_factory=dict)
    updates: Sequence[Update] = ()
    forget: drift.Forget = 1.0
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    """A task that lacks one never gets one, since its earlier rows would be missing from it."""
    hashes: repeats.Hashes = field(default_factory=dict)
    """Of the rows that each standing update learned."""

    @classmethod
    def load(cls, path: Path, device: str, content: bytes | None = None) -> Self:
        """Read the file at `path`, or else its `content`, which messages then call `path`."""
        if content is None and path.is_dir():
            raise InputError(f"{path} is a folder. Give a model file that `pyro-vcl learn` made.")
        file = ModelFile.read(path, FILE_KIND, "VCL", content=content)
        stored = file.document["notes"].get(TABLE_NOTE)
        learner = ExactLearner if file.document["kind"] == FILE_KIND else _network_learner()
        if stored is None:
            raise NoTableError(
                f"{path} was not made by `pyro-vcl learn`, so it does not know how to read files. "
                "Use evaluate on its run folder, or VCL.load in Python."
            )
        with file.explained():
            config = ModelConfig.checked(stored["config"])
            schema = learner.schema_type.from_json(stored["schema"])
            targets = {task: Target(**target) for task, target in stored["targets"].items()}
            updates, forget = list(stored["updates"]), drift.checked_forget(stored["forget"])
            profiles = {k: Profile.from_json(v) for k, v in stored["profiles"].items()}
            hashes = repeats.from_json(stored["hashes"])
        restored = learner.restore(config, file, device)
        return cls(restored, schema, targets, updates, forget, profiles, hashes)

    def serialise(self) -> bytes:
        content = {
            "config": self.learner.config.model_dump(),
            "schema": asdict(self.schema),
            "targets": {task: asdict(target) for task, target in self.targets.items()},
            "updates": self.updates,
            "forget": self.forget,
            "profiles": {task: profile.to_json() for task, profile in self.profiles.items()},
            "hashes": repeats.to_json(self.hashes),
        }
        return self.learner.serialise({TABLE_NOTE: content})

    def configured(self, layers: Sequence[Layer]) -> Self:
        """Apply these settings over its own, for this and later batches."""
        if not any(layers):
            return self
        return replace(self, learner=self.learner.configured(layers, self.schema.regression))

    def known_task(self, task: str | None) -> str:
        """The task that is named, or else the model's only one, or else the default one."""
        if task is None and len(self.targets) == 1:
            return next(iter(self.targets))
        if task is None and DEFAULT_HEAD not in self.targets:
            raise InputError(
                f"Choose one of the model's tasks with --task: {listing(self.targets)}."
            )
        task = task or DEFAULT_HEAD
        if task not in self.targets:
            raise unknown("task", task, self.targets)
        return task

    def _task_and_target(self, reading: Reading) -> tuple[str, Target]:
        """The task that a later batch is for, and its target, which may be new."""
        if reading.regression and not self.schema.regression:
            raise InputError("This model predicts classes. Start a new one for --regression.")
        task = reading.task or self.known_task(None)
        usual = self.targets.get(task) or next(iter(self.targets.values()))
        # The labels of a folder of images are its subfolders, whatever --label says.
        label = reading.label if reading.label and not self.schema.images else usual.label
        target = self.targets.get(task) or _new_target(label, self.learner.config, reading)
        if name_key(label) != name_key(target.label):
            raise InputError(
                f"Task {task!r} predicts {target.label!r}, not {label!r}. Rename the column, or "
                "give the new label a --task of its own."
            )
        return task, replace(target, weight=reading.weight or target.weight)

    def read(self, data: Data, reading: Reading) -> Table:
        """All the rows of labelled `data`."""
        if not isinstance(data, str | PathLike):
            return from_frame(data)
        _, target = self._task_and_target(reading)
        reading = replace(reading, weight=target.weight)
        return joined(batches.read_later(data, self.schema, reading, target.label))

    def cells(self, reading: Reading) -> Cells:
        return Cells(reading.dialect, self.schema.habits, reading.embedder)

    def later_batch(
        self, table: Table, reading: Reading, labeller: Labeller = labelled
    ) -> tuple[str, Batch]:
        """The task that `table` is for, and its rows as a batch."""
        task, target = self._task_and_target(reading)
        if name := batches.input_among([target], self.schema):
            raise InputError(
                f"{name!r} is one of the model's inputs, so it cannot be a label or a weight. "
                "Start a new model that lists it in --ignore."
            )
        cells = self.cells(reading)
        rows = labeller(table, target, cells, self.schema.regression)
        not_inputs = [name for each in (target, *self.targets.values()) for name in each.columns]
        schema, columns = batches.later_schema(rows.table, self.schema, not_inputs, reading, cells)
        return task, batches.to_batch(rows, schema, columns, cells)

    def updates_of(self, task: str) -> list[Update]:
        """Those that stand."""
        return [update for _, update in standing(self.updates) if update["task"] == task]

    def label_range(self, task: str) -> tuple[float, float] | None:
        """The least and the greatest label learned, if they are known."""
        ends = [update["labels"] for update in self.updates_of(task)]
        return (np.min(ends), np.max(ends)) if all(ends) else self.learner.label_range(task)

    def hashes_of(self, updates: Sequence[Update]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Those that cover a whole batch, and those that are a sample of one."""
        pairs = [
            (self.hashes[str(u["id"])], u["rows"]) for u in updates if str(u["id"]) in self.hashes
        ]
        return [h for h, rows in pairs if len(h) == rows], [h for h, rows in pairs if len(h) < rows]

    def require_unseen(self, batch: Batch, task: str) -> None:
        for number, update in standing(self.updates):
            if batch.fingerprint.matches(update):
                raise InputError(
                    f"{batch.source} has the same rows as {described(number, update)}, and "
                    "would count their evidence twice. To learn it anyway, add --force."
                )
        whole, samples = self.hashes_of(self.updates_of(task))
        is_window = repeats.mostly_among(batch.hashes, whole) and batch.has_measurements
        if is_window or repeats.overlap(batch.hashes, whole, samples):
            rows = batch.rows[repeats.among(batch.hashes, repeats.pooled([*whole, *samples]))]
            raise InputError(
                f"{batch.source} repeats {'at least ' * bool(samples)}{len(rows):,} rows that the "
                f"model has learned already, from row {rows[0]}, and would count their evidence "
                "twice. To learn only the others, add --new-rows-only. If they are new "
                "observations that only look the same, add --force."
            )

    def new_rows(self, batch: Batch, task: str) -> Batch:
        """Without those that it has learned. It refuses where it would have to guess."""
        updates, rows = self.updates_of(task), batch.hashes
        whole, samples = self.hashes_of(updates)
        held, doubt = repeats.pooled(whole), ""
        is_old = repeats.among(rows, held)
        # An export that goes back to the first batch with hashes may go back further.
        may_go_back = len(whole) + len(samples) < len(updates) and (
            not whole or repeats.among(rows, whole[0]).any()
        )
        if may_go_back or repeats.among(rows, repeats.pooled(samples)).any():
            doubt = "it may reach back to batches of which the model does not keep each row's hash"
        elif is_old.sum() < len(held):  # or else it is an export of everything so far
            if not repeats.overlap(rows, whole):
                is_old &= repeats.rarely_repeat(rows) and repeats.rarely_repeat(held)
            elif not repeats.rarely_repeat(rows):
                doubt = "many of its rows also repeat by chance"
        if doubt:
            raise InputError(
                f"Cannot tell which rows of {batch.source} are new, since {doubt}. Export only the "
                "new rows, and drop --new-rows-only."
            )
        if is_old.all():
            raise InputError(f"The model has learned every row of {batch.source} already.")
        if not is_old.any():
            self.require_unseen(batch, task)
        return batch.take(~is_old)

    def forecast(
        self, batch: Batch, task: str, progress: Progress | None = None
    ) -> TablePrediction | None:
        """Its prediction of a batch that it is about to learn, unless that is the task's first."""
        if task not in self.targets:
            return None
        with counting(progress, "score", len(batch.y)):
            return self.cautious_prediction(batch.x, task)

    def scored_update(self, batch: Batch, task: str, prediction: TablePrediction | None) -> Update:
        """The record that learning a batch will add, with the scores of its `forecast`."""
        scores, bins, misses = None, None, None
        if prediction is not None:
            if isinstance(prediction, RealPrediction):
                misses = caution.misses(prediction, batch.y, self.profile(task), batch.x)
            scores = scores_beside_baseline(prediction, batch.y)
            bins = drift.calibration(prediction, batch.y)
        known = self.targets[task].classes if task in self.targets else {}
        return {
            "id": 1 + secrets.randbits(52),  # unique among a model's copies, and fits in a double
            "file": batch.source.resolve().name,
            "task": task,
            "rows": len(batch.y),
            "time": now(),
            "new_classes": [name for key, name in batch.target.classes.items() if key not in known],
            "late_columns": batch.schema.late_columns,
            "weight": batch.target.weight,
            "forget": self.forget,
            "score_before": scores,
            "calibration": bins,
            "misses": misses,
            "labels": [batch.y.min().item(), batch.y.max().item()]
            if batch.schema.regression
            else None,
            "repeats": 0,
            "outliers": [],
            **batch.fingerprint.parts,
        }

    def warn_of_surprise(self, update: Update) -> None:
        if (scores := update["score_before"]) is None:
            return
        drift.warn_of_surprise(update["calibration"], self.schema.regression, self.forget)
        # Where earlier batches brought classes, a batch of new ones is usual.
        arrivals = [bool(each["new_classes"]) for each in self.updates_of(update["task"])[1:]]
        if scores.get("unknown_rows") == update["rows"] and arrivals and not any(arrivals):
            warnings.warn(
                "No row of this batch has a class that the model knows. If its labels are only "
                "spelled another way, `pyro-vcl restore` the model, and correct them.",
                stacklevel=4,
            )

    def updated(self, batch: Batch, update: Update, progress: Progress | None = None) -> Self:
        """The model after learning `batch`, whose record is `update`."""
        learner, rates = self.learner.learn(batch, update, progress)
        task, profiles, own = update["task"], dict(self.profiles), Profile.of(batch.x)
        if task in profiles or task not in self.targets:
            profiles[task] = profiles.get(task, Profile()).plus(own)
        targets = {**self.targets, task: batch.target}
        updates = [*self.updates, {**update, "rates": rates}]
        uncounted = self.schema.features if self.targets.keys() - profiles else []
        stay_named = {(old.name, name) for old in uncounted for name in old.categories or ()}

        def named(feature: Feature) -> Feature:
            if not feature.categories:
                return feature
            rows = rows_by_category(feature, [own, *profiles.values()])
            for at, name in enumerate(feature.categories):
                if (feature.name, name) in stay_named and name != feature.hash_of(name):
                    rows[at] = LEAST_NAMED_ROWS
            return feature.with_names(rows, batch.columns[feature.name][1])

        schema = replace(batch.schema, features=list(map(named, batch.schema.features)))
        hashes = repeats.bounded({**self.hashes, str(update["id"]): np.sort(batch.hashes)})
        return type(self)(learner, schema, targets, updates, self.forget, profiles, hashes)

    def warn_of_one_label(self, task: str) -> None:
        classes, labels = self.targets[task].classes, self.learner.label_range(task)
        if len(classes) == 1:
            warnings.warn(
                f"The model has seen one class, {listing(classes.values())}, so it predicts that "
                "with certainty for every row. Learn a batch that has another.",
                stacklevel=2,
            )
        elif labels and labels[0] == labels[1]:  # a network's prior keeps its intervals open
            warnings.warn(
                f"{self.targets[task].label!r} has had one value so far, so the model's intervals "
                "have no width. Learn a batch in which it varies.",
                stacklevel=2,
            )

    def encoded(self, table: Table, cells: Cells, allow_missing: bool = False) -> Encoded:
        """The inputs of rows that are to be predicted."""
        columns = self.schema.read(table, cells, allow_missing)
        return Encoded(self.schema.grown(columns, is_learning=False), columns, len(table))

    def cautious_prediction(self, x: Encoded, task: str, refine: bool = True) -> caution.Cautious:
        target = self.targets[task]
        posterior = partial(self.learner.predictive, task=task, target=target, refine=refine)
        _, deviation = target.scaling or (0, 1)
        effects = Effects(posterior, self.profile(task), x.schema)
        return caution.cautious(x, effects, deviation, self.updates_of(task))

    def profile(self, task: str) -> Profile:
        return self.profiles.get(task) or Profile.assumed(self.schema, self.learner.ranges(task))

    def effects(self, task: str, schema: Schema | None = None) -> Effects:
        """For rows of the `schema` that `encoded` gave them, or else of its own."""
        return Effects(
            partial(self.cautious_prediction, task=task), self.profile(task), schema or self.schema
        )

    def evaluate(self, data: Data, reading: Reading, refine: bool) -> dict[str, Any]:
        task, cells = self.known_task(reading.task), self.cells(reading)
        table, target = self.read(data, reading), self.targets[task]
        rows = labelled(table, replace(target, weight=None), cells, self.schema.regression)
        self.schema.require_room(rows.table)
        x = self.encoded(rows.table, cells, reading.allow_missing)
        if target.weight:
            warnings.warn(
                "These scores count every row once, but the model was weighted by "
                f"{target.weight!r}.",
                stacklevel=2,
            )
        self.warn_of_one_label(task)
        prediction = self.cautious_prediction(x, task, refine)
        scores = scores_beside_baseline(prediction, rows.y)
        if isinstance(prediction, ClassPrediction):
            return scores | scores_by_class(prediction, rows.y, list(rows.target.classes.values()))
        errors = prediction.mean.flatten().numpy() - rows.y
        size, bias = float(np.abs(errors).mean()), float(errors.mean())
        return scores | {"mean_absolute_error": size, "bias": bias}

    def summary(self, importance: bool = False) -> dict[str, Any]:
        def describe(target: Target) -> dict[str, Any]:
            classes = list(target.classes.values())
            return {"label": target.label, "weight": target.weight, "classes": classes}

        names, units = [f.name for f in self.schema.features], self.schema.habits.units
        summary = {
            "kind": "regression" if self.schema.regression else "classification",
            "learner": self.learner.name,
            "tasks": {task: describe(target) for task, target in self.targets.items()},
            "columns": [asdict(feature) for feature in self.schema.features],
            "ignored": self.schema.ignored,
            "awaited": self.schema.awaited,
            "dialect": asdict(self.schema.habits.dialect),
            "units": {name: units[name_key(name)] for name in names if name_key(name) in units},
            "images": asdict(self.schema.images) if self.schema.images else None,
            "updates": deepcopy(list(self.updates)),
            "forget": self.forget,
            **self.learner.summary(),
        }
        if importance:
            effects = {task: self.effects(task) for task in self.targets}
            summary["typical_row"] = {task: each.typical_row() for task, each in effects.items()}
            summary["importance"] = {task: each.importances() for task, each in effects.items()}
        return summary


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
    learner = _network_learner() if needs_network(layers) else ExactLearner
    cells = Cells(reading.dialect, embedder=reading.embedder)
    regression = reading.regression or config.predicts_numbers
    target = _new_target(batches.find_label(table, reading.label, images), config, reading)
    target = replace(target, weight=reading.weight)
    rows = labeller(table, target, cells, regression)
    blank = learner.schema_type([], regression, images=images)
    schema, columns = batches.first_schema(rows.table, blank, target, reading, cells)
    batch = batches.to_batch(rows, schema, columns, cells)
    return TableModel(learner.create(config, schema, device), schema), batch
