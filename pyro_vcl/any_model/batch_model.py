"""A user's own model on one batch, with the last posterior as its prior."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import ELBO, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import biject_to

from ..core.model import Shape
from ..core.posterior import Posterior
from .entries import BatchPrior, Swap
from .survey import Latent, Survey


class BatchModel:
    """A user's model with `prior` in place of its own priors. It is a `core.model.Model`.

    If a joint factor of `prior` ties a site of this batch to one that the batch does not reach,
    the batch is evidence about both. So the unreached site is sampled too, after the model.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        sites: Survey,
        prior: Posterior,
        swaps: Mapping[str, Sequence[Swap]],
        device: torch.device,
    ) -> None:
        prior = prior.covering(sites.latents)
        self.device = device
        self.enumerated, self.amortised = sites.enumerated, sites.amortised
        self.active = {n: site for n, site in sites.latents.items() if n not in sites.amortised}
        self.priors = {name: sites.priors[name] for name in self.active}
        self._unreached = {
            name: prior[name].marginal(name)[0] for name in prior if name not in sites.latents
        }
        for name, loc in self._unreached.items():
            identity = biject_to(dist.constraints.real)
            self.active[name] = Latent(tuple(loc.shape), identity, prototype=loc.new_empty(0))
        self._model = _FillMasks(sites)(config_enumerate(model) if sites.enumerated else model)
        self._plate_nesting = sites.plate_nesting
        self._replace_priors = BatchPrior(prior, swaps)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._replace_priors:
            result = self._model(*args, **kwargs)
            for name, loc in self._unreached.items():  # the handler replaces this Normal too
                pyro.sample(name, dist.Normal(loc, 1.0).to_event(loc.ndim))
        return result

    def default_loss(self) -> ELBO:
        elbo = TraceEnum_ELBO if self.enumerated else Trace_ELBO
        return elbo(max_plate_nesting=self._plate_nesting)

    def for_guides(self) -> Any:
        """The same model without the sites that are summed out, or that have another guide."""
        hidden = poutine.block(self, hide=[*self.enumerated, *self.amortised])
        hidden.active, hidden.priors, hidden.device = self.active, self.priors, self.device
        return hidden


class _FillMasks(Messenger):
    """Give a density to the latent entries that a mask leaves out, as under `obs_mask`.

    Without one, the ELBO would reward their guide for widening without limit. A global entry
    keeps its own prior, from which later batches start. A local entry gets a fixed density,
    which depends on no other site and so is no evidence about any.
    """

    def __init__(self, sites: Survey) -> None:
        super().__init__()
        self.sites = sites

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.sites.latents and isinstance(msg["mask"], Tensor):
            if msg["name"] in self.sites.local:
                msg["fn"] = _Filled(msg["fn"], msg["mask"])
            msg["mask"] = None


class _Filled(dist.MaskedDistribution):
    """The base distribution where the mask is true, and elsewhere an unconstrained N(0, 1)."""

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "_Filled":
        return _Filled(self.base_dist.expand(batch_shape), self._mask)

    def log_prob(self, value: Tensor) -> Tensor:
        masked = super().log_prob(value)
        transform = biject_to(self.support)
        unconstrained = transform.inv(value)
        terms = unconstrained.square() / 2, transform.log_abs_det_jacobian(unconstrained, value)
        filling = -sum(term.reshape(*masked.shape, -1).sum(-1) for term in terms)
        return masked + filling * ~self._mask
