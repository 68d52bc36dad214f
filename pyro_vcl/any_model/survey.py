"""Finding the sites of a user's own model on one batch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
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

from ..core.model import Site
from ..core.priors import is_real
from ..errors import InputError, listing


@dataclass(frozen=True)
class Latent(Site):
    """A site as one batch shows it.

    Attributes:
        transform: From unconstrained space to its support.
        landmark: Where that transform takes 0 and 1, so it changes when the support does. It
            is empty for a real-valued site.
        is_subsampled: Whether a plate draws only some of its entries in a step.
    """

    transform: Transform
    landmark: Tensor
    is_subsampled: bool = False


@dataclass(frozen=True)
class Survey:
    """The sites of a model on one batch."""

    latents: dict[str, Latent]
    priors: dict[str, dist.Distribution]
    enumerated: list[str]
    """Discrete local sites, which are summed out."""
    plate_nesting: int
    local: set[str]
    unmatched: list[str]
    """The user's patterns for local sites that match none."""
    per_row: list[str]
    """Global sites that have an entry for each observation."""
    observed: set[str]


def survey(
    model: Callable[..., Any], local: Collection[str], args: Any, kwargs: Mapping[str, Any]
) -> Survey:
    """Run `model` at two fixed points, and refuse what a Gaussian posterior cannot describe."""
    first, second = (_sites_at(point, model, args, kwargs) for point in (0.0, 0.5))
    if changing := sorted(first.keys() ^ second.keys()):
        raise InputError(
            f"Whether the model reaches {listing(changing)} depends on a latent value, which "
            "Pyro's autoguides cannot follow. Always sample it, and choose with torch.where."
        )
    unobserved = {name: site for name, site in first.items() if not site["is_observed"]}
    matches = {p: [n for n in unobserved if n == p or fnmatchcase(n, p)] for p in local}
    is_local = {name for names in matches.values() for name in names}
    latents, enumerated = {}, []
    for name, site in unobserved.items():
        if site["fn"].support.is_discrete:
            _require_enumerable(site, name in is_local)
            enumerated.append(name)
            continue
        latents[name] = _latent(site)
        if not is_same_support(latents[name].landmark, _latent(second[name]).landmark):
            raise InputError(
                f"The support of {name!r} depends on another latent site. Sample it on a fixed "
                "support, such as the unit interval, and rescale it in the model."
            )
    observed = {name for name, site in first.items() if _holds_data(site)}
    rows = {_plates(first[name]) for name in observed} - {frozenset()}
    per_row = [n for n in latents if n not in is_local and _plates(first[n]) in rows]
    unmatched = [pattern for pattern, names in matches.items() if not names]
    priors = {name: first[name]["fn"] for name in latents}
    nesting = max(
        (-f.dim for s in first.values() for f in s["cond_indep_stack"] if f.dim), default=0
    )
    return Survey(latents, priors, enumerated, nesting, is_local, unmatched, per_row, observed)


def is_same_support(landmark: Tensor, other: Tensor) -> bool:
    if landmark.shape != other.shape or not len(landmark):
        return landmark.shape == other.shape
    slack = 1e-4 * (landmark[1] - landmark[0]).abs() + 1e-6 * landmark.abs()
    return bool(((landmark - other).abs() <= slack).all())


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


def _sites_at(
    point: float, model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
) -> dict[str, Message]:
    def value(site: Message) -> Tensor:
        if site["fn"].support.is_discrete:
            return site["fn"].sample()
        transform = _transform(site)
        return transform(_like(site).new_full(transform.inverse_shape(site["fn"].shape()), point))

    with torch.no_grad():
        trace = poutine.trace(_CheckPlates()(SetLatents(value)(model))).get_trace(*args, **kwargs)
    return {n: s for n, s in prune_subsample_sites(trace).nodes.items() if s["type"] == "sample"}


class _CheckPlates(Messenger):
    def _pyro_sample(self, msg: Message) -> None:
        rows = msg["value"]
        if site_is_subsample(msg) and not msg["fn"].size:
            raise InputError(f"The plate {msg['name']!r} is empty. Skip a batch that has no rows.")
        if site_is_subsample(msg) and rows is not None and len(rows) != msg["fn"].size:
            raise InputError(
                f"The plate {msg['name']!r} is given {len(rows):,} of its {msg['fn'].size:,} "
                "entries, so Pyro would scale them up to stand for all of them, in every batch. "
                "Give the plate this batch's own size, and index any shared site by hand."
            )


def _like(site: Message) -> Tensor:
    """A tensor with the site's type and device."""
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
    shape = list(drawn)
    for frame in site["cond_indep_stack"]:
        if not frame.vectorized:
            raise InputError(
                f"{site['name']!r} is inside the sequential plate {frame.name!r}, which Pyro's "
                "autoguides do not support. Loop over range(...), or use `with pyro.plate`."
            )
        shape[len(prior.batch_shape) + frame.dim] = frame.full_size or frame.size
    landmark = torch.empty(0, device="cpu")
    if not is_real(prior):
        landmark = torch.stack([transform(site["value"].new_full(drawn, u)) for u in (0, 1)]).cpu()
    return Latent(tuple(shape), transform, landmark, tuple(shape) != tuple(drawn))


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
    """`pyro.deterministic` and reparameterizers record their values as observed `Delta` sites."""
    distribution = site["fn"]
    while isinstance(distribution, dist.MaskedDistribution | ExpandedDistribution):
        distribution = distribution.base_dist
    return site["is_observed"] and not isinstance(distribution, dist.Delta)


def _plates(site: Message) -> frozenset[str]:
    return frozenset(frame.name for frame in site["cond_indep_stack"])
