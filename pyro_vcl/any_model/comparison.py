"""Telling which of two guides has the lower loss, from paired Monte Carlo draws of each."""

import math

from torch import Tensor

TOLERANCE = 0.02  # nats


def doubt(losses: Tensor, others: Tensor) -> float:
    """Two standard errors of the mean difference."""
    return float(2 * (others - losses).std() / math.sqrt(len(losses)))


def is_lower(losses: Tensor, others: Tensor) -> bool:
    return float((others - losses).mean()) > TOLERANCE + doubt(losses, others)


def is_harm(before: Tensor, after: Tensor) -> bool:
    """Whether a change made the loss clearly worse, or not finite, or far more erratic.

    The last catches a guide so ill-conditioned that its own density is rounding error.
    """
    return is_lower(before, after) or not after.std() <= 10 * (
        before.std().nan_to_num(math.inf) + 1
    )
