"""The curvature that natural-gradient steps move each precision towards."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from .affine import Layer
from .draws import VarianceGradient
from .reparam import LocalReparameterization
from .uses import curvature_rows


class SquaredGradients(LocalReparameterization):
    """Local reparameterization, with ½ g² as the gradient of each output's variance at `sites`.

    The true gradient is half the expected curvature. Its sampled estimate is unbiased, but often
    negative, and too noisy to be a precision. Here g is the gradient of a row's log-likelihood
    in that output, as in VOGN (Khan et al., 2018). The loss and the means' gradients are exact.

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

    def variance_gradient(self, layer: Layer, x: Tensor) -> VarianceGradient | None:
        probes: list[Tensor] = []  # of this run of the layer: one for each head, on its own rows
        return partial(self._estimate, probes) if layer.site in self.natural_sites else None

    def _estimate(self, probes: list[Tensor], d_output: Tensor) -> Tensor:
        if self._is_probing:
            probes.append(d_output.square())
            return d_output  # any will do, as this pass's result is dropped
        if probes:
            return sum(probes[1:], probes[0]) * (self.row_weight / 2)
        return d_output.square().mul_(0.5 / self.row_weight)

    def _pyro_likelihood(self, msg: Message) -> None:
        likelihood, outputs, log_noise = msg["args"]
        if (
            self.frozen_variances
            or not self.natural_sites
            or getattr(likelihood, "observed_curvature", True)
        ):
            return
        # A distribution that cannot be drawn from has only its observed gradients to offer.
        with suppress(NotImplementedError):
            noise = None if log_noise is None else log_noise.detach()
            root = likelihood.fisher_root(outputs.detach(), noise, 1.0)
            layers = [site for site in self.natural_sites if site not in self.drawn_sites]
            variances = [self.moments[site].variance for site in layers]
            self._is_probing = True
            torch.autograd.grad(outputs, variances, root, retain_graph=True, allow_unused=True)
        self._is_probing = False


class InputCurvature(SquaredGradients):
    """Also sums Σₙ (Σⱼ gₙⱼ²) aₙ aₙᵀ over each layer's inputs a, scaled as the loss is."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.draws_convolutions = True
        self.sums: dict[str, Tensor] = {}

    def variance_gradient(self, layer: Layer, x: Tensor) -> VarianceGradient | None:
        probes: list[Tensor] = []

        def estimate(d_output: Tensor) -> Tensor:
            d_variance = self._estimate(probes, d_output)
            if not self._is_probing:
                for inputs, halves, _ in curvature_rows(layer, x.detach(), d_variance):
                    outer = inputs.T @ (inputs * (2 * halves.sum(1, keepdim=True)))
                    self.sums[layer.site] = outer.add_(self.sums.get(layer.site, 0))
            return d_variance

        return estimate
