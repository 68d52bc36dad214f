"""Scores of predictions, and summaries of an accuracy matrix."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

CALIBRATION_BINS = 15

Matrix = Sequence[Sequence[float]]
"""Row t holds the accuracy on tasks 1 to t, after learning task t."""


def accuracy(probs: Tensor, y: Tensor) -> float:
    """The share of rows of `probs` (rows × classes) whose likeliest class is their label in `y`."""
    return int((probs.argmax(-1) == y).sum()) / len(y)


def nll(probs: Tensor, y: Tensor) -> float:
    """The mean negative log-probability, in nats, that `probs` gives the labels `y`."""
    true = probs.gather(-1, y[:, None]).clamp_min(torch.finfo(probs.dtype).tiny)
    return 0.0 - float(true.log().mean())  # never −0


def reliability(probs: Tensor, y: Tensor) -> list[list[float]]:
    """For each of 15 equal bins of confidence: its rows, summed confidence, and correct rows.

    Args:
        probs: The probability of each class, with a row for each label.
        y: The true labels.
    """
    confidence, labels = probs.cpu().double().max(-1)
    bins = ((confidence * CALIBRATION_BINS).ceil().long() - 1).clamp(0, CALIBRATION_BINS - 1)
    columns = torch.stack([torch.ones_like(confidence), confidence, labels == y.cpu()], 1)
    return columns.new_zeros(CALIBRATION_BINS, 3).index_add_(0, bins, columns).tolist()


def calibration_error(bins: Sequence[Sequence[float]]) -> float:
    """The expected gap between confidence and accuracy, from the `bins` of `reliability`."""
    gap = sum(abs(confidence - correct) for _, confidence, correct in bins)
    return gap / sum(rows for rows, _, _ in bins)


def forgetting(matrix: Matrix) -> float:
    """How far each earlier task of `matrix` ends below its best accuracy, on average."""
    *earlier, last = matrix
    drops = [max(row[k] for row in earlier[k:]) - last[k] for k in range(len(earlier))]
    return fmean(drops or [0.0])


def backward_transfer(matrix: Matrix) -> float:
    """How far each earlier task of `matrix` ends above its first accuracy, on average."""
    *earlier, last = matrix
    return fmean([last[k] - row[k] for k, row in enumerate(earlier)] or [0.0])


def auroc(lower: Tensor, higher: Tensor) -> float:
    """The chance that a score from `higher` exceeds one from `lower`. A tie counts as half."""
    ordered, higher = lower.cpu().sort().values, higher.cpu().contiguous()
    beaten = torch.searchsorted(ordered, higher) + torch.searchsorted(ordered, higher, right=True)
    return int(beaten.sum()) / (2 * len(lower) * len(higher))
