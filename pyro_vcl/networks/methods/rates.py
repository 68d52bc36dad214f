"""Rates of their own for some of Adam's parameters, as ratios to the schedule's."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.guides import covariance_factors, flat_scales, mean_field_scales, site_means
from ...core.schedule import Schedule

SCALE_FACTOR = 6.0
BY_COLUMNS, BY_ENTRIES = 0.4, 9.0
FULL_RATE_DEVIATION = 0.1
LARGEST_INPUTS = 1e6  # so that a fit that has diverged still has a rate


def separate_rates(guide: Any, schedule: Schedule) -> dict[Tensor, float]:
    """For each of the guide's scales and covariance factors, its rate's ratio to the means'.

    Adam moves a parameter by about its rate in each step, and a log-scale has several units to go.
    """
    if schedule.variances == "adam":
        return {}
    scales = list(flat_scales(guide))
    if schedule.variances == "separate":
        scales += [parameter for parameter, _ in mean_field_scales(guide).values()]
    factors = {factor: _correlation_rate(factor) for factor in covariance_factors(guide)}
    return dict.fromkeys(scales, SCALE_FACTOR) | factors


def pretrained_rates(guide: Any, deviations: Mapping[str, float]) -> dict[Tensor, float]:
    """For the means of pretrained weights, a rate in proportion to their prior's deviation.

    The schedule's rate suits a new head. One such step would take these out of their prior.
    """
    means = site_means(guide)
    factors = {
        site: min(deviation / FULL_RATE_DEVIATION, 1.0) for site, deviation in deviations.items()
    }
    return {means[site]: factor for site, factor in factors.items() if site in means}


def latent_rates(guide: Any, sites: Collection[str]) -> dict[Tensor, float]:
    """The latent variables of a prior or a likelihood are mostly log-scales, with far to go."""
    means, scales = site_means(guide), mean_field_scales(guide)
    parameters = [means[site] for site in sites if site in means]
    parameters += [scales[site][0] for site in sites if site in scales]
    return dict.fromkeys(parameters, SCALE_FACTOR)


def _correlation_rate(factor: Tensor) -> float:
    """The noise in a whole row of a factor adds up in one variance, so a wider one goes slower.

    A small factor has little noise in all, and needs the speed to reach strong correlations.
    """
    return min(max(BY_COLUMNS / factor.shape[1] ** 0.5, BY_ENTRIES / factor.numel() ** 0.5), 1.0)


class RatesByInputs(Messenger):
    """Reads a pass of the network, and divides each layer's rate by how much its inputs have grown.

    Adam moves every weight by about its rate, and so moves the outputs in proportion to the inputs.
    Under wide variances each layer multiplies those several times over. At one rate for all, the
    last layers' steps would then throw the logits about by tens.
    """

    def __init__(self) -> None:
        super().__init__()
        self.factors: dict[str, float] = {}
        self._first_size = 0.0

    def _pyro_preactivation(self, msg: Message) -> None:
        layer, x, _ = msg["args"]
        size = float(x.detach().square().mean().sqrt().clamp(1, LARGEST_INPUTS).nan_to_num(1))
        self._first_size = self._first_size or size
        # A power of two seldom changes, and each change means recording a CUDA graph again.
        factor = 2.0 ** round(math.log2(self._first_size / size))
        self.factors[layer.site] = min(factor, self.factors.get(layer.site, 1.0))
