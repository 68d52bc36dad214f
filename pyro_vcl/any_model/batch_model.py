"""A user's own model on one batch, with the last posterior as its prior."""

from collections.abc import Callable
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
from ..core.posterior import Factor, Joint, Posterior
from ..core.priors import PosteriorAsPrior
from ..errors import InputError
from .survey import Latent, Survey


class BatchModel:
    """A user's model with `prior` in place of its own priors. It is a `core.model.Model`.

    If a joint factor of `prior` ties a site of this batch to one that the batch does not reach,
    the batch is evidence about both. So the unreached site is sampled too, after the model.
    """

    def __init__(
        self, model: Callable[..., Any], sites: Survey, prior: Posterior, device: torch.device
    ) -> None:
        prior = prior.covering(sites.latents)
        for name, site in sites.latents.items():
            if name in prior:
                _require_usable_prior(name, site, prior[name])
        self.device = device
        self.priors = sites.priors
        self.enumerated = sites.enumerated
        self.active = dict(sites.latents)
        self._unreached = {
            name: prior[name].marginal(name)[0] for name in prior if name not in sites.latents
        }
        for name, loc in self._unreached.items():
            self.active[name] = Latent(tuple(loc.shape), biject_to(dist.constraints.real))
        self._model = _FillMasks(sites)(config_enumerate(model) if sites.enumerated else model)
        self._plate_nesting = sites.plate_nesting
        self._replace_priors = PosteriorAsPrior(prior)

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
        """The same model without its enumerated sites, which a guide must not see."""
        hidden = poutine.block(self, hide=self.enumerated)
        hidden.active, hidden.priors, hidden.device = self.active, self.priors, self.device
        return hidden


def _require_usable_prior(name: str, site: Latent, prior: Factor) -> None:
    before, now = tuple(prior.shapes[name]), site.shape
    if before != now:
        raise InputError(
            f"{name!r} had shape {before} in an earlier batch, and now has {now}. If each "
            "batch has its own, list it in local=[...]. If groups arrive over time, give each "
            "group a site of its own name."
        )
    if site.is_subsampled and isinstance(prior, Joint):
        raise InputError(f"A joint guide cannot subsample {name!r}. Use AutoNormal.")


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
