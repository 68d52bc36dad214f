"""Dividing a posterior by a batch's likelihood, and multiplying posteriors that share a base."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import combinations
from typing import Any

import numpy as np

from ..errors import InputError, listing
from .encoders import repeats
from .encoders.batches import Batch, Data, Reading, input_among, to_batch
from .encoders.embedded import Embedded
from .encoders.features import Feature
from .encoders.fingerprints import have_same_rows
from .encoders.labels import labelled
from .encoders.schema import Schema
from .encoders.targets import Target
from .journal import Update, described, erased, identity, standing
from .model import TableModel
from .profiles import Profile, rows_by_category
from .readers.cells import Cells, Habits
from .readers.request import Dialect
from .readers.table import Table, name_key

NOT_APART = "is stored in one sum with other batches"
Copy = tuple[str, TableModel]
"""What messages call a copy of a model, and that copy."""


def unlearned(model: TableModel, data: Data, reading: Reading) -> TableModel:
    """The model as if it had never learned the batch `data`."""
    learner, task = model.learner.as_exact("unlearn a batch"), model.known_task(reading.task)
    number, update, batch = _find_update(model, model.read(data, reading), reading)
    if update["id"] is None or "approximate" in update:
        cause = "came through an approximate merge" if update["id"] else NOT_APART
        raise InputError(
            f"{batch.source} is {described(number, update)}, which {cause} and "
            "cannot be taken back exactly. Learn the other batches into a new model."
        )
    updates = list(model.updates)
    updates[number - 1] = erased(update)
    for at, later in enumerate(updates[number:], number):
        if later["task"] == task:  # they may be that batch's fault
            updates[at] = {**later, "misses": None}
    remaining_tasks = {other["task"] for _, other in standing(updates)}
    if not remaining_tasks:
        raise InputError(f"{batch.source} is the model's only batch. Delete the model instead.")
    targets, profiles = dict(model.targets), dict(model.profiles)
    profile = profiles.pop(task, None)
    if task in remaining_tasks:
        learner, targets[task] = learner.unlearn(batch, update, targets[task])
        if profile:
            profiles[task] = profile.minus(Profile.of(batch.x, _added_since(model, update)))
    else:
        learner = replace(learner, blends={k: b for k, b in learner.blends.items() if k != task})
        del targets[task]
    has_scales = any(feature.is_numeric or feature.clock for feature in model.schema.features)
    if number == 1 and has_scales:
        warnings.warn(
            "That was the model's first batch, and the scales that it set remain. If its inputs "
            "were wrong, and not only its labels, learn the other batches into a new model.",
            stacklevel=3,
        )
    model = replace(model, learner=learner, targets=targets, updates=updates, profiles=profiles)
    model = replace(model, hashes={k: h for k, h in model.hashes.items() if k != str(update["id"])})
    return _without_unused_inputs(model) if profiles.keys() == targets.keys() else model


def _without_unused_inputs(model: TableModel) -> TableModel:
    """Without the categories and late columns that no standing batch has."""

    def pruned(feature: Feature) -> Feature:
        if not feature.categories:
            return feature
        rows = rows_by_category(feature, model.profiles.values())
        kept = [name for name, count in zip(feature.categories, rows, strict=True) if count]
        return replace(feature, categories=kept).with_names(rows[rows > 0])

    schema = model.schema
    unused = frozenset.intersection(*(_added_since(model, u) for _, u in standing(model.updates)))
    gone = set(map(name_key, unused))
    remembered = schema.habits.units, schema.habits.zones
    kept: list[Any] = [{k: v for k, v in each.items() if k not in gone} for each in remembered]
    features = [pruned(feature) for feature in schema.features if feature.name not in unused]
    schema = replace(schema, features=features, habits=Habits(schema.habits.dialect, *kept))
    profiles = {task: profile.within(schema) for task, profile in model.profiles.items()}
    learner = model.learner.as_exact("unlearn a batch").within(schema)
    return replace(model, learner=learner, schema=schema, profiles=profiles)


def _added_since(model: TableModel, update: Update) -> frozenset[str]:
    late, in_use = frozenset(model.schema.late_columns), update["late_columns"]
    return late.difference(late if in_use is None else in_use)


def _find_update(model: TableModel, table: Table, reading: Reading) -> tuple[int, Update, Batch]:
    """The newest update that learned these rows, and the rows as it encoded them."""
    task, present = model.known_task(reading.task), set(map(name_key, table.names))

    @cache
    def as_learned(weight: str | None, unused: frozenset[str]) -> Batch:
        target = replace(model.targets[task], weight=weight)
        cells = Cells(reading.dialect, model.schema.habits, reading.embedder, is_strict=False)
        with warnings.catch_warnings(action="ignore"):  # they were given when it was learned
            rows = labelled(table.without(unused), target, cells, model.schema.regression)
            columns = model.schema.read(rows.table, cells, allow_missing=True)
        return to_batch(rows, model.schema, columns, cells)

    problem = (
        "is not a batch that the model has learned, or it has been unlearned already. Give a whole "
        "batch, as it was learned; `pyro-vcl inspect` lists them."
    )
    for number, update in reversed(list(standing(model.updates))):
        weight = update["weight"]
        if update["task"] != task or (weight and name_key(weight) not in present):
            continue
        batch = as_learned(weight, _added_since(model, update))
        if not batch.fingerprint.matches(update):
            continue
        if batch.fingerprint.has_weights_of(update):
            return number, update, _rows_learned(model, batch, update)
        problem = (
            f"has the rows of {described(number, update)}, but other weights in {weight!r}. Give "
            "the file as it was learned."
        )
    raise InputError(f"{table.path} {problem}")


def _rows_learned(model: TableModel, batch: Batch, update: Update) -> Batch:
    """Without the rows that `update` left out, which may now come in another order."""
    if len(batch.y) == update["rows"]:
        return batch
    is_learned = ~np.isin(batch.y, [each["label"] for each in update["outliers"]])
    if whole := model.hashes_of([update])[0]:
        is_learned = repeats.among(batch.hashes, *whole)
    if is_learned.sum() != update["rows"]:
        raise InputError(
            f"The model learned only some rows of {batch.source}, and can no longer tell which. "
            "Learn the other batches into a new model."
        )
    return batch.take(is_learned)


def merged(base: TableModel, named: Sequence[Copy], approximate: bool) -> TableModel:
    """A model that has learned the base's batches once, and each copy's own."""
    if len(named) < 2:
        raise InputError("A merge takes at least two copies of the base.")
    copies = [copy for _, copy in named]
    learners = [(model.learner.as_exact("be merged"), model.targets) for model in (base, *copies)]
    own = [
        (name, number, update)
        for name, copy in named
        for number, update in _updates_since(base, name, copy)
    ]
    _require_each_batch_once(own)
    targets = _merged_targets(base, named)
    if not approximate:
        _require_each_row_once(base, named)
    schema, conflicts = _merged_schema([model.schema for model in (base, *copies)])
    if conflicts and not approximate:
        raise InputError(
            f"The copies scale or hash {listing(conflicts)} differently, since the base had not "
            "settled how. For an exact merge, start from a base that has learned such values. "
            "Or add --approximate, which takes the first copy's way for all."
        )
    if name := input_among(targets.values(), schema):
        raise InputError(
            f"{name!r} is an input in one copy, and a label or a weight in another. Learn one "
            "copy's batches again without it."
        )
    base_learner, _ = learners[0]
    learner = base_learner.merged(learners, targets)
    # Each copy missed without the others' batches, so its misses say little about their merge.
    marks = {"misses": None} | ({"approximate": True} if conflicts else {})
    updates = sorted(({**update, **marks} for *_, update in own), key=lambda update: update["time"])
    profiles = _merged_profiles(base, copies)
    every = [*base.updates, *updates]
    known = {key: own for model in (base, *copies) for key, own in model.hashes.items()}
    hashes = {key: known[key] for update in every if (key := str(update["id"])) in known}
    return TableModel(learner, schema, targets, every, 1.0, profiles, repeats.bounded(hashes))


def _require_each_row_once(base: TableModel, named: Sequence[Copy]) -> None:
    shared = set(map(identity, base.updates))

    def own(copy: TableModel, task: str) -> np.ndarray:
        updates = [each for each in copy.updates_of(task) if identity(each) not in shared]
        return repeats.pooled(copy.hashes_of(updates)[0])

    for (name, copy), (other_name, other) in combinations(named, 2):
        if any(repeats.overlap(own(copy, task), [own(other, task)]) for task in copy.targets):
            raise InputError(
                f"{name} and {other_name} have learned some of the same rows, which would count "
                "twice. Unlearn them from one. If they only look the same, add --approximate."
            )


def _merged_profiles(base: TableModel, copies: Sequence[TableModel]) -> dict[str, Profile]:
    profiles: dict[str, Profile] = {}
    for task, own in (item for copy in copies for item in copy.profiles.items()):
        if task in profiles:
            own = profiles[task].plus(own).plus(base.profiles[task], -1)
        profiles[task] = own
    return profiles


def _updates_since(base: TableModel, name: str, copy: TableModel) -> list[tuple[int, Update]]:
    """The updates that a copy has beyond the base's."""
    held = {identity(update): update for update in copy.updates}
    for number, update in enumerate(base.updates, 1):
        if identity(update) not in held:
            raise InputError(
                f"{name} does not descend from the base: it lacks the base's "
                f"{described(number, update)}. Give as --base the model that every copy began as."
            )
        if ("unlearned" in update) != ("unlearned" in held[identity(update)]):
            raise InputError(
                f"Of {name} and the base, only one has unlearned {described(number, update)}. "
                "Unlearn it from the base and from every copy, and then merge."
            )
    shared = set(map(identity, base.updates))
    own = [
        (at, update) for at, update in enumerate(copy.updates, 1) if identity(update) not in shared
    ]
    for number, update in own:
        if update["id"] is None or update["forget"] != 1:
            cause = "was learned with --forget" if update["id"] else NOT_APART
            raise InputError(
                f"In {name}, {described(number, update)} {cause}, so its evidence cannot be "
                "told from the base's. Learn that batch again, from the base, with --forget 1."
            )
    return own


