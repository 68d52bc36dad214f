"""L-BFGS as an optimizer for `SVI`, whose first step is the natural gradient's."""

import math
from collections import deque
from collections.abc import Iterable, Mapping

import torch
from pyro.optim import PyroOptim
from torch import Tensor

MEMORY = 20


class QuasiNewton(PyroOptim):
    """It works in units of each mean's deviation, where the curvature is near the identity.

    `SVI` tells an optimizer no loss, so call `advance` with it after each step. The loss must
    have the same noise each time. Torch's own L-BFGS would call the model itself, in SVI's place.

    Attributes:
        loss, gained: The lowest loss so far, and how far that is below the first.
        expected: What the next step should gain.
    """

    def __init__(self, deviations: Mapping[Tensor, Tensor]) -> None:
        super().__init__(torch.optim.SGD, {})
        self.means, self.sizes = list(deviations), [mean.numel() for mean in deviations]
        self.units = _flat(deviations.values())
        self.best = _flat(mean.detach() for mean in self.means)
        self.loss, self.gained, self.expected = math.inf, 0.0, math.inf
        self._step, self._gradient = torch.zeros_like(self.best), torch.zeros_like(self.best)
        self._pairs: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=MEMORY)

    def __call__(self, params: Iterable[Tensor]) -> None:
        gradients = (torch.zeros_like(m) if m.grad is None else m.grad for m in self.means)
        self._newest = _flat(gradients).mul_(self.units)
        for parameter in params:
            parameter.grad = None

    def advance(self, loss: float, most: float) -> bool:
        """Plan a step that hopes for at `most` this gain. Returns whether the last one was good."""
        is_lower = loss < self.loss
        if is_lower:
            if self.loss < math.inf:
                self._remember(self._newest - self._gradient)
                self.gained += self.loss - loss
            self.best = self.best.addcmul(self._step, self.units)
            self.loss, self._gradient = loss, self._newest
            self._step = self._direction()
            slope = -float(self._gradient @ self._step)
            share = min(1.0, most / slope) if slope > 0 else 0.0
        else:  # to the lowest point of a parabola through both losses
            slope = 2 * self.expected
            share = min(max(0.1, slope / (2 * (loss - self.loss + slope))), 0.5)
        self._step *= share
        self.expected = share * slope / 2
        return is_lower

    def _remember(self, change: Tensor) -> None:
        if (curvature := float(change @ self._step)) > 0:
            self._pairs.append((self._step, change, curvature))

    def _direction(self) -> Tensor:
        direction, shares = -self._gradient, []
        for step, change, curvature in reversed(self._pairs):
            shares.append(float(step @ direction) / curvature)
            direction.sub_(change, alpha=shares[-1])
        if self._pairs:
            _, change, curvature = self._pairs[-1]
            direction *= curvature / (change @ change)
        for (step, change, curvature), share in zip(self._pairs, reversed(shares), strict=True):
            direction.add_(step, alpha=share - float(change @ direction) / curvature)
        return direction

    @torch.no_grad()
    def move(self, to_best: bool = False) -> None:
        """Set the means to the end of the planned step, or else to the best point so far."""
        values = self.best if to_best else self.best.addcmul(self._step, self.units)
        for mean, value in zip(self.means, values.split(self.sizes), strict=True):
            mean.copy_(value.view_as(mean))


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
