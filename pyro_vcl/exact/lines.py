"""A second fit to the same sums, with one feature for each number and each category.

A few rows of a rare class fix a direction, but hardly a curve. Least squares bends the full fit
around those very rows, and this fit has nothing to bend.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from .basis import Basis

# A ramp counts by this power of its width. Ramps hold about equal shares of the rows, so 1 gives
# the number itself and 0 its rank. In between, a skewed column's few huge values do not rule it.
WIDTH_POWER = 0.75
LEAST_RAMPS = 5


@dataclass(frozen=True)
class Lines:
    """Features that are weighted sums of a basis's.

    Attributes:
        matrix: Sparse, with a row for the constant and one for each line.
        groups: For each line, as a basis has them.
        first_term: The place of the first feature that a line may have.
    """

    matrix: Tensor
    groups: list[list[str]]
    first_term: int

    @classmethod
    def of(cls, basis: Basis) -> Self:
        terms = list(enumerate(basis.terms, 1 + basis.units.count))
        widths: dict[int, dict[int, float]] = defaultdict(dict)
        for place, term in terms:
            if term.span and term.gate is None and basis.inputs[term.input].kind == "quantity":
                widths[term.input][place] = term.span[1] - term.span[0]
        straight = {p: t.input for p, t in terms if not (t.span or basis.inputs[t.input].is_vector)}
        matrix = torch.zeros(1 + len(straight), len(basis), dtype=torch.float64, device="cpu")
        matrix[0, 0] = 1
        for row, (place, at) in zip(matrix[1:], straight.items(), strict=True):
            if len(widths[at]) < LEAST_RAMPS:
                row[place] = 1
            else:
                steps = row.new_tensor(list(widths[at].values()))
                row[list(widths[at])] = steps.sign() * steps.abs() ** WIDTH_POWER
        groups = [basis.groups[place - 1] for place in straight]
        return cls(matrix.to_sparse(), groups, 1 + basis.units.count)

    def __call__(self, features: Tensor) -> Tensor:
        """From a basis's features of some rows. The constant is left out."""
        terms = features[:, self.first_term :].T.contiguous()
        return (self._of_terms.to(features) @ terms).T[:, 1:]

    @cached_property
    def _of_terms(self) -> Tensor:
        return self.matrix.narrow_copy(1, self.first_term, self.matrix.shape[1] - self.first_term)
