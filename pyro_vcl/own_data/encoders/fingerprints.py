"""Recognising a batch that has been learned before, in any order, format or dialect."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..readers.table import name_key
from .features import Feature, Values, hash_names, is_empty
from .parsing import Columns
from .schema import Schema

# A spreadsheet keeps 15 digits, and some parsers miss the last bit.
RELATIVE_ERROR = 1e-14
SAMPLE_ROWS = 2**14
DROPPED_BITS = np.uint64(16)  # which leaves a double 11 digits


class Fingerprint:
    """A hash of every digit would tell a file from its copy in a spreadsheet, so it has parts.

    - `fingerprint` is the sum of the rows' hashes, with their numbers in single precision.
    - `residue` is a randomly weighted sum of the digits that single precision drops.
    - `slack` is how far rounding alone could move the residue.
    - `weighing` is a randomly weighted sum of the rows' weights.
    """

    def __init__(
        self, schema: Schema, columns: Columns, labels: Values, weights: np.ndarray
    ) -> None:
        # A column that arrived later is empty in an old batch, and must not make it look new.
        used = {
            at: (feature, columns[feature.name])
            for at, feature in enumerate(schema.features)
            if not (schema.grows and is_empty(columns[feature.name]))
        }
        self._columns: list[tuple[Feature, Any]] = [*used.values(), (Feature(""), labels)]
        self._places, self._weights, self._rows = list(used), weights, len(weights)
        # A late column is left out, so that an export that has gained one still has its old rows.
        self._founding = [
            (name_key(f.name), columns[f.name]) for f in schema.features if not f.is_late
        ]
        self._founding += [("", labels), ("\nweight", weights)]

    def of_each_row(self) -> np.ndarray:
        """64 bits, so that no two rows among millions are taken for each other."""
        hashes = np.zeros(self._rows, np.uint64)
        for name, values in self._founding:
            if isinstance(values, tuple):
                bits = _long_hashes(values[1])[values[0]]
            else:
                numbers = np.where(np.isnan(values), np.inf, values.astype(np.float64) + 0)
                bits = (numbers.view(np.uint64) >> (DROPPED_BITS - np.uint64(1))) + np.uint64(1)
                bits >>= np.uint64(1)  # rounded to the nearest
            hashes += _mixed(bits + _long_hashes([name]))
        return _mixed(hashes)

    def matches(self, update: Mapping[str, Any]) -> bool:
        """Whether `update` learned these rows."""
        if update["hashed"] == "sorted rows":
            return update["rows"] == self._rows and update["fingerprint"] in self._sorted_digests
        return have_same_rows(self.parts, update)

    def has_weights_of(self, update: Mapping[str, Any]) -> bool:
        """Whether each row has the weight that it had in `update`."""
        weighing = update["weighing"]
        return weighing is None or math.isclose(self.parts["weighing"], weighing, rel_tol=1e-11)

    @cached_property
    def parts(self) -> dict[str, Any]:
        names = [name_key(feature.name) for feature, _ in self._columns]
        salts = _mixed(hash_names(names).astype(np.uint64))
        hashes, quantities = np.zeros(self._rows, np.uint64), []
        for (feature, values), salt in zip(self._columns, salts, strict=True):
            hashes += _mixed(_cell_bits(feature, values).astype(np.uint64) + salt)
            if not isinstance(values, tuple) and not feature.clock:
                quantities.append((values, salt | np.uint64(1)))
        hashes = _mixed(hashes)
        # Rounding errors add up at random, but copies of one row all err in the same way.
        sample = hashes[:SAMPLE_ROWS]
        distinct = len(np.unique(sample))
        copies = (len(sample) if 2 * distinct > len(sample) else self._rows) / distinct
        return {
            "hashed": "each row",
            "fingerprint": f"{int(hashes.sum()):016x}",
            "residue": sum(_random_sum(_dropped_digits(v), hashes * odd) for v, odd in quantities),
            "slack": 3 * RELATIVE_ERROR * math.sqrt(len(quantities) * self._rows * copies),
            "weighing": _random_sum(self._weights, hashes >> np.uint64(1)),
        }

    @cached_property
    def _sorted_digests(self) -> tuple[str, str]:
        """A hash of the sorted rows, and for an exact head one of the columns' places too."""
        rows = np.empty((self._rows, len(self._columns)), "<u4")
        for at, (feature, values) in enumerate(self._columns):
            rows[:, at] = _cell_bits(feature, values)
        rows.view(f"S{rows[0].nbytes}")[:, 0].sort()
        digest = hashlib.sha256(rows.data)
        of_rows = digest.hexdigest()
        digest.update(str(self._places).encode())
        return of_rows, digest.hexdigest()


def have_same_rows(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    gap = abs(one["residue"] - other["residue"])
    return one["fingerprint"] == other["fingerprint"] and gap <= one["slack"]


def _long_hashes(keys: Sequence[str]) -> np.ndarray:
    digests = (hashlib.blake2b(key.encode(errors="replace"), digest_size=8) for key in keys)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8")


def _cell_bits(feature: Feature, values: Values) -> np.ndarray:
    """32 bits for each cell, which identify its value however it was written."""
    if isinstance(values, tuple):
        return hash_names(values[1])[values[0]]
    if feature.clock:  # to the second
        return np.nan_to_num(values * 86400).round().astype(np.int64).astype(np.uint32)
    singles = values.astype(np.float32) + 0  # adding zero turns −0 into 0
    singles[np.isnan(singles)] = np.inf
    return singles.view(np.uint32)


def _dropped_digits(numbers: np.ndarray) -> np.ndarray:
    """The relative error of rounding each number to single precision."""
    with np.errstate(invalid="ignore"):
        errors = 1 - numbers.astype(np.float32) / numbers
    errors[np.isnan(errors)] = 0
    return errors


def _random_sum(values: np.ndarray, hashes: np.ndarray) -> float:
    """Each value is weighted by its hash, read as a number from −1 to 1."""
    return float(values @ hashes.view(np.int64)) / 2**63


def _mixed(keys: np.ndarray) -> np.ndarray:
    """The last step of SplitMix64, which spreads each bit over all the others."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))
