"""Finding the sites of a user's own model on one batch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to

from ..core.model import Shape, Site
from ..core.priors import is_real, unconstrained_event_dim
from ..errors import InputError, listing


@dataclass(frozen=True)
class Latent(Site):
    """A continuous latent site, as one batch shows it.

    Attributes:
        transform: The bijection from unconstrained space to its support.
        plates: The start of its shape, that its plates give it.
        growing_axes: How many of its first axes may grow: those, and any that `entrywise` finds.
        prototype: An empty tensor with its dtype and device.
        landmark: The images of 0 and 1 under that bijection. Supports cannot be compared or
            stored, but these can. It is empty for a real-valued site.
        is_subsampled: Whether a plate draws only some of its entries in each step.
    """

    transform: Transform
    plates: Shape = ()
    prototype: Tensor = field(default_factory=lambda: torch.empty(0))
    landmark: Tensor = field(default_factory=lambda: torch.empty(0, device="cpu"))
    is_subsampled: bool = False
    growing_axes: int = 0


@dataclass(frozen=True)
class Survey:
    """The sites of a model on one batch.

    Attributes:
        latents: The continuous latent sites, global and local.
        priors: The model's own distribution at each of them.
        enumerated: The discrete local sites, which are summed out.
        amortised: The sites that a guide of the user's own draws.
        observed: The sites that hold data.
        local: The sites that the user's `local` patterns match.
        unmatched: Those patterns that match no site.
        per_row: Global sites with an entry for each observation, which may be meant as local.
        data_sizes: The lengths of the observed sites' axes.
        plate_nesting: The model's `max_plate_nesting`.
    """

    latents: dict[str, Latent]
    priors: dict[str, dist.Distribution]
    enumerated: list[str]
    amortised: set[str]
    observed: set[str]
    local: set[str]
    unmatched: list[str]
    per_row: list[str]
    data_sizes: set[int]
    plate_nesting: int

    @property
    def globals(self) -> dict[str, Latent]:
        return {name: site for name, site in self.latents.items() if name not in self.local}


def survey(
    model: Callable[..., Any],
    patterns: Collection[str],
    amortised: set[str],
    args: Any,
    kwargs: Mapping[str, Any],
) -> Survey:
    """Find the model's sites, and refuse what a Gaussian posterior cannot describe.

    The model runs at two values of its latents, to see whether its structure depends on them.
    """
    sites = _sites_at(0.0, model, args, kwargs)
    elsewhere = _sites_at(0.5, model, args, kwargs)
    if changing := sorted(sites.keys() ^ elsewhere.keys()):
        raise InputError(
            f"Whether the model reaches {listing(changing)} depends on a latent value, which "
            "Pyro's autoguides cannot follow. Always sample it, and choose with torch.where."
        )
    unobserved = {name: site for name, site in sites.items() if not site["is_observed"]}
    matches = {
        pattern: [name for name in unobserved if name == pattern or fnmatchcase(name, pattern)]
        for pattern in patterns
    }
    local = {name for names in matches.values() for name in names}
    latents, enumerated = {}, []
    for name, site in unobserved.items():
        if site["fn"].support.is_discrete:
            if name not in amortised:
                _require_enumerable(site, name in local)
                enumerated.append(name)
            continue
        latents[name] = _latent(site)
        if not is_same_support(latents[name].landmark, _latent(elsewhere[name]).landmark):
            raise InputError(
                f"The support of {name!r} depends on another latent site. Sample it on a fixed "
                "support, such as the unit interval, and rescale it in the model."
            )
    observed = {name for name, site in sites.items() if _holds_data(site)}
    data_plates = {_plates(sites[name]) for name in observed} - {frozenset()}
    per_row = [name for name in latents if _plates(sites[name]) in data_plates]
    frames = [frame for site in sites.values() for frame in site["cond_indep_stack"]]
    return Survey(
        latents=latents,
        priors={name: sites[name]["fn"] for name in latents},
        enumerated=enumerated,
        amortised=amortised,
        observed=observed,
        local=local,
        unmatched=[pattern for pattern, names in matches.items() if not names],
        per_row=[name for name in per_row if name not in local],
        data_sizes={size for name in observed for size in sites[name]["fn"].shape()},
        plate_nesting=max((-frame.dim for frame in frames if frame.dim), default=0),
    )


def observed_values(
    model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
) -> dict[str, Tensor]:
    sites = _sites_at(0.0, model, args, kwargs)
    return {name: site["value"] for name, site in sites.items() if _holds_data(site)}


def corner(shape: Shape) -> tuple[slice, ...]:
    """The index of the entries that a site had, when its shape was this."""
    return tuple(slice(size) for size in shape)


def entrywise(prior: dist.Distribution, value: Tensor) -> dist.Distribution:
    """Each entry's distribution given the entries of `value` before it, as far as that is known."""
    while isinstance(prior, torch.distributions.Independent | ExpandedDistribution):
        prior = prior.base_dist
    if not isinstance(prior, torch.distributions.MultivariateNormal):
        return prior
    root, offset = prior.scale_tril, (value - prior.loc)[..., None]
    scale = root.diagonal(dim1=-2, dim2=-1)
    surprise = scale * torch.linalg.solve_triangular(root, offset, upper=False)[..., 0]
    return dist.Normal(value - surprise, scale, validate_args=False)


def unconstrained_draws(prior: dist.Distribution, latent: Latent, count: int) -> Tensor:
    try:
        return latent.transform.inv(prior.sample((count,)))
    except NotImplementedError:  # an improper prior
        shape = latent.transform.inverse_shape(prior.shape())
        return latent.prototype.new_empty(count, *shape).normal_()