def _require_each_batch_once(own: Sequence[tuple[str, int, Update]]) -> None:
    """Refuse a batch that two copies share. A repeat within one copy took --force, so is meant."""
    for at, (name, number, update) in enumerate(own):
        for other_name, other_number, other in own[:at]:
            both_count = "unlearned" not in update and "unlearned" not in other
            is_rival = name != other_name and both_count and update["task"] == other["task"]
            if update["id"] == other["id"] or (is_rival and have_same_rows(update, other)):
                raise InputError(
                    f"In {other_name}, {described(other_number, other)} is the same batch as "
                    f"{described(number, update)} in {name}, and it would count "
                    "twice. Unlearn it from one of them, or give a --base that has learned it."
                )


def _merged_targets(base: TableModel, named: Sequence[Copy]) -> dict[str, Target]:
    """Every task, with every copy's classes. One copy alone may start a task."""
    targets = dict(base.targets)
    starters: dict[str, str] = {}
    for name, copy in named:
        for task, target in copy.targets.items():
            if task in starters:
                raise InputError(
                    f"{starters[task]} and {name} each started the task {task!r}, so their heads "
                    "share no features. Let the base learn a batch of it first."
                )
            if task not in targets:
                starters[task], targets[task] = name, target
            targets[task] = targets[task].with_classes(target.classes)
    return targets


