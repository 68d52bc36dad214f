"""Telling which of two guides has the lower loss, from paired Monte Carlo draws of each."""

import math

from torch import Tensor

from ..core.paired_losses import has_clearly_fallen

LOSS_DRAWS = 24
TOLERANCE = 0.02  # nats


def has_improved(before: Tensor, after: Tensor) -> bool:
    """Whether the mean loss fell by more than noise would explain."""
    return has_clearly_fallen(before, after, TOLERANCE)


def has_worsened(before: Tensor, after: Tensor) -> bool:
    """Whether the loss clearly rose, stopped being finite, or became far noisier.

    Noise reveals a guide so ill-conditioned that its own log-density is mostly rounding error.
    But minibatches also differ more once a network has learned, and then every draw is lower.
    """
    is_steady = after.std() <= 10 * (before.std().nan_to_num(math.inf) + 1)  # false for NaN
    return has_improved(after, before) or not (is_steady or after.max() < before.min())
