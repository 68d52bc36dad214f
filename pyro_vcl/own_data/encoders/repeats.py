"""Finding the rows that a model has learned, by the sorted hashes that it keeps of each batch."""

import base64
import math
from collections.abc import Mapping, Sequence

import numpy as np

Hashes = Mapping[str, np.ndarray]
"""By each update's id, the oldest first."""

MAX_HASHES = 500_000
SAMPLE = 128  # what is left of an old batch beyond that: its least hashes, which are a random few
FALSE_ALARMS = 1e-4
MOST_COPIES = 1000  # a commoner row says little, and takes long
FEW_COPIES, LEEWAY = 3, 4
RARELY, MOSTLY, LEAST_REPEATS = 0.05, 0.6, 3


def to_json(hashes: Hashes) -> dict[str, str]:
    return {k: base64.b64encode(own.astype("<u8").tobytes()).decode() for k, own in hashes.items()}


def from_json(stored: Mapping[str, str]) -> Hashes:
    return {key: np.frombuffer(base64.b64decode(text), "<u8") for key, text in stored.items()}


def bounded(hashes: Hashes) -> Hashes:
    """The newest batches stay whole, as far as there is room."""
    room, kept = MAX_HASHES, {}
    for key, own in reversed(list(hashes.items())):
        kept[key] = own if len(own) <= max(room, SAMPLE) else own[:SAMPLE].copy()
        room -= len(kept[key])
    return {key: kept[key] for key in hashes}


def pooled(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.sort(np.concatenate([np.empty(0, np.uint64), *parts]))


def among(rows: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Which `rows` the sorted hashes `held` account for. Each accounts for one copy at most."""
    order = rows.argsort(kind="stable")
    ordered, found = rows[order], np.zeros(len(rows), bool)
    earlier_copies = np.arange(len(rows)) - ordered.searchsorted(ordered)
    found[order] = earlier_copies < held.searchsorted(ordered, "right") - held.searchsorted(ordered)
    return found


def rarely_repeat(rows: np.ndarray) -> bool:
    return len(np.unique(rows)) >= (1 - RARELY) * len(rows)


def mostly_among(rows: np.ndarray, whole: Sequence[np.ndarray]) -> bool:
    """As in a rolling window, which may be too short for `overlap` to be sure of."""
    held, least = pooled(whole), max(LEAST_REPEATS, MOSTLY * len(rows))
    return among(rows, held).sum() >= least and rarely_repeat(held)


def overlap(
    rows: np.ndarray, whole: Sequence[np.ndarray], samples: Sequence[np.ndarray] = ()
) -> bool:
    """Whether more `rows` are in these `whole` batches, or `samples`, than chance explains."""
    # The newest also stands alone, since repeats that were once let in would pass for chance.
    pairs = [(pooled(whole), rows), *((newest, rows) for newest in whole[1:][-1:])]
    pairs += [(own[own < own[-1]], rows[rows < own[-1]]) for own in samples]
    return any(_evidence(*pair) > math.log(len(pairs) / FALSE_ALARMS) for pair in pairs)


def _evidence(old: np.ndarray, new: np.ndarray) -> float:
    """In nats, against the rows' repeating by chance.

    Chance puts the copies of a row on one side as readily as on both. This is Chernoff's bound on
    the share of the pairs of copies that lie across the two sides.
    """
    if not among(new, old).any():
        return 0.0
    _, row, copies = np.unique(np.append(old, new), return_inverse=True, return_counts=True)
    in_new = np.bincount(row[len(old) :], minlength=len(copies))
    # Drift may make a common row far commoner, so its copies are allowed the likeliest odds of all.
    odds_of_few = min(LEEWAY * min(len(old), len(new)) / len(row), 0.5)
    tilts, bounds = np.geomspace(0.1, 1e4, 40)[:, None], np.zeros(40)
    for count in np.unique(copies[(copies > 1) & (copies <= MOST_COPIES)]).tolist():
        k, odds = np.arange(count + 1), odds_of_few if count <= FEW_COPIES else 0.5
        ways = np.append(0, np.log((count - k[:-1]) / k[1:]).cumsum())
        log_chances = ways + k * math.log(odds) + (count - k) * math.log(1 - odds)
        across, seen = k * (count - k) / (count * (count - 1)), in_new[copies == count]
        bounds += tilts[:, 0] * across[seen].sum()
        bounds -= len(seen) * np.logaddexp.reduce(log_chances + tilts * across, axis=1)
    return float(bounds.max())
