"""Learning one batch with any Pyro model: q_t(θ) ≈ p(batch_t | θ) q_{t−1}(θ) / Z.

`survey` finds the model's sites, `BatchModel` puts the last posterior in place of their priors,
`warm_start` finds where the guide should start, and `StagedProjection` runs SVI from there.
"""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyro
import torch
from pyro.infer import TraceEnum_ELBO, TraceMeanField_ELBO
from pyro.optim import PyroOptim
from torch import Tensor

from ..core.guides import Fit, GuideFactory, start_at
from ..core.posterior import Posterior
from ..core.priors import is_real
from ..core.projection import Inference, Loss, fitting
from ..devices import derive_seed, seeded
from ..errors import InputError, listing, require_count
from .batch_model import BatchModel
from .params import CarriedParams, scoped_params
from .stages import StagedProjection
from .survey import Survey, is_same_support, survey
from .warm_start import warm_start


@dataclass(frozen=True, kw_only=True)
class ContinualSpec:
    """The arguments of `Continual`, which documents them. A file stores them by these names."""

    guide: GuideFactory | str
    local: Collection[str] | None
    steps: int | None
    loss: Loss | None
    optim: PyroOptim | None
    point_scale: float
    seed: int

    def __post_init__(self) -> None:
        require_count("seed", self.seed, least=0)
        if self.steps is not None:
            require_count("steps", self.steps)
        if self.local is not None:
            names = [self.local] if isinstance(self.local, str) else list(self.local)
            if not all(isinstance(name, str) for name in names):
                raise InputError('local must list the names of sites, as in local=["z"].')
            object.__setattr__(self, "local", names)


@dataclass(frozen=True)
class ContinualState:
    """All that is kept of the batches so far.

    Attributes:
        posterior: The posterior over the global sites.
        landmarks: Each global site's `Latent.landmark`, to notice if its support changes.
        params: The unconstrained value of each `pyro.param`.
        batches: The number of batches observed.
    """

    posterior: Posterior = field(default_factory=Posterior)
    landmarks: Mapping[str, Tensor] = field(default_factory=dict)
    params: Mapping[str, Tensor] = field(default_factory=dict)
    batches: int = 0


def update(
    model: Callable[..., Any],
    spec: ContinualSpec,
    inference: Inference,
    state: ContinualState,
    device: torch.device,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> ContinualState:
    """The state after the batch `args` and `kwargs`. Call it inside `exclusive()`."""
    params = CarriedParams(state.params)
    model = params(model)
    seed = derive_seed(spec.seed, state.batches, "observe")
    with seeded(seed, device), scoped_params(), params.restored_afterwards():
        sites = survey(model, spec.local or (), args, kwargs)
        batch_model = BatchModel(model, sites, state.posterior, device)
        _require_consistent(sites, state, params.leaves)
        _warn_of_likely_mistakes(sites, spec, state, params.leaves)
        inference = _adapted_to(batch_model, inference)
        fit = Fit(batch_model, args, state.posterior, inference.point_scale, args, kwargs)
        # Only the model's parameters stay visible. A guide of the user's may have our names.
        with scoped_params(params.leaves):
            posterior = _project(fit, inference, spec, params.leaves)
        learned_params = params.learned()
    landmarks = {
        name: site.landmark for name, site in sites.latents.items() if name not in sites.local
    }
    return ContinualState(
        posterior.without(sites.local),
        landmarks={**state.landmarks, **landmarks},
        params=learned_params,
        batches=state.batches + 1,
    )


def _project(
    fit: Fit, inference: Inference, spec: ContinualSpec, params: Mapping[str, Tensor]
) -> Posterior:
    """Fit a new guide, from a warm start, and freeze it as a posterior."""
    validates = pyro.poutine.util.is_validation_enabled()
    with fitting():
        # The path derivative has less variance, but would bias some losses other than the default.
        projection = StagedProjection(fit, inference, path_derivative=spec.loss is None)
        # One evaluation with validation, so that Pyro reports any bad shapes or data.
        with pyro.validation_enabled(validates):
            projection.svi.evaluate_loss(*fit.example, **fit.keywords)
        start_at(projection.guide, warm_start(fit, projection.guide, params.values()))
        projection.run(spec.steps)
        return projection.posterior()


def _adapted_to(model: BatchModel, inference: Inference) -> Inference:
    """Enumerate the model's discrete sites, if any, and refuse a loss that would be wrong."""
    loss, factory = inference.loss, inference.guide
    bounded = [name for name, prior in model.priors.items() if not is_real(prior)]
    if bounded and isinstance(loss, TraceMeanField_ELBO):
        raise InputError(
            "With an autoguide, TraceMeanField_ELBO leaves out the Jacobian of "
            f"{listing(bounded)}, and would give a wrong posterior. Use Trace_ELBO."
        )
    if not model.enumerated:
        return inference
    if not isinstance(loss, TraceEnum_ELBO | None):
        raise InputError(f"To sum out {listing(model.enumerated)}, use loss=TraceEnum_ELBO().")
    return replace(
        inference, guide=lambda _: factory(model.for_guides()), loss=loss or model.default_loss()
    )


def _require_consistent(sites: Survey, state: ContinualState, params: Collection[str]) -> None:
    """Refuse a batch with nothing to learn, or whose sites have changed their meaning."""
    if not sites.latents:
        raise InputError("The model has no continuous latent site. Add a pyro.sample to infer.")
    if carried := sorted(sites.local.intersection(state.posterior)):
        raise InputError(f"{listing(carried)} already has a posterior, so it cannot be local.")
    for name, site in sites.latents.items():
        if not is_same_support(site.landmark, state.landmarks.get(name, site.landmark)):
            raise InputError(
                f"The support of {name!r} is not that of the earlier batches, so its posterior "
                "no longer applies. Give it bounds that do not depend on the batch."
            )
        centring = name.removesuffix("decentered") + "centered"  # as LocScaleReparam names them
        if name.endswith("_decentered") and centring in params and name not in sites.local:
            raise InputError(
                f"{name!r} would change its meaning as its centring is learned. Fix the centring, "
                "as in LocScaleReparam(centered=0.0)."
            )
    if known := sorted(sites.observed.intersection(state.posterior)):
        raise InputError(
            f"{listing(known)} was latent in an earlier batch, and is observed in this one. If "
            "each batch has its own, list it in local=[...]."
        )
    if not sites.observed:
        raise InputError("The model observes nothing in this batch. Pass it its targets too.")


def _warn_of_likely_mistakes(
    sites: Survey, spec: ContinualSpec, state: ContinualState, params: Collection[str]
) -> None:
    per_row = [name for name in sites.per_row if name not in state.posterior]
    if per_row and spec.local != []:
        warnings.warn(
            f"{listing(per_row)} has an entry for each observation, and will be carried to the "
            "next batch's rows. If each batch has its own, list it in local=[...]. If it is "
            "shared, pass local=[] to confirm that.",
            stacklevel=4,
        )
    if not state.batches and sites.unmatched:
        warnings.warn(f"No latent site matches {listing(sites.unmatched)} in local.", stacklevel=4)
    if new_params := set(params) - set(state.params):
        warnings.warn(
            f"The parameters {listing(sorted(new_params))} have no posterior. Each batch refits "
            "them, and nothing holds them to earlier batches. To remember their evidence, make "
            "them latent sites with pyro.sample or PyroSample.",
            stacklevel=4,
        )
