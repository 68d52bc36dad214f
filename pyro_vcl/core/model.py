"""What inference needs to know about a Pyro model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import pyro.distributions as dist
import torch

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Site:
    """A continuous latent variable. `shape` is that of its value in unconstrained space."""

    shape: Shape


class Model(Protocol):
    """A Pyro model whose priors are already those of the fit in hand."""

    @property
    def active(self) -> Mapping[str, Site]:
        """The latent sites that a guide must cover."""

    @property
    def priors(self) -> Mapping[str, dist.Distribution]:
        """Each active site's own prior."""

    @property
    def device(self) -> torch.device: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
