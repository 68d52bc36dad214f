"""Reading the ELBO's terms off the steps of a fit, without changing them."""

from collections.abc import Collection

import torch
from pyro.distributions import Distribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from .guides import AUXILIARY
from .objective import IS_EXTRA, is_data

LIKELIHOOD, OTHER = "likelihood", "other"


class Tally(Messenger):
    """Records the log-likelihood and the KL of each step.

    Wrap it around `SVI.step`, outside handlers that set a density and inside those that weigh.

    Args:
        layers: The sites that have a KL of their own.
    """

    def __init__(self, layers: Collection[str]) -> None:
        super().__init__()
        self.layers = {name + suffix: name for name in layers for suffix in ("", AUXILIARY)}
        self.reads_kl = False  # a joint density is costly, so most steps leave it out
        self._totals: dict[str, Tensor] = {}  # kept in place, for a CUDA graph to add to
        self._sites: dict[str, tuple[Distribution, bool]] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if is_data(msg) or (self.reads_kl and IS_EXTRA not in msg["infer"]):
            self._sites[msg["name"]] = msg["fn"], msg["value"] is None

    def _pyro_post_sample(self, msg: Message) -> None:
        if (site := self._sites.pop(msg["name"], None)) is None:
            return
        distribution, is_in_guide = site
        # With gradients: a distribution may keep what it computes here, and SVI then reuses it.
        log_density = distribution.log_prob(msg["value"]).detach().sum()
        term = LIKELIHOOD if is_data(msg) else self.layers.get(msg["name"], OTHER)
        if term not in self._totals:
            self._totals[term] = torch.zeros_like(log_density)
        self._totals[term].add_(log_density, alpha=1 if is_data(msg) or is_in_guide else -1)

    def log_likelihood(self) -> float:
        """Summed over every row that the model has observed since the last call."""
        return self._take(LIKELIHOOD) if LIKELIHOOD in self._totals else 0.0

    def kl(self) -> dict[str, float]:
        """By layer, summed over the runs of the model since the last call."""
        return {term: self._take(term) for term in self._totals if term != LIKELIHOOD}

    def _take(self, term: str) -> float:
        total = float(self._totals[term])
        self._totals[term].zero_()
        return total
