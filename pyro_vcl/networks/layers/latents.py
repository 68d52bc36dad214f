"""The latent variables of a user's prior or likelihood, as sites of the network."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to

from ...core.posterior import Posterior
from ...core.priors import is_real, moved
from ...errors import InputError
from .substitute import refusal

TAKEN_NAMES = ("y", "outputs", "rows", "trunk", "heads")


class Latents(Messenger):
    """Turns each `pyro.sample` into a real-valued site with no plates, like any weight.

    The user's code still gets the value on its own support. A name that comes up again is the same
    variable, until `forget`, so that layers and heads can share one.

    Args:
        carried: The prior of each site that earlier tasks have learned.
    """

    def __init__(self, carried: Mapping[str, dist.Distribution], device: torch.device) -> None:
        super().__init__()
        self.carried, self.device = carried, device
        self.values: dict[str, Tensor] = {}
        self._site = ""
        self._transforms: dict[str, Transform] = {}

    def of(self, site: str) -> "Latents":
        """For the prior of `site`, or with no site for the likelihood."""
        self._site = site
        return self

    def forget(self) -> None:
        self.values = {}

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) or msg["infer"].get("_deterministic"):
            msg["stop"] = True
            return
        own = moved(msg["fn"], self.device)
        if self._site:  # a guide cannot hold one site inside another
            msg["name"] = msg["name"].replace(f"{self._site}.", f"{self._site}_")
        self._require_usable(msg)
        if msg["name"] in self.values:
            msg.update(value=self.values[msg["name"]], stop=True)
            return
        self._transforms[msg["name"]] = biject_to(own.support)
        msg["cond_indep_stack"] = ()
        self._declare(msg, own)

    def _declare(self, msg: Message, own: dist.Distribution) -> None:
        msg["fn"] = self.carried.get(msg["name"]) or _unconstrained(own)

    def _pyro_post_sample(self, msg: Message) -> None:
        if transform := self._transforms.pop(msg["name"], None):
            msg["value"] = self.values[msg["name"]] = transform(msg["value"])

    def _pyro_param(self, msg: Message) -> None:
        raise refusal(self._owner, f"has a Pyro parameter of its own, {msg['name']!r}")

    @property
    def _owner(self) -> str:
        return f"prior of {self._site}" if self._site else "likelihood"

    def _require_usable(self, msg: Message) -> None:
        name = msg["name"]
        if msg["is_observed"] or msg["fn"].support.is_discrete:
            raise refusal(self._owner, f"has an observed or a discrete site, {name!r}")
        if name in (*TAKEN_NAMES, self._site):
            raise InputError(f"The network has a {name!r} already. Rename the {self._owner}'s.")
        if name in self.values:
            require_same_shape(name, self.values[name].shape, msg["fn"].shape())


class TypicalLatents(Latents):
    """Finds the sites, and gives each its mean in `posterior`, or else the middle of its prior.

    Attributes:
        priors, starts: Each site's own prior and that value, both in unconstrained space.
        users: The network's sites whose priors have a latent variable.
    """

    def __init__(self, device: torch.device, posterior: Posterior | None = None) -> None:
        super().__init__({}, device)
        self.posterior = posterior or Posterior()
        self.priors: dict[str, dist.Distribution] = {}
        self.starts: dict[str, Tensor] = {}
        self.users: set[str] = set()

    def _pyro_sample(self, msg: Message) -> None:
        if self._site and not site_is_subsample(msg):
            self.users.add(self._site)
        super()._pyro_sample(msg)

    def _declare(self, msg: Message, own: dist.Distribution) -> None:
        name, value = msg["name"], _middle(own).to(self.device)
        if name in self.posterior and self.posterior[name].shapes[name] == value.shape:
            value = self.posterior.mean(name)
        self.priors[name], self.starts[name] = _unconstrained(own), value
        msg.update(value=value, stop=True)


def require_same_shape(name: str, known: Any, found: Any) -> None:
    if tuple(known) != tuple(found):
        raise InputError(
            f"The latent variable {name!r} has the shape {tuple(known)} in one place and "
            f"{tuple(found)} in another. One name is one variable, so give each layer or head a "
            "name of its own. For a variable in each row, use Continual."
        )


def _unconstrained(own: dist.Distribution) -> dist.Distribution:
    if not is_real(own):
        own = dist.TransformedDistribution(own, biject_to(own.support).inv, validate_args=False)
    return own.to_event()


def _middle(own: dist.Distribution) -> Tensor:
    """Its median or else its mean, in unconstrained space. Zero stands in if it has neither."""
    transform, entries = biject_to(own.support), own
    while isinstance(entries, torch.distributions.Independent):
        entries = entries.base_dist
    for middle in (lambda: entries.icdf(torch.tensor(0.5)), lambda: entries.mean):
        with suppress(NotImplementedError):
            return transform.inv(middle().detach().expand(own.shape())).nan_to_num(0, 0, 0)
    return torch.zeros(transform.inverse_shape(own.shape()))
