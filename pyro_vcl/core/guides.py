"""Starting a guide at a posterior, and freezing a fitted guide into one.

Pyro's Gaussian autoguides are handled here. Any other guide joins in through one method,
`to_posterior(fit)`, and may also offer `start_at(posterior)`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import (
    AutoDelta,
    AutoDiagonalNormal,
    AutoGuide,
    AutoGuideList,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormal,
)
from pyro.infer.autoguide.guides import deep_setattr
from torch import Tensor
from torch.distributions import ExpTransform, Transform, biject_to, constraints, transform_to

from ..devices import as_doubles, require_memory
from ..errors import InputError, listing
from .factors import Diagonal, Factor, Joint
from .mean_field import AutoMeanField
from .model import Model
from .posterior import Posterior
from .priors import moments

GuideFactory = Callable[[Any], Any]
"""From a `Model` to a new guide for it."""

COPIES_IN_A_FIT = 8  # of a parameter: itself, gradients, Adam's moments, the prior, temporaries
AUXILIARY = "_unconstrained"  # AutoNormal draws at `<site>_unconstrained`, then emits a Delta
FLAT_GUIDES = (AutoDiagonalNormal, AutoLowRankMultivariateNormal, AutoMultivariateNormal)


@dataclass(frozen=True)
class Fit:
    """The problem that a guide is fitted to, which its `to_posterior` may use.

    Attributes:
        model: The model, with its prior. `model.active` has the sites to cover.
        data: For a network, the inputs and targets by head; the inputs may already have been
            through `model.stem`, which then passes them on as they are. For any other model,
            its arguments.
        prior: The previous posterior. Sites that it lacks had their initial prior.
        point_scale: The deviation of the Normal that a point estimate becomes.
        example: Arguments that the model and the guide can be called with.
        keywords: The keyword arguments that go with them.
    """

    model: Any
    data: Any
    prior: Posterior
    point_scale: float
    example: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def prior_variance(self, site: str) -> Tensor:
        """Each entry's variance before this fit, in the basis that the guide worked in."""
        if site in self.prior:
            return self.prior[site].marginal(site)[1].square()
        return moments(self.model.priors[site], site)[1]


def parts(guide: Any) -> Iterator[Any]:
    """The members of an `AutoGuideList`, or else the guide itself."""
    if isinstance(guide, AutoGuideList) and not hasattr(guide, "to_posterior"):
        for part in guide:
            yield from parts(part)
    else:
        yield guide


def checked_guide(factory: GuideFactory, fit: Fit) -> Any:
    """A guide that has not run yet, once it is known that it can become a prior and will fit.

    Each fit needs a new one: a guide traces its model once, so it would miss a new site.
    """
    model: Model = fit.model
    guide = factory(model)
    covered: list[str] = []
    for part in parts(guide):
        is_known = isinstance(part, (AutoNormal, AutoDelta, *FLAT_GUIDES))
        if not is_known and not hasattr(part, "to_posterior"):
            raise InputError(
                f"A {type(part).__name__} guide cannot become the next prior. Use one of Pyro's "
                "Gaussian autoguides, or give it a method to_posterior(fit)."
            )
        sites = list(model.active)
        if part is not guide and isinstance(part, AutoGuide):
            trace = poutine.trace(part.model).get_trace(*fit.example, **fit.keywords)
            sites = [name for name in trace.nodes if name in model.active]
        covered += sites
        size = sum(math.prod(model.active[name].shape) for name in sites)
        columns = 0
        if isinstance(part, AutoMultivariateNormal):
            columns = size
        elif isinstance(part, AutoLowRankMultivariateNormal):
            columns = part.rank or round(size**0.5)
        require_memory(
            COPIES_IN_A_FIT * size * columns,
            model.device,
            f"{type(part).__name__} over {size:,} latent numbers",
            "Use a smaller model, a low rank, or a mean-field guide.",
        )
    wrong = [name for name in model.active if covered.count(name) != 1]
    if wrong:
        raise InputError(f"The guide must cover each site once, and does not for {listing(wrong)}.")
    return guide


def sites_of(guide: AutoGuide) -> list[str]:
    """The sites of an autoguide that has been called once."""
    return [name for name, _ in guide.prototype_trace.iter_stochastic_nodes()]


def _to_support(guide: AutoGuide, site: str) -> Transform:
    return biject_to(guide.prototype_trace.nodes[site]["fn"].support)


def mean_field_scales(guide: Any) -> dict[str, tuple[Tensor, Transform]]:
    """The sites that are certainly independent Normals, on whose draws no other site depends.

    Each has its scale's unconstrained parameter, and the transform from that to the scale.
    Any `forward` but Pyro's own or ours might compute one site's distribution from another's
    draw, and no trace can rule that out.
    """
    known = (AutoGuideList, AutoMeanField, AutoNormal, AutoDelta, *FLAT_GUIDES)
    guides = guide.modules() if isinstance(guide, AutoGuide) else [guide]
    guides = [part for part in guides if part is guide or isinstance(part, AutoGuide)]
    known_forwards = [kind.forward for kind in known]
    if any(getattr(type(part), "forward", None) not in known_forwards for part in guides):
        return {}
    return {
        site: (attrgetter(site + AUXILIARY)(part.scales), _to_scale(part))
        for part in guides
        if isinstance(part, AutoNormal)
        for site in sites_of(part)
    }


def site_means(guide: Any) -> dict[str, Tensor]:
    """The parameter that holds each real-valued site's mean, where a site has one of its own."""
    return {
        site: attrgetter(site + AUXILIARY)(part.locs if isinstance(part, AutoNormal) else part)
        for part in parts(guide)
        if isinstance(part, AutoNormal | AutoDelta) and part.prototype_trace is not None
        for site in sites_of(part)
    }


