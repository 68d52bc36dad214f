"""Reading a trunk's features from whatever its `forward` returns."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor

LEAST_PROBABILITY = 1e-30  # so that its logarithm and that one's gradient stay finite
LINKS = {
    "": lambda features: features,
    "log": lambda probs: torch.log(torch.clamp_min(probs, LEAST_PROBABILITY)),
    "logit": lambda probs: torch.logit(probs, LEAST_PROBABILITY**0.2),
}
"""What undoes a softmax or a sigmoid at the end of a network."""
RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "UnsafeView")


def output_keys(output: Any, by_position: bool) -> list[int | str]:
    """The way to the tensor that counts: the logits, else a pooled output, else the first."""
    key: int | str = 0
    if not isinstance(output, Mapping | tuple | list) or not output:
        return []
    if isinstance(output, Mapping):
        named = ["logits"] if by_position else ["logits", "pooler_output"]
        key = next((name for name in named if output.get(name) is not None), next(iter(output)))
    return [key, *output_keys(output[key], by_position)]  # type: ignore[index]


def main_output(output: Any, by_position: bool) -> Any:
    if isinstance(output, Tensor):
        return output
    return reduce(getitem, output_keys(output, by_position), output)


def arranged(output: Tensor, feature_axis: int) -> Tensor:
    """With the features last: those of each position, or with no axis all those of a row."""
    if feature_axis:
        return output.movedim(feature_axis, -1)
    return output.flatten(1) if output.ndim > 1 else output[:, None]


def ends_in_softmax(features: Tensor) -> bool:
    are_shares = features.shape[-1] > 1 and bool((features >= 0).all())
    return are_shares and bool(((features.sum(-1) - 1).abs() < 1e-4).all())


def ends_in_sigmoid(output: Tensor) -> bool:
    node = output.grad_fn
    while node is not None and node.name().startswith(RESHAPES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")
