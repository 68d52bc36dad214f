"""The default guide."""

from operator import attrgetter
from typing import Any

import pyro
import pyro.distributions as dist
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoNormal
from torch import Tensor
from torch.distributions.utils import lazy_property


class LogScaleNormal(dist.TorchDistribution):
    """Independent Normals over a matrix, which compute their scale only if it is needed."""

    arg_constraints: dict[str, object] = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)
    has_rsample = True

    def __init__(self, loc: Tensor, log_scale: Tensor) -> None:
        self.loc, self.log_scale = loc, log_scale
        super().__init__(event_shape=loc.shape, validate_args=False)

    @lazy_property
    def normal(self) -> dist.Distribution:
        return dist.Normal(self.loc, self.log_scale.exp()).to_event(2)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.normal.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.normal.log_prob(value)


class AutoMeanField(AutoNormal):
    """`AutoNormal` for real-valued matrices outside any plate, which is all that our model has.

    Such sites need no transform, so each takes one `sample` in place of two. Scales are
    optimised as logarithms, as in the VCL paper, which is also the form that the KL needs.
    """

    scale_constraint = constraints.positive

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self._site_parameters = {
            name: attrgetter(*(f"{kind}.{name}_unconstrained" for kind in ("locs", "scales")))(self)
            for name, _ in self.prototype_trace.iter_stochastic_nodes()
        }

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if self.prototype_trace is None:
            return super().forward(*args, **kwargs)
        return {
            name: pyro.sample(
                name,
                LogScaleNormal(
                    pyro.param(f"{name}.loc", loc), pyro.param(f"{name}.log_scale", log)
                ),
            )
            for name, (loc, log) in self._site_parameters.items()
        }