def flat_scales(guide: Any) -> dict[Tensor, tuple[Transform, list[str]]]:
    """The scale parameter of each flat guide, its transform, and the sites that it spans."""
    flat = [part for part in parts(guide) if isinstance(part, FLAT_GUIDES)]
    return {part.scale_unconstrained: (_to_scale(part), sites_of(part)) for part in flat}


def covariance_factors(guide: Any) -> list[Tensor]:
    """The parameters that hold the guide's correlations, each with a column for each direction."""
    flat = [part for part in parts(guide) if isinstance(part, FLAT_GUIDES)]
    return [parameter for part in flat for parameter in part.parameters() if parameter.ndim == 2]


def _to_scale(guide: AutoGuide) -> Transform:
    is_log = guide.scale_constraint is constraints.positive
    return ExpTransform() if is_log else transform_to(guide.scale_constraint)


@torch.no_grad()
def start_at(guide: Any, start: Posterior) -> None:
    """Set the parameters of a guide that has been called once. They never alias `start`."""
    for part in parts(guide):
        if hasattr(part, "start_at"):
            part.start_at(start)
        elif isinstance(part, AutoNormal | AutoDelta):
            for name in sites_of(part):
                loc, scale = start[name].marginal(name)
                if isinstance(part, AutoDelta):
                    deep_setattr(part, name, _to_support(part, name)(loc.clone()))
                else:
                    deep_setattr(part.locs, name, loc.clone())
                    deep_setattr(part.scales, name, scale.clone())
        elif isinstance(part, FLAT_GUIDES):
            _start_flat(part, start)


def _start_flat(guide: AutoGuide, start: Posterior) -> None:
    """Keep the correlations of `start` wherever this guide can hold them."""
    sites = sites_of(guide)
    locs, scales = zip(*(start[site].marginal(site) for site in sites), strict=True)
    loc = torch.cat([each.flatten() for each in locs])
    scale = torch.cat([each.flatten() for each in scales])
    numbers = torch.arange(len(loc), device=loc.device)
    positions = dict(zip(sites, numbers.split([each.numel() for each in locs]), strict=True))
    shared = []  # a joint factor, its rows for this guide's sites, and their positions in the guide
    for joint in start.covering(sites).factors:
        if isinstance(joint, Joint):
            common = [site for site in sites if site in joint.shapes]
            shared.append((joint, joint.rows(common), torch.cat([positions[s] for s in common])))

    guide.loc.copy_(loc)
    if isinstance(guide, AutoMultivariateNormal):
        covariance = as_doubles(torch.diag(scale.square()))
        for joint, rows, to in shared:
            factor, to = as_doubles(joint.factor[rows]), to.to(covariance.device)
            covariance[to[:, None], to] = factor @ factor.T
            if joint.scale is not None:
                covariance[to, to] += as_doubles(joint.scale[rows]).square()
        tril = torch.linalg.cholesky(covariance).to(loc)
        scale = tril.diagonal().clone()
        guide.scale_tril = (tril / scale[:, None]).contiguous()
    elif isinstance(guide, AutoLowRankMultivariateNormal):
        # The factor is relative to the scale. It starts random, as zero is a saddle point.
        guide.cov_factor.mul_(0.1)
        for joint, rows, to in shared:
            if joint.scale is not None and joint.factor.shape[1] <= guide.rank:
                scale[to] = joint.scale[rows]
                guide.cov_factor[to, : joint.factor.shape[1]] = joint.factor[rows] / scale[to, None]
    guide.scale = scale


def freeze(guide: Any, fit: Fit) -> Posterior:
    """The fitted guide as a value, over all of the model's active sites."""
    frozen = Posterior()
    for part in parts(guide):
        if hasattr(part, "to_posterior"):
            own = part.to_posterior(fit)
        else:
            own = Posterior(gaussian_factors(part, fit))
        if not isinstance(own, Posterior):
            raise InputError(f"to_posterior must return a Posterior, not {type(own).__name__}.")
        frozen = frozen.updated(own)
    for name, site in fit.model.active.items():
        if name not in frozen or tuple(frozen[name].shapes[name]) != site.shape:
            raise InputError(f"The guide's posterior must cover {name}, with shape {site.shape}.")
    return frozen


@torch.no_grad()
def gaussian_factors(guide: AutoGuide, fit: Fit) -> list[Factor]:
    """The present distribution of one of Pyro's Gaussian autoguides, or of `AutoDelta`."""
    shapes = {name: fit.model.active[name].shape for name in sites_of(guide)}
    if isinstance(guide, AutoNormal):
        return [Diagonal(n, attrgetter(n)(guide.locs), attrgetter(n)(guide.scales)) for n in shapes]
    if isinstance(guide, AutoDelta):
        points = {name: _to_support(guide, name).inv(attrgetter(name)(guide)) for name in shapes}
        return [Diagonal(n, at, torch.full_like(at, fit.point_scale)) for n, at in points.items()]
    if isinstance(guide, AutoDiagonalNormal):
        sizes = [math.prod(shape) for shape in shapes.values()]
        pieces = zip(shapes.items(), guide.loc.split(sizes), guide.scale.split(sizes), strict=True)
        return [Diagonal(n, loc.view(shape), sd.view(shape)) for (n, shape), loc, sd in pieces]
    gaussian = guide.get_posterior()
    if isinstance(guide, AutoMultivariateNormal):
        return [Joint(shapes, gaussian.loc, gaussian.scale_tril)]
    return [Joint(shapes, gaussian.loc, gaussian.cov_factor, gaussian.cov_diag.sqrt())]
