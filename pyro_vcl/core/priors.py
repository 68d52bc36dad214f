"""The posterior becomes the prior: an effect handler that changes nothing in the model itself."""

import copy
import math
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message, get_plates
from torch import Tensor
from torch.distributions import Transform, biject_to

from ..errors import InputError
from .factors import Joint
from .model import Shape
from .posterior import Posterior

IS_PRIOR = "is_prior"  # a key of `infer`, on an observed site that holds no data


class PosteriorAsPrior(Messenger):
    """Replace the distribution of each latent site that `posterior` covers.

    A posterior is Gaussian in unconstrained space, so it is transformed to the site's support.
    The sites of a joint factor are drawn together, and one extra site scores them together
    when the block ends. Those that the block never reached are marginalised out.
    """

    def __init__(self, posterior: Posterior) -> None:
        super().__init__()
        self.posterior = posterior
        self._joints = [factor for factor in posterior.factors if isinstance(factor, Joint)]

    def __enter__(self) -> Self:
        self._transforms: dict[str, Transform] = {}
        self._values: dict[str, Tensor] = {}
        self._draws: dict[Joint, Tensor] = {}
        self._particles = _outer_plates() if self._joints else ()
        return super().__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            for number, joint in enumerate(self._joints if kind is None else ()):
                self._score(f"joint_prior.{number}", joint)
        finally:
            self._values, self._draws = {}, {}
            super().__exit__(kind, error, traceback)

    def _pyro_sample(self, msg: Message) -> None:
        name = msg["name"]
        if msg["is_observed"] or name not in self.posterior:
            return
        factor, transform = self.posterior[name], biject_to(msg["fn"].support)
        # The posterior already reflects the model's own scale and mask. Applied again, they would
        # erode it in every batch. Only a plate's subsampling still needs making up for.
        frames = (frame for frame in msg["cond_indep_stack"] if frame.vectorized)
        msg["scale"] = math.prod((frame.full_size or frame.size) / frame.size for frame in frames)
        msg["mask"] = None
        event_dim = unconstrained_event_dim(msg["fn"])
        if isinstance(factor, Joint):
            self._transforms[name] = transform
            draw = partial(self._draw, factor, name, event_dim)
            gaussian = _PartOfJoint(draw, factor.shapes[name], event_dim)
        else:
            moments = factor.marginal(name)
            if msg["scale"] != 1:
                moments = tuple(pyro.subsample(moment, event_dim=event_dim) for moment in moments)
            gaussian = dist.Normal(*moments).to_event(event_dim)
        msg["fn"] = on_support(gaussian, msg["fn"])

    def _pyro_post_sample(self, msg: Message) -> None:
        if transform := self._transforms.get(msg["name"]):
            self._values[msg["name"]] = transform.inv(msg["value"])

    def _draw(self, joint: Joint, name: str, event_dim: int) -> Tensor:
        if joint not in self._draws:
            self._draws[joint] = joint.distribution().rsample(self._particles)
        shape = joint.shapes[name]
        outside = self._particles[: max(len(self._particles) - (len(shape) - event_dim), 0)]
        return self._draws[joint][..., joint.span(name)].reshape((*outside, *shape))

    def _score(self, name: str, joint: Joint) -> None:
        reached = [site for site in joint.shapes if site in self._values]
        if reached:
            joint, count = joint.marginalised(reached), math.prod(self._particles)
            rows = [self._values[s].reshape(-1, math.prod(joint.shapes[s])) for s in reached]
            flat = torch.cat([row.expand(count, -1) for row in rows], 1)
            unit = dist.Unit(self._log_density(joint, flat).view(self._particles))
            pyro.sample(name, unit, obs=unit.sample(), infer={"is_auxiliary": True, IS_PRIOR: True})

    def _log_density(self, joint: Joint, rows: Tensor) -> Tensor:
        return joint.distribution().log_prob(rows)


def _outer_plates() -> Shape:
    """The batch shape of plates around the whole model, such as vectorized particles."""
    sizes = {frame.dim: frame.size for frame in get_plates() if frame.vectorized}
    return tuple(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))


def unconstrained_event_dim(own: dist.Distribution) -> int:
    transform = biject_to(own.support)
    return own.event_dim + transform.domain.event_dim - transform.codomain.event_dim


def on_support(gaussian: dist.Distribution, own: dist.Distribution) -> dist.Distribution:
    """A Gaussian in unconstrained space, as a distribution on the support of `own`."""
    return gaussian if is_real(own) else _OnSupport(gaussian, own.support)


class _OnSupport(dist.TransformedDistribution):
    """A Gaussian moved to `support`, which it keeps: a chain of transforms would report ℝ."""

    def __init__(self, gaussian: dist.Distribution, support: constraints.Constraint) -> None:
        self._support = support
        super().__init__(gaussian, biject_to(support), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "_OnSupport":
        return _OnSupport(self.base_dist.expand(batch_shape), self._support)


class _PartOfJoint(dist.TorchDistribution):
    """One site's part of a joint draw. Its log-density is zero, as the joint site has it all."""

    arg_constraints: dict[str, object] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, draw: Callable[[], Tensor], shape: Shape, event_dim: int) -> None:
        self.draw, plates = draw, len(shape) - event_dim
        super().__init__(torch.Size(shape[:plates]), torch.Size(shape[plates:]), False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "_PartOfJoint":
        return _PartOfJoint(self.draw, (*batch_shape, *self.event_shape), self.event_dim)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.draw().expand(self.shape(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        rows = value.shape[: value.ndim - self.event_dim]
        return value.new_zeros(()).expand(torch.broadcast_shapes(rows, self.batch_shape))


def base_support(distribution: dist.Distribution) -> constraints.Constraint:
    """Its support, without the wrappers that only declare event dimensions."""
    support = distribution.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def is_real(distribution: dist.Distribution) -> bool:
    return base_support(distribution) is constraints.real


def normal_parameters(distribution: dist.Distribution) -> tuple[Tensor, Tensor] | None:
    """The location and scale of independent Normals, or `None` for any other distribution."""
    while isinstance(distribution, torch.distributions.Independent):
        distribution = distribution.base_dist
    return (distribution.loc, distribution.scale) if type(distribution) is dist.Normal else None


def moments(prior: dist.Distribution, site: str) -> tuple[Tensor, Tensor]:
    """The mean and variance of a prior, for updates that treat it as a Normal."""
    try:
        if is_real(prior) and prior.variance.isfinite().all():
            return prior.mean, prior.variance
    except NotImplementedError:
        pass
    raise InputError(f"This update needs a prior with a finite variance for {site}. Use a Normal.")


def moved(value: Any, device: torch.device, detach: bool = False) -> Any:
    """Distributions have no `.to()`, so copy one with each tensor inside it moved."""
    if isinstance(value, Tensor):
        dtype = torch.get_default_dtype() if value.is_floating_point() else None
        return (value.detach() if detach else value).to(device, dtype)
    if isinstance(value, list):
        return [moved(item, device, detach) for item in value]
    if isinstance(value, torch.distributions.Distribution | Transform):
        value = copy.copy(value)
        vars(value).update({key: moved(item, device, detach) for key, item in vars(value).items()})
    return value
