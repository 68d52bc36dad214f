"""One schema for copies of a model that have met different categories and columns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ...errors import InputError
from ..readers.cells import Habits
from ..readers.request import Dialect
from ..readers.table import name_key
from .embedded import Embedded
from .features import Feature
from .schema import Schema


def merged_schema(schemas: Sequence[Schema]) -> tuple[Schema, list[str]]:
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
