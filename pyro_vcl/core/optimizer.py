"""Optimizers for `SVI`: Adam as one fused update of all parameters, and a natural variant."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.distributions import ExpTransform, Transform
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
        for factor, gradients in groups.items():
            self._update(gradients, self.lr if factor == 1 else self.lr * factor)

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


class NaturalAdam(FusedAdam):
    """Natural-gradient steps on some Normals' precisions, and Adam on everything else.

    A precision P moves the share ρ of the way to the loss's expected curvature H (Khan et al.,
    2018). The loss's gradient in the log-scale is H/P − 1, so that is P ← P (1 + ρ · gradient).

    Args:
        scales: The Normals' unconstrained scale parameters, and the transform of each.
        sampled: Those whose gradient comes from one draw, so that its H is often negative.
    """

    def __init__(
        self, lr: float | Tensor, scales: Mapping[Tensor, Transform], sampled: Iterable[Tensor] = ()
    ) -> None:
        super().__init__(lr)
        self.scales, self.sampled, self.rate = scales, set(sampled), 0.0

    def follow(self, schedule: Schedule, step: int, steps: int) -> None:
        super().follow(schedule, step, steps)
        _, kl_weight = schedule.weights
        self.rate = schedule.natural_rate_at(step, steps) / (kl_weight or 1.0)

    @torch.no_grad()
    def __call__(self, params: Iterable[Tensor]) -> None:
        for parameter, transform in self.scales.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is None or not self.rate:
                continue
            if isinstance(transform, ExpTransform):
                parameter.sub_(self._log_growth(parameter, gradient), alpha=0.5)
            else:
                scale = transform(parameter)
                gradient *= scale / transform.log_abs_det_jacobian(parameter, scale).exp()
                parameter.copy_(
                    transform.inv(scale * (-self._log_growth(parameter, gradient) / 2).exp())
                )
        super().__call__(params)

    def _log_growth(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        change = gradient.mul_(self.rate)
        if parameter in self.sampled:  # IVON's extra term keeps P positive (Shen et al., 2024)
            return torch.addcmul(change, change, change, value=0.5).log1p_()
        # A prior that is sampled can give a negative curvature too, so a precision at most halves.
        return change.clamp_min_(-0.5).add_(1).log_()
