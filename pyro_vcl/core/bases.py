"""The two bases in which a layer's posterior is diagonal."""

from typing import NamedTuple

from torch import Tensor


class Bases(NamedTuple):
    """Orthogonal matrices A and G, for a matrix's rows and columns. `None` is the identity."""

    inputs: Tensor | None = None
    outputs: Tensor | None = None

    def turn(self, matrix: Tensor) -> Tensor:
        """Aᵀ W G: a matrix's entries in these bases."""
        matrix = matrix if self.inputs is None else self.inputs.T @ matrix
        return matrix if self.outputs is None else matrix @ self.outputs

    def turn_back(self, matrix: Tensor) -> Tensor:
        """A W Gᵀ."""
        matrix = matrix if self.inputs is None else self.inputs @ matrix
        return matrix if self.outputs is None else matrix @ self.outputs.T

    def squared(self) -> "Bases":
        """With squared entries, they turn independent entries' variances, or their precisions."""
        return Bases(*(None if basis is None else basis.square() for basis in self))

    def then(self, turns: "Bases") -> "Bases":
        """These bases, each turned further."""
        return Bases(*map(_product, self, turns))

    def undone(self) -> "Bases":
        return Bases(*(None if basis is None else basis.T for basis in self))


def _product(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first @ second


IDENTITY = Bases()
