"""An embedding whose site may hold only some of its rows."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn


class SomeRows(NamedTuple):
    """The rows of a table that one fit learns.

    Attributes:
        positions: For each id, its row in the site, or −1.
        others: The whole table's means, for any id that turns up although it has no row there.
    """

    positions: Tensor
    others: Tensor


class Embedding(nn.Module):
    """`nn.Embedding`. Its padding row is fixed, as in torch, so it gets no noise."""

    padding: Tensor | None

    def __init__(self, source: nn.Embedding) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = source.num_embeddings, source.embedding_dim
        self.weight, self.padding_idx = source.weight, source.padding_idx
        padding = None if self.padding_idx is None else self.weight[self.padding_idx].detach()
        self.register_buffer("padding", None if padding is None else padding.clone())
        self.some_rows: SomeRows | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.some_rows is None:
            found = F.embedding(input, self.weight)
        else:
            others = F.embedding(input, self.some_rows.others)
            positions = self.some_rows.positions[input]
            found = F.embedding(positions.clamp_min(0), self.weight)
            found = found.where(positions[..., None] >= 0, others)
        if self.padding is None or self.padding_idx is None:
            return found
        return found.where(input[..., None] != self.padding_idx, self.padding)
