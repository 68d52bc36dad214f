"""Local reparameterization and the closed-form KL, as an effect handler around `SVI.step`."""

from collections.abc import Collection, Mapping

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.guides import AUXILIARY
from ...core.mean_field import LogScaleNormal
from ...core.priors import normal_parameters
from .affine import Conv, Dense, Layer
from .fused import MomentsAndKL, NoisyAffine, NormalDraw, NormalPrior, VarianceGradient


def draw_preactivation(layer: Layer, x: Tensor, moments: Tensor) -> Tensor:
    """Local reparameterization (Kingma, Salimans and Welling, 2015), for any layer.

    Under independent Normal weights each output is Normal, with these two moments. Where one
    weight serves several positions, as in a convolution, their correlation is dropped.
    """
    loc, variance = moments
    return NormalDraw.apply(layer.linear_map(x, loc), layer.linear_map(x * x, variance))


def _loc_and_log_scale(guide: dist.Distribution) -> tuple[Tensor, Tensor] | None:
    if isinstance(guide, LogScaleNormal):
        return guide.loc, guide.log_scale
    parameters = normal_parameters(guide)
    return parameters and (parameters[0], parameters[1].log())


class KnownDensity(dist.TorchDistribution):
    """A site that needs no draw and no scoring: its value and log-density are known."""

    arg_constraints: dict[str, object] = {}  # noqa: RUF012
    support = dist.constraints.independent(dist.constraints.real, 2)
    has_rsample = True

    def __init__(self, value: Tensor, log_density: Tensor | None = None) -> None:
        self.value = value
        self.log_density = value.new_zeros(()) if log_density is None else log_density
        super().__init__(torch.Size(), value.shape, validate_args=False)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.value

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_density


class LocalReparameterization(Messenger):
    """Draw layers' outputs in place of their weights, and use the KL's closed form.

    Wrap it around `SVI.step`, so that it sees the guide and then the model. It acts on each
    site of `priors`, whose guide must be independent Normals that no other site depends on. With
    a Normal prior the weight is never drawn: the site holds its mean, and scores −KL. Any other
    prior, or `None` for one that is part of a joint factor, keeps a draw for the KL.
    """

    def __init__(self, priors: Mapping[str, dist.Distribution | None]) -> None:
        super().__init__()
        self.sites = {name + suffix: name for name in priors for suffix in ("", AUXILIARY)}
        normals = {name: normal_parameters(prior) for name, prior in priors.items()}
        self.normal_priors = {name: NormalPrior(*pair) for name, pair in normals.items() if pair}
        self.frozen_variances: Collection[str] = ()
        """Dense layers whose variances get no gradient in this step, which saves a product."""
        self.draws_convolutions = False
        """Whether their weights are drawn, which halves their cost."""
        self.moments: dict[str, Tensor] = {}
        self._kl: dict[str, Tensor] = {}
        self._drawn: dict[str, Tensor] = {}

    def variance_gradient(self, site: str) -> VarianceGradient | None:
        """A subclass's estimate for a dense layer, in place of the sampled gradient."""
        return None

    def _pyro_sample(self, msg: Message) -> None:
        if (name := self.sites.get(msg["name"])) is None:
            return
        if msg["value"] is not None:  # the model, replaying the guide's value
            if name in self._kl:
                msg["fn"] = KnownDensity(msg["value"], -self._kl.pop(name))
        elif guide := _loc_and_log_scale(msg["fn"]):
            loc, log_scale = guide
            if name in self.frozen_variances:
                log_scale = log_scale.detach()
            self._drawn.pop(name, None)
            if prior := self.normal_priors.get(name):
                self.moments[name], self._kl[name] = MomentsAndKL.apply(loc, log_scale, prior)
                msg["fn"] = KnownDensity(loc)
            else:
                self.moments[name] = torch.stack([loc, (2 * log_scale).exp()])

    def _pyro_preactivation(self, msg: Message) -> None:
        layer, x, _ = msg["args"]
        if (moments := self.moments.get(layer.site)) is None:
            return
        # A reused layer must see the same weights each time, so they are drawn after all. So are
        # those of a rotated convolution, which are not independent.
        draws_convolution = self.draws_convolutions or layer.basis is not None
        if layer.is_reused or (isinstance(layer, Conv) and draws_convolution):
            if layer.site not in self._drawn:
                mean, variance = moments
                self._drawn[layer.site] = mean + variance.sqrt() * torch.randn_like(mean)
            msg["value"] = layer.linear_map(x, self._drawn[layer.site])
        elif isinstance(layer, Dense):
            estimate = self.variance_gradient(layer.site)
            msg["value"] = NoisyAffine.apply(
                x, moments, estimate, layer.site in self.frozen_variances
            )
        else:
            msg["value"] = draw_preactivation(layer, x, moments)
