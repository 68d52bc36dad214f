"""The guides that have a name, which flags and saved models use."""

from pyro.infer.autoguide import (
    AutoDelta,
    AutoDiagonalNormal,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormal,
)

from .kronecker import AutoKronecker
from .projection import GuideFactory

EXACT = "exact"  # no guide at all: see conjugate.py

GUIDES: dict[str, GuideFactory] = {
    "normal": AutoNormal,
    "diagonal": AutoDiagonalNormal,
    "low-rank": AutoLowRankMultivariateNormal,
    "full": AutoMultivariateNormal,
    "delta": AutoDelta,
    "kronecker": AutoKronecker,
}
