"""Dividing a posterior by a batch's likelihood, and multiplying posteriors that share a base."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ..errors import InputError, listing
from .encoders.batches import Batch, Reading, to_batch
from .encoders.fingerprints import have_same_rows
from .encoders.labels import labelled
from .encoders.merging import merged_schema
from .journal import Update, described, identity, now, standing
from .learners.exact import ExactLearner
from .model import TableModel
from .readers.sources import shown
from .readers.table import Table, name_key

Site = tuple[str, TableModel]
"""A copy of a model, and what to call it."""


def require_exact(model: TableModel, purpose: str) -> ExactLearner:
    if not isinstance(model.learner, ExactLearner):
        raise InputError(
            f"A network cannot {purpose}: its posterior is an approximation, in which the batches "
            "are not kept apart. `pyro-vcl restore` undoes its last update. For this, start a "
            "model with no network options."
        )
    return model.learner


def unlearned(model: TableModel, table: Table, reading: Reading) -> TableModel:
    learner, task = require_exact(model, "unlearn a batch"), model.known_task(reading.task)
    number, update, batch = _find(model, table, reading)
    if "id" not in update or update.get("approximate"):
        cause = "an approximate merge" if "id" in update else "a model file of an older format"
        raise InputError(
            f"{shown(table.path)} is {described(number, update)}, which came through {cause} and "
            "cannot be taken back exactly. Learn the other batches into a new model."
        )
    others = [other["task"] for at, other in standing(model.updates) if at != number]
    if not others:
        raise InputError(
            f"{shown(table.path)} is the model's only batch. Delete the model instead."
        )
    targets = dict(model.targets)
    if task in others:
        learner, targets[task] = learner.unlearn(batch, task, targets[task], update)
    else:
        learner = learner.without(task)
        del targets[task]
    if number == 1 and any(
        feature.is_numeric or feature.clock for feature in model.schema.features
    ):
        warnings.warn(
            "That was the model's first batch, and the scales that it set remain. If its inputs "
            "were wrong, and not only its labels, learn the other batches into a new model.",
            stacklevel=3,
        )
    updates = list(model.updates)
    updates[number - 1] = {**update, "unlearned": now()}
    return replace(model, learner=learner, targets=targets, updates=updates)


def _find(model: TableModel, table: Table, reading: Reading) -> tuple[int, Update, Batch]:
    """The newest update that learned these rows, and the rows as it encoded them."""
    task, present = model.known_task(reading.task), set(map(name_key, table.names))

    @cache
    def as_learned(weight: str | None, unused: frozenset[str]) -> Batch:
        target, cells = replace(model.targets[task], weight=weight), model.cells(reading)
        with warnings.catch_warnings(action="ignore"):  # they were given when it was learned
            rows = labelled(table.without(unused), target, cells, model.schema.regression)
            columns = model.schema.read(rows.table, cells, allow_missing=True)
        return to_batch(rows, model.schema, columns, cells)

    late, problems = set(model.schema.late_columns), []
    for number, update in reversed(list(enumerate(model.updates, 1))):
        weight = update.get("weight")
        if update["task"] != task or (weight and name_key(weight) not in present):
            continue
        batch = as_learned(weight, frozenset(late.difference(update.get("late_columns", late))))
        if not batch.fingerprint.matches(update):
            continue
        if "unlearned" in update:
            problems.append(f"is {described(number, update)}, which has been unlearned already.")
        elif not batch.fingerprint.weighs_like(update):
            problems.append(
                f"has the rows of {described(number, update)}, but other weights in {weight!r}. "
                "Give the file as it was learned."
            )
        else:
            return number, update, batch
    problems.append(
        "is not a batch that the model has learned. Give a whole batch, as it was learned; "
        "`pyro-vcl inspect` lists them."
    )
    raise InputError(f"{shown(table.path)} {problems[0]}")


def merged(base: TableModel, sites: Sequence[Site], approximate: bool) -> TableModel:
    if len(sites) < 2:
        raise InputError("A merge takes at least two copies of the base.")
    copies = [model for _, model in sites]
    learner, *learners = (require_exact(model, "be merged") for model in (base, *copies))
    own = [(name, at, update) for name, model in sites for at, update in _since(base, name, model)]
    _require_each_once(own)
    _require_one_start(base, sites)
    schema, conflicts = merged_schema([model.schema for model in (base, *copies)])
    if conflicts and not approximate:
        raise InputError(
            f"The copies scale or hash {listing(conflicts)} differently, since the base had not "
            "settled how. For an exact merge, start from a base that has learned such values. "
            "Or add --approximate, which takes the first copy's way for all."
        )
    targets = dict(base.targets)
    for task, target in (item for model in copies for item in model.targets.items()):
        targets[task] = targets.get(task, target).with_classes(target.classes)
    spoken_for = {name_key(name) for target in targets.values() for name in target.columns}
    if both := [
        feature.name for feature in schema.features if name_key(feature.name) in spoken_for
    ]:
        raise InputError(
            f"{both[0]!r} is an input in one copy, and a label or a weight in another. Learn one "
            "copy's batches again without it."
        )
    classes = [{task: list(t.classes) for task, t in m.targets.items()} for m in (base, *copies)]
    learner = learner.merged(learners, classes, targets)
    marks = {"approximate": True} if conflicts else {}
    updates = sorted(({**update, **marks} for *_, update in own), key=lambda update: update["time"])
    return TableModel(learner, schema, targets, [*base.updates, *updates])


def _since(base: TableModel, name: str, copy: TableModel) -> list[tuple[int, Update]]:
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
        if "id" not in update or update["forget"] != 1:
            cause = "with --forget" if "id" in update else "in a model file of an older format"
            raise InputError(
                f"{name} learned {described(number, update)} {cause}, so its evidence cannot be "
                "told from the base's. Learn that batch again, from the base, with --forget 1."
            )
    return own


def _require_each_once(own: Sequence[tuple[str, int, Update]]) -> None:
    """Within one copy, a repeat was forced, and so is meant."""
    by_digest: dict[str, list[tuple[str, int, Update]]] = {}
    for name, number, update in own:
        for other_name, other_number, other in by_digest.setdefault(update["fingerprint"], []):
            is_repeat = name != other_name and have_same_rows(update, other)
            is_repeat &= "unlearned" not in {*update, *other} and update["task"] == other["task"]
            if is_repeat or update["id"] == other["id"]:
                raise InputError(
                    f"In {other_name}, {described(other_number, other)} is the same batch as "
                    f"{described(number, update)} in {name}, and it would count "
                    "twice. Unlearn it from one of them, or give a --base that has learned it."
                )
        by_digest[update["fingerprint"]].append((name, number, update))


def _require_one_start(base: TableModel, sites: Sequence[Site]) -> None:
    starters: dict[str, str] = {}
    for name, model in sites:
        for task in model.targets.keys() - base.targets.keys():
            if task in starters:
                raise InputError(
                    f"{starters[task]} and {name} each started the task {task!r}, so their heads "
                    "share no features. Let the base learn a batch of it first."
                )
            starters[task] = name