def _merged_schema(schemas: Sequence[Schema]) -> tuple[Schema, list[str]]:
    """The union of `schemas`, of which the base's is first, and the columns that they dispute.

    A column is disputed if the union encodes it otherwise than some copy did.
    """
    versions: dict[str, list[Feature]] = defaultdict(list)
    for schema in schemas:
        for feature in schema.features:
            versions[name_key(feature.name)].append(feature)
    features, conflicts = [], []
    for each in versions.values():
        merged = _merged_feature(each)
        features.append(merged)
        if not all(_encodes_alike(own, merged) for own in each):
            conflicts.append(merged.name)

    def unused(names: list[str]) -> list[str]:
        return list({name_key(n): n for n in names if name_key(n) not in versions}.values())

    ignored = unused([name for schema in schemas for name in schema.ignored])
    awaited = unused([name for schema in schemas for name in schema.awaited if name not in ignored])
    habits = _merged_habits([schema.habits for schema in schemas])
    schema = replace(schemas[0], features=features, ignored=ignored, awaited=awaited, habits=habits)
    return schema, conflicts


def _merged_feature(versions: Sequence[Feature]) -> Feature:
    first = next((feature for feature in versions if not feature.is_constant), versions[0])
    if len({_kind_of(feature) for feature in versions}) > 1:
        raise InputError(
            f"The copies read {first.name!r} as different kinds of column. Let the base learn a "
            "batch that has it, and start the copies from there."
        )
    if first.categories is None:
        return replace(first, flags_missing=any(feature.flags_missing for feature in versions))
    by_hash: dict[str, str] = {}
    for name in (name for feature in versions for name in feature.categories or ()):
        if by_hash.setdefault(hashed := first.hash_of(name), name) == hashed:
            by_hash[hashed] = name  # one copy may have had the rows to name it
    buckets = max(feature.buckets for feature in versions)
    return replace(first, categories=list(by_hash.values()), buckets=buckets)


def _kind_of(feature: Feature) -> tuple[object, ...]:
    if isinstance(feature, Embedded):
        return feature.width, feature.encoder
    return feature.categories is None, feature.clock, feature.is_verbatim, feature.keeps_case


def _encodes_alike(own: Feature, merged: Feature) -> bool:
    """Whether `merged` encodes the rows that `own` has seen as `own` did."""
    if own.categories is not None:
        return not own.buckets or len(own.categories) == len(merged.categories or ())
    return own.offset == merged.offset and (own.is_constant or own.scale == merged.scale)


def _merged_habits(habits: Sequence[Habits]) -> Habits:
    units: dict[str, str] = {}
    for name, unit in (item for each in habits for item in each.units.items()):
        if units.setdefault(name, unit) != unit:
            raise InputError(
                f"The copies learned {name!r} in {units[name]!r} and in {unit!r}. Convert one "
                "copy's batches, and learn them again."
            )
    ends = {k: [end for h in habits for end in h.zones.get(k, ())] for e in habits for k in e.zones}
    zones = {key: (min(offsets), max(offsets)) for key, offsets in ends.items()}
    return Habits(reduce(Dialect.over, (each.dialect for each in habits)), units, zones)
