"""The size of attention's scores, which grows with the square of a row's length."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _of_softmax(input: Tensor, *_: Any, **__: Any) -> int:
    return input.numel()


def _of_dot_product(query: Tensor, key: Tensor, *_: Any, **__: Any) -> int:
    return query.shape[:-1].numel() * key.shape[-2]


def _of_multi_head(
    query: Tensor, key: Tensor, _value: Tensor, _width: int, heads: int, *_: Any, **__: Any
) -> int:
    return query.shape[:-1].numel() * len(key) * heads


SIZES: dict[Any, Callable[..., int]] = {
    **dict.fromkeys((torch.softmax, F.softmax, Tensor.softmax), _of_softmax),
    F.scaled_dot_product_attention: _of_dot_product,
    F.multi_head_attention_forward: _of_multi_head,
}


class ScoreSizes(TorchFunctionMode):
    """Finds the `largest` array of them. No module returns it, but a derivative stores it whole."""

    largest = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in SIZES:
            self.largest = max(self.largest, SIZES[func](*args, **(kwargs or {})))
        return result
