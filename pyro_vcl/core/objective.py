"""Effect handlers that go around `SVI.step`, and so see the guide first and then the model."""

import pyro.distributions as dist
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message

from .priors import IS_PRIOR


def is_data(msg: Message) -> bool:
    return msg["is_observed"] and not msg["infer"].get(IS_PRIOR)


class WeighTerms(Messenger):
    """Weigh the ELBO's two terms. Observed sites are the likelihood, and all others the KL."""

    def __init__(self, likelihood: float, kl: float) -> None:
        super().__init__()
        self.likelihood, self.kl = likelihood, kl

    def _pyro_sample(self, msg: Message) -> None:
        weight = self.likelihood if is_data(msg) else self.kl
        if weight:
            msg["scale"] = msg["scale"] * weight
        elif isinstance(msg["fn"], dist.torch_distribution.TorchDistributionMixin):
            msg["fn"] = msg["fn"].mask(False)
