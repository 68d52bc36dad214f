"""Adam's separate rates, under which guides that take no natural steps converge."""

from typing import Any

from torch import Tensor

from ...core.guides import covariance_factors, flat_scales, mean_field_scales
from ...core.schedule import Schedule

SCALE_FACTOR = 6.0
CORRELATION_FACTOR = 0.4


def separate_rates(guide: Any, schedule: Schedule) -> dict[Tensor, float]:
    """For each of the guide's scales and covariance factors, its rate's ratio to the means'.

    Adam moves a parameter by about its rate in each step, and a log-scale has several units to go.
    The noise in a whole row of a covariance factor adds up in one variance, so a wider factor needs
    a lower rate.
    """
    if schedule.variances == "adam":
        return {}
    scales = list(flat_scales(guide))
    if schedule.variances == "separate":
        scales += [parameter for parameter, _ in mean_field_scales(guide).values()]
    factors = {f: CORRELATION_FACTOR / f.shape[1] ** 0.5 for f in covariance_factors(guide)}
    return dict.fromkeys(scales, SCALE_FACTOR) | factors
