"""The prior of a layer that has not seen data yet."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor

from ...core.model import Shape
from ...core.priors import is_real, moved
from ...errors import InputError, require_positive, unknown
from ..layers.latents import Latents, TypicalLatents
from .trunk import NetworkSite, first_means


class RealMixture(dist.MixtureSameFamily):
    """Autoguides need to be told that a mixture of real-valued components is real-valued."""

    support = constraints.real

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> "RealMixture":
        return super().expand(batch_shape, self.__new__(RealMixture))


def _scale_mixture(scale: float, fan_in: int) -> dist.Distribution:
    """Half the weights from a wide Normal and half from one a tenth as wide."""
    components = dist.Normal(0.0, torch.tensor([scale, scale / 10], device="cpu"))
    return RealMixture(dist.Categorical(torch.ones(2, device="cpu")), components)


def _for_all_heads(site: str) -> str:
    return re.sub(r"^heads\.\d+", "heads.shared", site)


def _ard(scale: float, site: str, shape: Shape) -> dist.Distribution:
    """Automatic relevance determination (MacKay, 1994; Neal, 1996): a scale for each input."""
    name, inputs = f"{_for_all_heads(site)}_scale", shape[:1]
    scales = pyro.sample(name, dist.HalfNormal(scale).expand(inputs).to_event())
    return dist.Normal(0.0, scales.view([*inputs, *(1 for _ in shape[1:])]))


def _horseshoe(scale: float, site: str, shape: Shape) -> dist.Distribution:
    """A scale for the layer, times one for each weight (Carvalho, Polson and Scott, 2010)."""
    overall = pyro.sample(f"{_for_all_heads(site)}_scale", dist.HalfCauchy(scale))
    own = pyro.sample(f"{site}_local_scale", dist.HalfCauchy(1.0).expand(shape).to_event())
    return dist.Normal(0.0, overall * own)


HIERARCHIES = {"ard": _ard, "horseshoe": _horseshoe}
FAMILIES: dict[str, Callable[[float, int], dist.Distribution]] = {
    "normal": lambda scale, fan_in: dist.Normal(0.0, scale),
    "laplace": lambda scale, fan_in: dist.Laplace(0.0, scale),
    "student-t": lambda scale, fan_in: dist.StudentT(3.0, 0.0, scale),
    "mixture": _scale_mixture,
    "fan-in": lambda scale, fan_in: dist.Normal(0.0, scale * (2 / fan_in) ** 0.5),
}
PRETRAINED, CENTRED, RELATIVE = "pretrained", "centred", "relative"
# For the priors around a layer's own weights: the deviation at scale 1, over those weights' size.
SHARES = {PRETRAINED: 0.1, CENTRED: 0.2, RELATIVE: 4.0}
FIRST_LAYER_SHARE, RELATIVE_VECTOR, RELATIVE_HEAD = 10.0, 0.1, 10.0
NAMES = (*FAMILIES, *HIERARCHIES, *SHARES)


@dataclass(frozen=True)
class NamedPrior:
    """A prior for a layer's weights.

    Args:
        name: `normal`, `laplace`, `student-t`, `mixture` or `fan-in`, or the hierarchical `ard`
            or `horseshoe`. Or a Normal around the trunk's starting weights, as wide as a multiple
            of their root mean square. For `pretrained` that is 0.1. For `centred` it is 0.2, but
            10 in a convolution or a layer that nothing learned feeds, up to a deviation of 1. Both
            give heads N(0, 1). For `relative` it is 4, while a vector has the deviation 0.1, and a
            head's layer 10 over the root of its inputs.
        scale: Its scale. For `normal` that is the standard deviation. For the last three, it
            multiplies the trunk's deviations.
    """

    name: str
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise unknown("prior", self.name, NAMES)
        require_positive("A prior's scale", self.scale)

    def __call__(self, site: str, shape: Shape) -> dist.Distribution:
        """The prior of a site that has no present weights."""
        if self.name == PRETRAINED and site.startswith("trunk."):
            raise InputError(
                f"The pretrained prior centres on a layer's weights, and {site} has none yet. "
                "Pass a network of your own, or choose another prior."
            )
        if self.name in SHARES:
            deviation = RELATIVE_HEAD / shape[0] ** 0.5 if self.name == RELATIVE else 1.0
            return NamedPrior("normal", deviation)(site, shape)
        with torch.device("cpu"):
            if self.name in HIERARCHIES:
                return HIERARCHIES[self.name](float(self.scale), site, shape)
            return FAMILIES[self.name](float(self.scale), shape[0] if shape else 1)


LayerPrior: TypeAlias = str | dist.Distribution | Callable[[str, Shape], dist.Distribution]
Prior: TypeAlias = LayerPrior | Mapping[str, LayerPrior]


def _chosen(prior: Prior, site: str) -> Any:
    """The part of `prior` that applies to `site`, or `None`."""
    if isinstance(prior, Mapping):
        for pattern, choice in prior.items():
            if fnmatchcase(site, pattern) or site.startswith(f"{pattern}."):
                return _chosen(choice, site)
        return None
    return NamedPrior(prior) if isinstance(prior, str) else prior


def name_at(prior: Prior, site: str) -> str | None:
    choice = _chosen(prior, site)
    return choice.name if isinstance(choice, NamedPrior) else None


def starting_weights(prior: Prior, sites: Mapping[str, NetworkSite]) -> dict[str, NetworkSite]:
    """Our own layers have no weights, and some priors need them to centre on.

    A later square layer is held tight under `centred`, so it starts by passing its inputs on.
    """
    started = {}
    for depth, (name, site) in enumerate(sites.items()):
        kind = name_at(prior, name)
        if site.initial is None and kind in (CENTRED, RELATIVE):
            weights = first_means(site, torch.get_default_device())
            if kind == CENTRED and depth and site.shape[0] == site.shape[1] + 1:
                weights = torch.eye(*site.shape)
            started[name] = replace(site, initial=weights)
    return started


def centred_deviation(
    prior: Prior, site: str, weights: Tensor | None, is_wide: bool
) -> float | None:
    """The deviation around a site's starting `weights`, if its prior centres on them."""
    name = name_at(prior, site)
    if weights is None or name not in SHARES:
        return None
    # Weights that start at zero, as half of a LoRA adapter does, take a random start's size.
    size = float(weights.square().mean().sqrt()) or (len(weights) if weights.ndim else 1) ** -0.5
    deviation = SHARES[name] * size
    if name == CENTRED and is_wide:
        deviation = min(FIRST_LAYER_SHARE * size, 1.0)
    elif name == RELATIVE and weights.ndim < 2:
        deviation = RELATIVE_VECTOR
    return _chosen(prior, site).scale * deviation


