"""Local reparameterization and the closed-form KL, as an effect handler around `SVI.step`."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.bases import IDENTITY, Bases
from ...core.guides import AUXILIARY
from ...core.mean_field import LogScaleNormal
from ...core.objective import IS_EXTRA
from ...core.priors import normal_parameters
from .affine import Dense, Layer, affine
from .draws import NoisyAffine, VarianceGradient
from .embedding import DrawnRows
from .kl import MeanAndKL, NormalPrior, VarianceAndKL, Variances, minus_kl


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


def _loc_and_log_scale(guide: dist.Distribution) -> tuple[Tensor, Tensor] | None:
    if isinstance(guide, LogScaleNormal):
        return guide.loc, guide.log_scale
    parameters = normal_parameters(guide)
    return parameters and (parameters[0], parameters[1].log())


class KnownDensity(dist.TorchDistribution):
    """A site that needs no draw and no scoring: its value and log-density are known."""

    arg_constraints: dict[str, object] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, value: Tensor, log_density: Tensor | None = None) -> None:
        self.value = value
        self.log_density = value.new_zeros(()) if log_density is None else log_density
        super().__init__(torch.Size(), value.shape, validate_args=False)

    @property
    def support(self) -> dist.constraints.Constraint:
        return dist.constraints.independent(dist.constraints.real, self.event_dim)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.value

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_density


class FixedVariances(Messenger):
    """Inside it, layers draw their outputs as usual, but pass no gradient to their variances."""

    def _pyro_preactivation(self, msg: Message) -> None:
        msg[IS_EXTRA] = True

    _pyro_matrix = _pyro_preactivation


class LocalReparameterization(Messenger):
    """Draw layers' outputs in place of their weights (Kingma, Salimans and Welling, 2015).

    Wrap it around `SVI.step`, so that it sees the guide and then the model. It acts on each
    site of `priors`, whose guide must be independent Normals or a `RotatedNormal`, on which no
    other site depends. With a Normal prior the weight is never drawn: the site holds its mean, and
    scores −KL in closed form. Any other prior, or `None` for part of a joint factor, keeps a draw
    for the KL. The prior of a `hierarchical` site depends on other sites, so its KL waits for the
    model's run.
    """

    def __init__(
        self, priors: Mapping[str, dist.Distribution | None], hierarchical: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.sites = {name + suffix: name for name in priors for suffix in ("", AUXILIARY)}
        normals = {name: normal_parameters(prior) for name, prior in priors.items()}
        self.normal_priors = {name: NormalPrior(*pair) for name, pair in normals.items() if pair}
        self.conditional = {name for name in hierarchical if self.normal_priors.pop(name, None)}
        self.frozen_variances: Collection[str] = ()
        """Layers whose variances get no gradient in this step, which saves a product."""
        self.drawn_sites: Collection[str] = ()
        """Sites that are no layer's matrix, so must hold a draw."""
        self.large_tables: Collection[str] = ()
        """Those of them that hold their mean, and draw only the rows that are looked up."""
        self.dtypes: Mapping[str, torch.dtype] = {}
        """The type of a dense layer's matrix products, if it is not that of its weights."""
        self.rotated_inputs: dict[str, Tensor] = {}
        """This batch's inputs of a layer, in the basis of its variances, if they are known."""
        self.moments: dict[str, Moments] = {}
        self.rotations: dict[str, Bases] = {}
        self._minus_kl: dict[str, Tensor] = {}
        self._awaiting_prior: dict[str, tuple[Tensor, Tensor]] = {}
        self._drawn: dict[str, Tensor] = {}
        self._tables: dict[str, DrawnRows] = {}
        self._values: dict[str, Tensor] = {}  # as the model has them
        self._kept: dict[str, Variances] = {}  # frozen ones, for as long as they stay the same

    def use_bfloat16(self, sites: Collection[str]) -> None:
        """Multiply in that type, at those of these dense layers that the handler acts on."""
        self.dtypes = {site: torch.bfloat16 for site in sites if site in self.sites}

    def variance_gradient(self, layer: Layer) -> VarianceGradient | None:
        """A subclass's estimate for this run of a layer, in place of the sampled gradient."""
        return None

    def _pyro_sample(self, msg: Message) -> None:
        if (name := self.sites.get(msg["name"])) is None:
            return
        if msg["value"] is not None:  # the model, replaying the guide's value
            self._values[name] = msg["value"]
            if name in self._minus_kl:
                msg["fn"] = KnownDensity(msg["value"], self._minus_kl.pop(name))
            elif name in self._awaiting_prior:
                msg["fn"] = KnownDensity(msg["value"], self._conditional_kl(name, msg["fn"]))
        elif guide := _loc_and_log_scale(msg["fn"]):
            loc, log_scale = guide
            self._drawn.pop(name, None)
            self.rotations[name] = getattr(msg["fn"], "rotation", IDENTITY)
            dtype = self.dtypes.get(name, loc.dtype)
            if prior := self.normal_priors.get(name):
                variance, of_variances = self._variance_and_kl(name, log_scale, dtype)
                mean, self._minus_kl[name] = MeanAndKL.apply(loc, of_variances, prior, dtype)
            else:
                log_scale = log_scale.detach() if name in self.frozen_variances else log_scale
                mean, variance = loc.to(dtype), (2 * log_scale).exp().to(dtype)
                if name in self.conditional:
                    self._awaiting_prior[name] = loc, log_scale
            if prior or name in self.conditional:
                is_drawn = name in self.drawn_sites
                if is_drawn and name in self.large_tables:
                    self._tables[name], is_drawn = DrawnRows(mean, variance), False
                draw = mean + variance.sqrt() * torch.randn_like(mean) if is_drawn else loc
                msg["fn"] = KnownDensity(draw)
            self.moments[name] = Moments(mean, variance)

    def _conditional_kl(self, site: str, prior: dist.Distribution) -> Tensor:
        parameters = normal_parameters(prior)
        assert parameters
        loc, log_scale = self._awaiting_prior.pop(site)
        return minus_kl(loc, log_scale, NormalPrior(*parameters), self.rotations[site])

    def _variance_and_kl(
        self, site: str, log_scale: Tensor, dtype: torch.dtype
    ) -> Sequence[Tensor]:
        variances = self._kept.get(site)
        if variances is None or not variances.still_follow(log_scale):
            variances = Variances(log_scale, self.normal_priors[site], self.rotations[site], dtype)
        if log_scale.requires_grad and site not in self.frozen_variances:
            return VarianceAndKL.apply(log_scale, variances)
        if not log_scale.is_cuda:  # the replay of a CUDA graph would not notice a change
            self._kept[site] = variances
        return variances.values, variances.minus_kl

    def _pyro_preactivation(self, msg: Message) -> None:
        layer, x, _ = msg["args"]
        if (moments := self.moments.get(layer.site)) is None:
            return
        is_data = IS_EXTRA not in msg
        # Every use of a layer in one row must see the same weights, so then they are drawn.
        if layer.is_reused or not isinstance(layer, Dense):
            msg["value"] = (self.from_drawn_weights if is_data else self._from_same_draw)(layer, x)
            return
        inputs, outputs = self._rotation_as(layer.site, moments.mean.dtype)
        rotated = self.rotated_inputs.get(layer.site) if is_data else None
        if inputs is not None and rotated is None:
            rotated = affine(x.to(inputs), inputs)
        mean, variance = moments if is_data else (moments.mean, moments.variance.detach())
        estimate = self.variance_gradient(layer)
        msg["value"] = NoisyAffine.apply(x, mean, variance, estimate, rotated, outputs)

    def _pyro_matrix(self, msg: Message) -> None:
        [layer] = msg["args"]
        if IS_EXTRA not in msg and layer.site in self.moments and not self.reads_uses(layer.site):
            msg["value"] = self.drawn_matrix(layer)

    def reads_uses(self, site: str) -> bool:
        """Whether a subclass needs the inputs of each use of the site, in this step."""
        return False

    def drawn_matrix(self, layer: Layer) -> Tensor:
        return layer.turned_back(self.drawn_weights(layer.site, *self.moments[layer.site]))

    def _pyro_lookup(self, msg: Message) -> None:
        ids, table, by_frequency = msg["args"]
        for site, rows in self._tables.items():
            if table is self._values.get(site):
                msg["value"] = rows.look_up(ids, by_frequency)

    def _from_same_draw(self, layer: Layer, x: Tensor) -> Tensor:
        mean, variance = self.moments[layer.site]
        noise = self.drawn_weights(layer.site, mean, variance) - mean
        return layer.linear_map(x, mean + noise.detach())

    def _rotation_as(self, site: str, dtype: torch.dtype) -> Bases:
        return Bases(*(None if each is None else each.to(dtype) for each in self.rotations[site]))

    def from_drawn_weights(self, layer: Layer, x: Tensor) -> Tensor:
        return layer.linear_map(x, self.drawn_weights(layer.site, *self.moments[layer.site]))

    def drawn_weights(self, site: str, mean: Tensor, variance: Tensor) -> Tensor:
        """One draw for the whole step."""
        if site not in self._drawn:
            noise = variance.sqrt() * torch.randn_like(mean)
            self._drawn[site] = mean + self.rotations[site].turn_back(noise)
        return self._drawn[site]
