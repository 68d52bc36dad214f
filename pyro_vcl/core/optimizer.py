"""Adam for `SVI`, as one fused update of all parameters."""

from collections.abc import Iterable, Mapping

import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim.adam import adam


class FusedAdam(PyroOptim):
    """Equal to `pyro.optim.Adam`, which keeps a separate optimizer for each parameter.

    It calls torch's functional form: the class would import torch's compiler, for seconds.
    """

    eps = 1e-8

    def __init__(self, lr: float) -> None:
        super().__init__(torch.optim.Adam, {"lr": lr})
        self.lr = lr
        self._state: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, params: Iterable[Tensor]) -> None:
        gradients = {p: p.grad for p in params if p.grad is not None}
        for p in gradients:
            p.grad = None  # or SVI would fill it with zeros
            if p not in self._state:
                steps = p.new_zeros((), dtype=torch.float32)
                self._state[p] = torch.zeros_like(p), torch.zeros_like(p), steps
        means, squares, counts = ([self._state[p][i] for p in gradients] for i in range(3))
        with torch.no_grad():
            adam(
                list(gradients),
                list(gradients.values()),
                means,
                squares,
                [],
                counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self.lr,
                weight_decay=0.0,
                eps=self.eps,
                maximize=False,
            )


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