def layer_prior(
    prior: Prior,
    site: str,
    shape: Shape,
    device: torch.device,
    latents: Latents | None = None,
) -> dist.Distribution:
    """The distribution of a site's whole matrix, on `device`.

    It is conditional on any latent variables that the prior has, which `latents` gives values.
    """
    latents = latents or TypicalLatents(device)
    choice = _chosen(prior, site)
    if choice is None and isinstance(prior, Mapping):
        raise InputError(f"No key of the prior matches {site!r}. Add it, or a last key '*'.")
    if callable(choice) and not isinstance(choice, torch.distributions.Distribution):
        with latents.of(site):
            choice = choice(site, shape)
    if not isinstance(choice, dist.torch_distribution.TorchDistributionMixin):
        raise InputError(
            f"The prior of {site} is a {type(choice).__name__}. Use a distribution from "
            "pyro.distributions (not torch.distributions), or a prior's name."
        )
    is_fixed = isinstance(latents, TypicalLatents)
    return _expanded(moved(choice, device, detach=is_fixed), site, shape)


def _expanded(prior: dist.Distribution, site: str, shape: Shape) -> dist.Distribution:
    if isinstance(prior, dist.MixtureSameFamily) and is_real(prior.component_distribution):
        prior = RealMixture(prior.mixture_distribution, prior.component_distribution)
    if not is_real(prior) or isinstance(prior, dist.ImproperUniform):
        raise InputError(
            f"The prior of {site} must be a proper one over all real numbers, unlike {prior}."
        )
    batch = len(shape) - prior.event_dim
    try:
        expanded = prior.expand(torch.Size(shape[:batch])).to_event(batch)
        if expanded.event_shape == shape:
            return expanded
    except (RuntimeError, ValueError):
        pass
    raise InputError(
        f"The prior of {site} has shape {tuple(prior.shape())}, which does not broadcast to "
        f"{shape}. A layer has a row for each input and one for the bias, and a column for each "
        "output."
    )
