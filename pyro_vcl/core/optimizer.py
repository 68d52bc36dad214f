"""Adam for `SVI`, as one fused update of all parameters."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim.adam import adam

from .schedule import Schedule


class FusedAdam(PyroOptim):
    """Equal to `pyro.optim.Adam`, which keeps a separate optimizer for each parameter.

    It calls torch's functional form: the class would import torch's compiler, for seconds.

    Args:
        lr: A rate in a tensor can change between the replays of a CUDA graph.
    """

    eps = 1e-8

    def __init__(self, lr: float | Tensor) -> None:
        super().__init__(torch.optim.Adam, {"lr": lr})
        self.lr = lr
        self.lr_factors: Mapping[Tensor, float] = {}
        """For the parameters that have a rate of their own, its ratio to `lr`."""
        self.entry_factors: Mapping[Tensor, Tensor] = {}
        """For some parameters, what multiplies each entry's step."""
        self._before: dict[Tensor, Tensor] = {}  # reused, as fresh memory costs more than a copy
        self._state: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}

    def follow(self, schedule: Schedule, step: int, steps: int) -> None:
        if isinstance(self.lr, Tensor):
            self.lr.fill_(schedule.lr_at(step, steps))
        else:
            self.lr = schedule.lr_at(step, steps)

    def __call__(self, params: Iterable[Tensor]) -> None:
        groups: dict[float, dict[Tensor, Tensor]] = defaultdict(dict)
        for p in params:
            if p.grad is not None:
                groups[self.lr_factors.get(p, 1.0)][p] = p.grad
        for p in self.entry_factors:
            if p not in self._before:
                self._before[p] = torch.empty_like(p)
            self._before[p].copy_(p.detach())
        for factor, gradients in groups.items():
            self._update(gradients, self.lr if factor == 1 else self.lr * factor)
        with torch.no_grad():
            for p, factors in self.entry_factors.items():
                torch.lerp(self._before[p], p, factors, out=p)

    def _update(self, gradients: Mapping[Tensor, Tensor], lr: float | Tensor) -> None:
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
                lr=lr,
                weight_decay=0.0,
                eps=self.eps,
                maximize=False,
            )
