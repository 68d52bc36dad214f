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
from ..core.posterior import Joint, Posterior
from ..core.priors import PosteriorAsPrior
from ..errors import InputError
from .survey import Latent, Survey


class BatchModel:
    """A user's model with `prior` in place of its own priors, as the core's `Model`.

    A site that this batch does not reach is still drawn if a joint factor ties it to one that
    it does, since the batch is then evidence about both.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        found: Survey,
        prior: Posterior,
        device: torch.device,
    ) -> None:
        prior = prior.covering(found.latents)
        self.device, self.priors, self.enumerated = device, found.priors, found.enumerated
        self._idle = {s: prior[s].marginal(s)[0] for s in prior if s not in found.latents}
        identity = biject_to(dist.constraints.real)
        idle = {
            site: Latent(tuple(loc.shape), identity, torch.empty(0, device="cpu"))
            for site, loc in self._idle.items()
        }
        self.active: dict[str, Latent] = found.latents | idle
        self._model = _FillMasks(found)(config_enumerate(model) if found.enumerated else model)
        self._plate_nesting = found.plate_nesting
        self._carry = PosteriorAsPrior(prior)
        for name, site in found.latents.items():
            if name in prior:
                _require_same_shape(name, prior[name].shapes[name], site.shape)
                if site.is_subsampled and isinstance(prior[name], Joint):
                    raise InputError(f"A joint guide cannot subsample {name!r}. Use AutoNormal.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._carry:
            result = self._model(*args, **kwargs)
            for name, loc in self._idle.items():  # the handler replaces this placeholder
                pyro.sample(name, dist.Normal(loc, 1.0).to_event(loc.ndim))
        return result

    def default_loss(self) -> ELBO:
        return (TraceEnum_ELBO if self.enumerated else Trace_ELBO)(1, self._plate_nesting)

    def for_guides(self) -> Any:
        """The same model without its enumerated sites, which a guide must not see."""
        if not self.enumerated:
            return self
        hidden = poutine.block(self, hide=self.enumerated)
        vars(hidden).update(active=self.active, priors=self.priors, device=self.device)
        return hidden


def _require_same_shape(name: str, before: Shape, now: Shape) -> None:
    if tuple(before) != now:
        raise InputError(
            f"{name!r} had shape {tuple(before)} in an earlier batch, and now has {now}. If each "
            "batch has its own, list it in local=[...]. If groups arrive over time, give each "
            "group a site of its own name."
        )


class _FillMasks(Messenger):
    """Give a density to latent entries that a mask leaves out, as `obs_mask` does.

    With none, the ELBO would reward their guide for widening without end. A global entry gets
    its own prior, for later batches to start from. A local one gets a density that depends on
    no other site, and so tells the guide nothing about them.
    """

    def __init__(self, found: Survey) -> None:
        super().__init__()
        self.found = found

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.found.latents and isinstance(msg["mask"], Tensor):
            if msg["name"] in self.found.local:
                msg["fn"] = _Filled(msg["fn"], msg["mask"])
            msg["mask"] = None


class _Filled(dist.MaskedDistribution):
    """Where the mask is false, a standard Normal in unconstrained space."""

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "_Filled":
        return _Filled(self.base_dist.expand(batch_shape), self._mask)

    def log_prob(self, value: Tensor) -> Tensor:
        transform, own = biject_to(self.support), super().log_prob(value)
        free = transform.inv(value)
        terms = free.square() / 2, transform.log_abs_det_jacobian(free, value)
        return own - sum(t.reshape(*own.shape, -1).sum(-1) for t in terms) * ~self._mask
