"""A head's likelihood once the exact guide has calibrated it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor

from ...exact.link import Link, moderated
from ...predictions import ClassPrediction
from .classes import CalibratedOneHot, NoisyOneHot

LINK, RECORDS, SHARPNESS = "/link", "/records", "/sharpness"
"""After the site of a head's output layer, they name its entries in `Posterior.statistics`."""


def packed_link(link: Link, slopes: Sequence[float], row_weight: float) -> Tensor:
    """As the one vector that a posterior stores."""
    numbers = link.shares.new_tensor([row_weight, link.spread, link.floor, *slopes])
    return torch.cat([numbers, link.shares])


def rows_of_link(packed: Tensor) -> float:
    """How many rows the head had learned. The link's floor is 1 / (rows + 2)."""
    return 1 / float(packed[2]) - 2


def calibrated(
    likelihood: CalibratedOneHot, statistics: Mapping[str, Tensor], site: str
) -> CalibratedOneHot:
    """The likelihood that predicts for the head whose output layer is `site`."""
    if site + LINK in statistics:
        numbers, shares = statistics[site + LINK].tensor_split([7])
        row_weight, spread, floor, *slopes = numbers.tolist()
        return LinkedOneHot(
            noise=likelihood.noise,
            classes_per_task=likelihood.classes_per_task,
            link=Link(shares, spread, floor, has_biases=False),
            slopes=slopes,
            row_weight=row_weight,
        )
    if site + SHARPNESS in statistics:
        return replace(likelihood, sharpness=float(statistics[site + SHARPNESS][0]))
    return likelihood


@dataclass(frozen=True, kw_only=True)
class LinkedOneHot(CalibratedOneHot):
    """Class probabilities from a fitted `Link`, which covers the classes seen so far."""

    link: Link
    slopes: Sequence[float]
    row_weight: float

    def __call__(self, outputs: Tensor, log_noise: Tensor | None = None) -> dist.Distribution:
        probs = self._probabilities(outputs, leverage=outputs.new_zeros(len(outputs)))
        return NoisyOneHot(outputs, self.noise, probs.log())

    def _probabilities(self, outputs: Tensor, leverage: Tensor) -> Tensor:
        """A class that no row has had yet gets only the link's floor."""
        seen, shares = len(self.link.shares), self.link.shares
        probs = self.link.probabilities(moderated(outputs[:, :seen], leverage, shares), self.slopes)
        probs = F.pad(probs, (0, outputs.shape[1] - seen), value=self.link.floor / seen)
        return F.normalize(probs, p=1)

    def average(self, draws: Iterable[dist.Distribution]) -> ClassPrediction:
        """The link is applied to the outputs' mean and variance, since it was fitted to those.

        It already allows for the errors of the mean. Averaging the draws' probabilities would
        count them twice, so the draws give only the mutual information.
        """
        count, total, squares = 0, 0, 0

        def tallied() -> Iterator[dist.Distribution]:
            nonlocal count, total, squares
            for draw in draws:
                outputs = draw.normal.loc
                count, total, squares = count + 1, total + outputs, squares + outputs.square()
                yield draw

        information = super().average(tallied()).mutual_information
        mean = torch.as_tensor(total) / count
        variance = (squares / count - mean.square()).mean(1).clamp_min(0)
        probs = self._summed_over_tasks(self._probabilities(mean, self.row_weight * variance))
        entropy = ClassPrediction(probs, information).entropy
        return ClassPrediction(probs, information.minimum(entropy))
