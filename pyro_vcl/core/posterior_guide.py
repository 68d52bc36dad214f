"""A posterior as a Pyro guide, for use outside a learner."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import (
    AutoGuideList,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormal,
)
from torch import Tensor

from .factors import Joint
from .guides import sites_of, start_at
from .posterior import Posterior

_numbers = count()


class PosteriorGuide(AutoGuideList):
    """Pyro's own autoguides, one for each kind of factor, started exactly at `posterior`.

    It covers the posterior's sites that the model reaches in the first call. It can be trained,
    which leaves `posterior` as it is.
    """

    def __init__(self, model: Callable[..., Any], posterior: Posterior) -> None:
        super().__init__(poutine.block(model, expose=list(posterior)))
        self._pyro_name = f"posterior_{next(_numbers)}"  # guides of one name share parameters
        self._posterior = posterior

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        groups: dict[Joint | None, list[str]] = {}
        for name in sites_of(self):
            factor = self._posterior[name]
            groups.setdefault(factor if isinstance(factor, Joint) else None, []).append(name)
        for joint, names in groups.items():
            model = poutine.block(self.model, expose=names)
            if joint is None:
                part = AutoNormal(model)
            elif joint.scale is None:
                part = AutoMultivariateNormal(model)
            else:
                part = AutoLowRankMultivariateNormal(model, rank=joint.factor.shape[1])
            self.append(part)
            part._setup_prototype(*args, **kwargs)  # noqa: SLF001 (Pyro's hook for autoguides)
        start_at(self, self._posterior)

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        self._ready(args, kwargs)
        return super().median(*args, **kwargs)

    def quantiles(self, quantiles: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        self._ready(args, kwargs)
        return super().quantiles(quantiles, *args, **kwargs)

    def _ready(self, args: Any, kwargs: Any) -> None:
        if self.prototype_trace is None:
            with torch.no_grad(), poutine.block():
                self(*args, **kwargs)
