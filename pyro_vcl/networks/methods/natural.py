"""The natural-gradient step on a Normal's precisions (Khan et al., 2018).

A precision P moves the share ρ of the way to its optimum, which is the prior's precision P₀ plus
the data's curvature. For a minibatch of B rows out of N:

    P ← (1 − ρ) P + ρ (P₀ + N/B Σₙ aₙ² gₙ²)

Here a is the weight's input, and g the gradient of a row's log-likelihood in the weight's output.
`SquaredGradients` makes the loss's gradient in the log-scale H/P − 1, where H is the bracket.
`NaturalAdam` then takes P ← P (1 + ρ · gradient). `Schedule.natural_rate_at` gives ρ.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.distributions import ExpTransform, Transform

from ...core.bases import Bases
from ...core.optimizer import FusedAdam
from ...core.schedule import Schedule
from ..layers.affine import Dense, Layer
from ..layers.draws import VarianceGradient
from ..layers.reparam import LocalReparameterization
from .curvature import squared_gradients

MOST_USES = 512  # in one batch; rotating every patch of an image would cost several steps' work
Use = tuple[Tensor, Tensor]
"""A run of a layer: its inputs, and its g times the root of the weight of g²."""


class NaturalAdam(FusedAdam):
    """Natural-gradient steps on some Normals' precisions, and Adam on everything else.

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
            return change.addcmul_(change, change, value=0.5).add_(1).log_()
        # A prior that is sampled can give a negative curvature too, so a precision at most halves.
        return change.clamp_min_(-0.5).add_(1).log_()


class SquaredGradients(LocalReparameterization):
    """Local reparameterization, with ½ g² as the gradient of each output's variance at `sites`.

    The true gradient is half the expected curvature. Its sampled estimate is unbiased, but often
    negative, and too noisy to be a precision. The loss and the means' gradients are exact.

    For classes g is taken at the observed label, so it costs nothing. Elsewhere that would mistake
    a misjudged noise for curvature, so a second backward pass takes g from the model's own Fisher
    information, which is exact for linear regression.

    Args:
        row_weight: What multiplies each row's log-likelihood in the loss of one particle.
    """

    def __init__(
        self,
        priors: Mapping[str, dist.Distribution | None],
        sites: Collection[str],
        row_weight: float,
        hierarchical: Collection[str] = (),
    ) -> None:
        super().__init__(priors, hierarchical)
        self.natural_sites, self.row_weight = sites, row_weight
        self._is_probing = False
        self._watched: dict[str, tuple[Tensor, Tensor, list[Use]]] = {}

    def variance_gradient(self, layer: Layer) -> VarianceGradient | None:
        if layer.site not in self.natural_sites:
            return None
        root = partial(self._root, [])

        def estimate(d_output: Tensor) -> Tensor:
            g, weight = root(d_output)
            return g.square().mul_(weight)

        return estimate

    def reads_uses(self, site: str) -> bool:
        return site in self.natural_sites and site not in self.frozen_variances

    def from_drawn_weights(self, layer: Layer, x: Tensor) -> Tensor:
        site = layer.site
        if not self.reads_uses(site):
            return super().from_drawn_weights(layer, x)
        mean, variance = self.moments[site]
        drawn = self.drawn_weights(site, mean, variance.detach())
        if site not in self._watched or self._watched[site][0] is not drawn:
            uses: list[Use] = []
            weights = CurvatureOfUses.apply(drawn, variance, layer, uses, self.rotations[site])
            self._watched[site] = drawn, weights, uses
        _, weights, uses = self._watched[site]
        root = partial(self._root, [])
        return NotedUse.apply(layer.linear_map(x, weights), x.detach(), root, uses)

    def _root(self, probes: list[Tensor], d_output: Tensor) -> tuple[Tensor, float]:
        """g, and the weight of its square. A run of a layer has a probe for each head's rows."""
        if self._is_probing:
            probes.append(d_output)
            return d_output, 1.0  # any will do, as this pass's result is dropped
        if probes:
            return sum(probes[1:], probes[0]), self.row_weight / 2
        return d_output, 0.5 / self.row_weight

    def _pyro_likelihood(self, msg: Message) -> None:
        likelihood, outputs, log_noise = msg["args"]
        layers = [site for site in self.natural_sites if site not in self.drawn_sites]
        if self.frozen_variances or not layers or getattr(likelihood, "observed_curvature", True):
            return
        # A distribution that cannot be drawn from has only its observed gradients to offer.
        with suppress(NotImplementedError):
            noise = None if log_noise is None else log_noise.detach()
            root = likelihood.fisher_root(outputs.detach(), noise, 1.0)
            variances = [self.moments[site].variance for site in layers]
            self._is_probing = True
            torch.autograd.grad(outputs, variances, root, retain_graph=True, allow_unused=True)
        self._is_probing = False


class NotedUse(Function):
    """Passes on a layer's `output`, and adds to its `uses` once the gradient arrives."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        x: Tensor,
        root: Callable[[Tensor], tuple[Tensor, float]],
        uses: list[Use],
    ) -> Tensor:
        ctx.root, ctx.uses = root, uses
        ctx.save_for_backward(x)
        ctx.mark_dirty(output)  # so that an in-place ReLU may follow, with no copy
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Any, ...]:
        root, weight = ctx.root(d_output)
        ctx.uses.append((*ctx.saved_tensors, root * weight**0.5))
        return d_output, None, None, None


class CurvatureOfUses(Function):
    """Passes on drawn `weights`, and gives their variances a gradient after all of their `uses`.

    That is the gradient they would have if each use were a row under local reparameterization.
    """

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, variance: Tensor, layer: Layer, uses: list[Use], rotation: Bases
    ) -> Tensor:
        ctx.layer, ctx.uses, ctx.rotation = layer, uses, rotation
        return weights.view_as(weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_weights: Tensor) -> tuple[Any, ...]:
        layer, uses, most = ctx.layer, [*ctx.uses], MOST_USES
        ctx.uses.clear()
        if isinstance(layer, Dense) and uses[1:]:  # one sample of all the steps of a sequence
            most = max(most, *(len(x) for x, _ in uses))
            x, g = (torch.cat([*map(layer.output_rows, part)]) for part in zip(*uses, strict=True))
            uses = [(x[None], g[None])]
        rows = (pair for use in uses for pair in layer.as_rows(*use, most))
        d_variance = sum(squared_gradients(a, g, ctx.rotation) for a, g in rows)
        return d_weights, d_variance, None, None, None