def centre_and_spread(draws: Tensor) -> tuple[Tensor, Tensor]:
    """For a Normal, about its mean and scale. Unlike those, they hold under heavy tails."""
    loc = draws.median(0).values
    spread = 1.5 * (draws - loc).abs().median(0).values
    is_usable = loc.isfinite() & spread.isfinite() & (spread > 0)  # vague priors underflow
    return loc.where(is_usable, 0), spread.where(is_usable, 1)


def is_same_support(landmark: Tensor, other: Tensor) -> bool:
    """Whether two values of `Latent.landmark` agree, up to rounding."""
    if landmark.shape != other.shape or not len(landmark):
        return landmark.shape == other.shape
    tolerance = 1e-4 * (landmark[1] - landmark[0]).abs() + 1e-6 * landmark.abs()
    return bool(((landmark - other).abs() <= tolerance).all())


class SetLatents(Messenger):
    """Give each latent site the value that `choose` returns for it.

    Unlike Pyro's `InitMessenger`, it sees the sites that a reparameterizer adds.
    """

    def __init__(self, choose: Callable[[Message], Tensor]) -> None:
        super().__init__()
        self.choose = choose

    def _pyro_sample(self, msg: Message) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            msg["value"] = self.choose(msg)


def value_at(point: float, site: Message) -> Tensor:
    """The site's value when each unconstrained entry equals `point`. A discrete one is drawn."""
    if site["fn"].support.is_discrete:
        return site["fn"].sample()
    transform = _transform(site)
    shape = transform.inverse_shape(site["fn"].shape())
    return transform(_prototype(site).new_full(shape, point))


def _sites_at(
    point: float, model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
) -> dict[str, Message]:
    """The model's sample sites, when every unconstrained latent value equals `point`."""
    model = _CheckPlates()(SetLatents(partial(value_at, point))(model))
    with torch.no_grad():
        trace = poutine.trace(model).get_trace(*args, **kwargs)
    nodes = prune_subsample_sites(trace).nodes
    return {name: site for name, site in nodes.items() if site["type"] == "sample"}


class _CheckPlates(Messenger):
    def _pyro_sample(self, msg: Message) -> None:
        if not site_is_subsample(msg):
            return
        rows = msg["value"]
        if not msg["fn"].size:
            raise InputError(f"The plate {msg['name']!r} is empty. Skip a batch that has no rows.")
        if rows is not None and len(rows) != msg["fn"].size:
            raise InputError(
                f"The plate {msg['name']!r} is given {len(rows):,} of its {msg['fn'].size:,} "
                "entries, so Pyro would scale them up to stand for all of them, in every batch. "
                "Give the plate this batch's own size, and index any shared site by hand."
            )


def _prototype(site: Message) -> Tensor:
    """A tensor with the site's dtype and device."""
    try:
        return site["fn"].sample()
    except NotImplementedError:  # an improper prior
        return torch.zeros(())


def _transform(site: Message) -> Transform:
    try:
        return biject_to(site["fn"].support)
    except NotImplementedError:
        raise InputError(
            f"Pyro cannot map the support of {site['name']!r} to real numbers. Reparameterize "
            "the site, for example with pyro.poutine.reparam."
        ) from None


def _latent(site: Message) -> Latent:
    transform, prior = _transform(site), site["fn"]
    drawn = transform.inverse_shape(prior.shape())
    shape = list(drawn)  # which grows to each plate's full size, if it subsamples
    for frame in site["cond_indep_stack"]:
        if not frame.vectorized:
            raise InputError(
                f"{site['name']!r} is inside the sequential plate {frame.name!r}, which Pyro's "
                "autoguides do not support. Loop over range(...), or use `with pyro.plate`."
            )
        shape[len(prior.batch_shape) + frame.dim] = frame.full_size or frame.size
    plates, prototype = tuple(shape[: len(prior.batch_shape)]), site["value"].new_empty(0)
    latent = Latent(
        tuple(shape),
        transform,
        plates,
        prototype,
        is_subsampled=shape != [*drawn],
        growing_axes=len(shape) - unconstrained_event_dim(entrywise(prior, site["value"])),
    )
    if is_real(prior):
        return latent
    images = [transform(prototype.new_full(drawn, point)) for point in (0, 1)]
    return replace(latent, landmark=torch.stack(images).cpu())


def _require_enumerable(site: Message, is_local: bool) -> None:
    if not is_local:
        raise InputError(
            f"{site['name']!r} is discrete, so a Gaussian posterior cannot carry it to the next "
            "batch. If it is data, pass it as obs. If each batch has its own, list it in "
            "local=[...]. Otherwise sum it out, as MixtureSameFamily does."
        )
    if not site["fn"].has_enumerate_support:
        raise InputError(
            f"The discrete site {site['name']!r} has no finite list of values to sum over. "
            "Bound it with a Categorical, or marginalise it in the model."
        )


def _holds_data(site: Message) -> bool:
    """Whether it is observed, and no `Delta` from `pyro.deterministic` or a reparameterizer."""
    distribution = site["fn"]
    while isinstance(distribution, dist.MaskedDistribution | ExpandedDistribution):
        distribution = distribution.base_dist
    return site["is_observed"] and not isinstance(distribution, dist.Delta)


def _plates(site: Message) -> frozenset[str]:
    return frozenset(frame.name for frame in site["cond_indep_stack"])
