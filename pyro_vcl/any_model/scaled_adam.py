"""Steps of Adam that suit each parameter's scale."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from ..core.optimizer import FusedAdam

UNDAMPED = 1e3  # makes `eps` small beside a gradient


class ScaledAdam(FusedAdam):
    """Adam that measures each coordinate's steps in a unit of its own.

    In those units, a gradient well below 1 means that the optimum is near. Steps then shrink
    with the gradient, where plain Adam's would keep their size and shake the fit. A network's
    `weights` have no such unit, so they get plain Adam's steps.
    """

    eps = 1.0

    def __init__(
        self, lr: float, units: Mapping[Tensor, Tensor], weights: Collection[Tensor]
    ) -> None:
        super().__init__(lr)
        self.units, self.weights = units, weights
        self._steps = {parameter: torch.zeros_like(parameter) for parameter in units}

    @torch.no_grad()
    def __call__(self, params: Iterable[Tensor]) -> None:
        gradients = {p: p.grad for p in params if p.grad is not None}
        for parameter, gradient in gradients.items():
            factor = UNDAMPED if parameter in self.weights else self.units[parameter]
            self._steps[parameter].zero_().grad = gradient * factor
            parameter.grad = None
        super().__call__(self._steps[parameter] for parameter in gradients)
        for parameter in gradients:
            parameter.addcmul_(self._steps[parameter], self.units[parameter])
