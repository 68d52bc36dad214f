"""The continual learner: observe a task, refine, predict."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pyro
import torch
from pyro.infer.autoguide import AutoDelta
from torch import nn

from . import checkpoint
from .arrays import checked_inputs, checked_targets
from .coresets import Coreset, Kept
from .devices import derive_seed, resolve_device, seeded
from .errors import DivergenceError, InputError, listing, require_count, require_positive, unknown
from .inference.batches import Data, Rows, group_by_head
from .inference.catalogue import EXACT, GUIDES
from .inference.conjugate import check_exact, exact_update
from .inference.growth import with_new_outputs
from .inference.likelihoods import Categorical, Likelihood, OneHot
from .inference.mean_field import AutoMeanField
from .inference.model import MultiHead
from .inference.network import Network
from .inference.posterior import Posterior
from .inference.predictive import predict
from .inference.priors import NamedPrior, Prior
from .inference.projection import GuideFactory, checked_guide, project
from .inference.schedule import Schedule

Progress = Callable[[str, int, int, float], None]
"""Called with the phase (`start`, `fit` or `refine`), steps done, steps in all, and loss a row."""

DEFAULT_HEAD = "default"
_PYRO_LOCK = threading.RLock()  # Pyro's handler stack is global, so threads must take turns


class VCL:
    """Variational Continual Learning: each task's posterior is the next task's prior.

    Args:
        network: A `Network`, such as `mlp(784, 256, 256)`, or an `nn.Module` as the trunk.
        prior: For weights that have seen no data: a Pyro distribution, a prior's name, a
            function `(site, shape) -> distribution`, or a dict of those by site pattern.
        guide: An autoguide class, any function from the model to a guide, or a guide's name.
        likelihood: `Categorical()` by default, or `OneHot()` under the exact guide.
        coreset: Which rows to keep for refinement. By default, none.
        schedule: How each task is fitted.
        refinement: How the coreset is fitted. By default, 100 passes at half the rate.
        init_epochs: Passes of maximum likelihood that find the first task's starting means.
        centre_prior: Centre the trunk's first prior on those means, with the starting variance.
        point_scale: The deviation of the Normal that a point estimate becomes.
        seed: Fixes every draw. The learner leaves torch's own random state as it was.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        network: Network | nn.Module,
        *,
        prior: Prior = "normal",
        guide: GuideFactory | str = AutoMeanField,
        likelihood: Likelihood | None = None,
        coreset: Coreset | None = None,
        schedule: Schedule | None = None,
        refinement: Schedule | None = None,
        init_epochs: int = 3,
        centre_prior: bool = False,
        point_scale: float = 0.02,
        seed: int = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        if not callable(guide) and guide not in (*GUIDES, EXACT):
            raise unknown("guide", guide, (*GUIDES, EXACT))
        require_count("init_epochs", init_epochs, least=0)
        require_count("seed", seed, least=0)
        require_positive("point_scale", point_scale)
        if centre_prior and not init_epochs:
            raise InputError("A centred prior needs a start to centre on. Set init_epochs above 0.")
        self.guide, self.coreset = guide, coreset
        self.schedule = schedule = schedule or Schedule()
        self.refinement = refinement or default_refinement(schedule)
        self.init_epochs, self.centre_prior = int(init_epochs), centre_prior
        self.point_scale, self.seed = point_scale, int(seed)
        self._network = network if isinstance(network, Network) else Network(network)
        self._model = MultiHead(
            self._network,
            NamedPrior(prior) if isinstance(prior, str) else prior,
            likelihood or (OneHot() if guide == EXACT else Categorical()),
            resolve_device(device),
        )
        self._posterior = Posterior()
        self._kept: list[Kept] = []  # one entry for each task observed
        self._refined: dict[str, tuple[object, Posterior]] = {}  # with the settings that made it
        self._is_busy = False

    @property
    def posterior(self) -> Posterior:
        """The recursion's posterior, which is the next task's prior."""
        return self._posterior

    @property
    def heads(self) -> dict[str, int]:
        """Each head's number of outputs, in order of arrival."""
        return dict(self._model.outputs)

    @property
    def memory(self) -> dict[str, Rows]:
        """The coreset's inputs and targets, by head."""
        return group_by_head(self._kept)

    @property
    def device(self) -> torch.device:
        return self._model.device

    @torch.inference_mode(False)
    def observe(
        self,
        x: Any,
        y: Any,
        head: str = DEFAULT_HEAD,
        *,
        classes: int | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """Learn a task. If this raises, the learner is as it was.

        Args:
            x: One row for each example, as a tensor or an array. Bytes count as pixels / 255.
            y: Class numbers from 0, or real targets under a Gaussian likelihood.
            head: A new name adds a head. A known head grows if `y` holds a higher class.
            classes: The least number of classes that the head should have.
        """
        model, head, heads, shape = self._model, str(head), self.heads, self._model.input_shape
        x = checked_inputs(x, shape).to(self.device)
        y, outputs = checked_targets(y, len(x), model.likelihood, heads.get(head), classes)
        task = Kept(head, x, y.to(self.device))
        with self._isolated("observe"):
            try:
                self._prepare(task, outputs)
                kept, data = self._divide(task)
                prior, start = self._prior_and_start(data, head, heads.get(head), progress)
                posterior = self._project(prior, data, self.schedule, "fit", progress, start)
            except BaseException as error:
                model.set_heads(heads)
                model.input_shape = shape
                if isinstance(error, DivergenceError):
                    name = f"Task {len(self._kept) + 1} ({head!r})"
                    raise DivergenceError(f"{name} {error}") from None
                raise
        self._posterior, self._kept, self._refined = posterior, kept, {}
        return self

    @torch.inference_mode(False)
    def refine(self, head: str | None = None, *, progress: Progress | None = None) -> Posterior:
        """The posterior, updated by the head's coreset under `self.refinement`.

        It serves predictions only, and never becomes a prior.
        """
        head = self._known_head(head)
        rows = group_by_head(part for part in self._kept if part.head == head)
        if not rows:
            return self._posterior
        if head not in self._refined or self._refined[head][0] != self._refined_by:
            prior = self._posterior.covering(self._model.sites([head]))
            with self._isolated("refine", head):
                try:
                    refined = self._project(prior, rows, self.refinement, "refine", progress)
                except DivergenceError as error:
                    raise DivergenceError(f"The refinement of {head!r} {error}") from None
            self._refined[head] = self._refined_by, refined
        return self._refined[head][1]

    def predict(
        self, x: Any, head: str | None = None, *, draws: int = 100, refine: bool = True
    ) -> Any:
        """Average over `draws` networks from the refined posterior; 0 takes its mean network.

        Returns a `ClassPrediction`, or under a Gaussian likelihood a `RealPrediction`.
        """
        head = self._known_head(head)
        require_count("draws", draws, least=0)
        x = checked_inputs(x, self._model.input_shape)
        posterior = self.refine(head) if refine else self._posterior
        seed = derive_seed(self.seed, "predict")
        with self._turn():
            return predict(self._model, posterior, x, head, draws, seed)

    def sites(self, head: str | None = None) -> list[str]:
        """The names of the trunk's sample sites, followed by those of `head` if given."""
        return list(self._model.sites([] if head is None else [self._known_head(head)]))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the posterior, the coreset and the settings to a safetensors file, atomically."""
        with self._turn():
            checkpoint.save(self, Path(path))

    @classmethod
    def load(
        cls, path: str | PathLike[str], *, device: str | torch.device = "cpu", **parts: Any
    ) -> Self:
        """Read a saved learner. A file holds no code, so pass your own parts again by name."""
        return checkpoint.load(cls, Path(path), device, parts)[0]

    def _prepare(self, task: Kept, outputs: int) -> None:
        """Give the model the task's head, and refuse a fit that is known not to work."""
        model = self._model
        if model.input_shape is None:
            model.measure(tuple(task.x.shape[1:]))
        model.set_heads(model.outputs | {task.head: outputs})
        if self.guide == EXACT:
            check_exact(model)
        elif not self._kept:  # or the maximum-likelihood start would run before any refusal
            checked_guide(model, Posterior(), group_by_head([task]), self._factory, self.schedule)

    @property
    def _refined_by(self) -> object:
        return self.refinement, self.guide, self.point_scale, self.seed

    @property
    def _factory(self) -> GuideFactory:
        return GUIDES[self.guide] if isinstance(self.guide, str) else self.guide

    def _divide(self, task: Kept) -> tuple[list[Kept], Data]:
        """The new coreset, and the rows that enter the recursion now."""
        if self.coreset is None:
            nothing = Kept(task.head, task.x[:0].clone(), task.y[:0].clone())
            return [*self._kept, nothing], group_by_head([task])
        kept, rest = self.coreset.divide(self._kept, task)
        return kept, group_by_head(rest)

    def _prior_and_start(
        self, data: Data, head: str, old_outputs: int | None, progress: Progress | None
    ) -> tuple[Posterior, Posterior]:
        model, prior, schedule = self._model, self._posterior, self.schedule
        if old_outputs not in (None, model.outputs[head]):
            return with_new_outputs(model, prior, head, schedule.start_scale, self.guide == EXACT)
        if self._kept or not self.init_epochs or self.guide == EXACT:
            return prior, prior
        start = project(
            model,
            prior,
            data,
            AutoDelta,
            replace(schedule, epochs=self.init_epochs, objective="likelihood"),
            point_scale=schedule.start_scale,
            on_step=progress and partial(progress, "start"),
        )
        return start.covering(model.sites(())) if self.centre_prior else prior, start

    def _project(
        self,
        prior: Posterior,
        data: Data,
        schedule: Schedule,
        phase: str,
        progress: Progress | None,
        start: Posterior | None = None,
    ) -> Posterior:
        if self.guide == EXACT:
            return exact_update(self._model, prior, data)
        return project(
            self._model,
            prior,
            data,
            self._factory,
            schedule,
            point_scale=self.point_scale,
            start=start,
            on_step=progress and partial(progress, phase),
        )

    @contextmanager
    def _isolated(self, *phase: str) -> Iterator[None]:
        seed = derive_seed(self.seed, len(self._kept), *phase)
        with self._turn(), pyro.get_param_store().scope(), seeded(seed, self.device):
            yield

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Exclusive use of the model, whose priors and heads a fit changes."""
        with _PYRO_LOCK, pyro.settings.context(module_local_params=False):
            if self._is_busy:
                raise InputError("A learner cannot be used from its own progress callback.")
            self._is_busy = True
            try:
                yield
            finally:
                self._is_busy = False

    def _known_head(self, head: str | None) -> str:
        heads: Mapping[str, int] = self._model.outputs
        if not heads:
            raise InputError("The learner has seen no data yet. Call observe first.")
        if head is None and len(heads) > 1:
            raise InputError(f"The learner has several heads. Name one of {listing(heads)}.")
        if head is not None and str(head) not in heads:
            raise unknown("head", head, heads)
        return next(iter(heads)) if head is None else str(head)


def default_refinement(schedule: Schedule) -> Schedule:
    """The task's objective, from the posterior rather than from random means."""
    start = "posterior" if schedule.start == "random" else schedule.start
    return replace(schedule, epochs=100, lr=schedule.lr / 2, start=start)
