"""A table's inputs, encoded on demand. With many categories, all of them would not fit at once."""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from .scaling import squashed
from .schema import Columns, Schema

MAX_DEVIATIONS = 1e9  # so that sums of squares stay finite
CHUNK_INPUTS, MIN_CHUNK_ROWS = 2**21, 512


class Encoded:
    """Index it by a slice, or by the places of some rows."""

    def __init__(self, schema: Schema, columns: Columns, rows: int) -> None:
        self.schema, self.rows = schema, rows
        ends = pairwise(accumulate(map(len, schema.inputs_by_feature), initial=0))
        self.parts = [
            (feature, feature.prepared(columns[feature.name]), slice(*span))
            for feature, span in zip(schema.features, ends, strict=True)
        ]

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice | Tensor | np.ndarray) -> Tensor:
        places = range(self.rows)[rows] if isinstance(rows, slice) else np.asarray(rows)
        size = max(CHUNK_INPUTS // (width := len(self.schema.inputs)), MIN_CHUNK_ROWS)
        if self.schema.grows and 0 < len(places) <= size:  # the exact head takes either layout
            return torch.from_numpy(self._encode(places).T)
        x = np.empty((len(places), width), np.float32)
        for at in range(0, len(places), size):
            x[at : at + size] = self._encode(places[at : at + size]).T
        return torch.from_numpy(x)

    def _encode(self, places: range | np.ndarray) -> np.ndarray:
        x = np.zeros((len(self.schema.inputs), len(places)), np.float32)
        is_run = isinstance(places, range) and places.step == 1
        rows = slice(places[0], places[-1] + 1) if is_run else np.asarray(places)
        for feature, values, span in self.parts:
            feature.encode(values[rows], x[span])
        return x.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=x) if self.schema.grows else squashed(x)
