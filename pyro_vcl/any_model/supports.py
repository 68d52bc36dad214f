"""Sites whose declared support is not where their density lies.

A guide roams the whole declared support, and a fit does not validate its draws. Beyond the true
support, a density's formula may be infinite, or may even reward the guide for going further.
"""

from collections.abc import Collection, Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor
from torch import distributions as stock

from ..core.model import Shape
from ..core.posterior import Posterior
from ..core.priors import base_support, is_real
from ..errors import InputError
from .survey import Survey, centre_and_spread, unconstrained_draws

PROBES = (-6, -3, 3, 6)  # in deviations
PRIOR_DRAWS = 50
Wrapper = stock.Independent | ExpandedDistribution | dist.MaskedDistribution


class TrueSupports(Messenger):
    """Declare the support of a latent mixture, and of a bounded distribution that is shifted.

    Torch has no bijection for the first, and calls the second real. A site that has an empty
    landmark already has a posterior over the real line, and keeps it.
    """

    def __init__(self, landmarks: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.real = {name for name, landmark in landmarks.items() if not len(landmark)}

    def _pyro_sample(self, msg: Message) -> None:
        if not msg["is_observed"]:
            msg["fn"] = self._declare(msg["fn"], msg["name"])

    def _declare(self, prior: Any, name: str) -> Any:
        if isinstance(prior, Wrapper):
            base = self._declare(prior.base_dist, name)
            if base is prior.base_dist:
                return prior
            if isinstance(prior, dist.MaskedDistribution):
                return base.mask(prior._mask)  # noqa: SLF001 (Pyro has no other way to it)
            return base.to_event(prior.event_dim - base.event_dim).expand(prior.batch_shape)
        if isinstance(prior, stock.MixtureSameFamily) and not prior.support.is_discrete:
            components = self._declare(prior.component_distribution, name)
            return _Declared(prior, _shared_support(components, name))
        if _is_chain(prior) and name not in self.real and is_real(prior):
            support = _shifted_support(self._declare(prior.base_dist, name), prior.transforms)
            return prior if support is None else _Declared(prior, support)
        return prior


class _Declared(dist.MaskedDistribution):
    """The base distribution, with `support` for each event, or for each entry of one."""

    def __init__(self, base: dist.Distribution, support: constraints.Constraint) -> None:
        super().__init__(base, True)
        entries = len(base.event_shape) - support.event_dim
        self._support = constraints.independent(support, entries) if entries else support

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "_Declared":
        return _Declared(self.base_dist.expand(batch_shape), self._support)


def _is_chain(prior: Any) -> bool:
    """Whether its support is merely that of its last transform."""
    return type(prior) in (dist.TransformedDistribution, stock.TransformedDistribution)


def _bounds(support: constraints.Constraint) -> list[Any]:
    return [getattr(support, side, None) for side in ("lower_bound", "upper_bound")]


def _between(lower: Any, upper: Any) -> constraints.Constraint:
    if lower is None or upper is None:
        return constraints.less_than(upper) if lower is None else constraints.greater_than(lower)
    return constraints.interval(lower, upper)


def _shared_support(components: dist.Distribution, name: str) -> constraints.Constraint:
    support = base_support(components)
    bounds, axis = _bounds(support), len(components.batch_shape) - 1
    if not any(isinstance(bound, Tensor) for bound in bounds):
        return support
    for side, bound in enumerate(bounds):
        if isinstance(bound, Tensor):
            each = bound.expand(components.batch_shape + components.event_shape)
            if not each.amin(axis).equal(each.amax(axis)):
                raise InputError(
                    f"The components of the mixture {name!r} have different supports, so its "
                    "density jumps, which a Gaussian cannot follow. Give them the same bounds."
                )
            bounds[side] = each.select(axis, 0)
    return _between(*bounds)


@torch.no_grad()
def _shifted_support(base: dist.Distribution, transforms: list[Any]) -> Any:
    """Where the last affine `transforms` take the bounds that come before them, if any."""
    bounds = _bounds(base_support(base))
    for transform in transforms:
        if not isinstance(transform, stock.AffineTransform):
            bounds = _bounds(transform.codomain)
        elif any(bound is not None for bound in bounds):
            is_flipped = torch.as_tensor(transform.scale) < 0
            if is_flipped.any() != is_flipped.all():
                return None
            bounds = [b if b is None else transform.loc + transform.scale * b for b in bounds]
            bounds = bounds[::-1] if is_flipped.any() else bounds
    return None if all(bound is None for bound in bounds) else _between(*bounds)


def require_densities(
    sites: Survey, carried: Collection[str], fitted: Posterior | None = None
) -> None:
    """Refuse a site whose own prior has no density near its own draws, or its `fitted` values."""
    for name, site in sites.latents.items():
        prior = sites.priors[name]
        if name in carried or name in sites.amortised or _knows_its_support(prior):
            continue
        if fitted is None or site.is_subsampled:
            loc, scale = centre_and_spread(unconstrained_draws(prior, site, PRIOR_DRAWS))
        else:
            loc, scale = fitted[name].marginal(name)
        values = (site.transform(loc + probe * scale) for probe in PROBES)
        if not all(_has_density(prior, value, fitted is None) for value in values):
            raise InputError(
                f"The prior of {name!r} has no density on part of the support that it declares. "
                "Declare its true `support`, or sample a standard distribution and transform the "
                "value in the model."
            )


def _knows_its_support(prior: Any) -> bool:
    """The standard distributions do, and a probe could fail on them by rounding alone."""
    if isinstance(prior, _Declared) and _is_chain(prior.base_dist):
        return True
    if isinstance(prior, Wrapper):
        return _knows_its_support(prior.base_dist)
    if isinstance(prior, stock.MixtureSameFamily):
        return _knows_its_support(prior.component_distribution)
    return type(prior).__module__.startswith(("torch.", "pyro.")) and not _is_chain(prior)


@torch.no_grad()
def _has_density(prior: Any, value: Tensor, is_near_draws: bool) -> bool:
    if not (value.isfinite().all() and prior.support.check(value).all()):  # by rounding
        return True
    try:
        with pyro.validation_enabled(True):
            is_finite = bool(prior.log_prob(value).isfinite().all())
    except ValueError:
        return False
    return is_finite or not (is_near_draws and is_real(prior))  # or else it may only overflow
