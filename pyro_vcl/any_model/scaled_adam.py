"""Steps of Adam that suit each parameter's scale."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..core.optimizer import FusedAdam


class ScaledAdam(FusedAdam):
    """Adam that measures each coordinate's steps in a unit of its own.

    In those units, a gradient well below 1 means that the optimum is near. Steps then shrink
    with the gradient, where plain Adam's would keep their size and shake the fit.
    """

    eps = 1.0

    def __init__(self, lr: float, units: Mapping[Tensor, Tensor]) -> None:
        super().__init__(lr)
        self.units = units
        self._steps = {parameter: torch.zeros_like(parameter) for parameter in units}

    @torch.no_grad()
    def __call__(self, params: Iterable[Tensor]) -> None:
        gradients = {p: p.grad for p in params if p.grad is not None}
        for parameter, gradient in gradients.items():
            self._steps[parameter].zero_().grad = gradient * self.units[parameter]
            parameter.grad = None
        super().__call__(self._steps[parameter] for parameter in gradients)
        for parameter in gradients:
            parameter.addcmul_(self._steps[parameter], self.units[parameter])
