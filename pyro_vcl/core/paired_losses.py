"""Comparing two fits by their losses on the same rows, or on the same draws."""

import math

from torch import Tensor


def row_nlls(probs: Tensor, y: Tensor) -> Tensor:
    """Each row's negative log-probability of its label, capped so that it stays finite."""
    return -probs.cpu().gather(1, y.cpu()[:, None]).clamp_min(1e-9).log()


def margin_of_error(before: Tensor, after: Tensor) -> float:
    """Two standard errors of the mean difference."""
    return float(2 * (before - after).std() / math.sqrt(len(before)))


def has_clearly_fallen(before: Tensor, after: Tensor, tolerance: float = 0.0) -> bool:
    """Whether the mean loss fell by more than `tolerance` and the margin of error together."""
    return float((before - after).mean()) > tolerance + margin_of_error(before, after)
