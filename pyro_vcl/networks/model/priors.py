"""The prior of a layer that has not seen data yet."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor

from ...core.model import Shape
from ...core.priors import is_real
from ...errors import InputError, require_positive, unknown
from ..layers.substitute import Substitute


class RealMixture(dist.MixtureSameFamily):
    """Autoguides need to be told that a mixture of real-valued components is real-valued."""

    support = constraints.real

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> "RealMixture":
        return super().expand(batch_shape, self.__new__(RealMixture))


def _scale_mixture(scale: float, fan_in: int) -> dist.Distribution:
    """Half the weights from a wide Normal and half from one a tenth as wide."""
    components = dist.Normal(0.0, torch.tensor([scale, scale / 10], device="cpu"))
    return RealMixture(dist.Categorical(torch.ones(2, device="cpu")), components)


FAMILIES: dict[str, Callable[[float, int], dist.Distribution]] = {
    "normal": lambda scale, fan_in: dist.Normal(0.0, scale),
    "laplace": lambda scale, fan_in: dist.Laplace(0.0, scale),
    "student-t": lambda scale, fan_in: dist.StudentT(3.0, 0.0, scale),
    "mixture": _scale_mixture,
    "fan-in": lambda scale, fan_in: dist.Normal(0.0, scale * (2 / fan_in) ** 0.5),
}


@dataclass(frozen=True)
class NamedPrior:
    """A zero-mean prior for a layer's weights.

    Args:
        name: `normal`, `laplace`, `student-t`, `mixture` or `fan-in`.
        scale: Its scale, which for `normal` is the standard deviation.
    """

    name: str
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in FAMILIES:
            raise unknown("prior", self.name, FAMILIES)
        require_positive("A prior's scale", self.scale)

    def __call__(self, site: str, shape: Shape) -> dist.Distribution:
        with torch.device("cpu"):
            return FAMILIES[self.name](float(self.scale), shape[0] if shape else 1)


LayerPrior: TypeAlias = str | dist.Distribution | Callable[[str, Shape], dist.Distribution]
Prior: TypeAlias = LayerPrior | Mapping[str, LayerPrior]


def layer_prior(prior: Prior, site: str, shape: Shape, device: torch.device) -> dist.Distribution:
    """The distribution of a site's whole matrix, on `device`."""
    if isinstance(prior, Mapping):
        for pattern, choice in prior.items():
            if fnmatchcase(site, pattern) or site.startswith(f"{pattern}."):
                return layer_prior(choice, site, shape, device)
        raise InputError(f"No key of the prior matches {site!r}. Add it, or a last key '*'.")
    if isinstance(prior, str):
        prior = NamedPrior(prior)
    if callable(prior) and not isinstance(prior, torch.distributions.Distribution):
        with Substitute({}, where=f"prior of {site}"):
            prior = prior(site, shape)
    if not isinstance(prior, dist.torch_distribution.TorchDistributionMixin):
        raise InputError(
            f"The prior of {site} is a {type(prior).__name__}. Use a distribution from "
            "pyro.distributions (not torch.distributions), or a prior's name."
        )
    return _expanded(_moved(prior, device), site, shape)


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


def _moved(value: Any, device: torch.device) -> Any:
    """Distributions have no `.to()`, so copy one with each tensor inside it moved."""
    if isinstance(value, Tensor):
        dtype = torch.get_default_dtype() if value.is_floating_point() else None
        return value.detach().to(device, dtype)
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    if isinstance(value, torch.distributions.Distribution | torch.distributions.Transform):
        value = copy.copy(value)
        vars(value).update({key: _moved(item, device) for key, item in vars(value).items()})
    return value
