"""Effect handlers that go around `SVI.step`, and so see the guide first and then the model."""

import pyro.distributions as dist
from pyro.distributions.util import detach
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message

from .priors import IS_PRIOR

IS_EXTRA = "is_extra"  # a key of `infer`, on a term of the objective that is no part of the ELBO


def is_data(msg: Message) -> bool:
    return msg["is_observed"] and not {IS_PRIOR, IS_EXTRA} & msg["infer"].keys()


class WeighTerms(Messenger):
    """Weigh the objective's terms. Observed sites are the likelihood, and latent ones the KL."""

    def __init__(self, likelihood: float, kl: float, extra: float = 1.0) -> None:
        super().__init__()
        self.likelihood, self.kl, self.extra = likelihood, kl, extra

    def _pyro_sample(self, msg: Message) -> None:
        weight = self.likelihood if is_data(msg) else self.kl
        if weight := self.extra if IS_EXTRA in msg["infer"] else weight:
            msg["scale"] = msg["scale"] * weight
        elif isinstance(msg["fn"], dist.torch_distribution.TorchDistributionMixin):
            msg["fn"] = msg["fn"].mask(False)


class PathDerivative(Messenger):
    """Differentiate log q through the draw alone (Roeder, Wu and Duvenaud, 2017).

    The dropped term has mean zero, so the ELBO's gradient stays unbiased. Its noise now
    vanishes as the guide nears the true posterior.
    """

    def _pyro_sample(self, msg: Message) -> None:
        is_in_guide = msg["value"] is None and not msg["done"]
        if is_in_guide and msg["fn"].has_rsample and not isinstance(msg["fn"], dist.Delta):
            msg["value"], msg["fn"] = msg["fn"].rsample(), detach(msg["fn"])
