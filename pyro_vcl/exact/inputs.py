"""What the exact head knows about each column of the matrix that it is given."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

LINEAR_RANGE = 5.0


@dataclass(frozen=True)
class Input:
    """One input. The head relies on it having been zero in every row before it first appeared.

    Attributes:
        name: Identifies it from batch to batch.
        column: The inputs of one column, such as its categories, are judged relevant together.
        kind: A `quantity` is standardised. So is a date's `trend`, which shares its column with
            the date's `season` inputs. A column's `embedding` or `n-gram` inputs have unit length.
        month: The length of a month, in a `trend`'s units.
        place: How far down and across its image a `pixel` lies, from 0 to 1.
        seed: Of its random weights. By default they follow from its name.
    """

    name: str
    column: str
    kind: Literal["quantity", "trend", "season", "indicator", "pixel", "embedding", "n-gram"]
    month: float = 0.0
    place: tuple[float, float] | None = None
    seed: int | None = None

    @property
    def is_number(self) -> bool:
        return self.kind in ("quantity", "trend")

    @property
    def is_vector(self) -> bool:
        return self.kind in ("embedding", "n-gram")


def compressed(z: Tensor, limit: float = LINEAR_RANGE) -> Tensor:
    """Beyond `limit` deviations, growth is only logarithmic."""
    near = z.clamp(-limit, limit)
    return near if near.equal(z) else near + z.sign() * (z - near).abs().log1p()
