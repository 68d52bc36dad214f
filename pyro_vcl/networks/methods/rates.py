"""Rates of their own for some of Adam's parameters, as ratios to the schedule's."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.guides import covariance_factors, flat_scales, mean_field_scales, site_means
from ...core.posterior import Diagonal, Posterior
from ...core.schedule import Schedule
from ..model.architecture import Architecture
from ..model.priors import CENTRED, name_at

SCALE_FACTOR = 6.0
BY_COLUMNS, BY_ENTRIES = 0.4, 9.0
FULL_RATE_DEVIATION = 0.1
SLOWED_UNITS = 0.25  # the share of a layer's units that a new head moves slowly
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


def unit_rates(guide: Any, architecture: Architecture, prior: Posterior) -> dict[Tensor, Tensor]:
    """For the means of each mean-field layer under the centred prior, a rate for each unit.

    Inputs are correlated, so a unit's weights can together shift it far while each moves within
    its own deviation. A new head would then take over the units that an old one relies on.
    """
    rates = {}
    for site, mean in site_means(guide).items():
        is_centred = site in architecture.pretrained and site in prior
        if is_centred and name_at(architecture.first_prior, site) == CENTRED:
            factor, is_weight = prior[site], architecture.trunk.sites[site].is_weight
            if is_weight and isinstance(factor, Diagonal) and site not in prior.bases:
                rates[mean] = _unit_shares((architecture.pretrained[site] / factor.scale).square())
    return rates


def _unit_shares(gains: Tensor) -> Tensor:
    """From each weight's precision, over its first one.

    In any one direction, a unit's true gain is at most 1 plus the sum of what its weights gained.
    """
    gains = gains.clamp_min(1)
    trust = gains.mean(0) / (1 + (gains - 1).sum(0))
    return (trust / torch.quantile(trust, SLOWED_UNITS)).clamp_max(1).square()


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
