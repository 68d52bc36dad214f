"""Adam for `SVI`, as one fused update of all parameters."""

from collections.abc import Iterable

import torch
from pyro.optim import PyroOptim
from torch import Tensor


class FusedAdam(PyroOptim):
    """Equal to `pyro.optim.Adam`, which keeps a separate optimizer for each parameter."""

    def __init__(self, lr: float) -> None:
        super().__init__(torch.optim.Adam, {"lr": lr})
        self.lr = lr
        self._adam: torch.optim.Adam | None = None

    def __call__(self, params: Iterable[Tensor]) -> None:
        if self._adam is None:  # every site is drawn in every step, so this is all of them
            self._adam = torch.optim.Adam(list(params), fused=True)
        self._adam.param_groups[0]["lr"] = self.lr
        self._adam.step()
        for parameter in params:
            parameter.grad = None  # or SVI would fill each with zeros
