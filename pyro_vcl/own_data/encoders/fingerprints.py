"""Recognising a batch that has been learned before, in any order, format or dialect."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..readers.table import name_key
from .features import Feature, Values, is_empty, name_identities
from .schema import Columns, Schema

# A spreadsheet keeps 15 digits, and some parsers miss the last bit.
RELATIVE_ERROR = 1e-14
CHUNK_ROWS = 2**14


@dataclass(frozen=True)
class Fingerprint:
    """A hash alone would tell a file from its copy in a spreadsheet, so this has two parts.

    The digest is a sum of the rows' hashes, with their numbers in single precision. The residue is
    a randomly weighted sum of the digits that single precision drops.
    """

    schema: Schema
    columns: Columns
    labels: Values
    weights: np.ndarray

    def to_json(self) -> dict[str, Any]:
        return dict(zip(("fingerprint", "residue", "slack", "weighing"), self._sums, strict=True))

    def matches(self, update: Mapping[str, Any]) -> bool:
        if "residue" not in update:
            return update["rows"] == self._rows and update["fingerprint"] == self._older_digest
        return have_same_rows(self.to_json(), update)

    def weighs_like(self, update: Mapping[str, Any]) -> bool:
        """Whether each row has the weight that it had then."""
        own = self.to_json()["weighing"]
        return math.isclose(own, update.get("weighing", own), rel_tol=1e-11)

    @property
    def _rows(self) -> int:
        return len(self.labels[0] if isinstance(self.labels, tuple) else self.labels)

    @cached_property
    def _parts(self) -> dict[int, tuple[Feature, Values]]:
        """A column that arrived later must not make an old batch look new, so none is empty."""
        parts = [(feature, self.columns[feature.name]) for feature in self.schema.features]
        used = {at: p for at, p in enumerate(parts) if not (self.schema.grows and is_empty(p[1]))}
        return used | {-1: (Feature(""), self.labels)}

    @cached_property
    def _sums(self) -> tuple[str, float, float, float]:
        """The digest, the residue, how far rounding could move it, and a random sum of weights."""
        parts = list(self._parts.values())
        salts = _mixed(name_identities([name_key(f.name) for f, _ in parts]).astype(np.uint64))
        names = [name_identities(v[1]) if isinstance(v, tuple) else None for _, v in parts]
        digest, residue, squares, weighing = 0, 0.0, 0.0, 0.0
        for at in range(0, self._rows, CHUNK_ROWS):
            rows = slice(at, at + CHUNK_ROWS)
            keys, dropped = np.zeros(min(CHUNK_ROWS, self._rows - at), np.uint64), []
            for (feature, values), salt, known in zip(parts, salts, names, strict=True):
                if known is not None:
                    keys += _mixed(known.astype(np.uint64) + salt)[values[0][rows]]
                    continue
                numbers = np.asarray(values[rows])
                keys += _mixed(_identities(feature, numbers).astype(np.uint64) + salt)
                if not feature.clock:
                    dropped.append((salt, numbers))
            keys = _mixed(keys)
            digest = (digest + int(keys.sum())) % 2**64
            weighing += float(self.weights[rows] @ (keys >> np.uint64(1)).view(np.int64)) / 2**63
            for salt, numbers in dropped:
                with np.errstate(invalid="ignore"):
                    lost = 1 - numbers.astype(np.float32) / numbers
                lost[np.isnan(lost)] = 0
                residue += float(lost @ (keys * (salt | np.uint64(1))).view(np.int64)) / 2**63
            if not at:  # errors add up at random, unless the rows repeat each other
                distinct = len(np.unique(keys))
                copies = len(keys) / distinct if 2 * distinct > len(keys) else self._rows / distinct
                squares = len(dropped) * self._rows * copies
        return f"{digest:016x}", residue, 3 * RELATIVE_ERROR * math.sqrt(squares), weighing

    @cached_property
    def _older_digest(self) -> str:
        """As formats 1 to 4 have it: a hash of the sorted rows."""
        rows = np.empty((self._rows, len(self._parts)), "<u4")
        for at, (feature, values) in enumerate(self._parts.values()):
            rows[:, at] = _identities(feature, values)
        rows.view(f"S{rows[0].nbytes}")[:, 0].sort()
        digest = hashlib.sha256(rows.data)
        if self.schema.grows:
            digest.update(str(list(self._parts)[:-1]).encode())
        return digest.hexdigest()


def have_same_rows(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    gap = abs(one["residue"] - other["residue"])
    return one["fingerprint"] == other["fingerprint"] and gap <= one["slack"]


def _identities(feature: Feature, values: Values) -> np.ndarray:
    """32 bits for each cell, which identify its value however it was written."""
    if isinstance(values, tuple):
        return name_identities(values[1])[values[0]]
    if feature.clock:  # to the second
        return np.nan_to_num(values * 86400).round().astype(np.int64).astype(np.uint32)
    singles = values.astype(np.float32) + 0  # adding zero turns −0 into 0
    singles[np.isnan(singles)] = np.inf
    return singles.view(np.uint32)


def _mixed(keys: np.ndarray) -> np.ndarray:
    """The last step of SplitMix64, which spreads each bit over all the others."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))
