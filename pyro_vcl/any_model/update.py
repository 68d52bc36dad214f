"""Learning one batch with any Pyro model: q_t(θ) ≈ p(batch_t | θ) q_{t−1}(θ) / Z.

`survey` finds the model's sites, `BatchModel` puts the last posterior in place of their priors,
and `StagedProjection` runs SVI on that model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro.infer import TraceEnum_ELBO, TraceMeanField_ELBO

from ..core.guides import Fit
from ..core.history import History, with_newest
from ..core.posterior import Posterior
from ..core.priors import is_real
from ..core.projection import Inference, fitting
from ..devices import derive_seed, seeded
from ..errors import DivergenceError, InputError, listing
from . import checks
from .amortised import LocalGuide, for_globals, in_turn, own_parts, sites_and_params
from .batch_model import BatchModel
from .buffers import CarriedBuffers
from .default_guide import default_guide, detach_subsampled
from .entries import Entries, Swap, arriving_entries, with_stand_ins
from .forgetting import forget
from .newton import Newton
from .params import CarriedParams, forget_modules, scoped_params
from .reach import Reach, by_entry, find_reach
from .stages import StagedProjection
from .state import ContinualSpec, ContinualState
from .supports import TrueSupports, require_densities
from .survey import Survey, observed_values, survey
from .watching import Watchers

START_DRAWS, FINAL_DRAWS = 30, 400  # behind a stand-in: for a fit's start, and for predictions


class Update:
    """The batch `args` and `kwargs`, to be learned after `state`. Use it inside `exclusive()`."""

    sites: Survey
    arriving: dict[str, Entries]

    def __init__(
        self,
        model: Callable[..., Any],
        spec: ContinualSpec,
        state: ContinualState,
        device: torch.device,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> None:
        self.spec, self.state, self.device = spec, state, device
        self.args, self.kwargs = args, kwargs
        self.params = CarriedParams(state.params, state.parameters)
        self.buffers = CarriedBuffers(state.buffers, self.params.leaves, model, spec.local_guide)
        self.model = self.buffers(self.params(TrueSupports(state.landmarks)(model)))

    def run(self, inference: Inference, watchers: Watchers) -> ContinualState:
        seed = derive_seed(self.spec.seed, self.state.batches, "observe")
        with seeded(seed, self.device), scoped_params(), self._cleaning_up():
            forget_modules()
            local_guide = self._survey(inference)
            prior, swaps = self._prior()
            model = BatchModel(self.model, self.sites, prior, swaps, self.device)
            if self.spec.guide is None:
                inference = replace(inference, guide=default_guide(self.sites, prior))
            inference = _adapted_to(model, inference)
            fit = Fit(model, self.args, prior, inference.point_scale, self.args, self.kwargs)
            # Only the model's parameters stay visible. A guide of the user's may have our names.
            with scoped_params(self.params.leaves):
                return self._project(fit, inference, local_guide, watchers)

    def _survey(self, inference: Inference) -> LocalGuide | None:
        """Find and check the sites, and return the user's own guide for the local ones, if any."""
        own = [] if self.spec.local_guide is None else [self.spec.local_guide]
        local_guide, params = self._find_sites(own)
        if self.sites.local:  # so an `AutoGuideList` may have such a guide among its parts
            model = BatchModel(self.model, self.sites, Posterior(), {}, self.device)
            if parts := own_parts(inference.guide(model.for_guides())):
                local_guide, params = self._find_sites([*own, *parts])
        self._check_sites(params)
        return local_guide

    def _find_sites(self, own: list[LocalGuide]) -> tuple[LocalGuide | None, set[str]]:
        """Returns the `own` guides as one, and the names of the model's own parameters."""
        guide = self.buffers(self.params(in_turn(own)))
        amortised, guide_params = sites_and_params(guide, self.args, self.kwargs)
        self.sites = survey(self.model, self.spec.local or (), amortised, self.args, self.kwargs)
        return guide if own else None, self.params.leaves.keys() - guide_params

    def _check_sites(self, params: set[str]) -> None:
        spec, state, sites = self.spec, self.state, self.sites
        checks.require_consistent(sites, state, params, shares_rows=spec.local == [])
        require_densities(sites, set(state.posterior))

        reach = Reach()
        twins = checks.sites_with_twins(sites, params)
        if twins or any(self._has_new_entries(name) for name in sites.globals):
            with seeded(0, self.device), fitting():
                reach = find_reach(self.model, sites, self.args, self.kwargs)
        checks.require_no_inner_guide(twins, reach)
        checks.warn_of_likely_mistakes(sites, reach, state, params, shares_rows=spec.local == [])
        self.arriving = arriving_entries(sites, reach, state.posterior, state.unreached)

    def _has_new_entries(self, name: str) -> bool:
        posterior, site = self.state.posterior, self.sites.latents[name]
        if name not in posterior:
            return bool(site.shape)
        return name in self.state.unreached or posterior[name].shapes[name] != site.shape

    def _prior(self) -> tuple[Posterior, dict[str, list[Swap]]]:
        """This batch's Gaussian prior, and the parts of it that stand for the model's own."""
        sites, carried = self.sites, self.state.posterior
        prior = detach_subsampled(sites, carried) if self.spec.guide is None else carried
        checks.require_subsampled_apart(sites, prior)
        prior = self._with_stand_ins(prior, START_DRAWS, after_fit=False)
        with pyro.validation_enabled(False):
            prior, forgotten = forget(
                prior, self.spec.forget, set(carried), self.arriving, self._run_model, sites
            )
        swaps = {name: [swap] for name, swap in forgotten.items()}
        for name, entries in self.arriving.items():
            swaps.setdefault(name, []).append(Swap(entries.new, 1.0, *prior[name].marginal(name)))
        return prior, swaps

    def _with_stand_ins(self, posterior: Posterior, draws: int, after_fit: bool) -> Posterior:
        known = {name: each.known | (each.new & after_fit) for name, each in self.arriving.items()}
        known = {name: mask for name, mask in known.items() if not mask.all()}
        with pyro.validation_enabled(False):  # a vague prior's draws may underflow
            return with_stand_ins(posterior, known, self._run_model, self.sites, draws)

    def _run_model(self, handler: Callable[..., Any]) -> None:
        handler(self.model)(*self.args, **self.kwargs)

    def _project(
        self, fit: Fit, inference: Inference, local_guide: LocalGuide | None, watchers: Watchers
    ) -> ContinualState:
        """Fit a new guide, and freeze it as a posterior."""
        validates = pyro.poutine.util.is_validation_enabled()
        with fitting():
            # The path derivative has less variance, but would bias some of the user's losses.
            projection = StagedProjection(fit, inference, local_guide, self.spec.loss is None)
            # One evaluation with validation, so that Pyro reports any bad shapes or data.
            with pyro.validation_enabled(validates):
                projection.svi.evaluate_loss(*fit.example, **fit.keywords)
            newton = Newton.for_guide(fit, projection.guide) if self._suits_newton() else None

            def on_record(history: History) -> bool:
                if watchers.on_record is None:
                    return False
                with seeded(history.epochs[-1], self.device), self._undisturbed():
                    return watchers.on_record(history, lambda: self._after(projection))

            params = self.params.leaves.values()
            projection.run(self.spec.steps, params, newton, watchers.on_step, on_record)
            checks.warn_of_unsaved(self.buffers.changed_without_name())
            return self._after(projection)

    def _suits_newton(self) -> bool:
        """Whether the fit is left to us, and has nothing to learn but an autoguide."""
        chosen = self.spec.steps, self.spec.loss, self.spec.optim, self.spec.local_guide
        has_more = self.sites.amortised or self.params.leaves or self.buffers.changed()
        return all(each is None for each in chosen) and not has_more

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """A callback's predictions use the very modules that are being fitted."""
        with scoped_params(), self.params.kept(), self.buffers.kept():
            yield

    def _after(self, projection: StagedProjection) -> ContinualState:
        state, sites = self.state, self.sites
        fitted = projection.posterior()
        require_densities(sites, set(state.posterior), fitted)
        posterior = fitted.without(sites.local)
        unreached = {
            name: mask for name, mask in state.unreached.items() if name not in sites.globals
        }
        for name, (known, new) in self.arriving.items():
            if not (known | new).all():
                unreached[name] = by_entry(~(known | new), sites.latents[name])
        return ContinualState(
            params=self.params.learned(),
            parameters={**state.parameters, **self.params.of_modules()},
            buffers=self.buffers.changed(),
            fixed_buffers={**state.fixed_buffers, **self.buffers.starts()},
            posterior=self._with_stand_ins(posterior, FINAL_DRAWS, after_fit=True),
            landmarks={**state.landmarks, **{n: s.landmark for n, s in sites.globals.items()}},
            unreached=unreached,
            history=with_newest(state.history, projection.history),
        )

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        """Blame a failure on any NaN in the data, and leave the user's modules as they were."""
        try:
            yield
        except (DivergenceError, ValueError) as error:
            if isinstance(error, DivergenceError) or not isinstance(error, InputError):
                observed = {}
                with suppress(ValueError, RuntimeError), pyro.validation_enabled(False):
                    observed = observed_values(self.model, self.args, self.kwargs)
                checks.require_finite_data(self.args, self.kwargs, observed)
            raise
        finally:
            self.buffers.restore()
            self.params.restore()


def _adapted_to(model: BatchModel, inference: Inference) -> Inference:
    """Enumerate the model's discrete sites, if any, and refuse a loss that would be wrong."""
    loss, factory = inference.loss, inference.guide
    bounded = [name for name, prior in model.priors.items() if not is_real(prior)]
    if bounded and isinstance(loss, TraceMeanField_ELBO):
        raise InputError(
            "With an autoguide, TraceMeanField_ELBO leaves out the Jacobian of "
            f"{listing(bounded)}, and would give a wrong posterior. Use Trace_ELBO."
        )
    if model.enumerated or model.amortised:
        inference = replace(inference, guide=lambda _: for_globals(factory, model.for_guides()))
    if not model.enumerated:
        return inference
    if not isinstance(loss, TraceEnum_ELBO | None):
        raise InputError(f"To sum out {listing(model.enumerated)}, use loss=TraceEnum_ELBO().")
    return replace(inference, loss=loss or model.default_loss())
