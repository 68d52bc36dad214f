"""A model's record of its updates. docs/formats.md lists the keys that users read.

The others are:
    id: A random number, by which a merge tells copies' batches apart.
    fingerprint, residue, slack, weighing: The parts of its `Fingerprint`, which covers any rows
        that were left out too. `hashed` says whether that is over "each row" or the "sorted rows".
    weight, late_columns: Its column of weights, and those in use that came after the first batch.
    labels: A regression's least and greatest.
    misses: A regression's rows, and the labels outside their 90% intervals: within the ranges
        learned, and then outside them. `None` after a merge, or if an earlier batch was unlearned.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

Update = Mapping[str, Any]
Rates = list[tuple[float, float]]
"""The rates of forgetting in use after an update, each with its weight."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def identity(update: Update) -> tuple[Any, ...]:
    return update["id"] or update["fingerprint"], update["time"]


def erased(update: Update) -> Update:
    """What is left of an unlearned batch's record: enough for a merge to know it."""
    kept = {key: update[key] for key in ("id", "task", "time", "forget")}
    empty = {"rows": 0, "repeats": 0, "new_classes": [], "outliers": []}
    return {**dict.fromkeys(update), **kept, **empty, "unlearned": now()}


def standing(updates: Sequence[Update]) -> Iterator[tuple[int, Update]]:
    """The updates that have not been unlearned, with their numbers."""
    return ((at, update) for at, update in enumerate(updates, 1) if "unlearned" not in update)


def described(number: int, update: Update) -> str:
    return f"update {number} ({update['file'] or 'unlearned'})"


def described_outliers(outliers: Sequence[Mapping[str, Any]], most: int = 6) -> str:
    named = ", ".join(f"row {each['row']} ({each['label']:,.10g})" for each in outliers[:most])
    return f"{named} and {len(outliers) - most:,} more" if outliers[most:] else named
