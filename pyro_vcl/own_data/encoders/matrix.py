"""A table's inputs, encoded on demand. With many categories, all of them would not fit at once."""

from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ...exact.inputs import compressed
from .embedded import Vectors
from .parsing import Columns
from .schema import Schema

CHUNK_INPUTS, MIN_CHUNK_ROWS = 2**21, 512
MAX_DEVIATIONS = 1e9  # so that the exact head's sums of squares stay finite


class Encoded:
    """A matrix with a column for each input. Index it by a slice, or by the places of some rows."""

    run = 0  # as in the exact head's `Mixtures`

    def __init__(self, schema: Schema, columns: Columns, rows: int) -> None:
        self.schema, self.rows = schema, rows
        self.values = [feature.prepared(columns[feature.name]) for feature in schema.features]

    @classmethod
    def of_prepared(cls, schema: Schema, values: list[Any]) -> Self:
        x = object.__new__(cls)
        x.schema, x.rows, x.values = schema, len(values[0]), values
        return x

    def take(self, rows: np.ndarray) -> Self:
        values = [v.take(rows) if isinstance(v, Vectors) else v[rows] for v in self.values]
        return self.of_prepared(self.schema, values)

    def where(self, keeps: np.ndarray, other: Self) -> Self:
        """Its cells where the mask `keeps` is true, and elsewhere those of the one row `other`."""
        columns = zip(keeps.T, self.values, other.values, strict=True)
        # Transposed, since a cell of text is a vector.
        values = [np.where(keep, own[:].T, usual.T).T for keep, own, usual in columns]
        return self.of_prepared(self.schema, values)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice | Tensor | np.ndarray) -> Tensor:
        places = range(self.rows)[rows] if isinstance(rows, slice) else np.asarray(rows)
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
        spans = pairwise(accumulate(map(len, self.schema.inputs_by_feature), initial=0))
        for feature, values, span in zip(self.schema.features, self.values, spans, strict=True):
            feature.encode(values[rows], x[slice(*span)])
        if self.schema.grows:
            return torch.from_numpy(x.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=x).T)
        return compressed(torch.from_numpy(x)).T.contiguous()
