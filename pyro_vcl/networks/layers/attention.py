"""Torch's multi-head attention, with its four matrices as dense layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .affine import Origin, dense_from


class Attention(nn.Module):
    """`nn.MultiheadAttention`, whose `in_proj` becomes `q_proj`, `k_proj` and `v_proj`."""

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = source.embed_dim, source.num_heads
        self.batch_first, self.add_zero_attn = source.batch_first, source.add_zero_attn
        self.bias_k, self.bias_v = source.bias_k, source.bias_v
        self.dropout = nn.Dropout(source.dropout).train(source.training)
        has_bias, is_joined = source.in_proj_bias is not None, source.in_proj_weight is not None
        for number, name in enumerate(["q_proj", "k_proj", "v_proj"]):
            weight = "in_proj_weight" if is_joined else f"{name}_weight"
            outputs = slice(number * self.embed_dim, (number + 1) * self.embed_dim)
            origin = Origin(weight, "in_proj_bias" if has_bias else None, outputs)
            self.add_module(name, dense_from(source, origin))
        origin = Origin("out_proj.weight", "out_proj.bias" if has_bias else None)
        self.out_proj = dense_from(source, origin)
        self.in_proj_bias = None  # so a transformer layer skips its fused path, which reads weights

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        is_swapped = self.batch_first and query.ndim == 3
        projected = self.q_proj(query), self.k_proj(key), self.v_proj(value)  # type: ignore[operator]
        extras = key_padding_mask, attn_mask, self.bias_k
        is_plain = all(extra is None for extra in extras) and not (is_causal or self.add_zero_attn)
        if is_plain and is_swapped and not need_weights:
            return self.out_proj(self._attend(*projected)), None
        query, key, value = (x.transpose(0, 1) if is_swapped else x for x in projected)
        # Torch's own function then handles the heads and the masks. Its projections do nothing.
        identity = torch.eye(self.embed_dim, dtype=query.dtype, device=query.device)
        output, weights = F.multi_head_attention_forward(
            query,
            key,
            value,
            self.embed_dim,
            self.num_heads,
            in_proj_weight=None,
            in_proj_bias=None,
            bias_k=self.bias_k,
            bias_v=self.bias_v,
            add_zero_attn=self.add_zero_attn,
            dropout_p=self.dropout.p,
            out_proj_weight=identity,
            out_proj_bias=None,
            training=self.dropout.training,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            use_separate_proj_weight=True,
            q_proj_weight=identity,
            k_proj_weight=identity,
            v_proj_weight=identity,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        return self.out_proj(output.transpose(0, 1) if is_swapped else output), weights

    def _attend(self, *projected: Tensor) -> Tensor:
        """The plainest case, with no products by the identity."""
        query, key, value = (
            x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in projected
        )
        dropout = self.dropout.p if self.dropout.training else 0.0
        output = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
        return output.transpose(1, 2).flatten(2)
