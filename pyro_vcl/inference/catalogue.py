"""The guides that have a name, which flags and saved models use."""

from pyro.infer.autoguide import (
    AutoDelta,
    AutoDiagonalNormal,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormal,
)

from .ewc import AutoEWC
from .kronecker import AutoKronecker
from .mean_field import AutoMeanField
from .projection import GuideFactory

EXACT = "exact"  # no guide at all: see conjugate.py

GUIDES: dict[str, GuideFactory] = {
    "normal": AutoMeanField,
    "softplus-normal": AutoNormal,
    "diagonal": AutoDiagonalNormal,
    "low-rank": AutoLowRankMultivariateNormal,
    "full": AutoMultivariateNormal,
    "delta": AutoDelta,
    "kronecker": AutoKronecker,
    "ewc": AutoEWC,
}
