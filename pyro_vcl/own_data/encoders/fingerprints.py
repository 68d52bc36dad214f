"""Recognising a batch that has been learned before, in any order, format or dialect."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .features import Feature, Values, is_empty, name_identities
from .schema import Columns, Schema

# A spreadsheet keeps 15 digits, and some parsers miss the last bit.
RELATIVE_ERROR = 1e-14


@dataclass(frozen=True)
class Fingerprint:
    """A hash alone would tell a file from its copy in a spreadsheet, so this has two parts.

    Attributes:
        digest: Of the sorted rows, with their numbers in single precision.
        residue: A randomly weighted sum of the digits that single precision drops.
        slack: How far rounding could move the residue.
    """

    digest: str = ""
    residue: float = 0.0
    slack: float = 0.0

    def matches(self, update: Mapping[str, Any]) -> bool:
        """The updates of older models have no residue."""
        gap = abs(update.get("residue", self.residue) - self.residue)
        return update["fingerprint"] == self.digest and gap <= self.slack


def fingerprint(schema: Schema, columns: Columns, labels: Values) -> Fingerprint:
    # A column that arrived later must not make an old batch look new, so empty ones are left out.
    used = {
        place: (feature, columns[feature.name])
        for place, feature in enumerate(schema.features)
        if not (schema.grows and is_empty(columns[feature.name]))
    }
    parts = [*used.values(), (Feature("label"), labels)]
    count = len(labels[0] if isinstance(labels, tuple) else labels)
    rows, keys = np.empty((count, len(parts)), "<u4"), np.zeros(count, np.uint32)
    for at, (feature, values) in enumerate(parts):
        rows[:, at] = identities = _identities(feature, values)
        keys = _mixed(keys + identities)
    residue, cells = 0.0, 0
    for feature, values in parts:
        if not isinstance(values, tuple) and not feature.clock:
            keys = _mixed(keys + 1)
            with np.errstate(invalid="ignore"):
                dropped = np.nan_to_num(1 - values.astype(np.float32) / values, copy=False)
            residue, cells = residue + float(dropped @ (keys / 2**31 - 1)), cells + count
    rows.view(f"S{rows[0].nbytes}")[:, 0].sort()
    digest = hashlib.sha256(rows.data)
    if schema.grows:
        digest.update(str(list(used)).encode())
    # Errors add up at random, unless the rows repeat each other.
    terms = 3 * math.sqrt(cells * count / len(np.unique(keys[:10_000])) * min(10_000 / count, 1))
    return Fingerprint(digest.hexdigest(), residue, RELATIVE_ERROR * terms)


def _identities(feature: Feature, values: Values) -> np.ndarray:
    """32 bits for each cell, which identify its value however it was written."""
    if isinstance(values, tuple):
        return name_identities(values[1])[values[0]]
    if feature.clock:  # to the second
        return np.nan_to_num(values * 86400).round().astype(np.int64).astype(np.uint32)
    # Adding zero turns −0 into 0.
    return (np.nan_to_num(values, nan=np.inf).astype(np.float32) + 0).view(np.uint32)


def _mixed(keys: np.ndarray) -> np.ndarray:
    keys = keys * np.uint32(0x9E3779B1)
    return keys ^ (keys >> 15)
