"""A head's likelihood once the exact guide has calibrated it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor

from ...exact.link import Link
from .classes import CalibratedOneHot, NoisyOneHot

LINK, RECORDS = "/link", "/records"
"""After the site of a head's output layer, they name its entries in `Posterior.statistics`."""


def packed_link(link: Link, slopes: Sequence[float]) -> Tensor:
    """As the one vector that a posterior stores."""
    return torch.cat([link.shares.new_tensor([link.spread, link.floor, *slopes]), link.shares])


def calibrated(
    likelihood: CalibratedOneHot, statistics: Mapping[str, Tensor], site: str
) -> CalibratedOneHot:
    """The likelihood that predicts for the head whose output layer is `site`."""
    if site + LINK in statistics:
        numbers, shares = statistics[site + LINK].tensor_split([5])
        spread, floor, *slopes = numbers.tolist()
        return LinkedOneHot(
            noise=likelihood.noise,
            classes_per_task=likelihood.classes_per_task,
            link=Link(shares, spread, floor),
            slopes=slopes,
        )
    if site in statistics:  # a model of format 5 fitted only the sharpness
        return replace(likelihood, sharpness=float(statistics[site][0]))
    return likelihood


@dataclass(frozen=True, kw_only=True)
class LinkedOneHot(CalibratedOneHot):
    """Class probabilities from a fitted `Link`, which covers the classes seen so far."""

    link: Link
    slopes: Sequence[float]

    def __call__(self, outputs: Tensor, log_noise: Tensor | None = None) -> dist.Distribution:
        seen = len(self.link.shares)
        probs = self.link.probabilities(outputs[:, :seen], [*self.slopes, *[0.0] * seen])
        probs = F.pad(probs, (0, outputs.shape[1] - seen), value=self.link.floor / seen)
        return NoisyOneHot(outputs, self.noise, probs.log())
