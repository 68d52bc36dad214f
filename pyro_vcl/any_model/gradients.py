"""Less noise in the gradients of SVI, and steps that suit each parameter's scale."""

from collections.abc import Iterable, Mapping

import pyro.distributions as dist
import torch
from pyro.distributions.util import detach
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ..core.optimizer import FusedAdam


class PathDerivative(Messenger):
    """Differentiate log q through the draw alone (Roeder, Wu and Duvenaud, 2017).

    The dropped term has mean zero, so the ELBO's gradient stays unbiased. Its noise now
    vanishes as the guide nears the true posterior.
    """

    def _pyro_sample(self, msg: Message) -> None:
        is_in_guide = msg["value"] is None and not msg["done"]
        if is_in_guide and msg["fn"].has_rsample and not isinstance(msg["fn"], dist.Delta):
            msg["value"], msg["fn"] = msg["fn"].rsample(), detach(msg["fn"])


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
