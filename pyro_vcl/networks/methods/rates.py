"""Adam's separate rates, under which guides that take no natural steps converge."""

from typing import Any

from torch import Tensor

from ...core.guides import covariance_factors, flat_scales, mean_field_scales
from ...core.schedule import Schedule

SCALE_FACTOR = 6.0
BY_COLUMNS, BY_ENTRIES = 0.4, 9.0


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


def _correlation_rate(factor: Tensor) -> float:
    """The noise in a whole row of a factor adds up in one variance, so a wider one goes slower.

    A small factor has little noise in all, and needs the speed to reach strong correlations.
    """
    return min(max(BY_COLUMNS / factor.shape[1] ** 0.5, BY_ENTRIES / factor.numel() ** 0.5), 1.0)
