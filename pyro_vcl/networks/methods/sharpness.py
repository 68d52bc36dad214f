"""The scale that turns an exact head's outputs into calibrated logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

ROWS, DRAWS = 1000, 16
LOG_SPREAD = 0.5  # of the prior around the last value, which keeps it finite on easy rows


class Sample:
    """Some of an update's rows, as they were learned: a dataset may not give them alike twice."""

    def __init__(self, rows: int, first_sharpness: float) -> None:
        self.rows, self.first_sharpness = rows, first_sharpness
        self.features: list[Tensor] = []
        self.labels: list[Tensor] = []

    def add(self, features: Tensor, y: Tensor) -> None:
        some = torch.randperm(len(y), device="cpu")[: math.ceil(ROWS * len(y) / self.rows)]
        self.features.append(features[some])
        self.labels.append(y.cpu()[some])

    def updated(
        self, known: Tensor | None, loc: Tensor, scale: Tensor, basis: Tensor, weight: float
    ) -> Tensor:
        """A head's sharpness and its count of rows, from those `known` and its new posterior.

        That posterior favours no task, so new rows can stand for the old ones. But a few rows
        must not outweigh many, so the sharpness is a moving average over about `ROWS` rows.
        """
        last, rows = (self.first_sharpness, 0) if known is None else known.tolist()
        rotated, y = torch.cat(self.features) @ basis, torch.cat(self.labels)
        moments = rotated @ loc, rotated.square() @ scale[:, :1].square()
        found = fitted_sharpness(*left_out(*moments, y, weight), y, last)
        share = min(self.rows / min(rows + self.rows, ROWS), 1)
        return loc.new_tensor([last * (found / last) ** share, rows + self.rows])


def left_out(outputs: Tensor, variances: Tensor, y: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """Each row's predicted mean and variance, had a linear regression not seen that row.

    With the row's leverage h = weight × variance, they are (f − h·target) / (1 − h) and
    variance / (1 − h).
    """
    leverage = (weight * variances).clamp_max(1 - 1e-6)
    targets = F.one_hot(y, outputs.shape[1])
    return (outputs - leverage * targets) / (1 - leverage), variances / (1 - leverage)


def fitted_sharpness(outputs: Tensor, variances: Tensor, y: Tensor, last: float) -> float:
    """The most probable s, if a class's probability is the mean of softmax(s × a drawn output)."""
    from scipy.optimize import minimize_scalar  # slow to import

    outputs = outputs.float()
    draws = outputs + variances.sqrt().float() * outputs.new_empty(DRAWS, *outputs.shape).normal_()
    labels = y.expand(DRAWS, -1)[..., None]

    def loss(shift: float) -> float:
        log_probs = (last * math.exp(shift) * draws).log_softmax(2).gather(2, labels)
        return (shift / LOG_SPREAD) ** 2 / 2 - float(log_probs.logsumexp(0).double().sum())

    found = minimize_scalar(loss, bounds=(-5, 5), method="bounded", options={"xatol": 0.005})
    return last * math.exp(found.x)
