"""The default guide of the network: `AutoNormal`, with less work in each step."""

from operator import attrgetter
from typing import Any

import pyro
import pyro.distributions as dist
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoNormal
from torch import Tensor
from torch.distributions.utils import lazy_property

from .priors import is_real


class LogScaleNormal(dist.TorchDistribution):
    """Independent Normals over a whole tensor, which compute their scale only if it is needed."""

    arg_constraints: dict[str, object] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, loc: Tensor, log_scale: Tensor) -> None:
        self.loc, self.log_scale = loc, log_scale
        super().__init__(event_shape=loc.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    @lazy_property
    def normal(self) -> dist.Distribution:
        return dist.Normal(self.loc, self.log_scale.exp()).to_event(self.event_dim)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.normal.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.normal.log_prob(value)


class AutoMeanField(AutoNormal):
    """`AutoNormal` whose scales are optimised as logarithms, as in the VCL paper.

    If every site is real-valued and outside any plate, as a network's weights are, each takes
    one `sample` statement in place of two. Any other model runs as under `AutoNormal`.

    Args:
        model: A Pyro model.
        init_loc_fn: Finds each site's first value, as for `AutoNormal`.
        init_scale: The first standard deviation, in unconstrained space.
        create_plates: Builds plates for subsampling, as for `AutoNormal`.
    """

    scale_constraint = constraints.positive

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        sites = dict(self.prototype_trace.iter_stochastic_nodes())
        self._has_plain_sites = all(
            is_real(site["fn"]) and not site["fn"].batch_shape and not site["cond_indep_stack"]
            for site in sites.values()
        )
        self._site_parameters = {
            name: attrgetter(*(f"{kind}.{name}_unconstrained" for kind in ("locs", "scales")))(self)
            for name in sites
        }

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Draw every latent site. `args` and `kwargs` are the model's."""
        if self.prototype_trace is None or not self._has_plain_sites:
            return super().forward(*args, **kwargs)
        draws = {}
        for name, (loc, log_scale) in self._site_parameters.items():
            loc = pyro.param(f"{self._pyro_name}.{name}.loc", loc)
            log_scale = pyro.param(f"{self._pyro_name}.{name}.log_scale", log_scale)
            draws[name] = pyro.sample(name, self._distribution(name, loc, log_scale))
        return draws

    def _distribution(self, site: str, loc: Tensor, log_scale: Tensor) -> dist.Distribution:
        return LogScaleNormal(loc, log_scale)
