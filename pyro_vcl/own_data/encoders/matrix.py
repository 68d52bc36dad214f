"""A table's inputs, encoded on demand. With many categories, all of them would not fit at once."""

import copy
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from .parsing import Columns
from .schema import Schema

CHUNK_INPUTS, MIN_CHUNK_ROWS = 2**21, 512


class Encoded:
    """A matrix with a column for each input. Index it by a slice, or by the places of some rows."""

    def __init__(self, schema: Schema, columns: Columns, rows: int) -> None:
        self.schema, self.rows = schema, rows
        self.places: np.ndarray | None = None  # of its rows in the columns, if it has only some
        spans = pairwise(accumulate(map(len, schema.inputs_by_feature), initial=0))
        self.parts = [
            (feature, feature.prepared(columns[feature.name]), slice(*span))
            for feature, span in zip(schema.features, spans, strict=True)
        ]

    def take(self, is_kept: np.ndarray) -> "Encoded":
        kept = copy.copy(self)
        kept.rows = int(is_kept.sum())
        kept.places = np.flatnonzero(is_kept) if self.places is None else self.places[is_kept]
        return kept

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice | Tensor | np.ndarray) -> Tensor:
        places = range(self.rows)[rows] if isinstance(rows, slice) else np.asarray(rows)
        places = places if self.places is None else self.places[np.asarray(places, int)]
        width = len(self.schema.inputs)
        chunk_rows = max(CHUNK_INPUTS // width, MIN_CHUNK_ROWS)
        if 0 < len(places) <= chunk_rows:
            return self._encode(places)
        x = np.empty((len(places), width), np.float32)
        for at in range(0, len(places), chunk_rows):
            x[at : at + chunk_rows] = self._encode(places[at : at + chunk_rows]).numpy()
        return torch.from_numpy(x)

    def _encode(self, places: range | np.ndarray) -> Tensor:
        x = np.zeros((len(self.schema.inputs), len(places)), np.float32)
        is_run = isinstance(places, range) and places.step == 1  # a slice needs no copy
        rows = slice(places[0], places[-1] + 1) if is_run else np.asarray(places)
        for feature, values, span in self.parts:
            feature.encode(values[rows], x[span])
        return self.schema.as_rows(x)
