"""An embedding whose site may hold only some of its rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from pyro.poutine.runtime import effectful
from torch import Tensor, nn


@effectful(type="lookup")
def lookup(ids: Tensor, table: Tensor, by_frequency: bool) -> Tensor:
    """Some rows of a site. A handler may add their noise, in place of drawing the whole table."""
    return F.embedding(ids, table, scale_grad_by_freq=by_frequency)


class SomeRows(NamedTuple):
    """The rows of a table that one fit learns.

    Attributes:
        positions: For each id, its row in the site, or −1.
        others: The whole table's means, for any id that turns up although it has no row there.
    """

    positions: Tensor
    others: Tensor


class DrawnRows:
    """One draw of a table, whose rows get their noise when they are first looked up."""

    def __init__(self, mean: Tensor, variance: Tensor) -> None:
        self.mean, self.variance = mean, variance
        self.places = torch.full(mean.shape[:1], -1, device=mean.device)  # of the rows in `noise`
        self.noise = mean.new_empty(0, mean.shape[1])

    def look_up(self, ids: Tensor, by_frequency: bool) -> Tensor:
        rows, positions = ids.long().unique(return_inverse=True)
        mean, variance = (F.embedding(rows, each) for each in (self.mean, self.variance))
        new = rows[self.places[rows] < 0]
        self.places[new] = torch.arange(len(new), device=new.device) + len(self.noise)
        self.noise = torch.cat([self.noise, torch.randn_like(mean[: len(new)])])
        drawn = mean.addcmul(variance.sqrt(), F.embedding(self.places[rows], self.noise))
        return F.embedding(positions, drawn, scale_grad_by_freq=by_frequency)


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
        if self.some_rows is None:
            found = lookup(input, self.weight, self.scale_grad_by_freq)
        else:
            others = F.embedding(input, self.some_rows.others)
            positions = self.some_rows.positions[input]
            found = lookup(positions.clamp_min(0), self.weight, self.scale_grad_by_freq)
            found = found.where(positions[..., None] >= 0, others)
        if self.padding_idx is not None:
            padding = found.detach() if self.padding is None else self.padding
            found = found.where(input[..., None] != self.padding_idx, padding)
        if self.max_norm is None:
            return found
        # Torch shortens the table's rows in place, so the gradient passes as if it had not.
        rows = found.detach().reshape(-1, found.shape[-1])
        return found + (rows.renorm(self.norm_type, 0, self.max_norm) - rows).view_as(found)
