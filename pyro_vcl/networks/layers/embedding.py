"""An embedding whose site may hold only some of its rows."""

from functools import partial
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
    """`nn.Embedding`. With `fixes_padding`, its padding row gets no noise, as it gets no gradient.

    That is wrong for a tied table, whose other uses train the row.
    """

    padding: Tensor | None

    def __init__(self, source: nn.Embedding, fixes_padding: bool) -> None:
        super().__init__()
        self.weight, self.padding_idx = source.weight, source.padding_idx
        self.max_norm, self.norm_type = source.max_norm, source.norm_type
        self.scale_grad_by_freq = source.scale_grad_by_freq
        is_fixed = fixes_padding and self.padding_idx is not None
        padding = self.weight[self.padding_idx].detach().clone() if is_fixed else None
        self.register_buffer("padding", padding)
        self.some_rows: SomeRows | None = None

    def forward(self, input: Tensor) -> Tensor:
        look_up = partial(F.embedding, scale_grad_by_freq=self.scale_grad_by_freq)
        if self.some_rows is None:
            found = look_up(input, self.weight)
        else:
            others = F.embedding(input, self.some_rows.others)
            positions = self.some_rows.positions[input]
            found = look_up(positions.clamp_min(0), self.weight)
            found = found.where(positions[..., None] >= 0, others)
        if self.padding_idx is not None:
            padding = found.detach() if self.padding is None else self.padding
            found = found.where(input[..., None] != self.padding_idx, padding)
        if self.max_norm is None:
            return found
        # Torch shortens the table's rows in place, so the gradient passes as if it had not.
        rows = found.detach().reshape(-1, found.shape[-1])
        return found + (rows.renorm(self.norm_type, 0, self.max_norm) - rows).view_as(found)
