"""`Trace_ELBO`, with a loss that stays on its device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyro.infer import Trace_ELBO
from pyro.poutine import Trace
from torch import Tensor


@dataclass
class _Unread:
    """`SVI.step` returns its loss's `item()`, which for a tensor would wait for the device."""

    loss: Tensor

    def item(self) -> Tensor:
        return self.loss


class DeviceELBO(Trace_ELBO):
    """The same estimator, under which `SVI.step` returns a tensor in place of a float.

    Pyro reads every site's log-density back to Python, so a GPU would stand idle after each.
    """

    def loss_and_grads(
        self, model: Callable[..., Any], guide: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> _Unread:
        model_trace, guide_trace = self._get_trace(model, guide, args, kwargs)
        if all(site["fn"].has_rsample for site in _samples(guide_trace)):
            loss = surrogate = _log_density(guide_trace) - _log_density(model_trace)
        else:  # Pyro adds the score function's term
            value, surrogate = self._differentiable_loss_particle(model_trace, guide_trace)
            loss = surrogate.new_tensor(value)
        if surrogate.requires_grad:
            surrogate.backward()
        return _Unread(loss.detach())


def _samples(trace: Trace) -> list[dict[str, Any]]:
    return [site for site in trace.nodes.values() if site["type"] == "sample"]


def _log_density(trace: Trace) -> Any:
    return sum(site["log_prob_sum"] for site in _samples(trace))
