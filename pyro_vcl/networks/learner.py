"""`VCL`: the learner that users hold. It keeps the state that `recursion.py` updates."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from pyro.optim import PyroOptim
from torch import nn

from ..arguments import refuses_other_arguments
from ..catalogue import DEFAULT_HEAD
from ..core import codecs
from ..core.callbacks import Callback, Epoch
from ..core.guides import GuideFactory
from ..core.history import History
from ..core.mean_field import AutoMeanField
from ..core.posterior import Posterior
from ..core.posterior_guide import PosteriorGuide
from ..core.projection import Loss, exclusive, isolated
from ..core.schedule import Schedule, without_natural_steps
from ..devices import default_dtype, derive_seed, resolve_device
from ..errors import DivergenceError, InputError, listing, require_count, unknown
from ..files import write_atomically
from ..storage.container import TABLE_NOTE, ModelFile, Notes
from ..storage.guard import KnownFiles
from . import recursion, vcl_file
from .codecs import CODECS
from .coresets import Coreset, TaskRows
from .datasets import checked_rows
from .diagnosis import with_diagnosis
from .forgetting import refuse_late_classes
from .likelihoods.base import Function, Likelihood
from .likelihoods.classes import CalibratedOneHot
from .model.as_pyro import HeadModel
from .model.export import plain_module
from .model.multi_head import MultiHead
from .model.network import Network
from .model.past import class_counts
from .model.predictive import predictive, require_draws
from .model.priors import Prior
from .model.terms import Term
from .parts import as_given
from .recursion import Progress
from .rows.arrays import checked_targets, column_names, with_columns_ordered
from .rows.batches import Rows, group_by_head
from .rows.memory import count_classes
from .rows.weights import validate_weights
from .scale import require_ordinary_scale
from .state import UNUSED_BY_REFINEMENT, Spec, State


def _setting(name: str, shown: Callable[["VCL"], Any] | None = None) -> Any:
    """An attribute that is a field of the learner's `Spec`, and may be replaced between tasks."""
    shown = shown or (lambda learner: getattr(learner._spec, name))
    return property(shown, lambda learner, value: learner._change(name, value))


def _silent(*_: object) -> None:
    """A progress callback that does nothing."""


@refuses_other_arguments
class VCL:
    """Variational Continual Learning: each task's posterior is the next task's prior.

    Args:
        network: A `Network`, such as `mlp(784, 256, 256)`, or an `nn.Module` as the trunk.
        prior: For weights that have seen no data: a Pyro distribution, a prior's name, a
            function `(site, shape) -> distribution`, or a dict of those by site pattern. By
            default `centred`, but `relative` under `kronecker` and `normal` under `exact`.
        guide: An autoguide class, any function from the model to a guide, or a guide's name.
        likelihood: A `Likelihood`, or a function from a head's outputs to a distribution. By
            default `Categorical()`, or `OneHot()` under the exact guide.
        coreset: Which rows to keep, for refinement or rehearsal. By default, none.
        schedule: How each task is fitted. What it leaves out takes the guide's default, as on the
            command line. The learner's `schedule` then says what really runs.
        refinement: How the coreset is fitted. By default at half the rate, for 20 passes and at
            least 300 steps if tasks share the head, or 100 passes with `variances="adam"`.
        init_epochs: Passes of maximum likelihood that find the first task's starting means.
            By default none, but 3 with `variances="adam"` under any guide but the Kronecker ones.
        centre_prior: Centre the trunk's first prior on those means, with the starting variance.
        point_scale: The standard deviation of the Normal that a point estimate becomes.
        loss: A Pyro loss, such as `Trace_ELBO(num_particles=4)`. By default `Trace_ELBO()`.
        optim: An optimizer from `pyro.optim`, in place of Adam at the schedule's rate.
        augment: A function that perturbs the inputs of each step, such as `FlipsAndCrops(shape)`.
        terms: Functions from a `Step` to a loss that each task's fit adds to −ELBO, in nats for
            the whole task. They take no part in a refinement.
        forget: The share of the old evidence that each update keeps, for data that drifts. At 0.8,
            a batch's weight halves over the next three.
        seed: Fixes every draw. The learner leaves torch's own random state as it was.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.

    Example:
        >>> tasks = vcl.benchmark("split-digits", order="0/1,2/3")
        >>> learner = vcl.VCL(vcl.mlp(64, 20), coreset=vcl.Coreset("kcenter", 10))
        >>> for task in tasks:
        ...     _ = learner.observe(*task.train, head=task.name)
        >>> x, y = tasks[0].test
        >>> bool((learner.predict(x, head="0/1").labels == y).float().mean() > 0.9)
        True
    """

    guide, coreset = _setting("guide"), _setting("coreset")
    schedule = _setting("schedule", lambda learner: learner._schedule_as_run())
    refinement = _setting("refinement", lambda learner: learner._spec.fits.refinement)
    init_epochs = _setting("init_epochs", lambda learner: learner._spec.fits.init_epochs)
    centre_prior, terms = _setting("centre_prior"), _setting("terms")
    loss, optim, forget = _setting("loss"), _setting("optim"), _setting("forget")
    point_scale, seed = _setting("point_scale"), _setting("seed")
    _checks_scale = True
    _predictions = 0  # since its last update

    def __init__(
        self,
        network: Network | nn.Module,
        *,
        prior: Prior | None = None,
        guide: GuideFactory | str = AutoMeanField,
        likelihood: Likelihood | Function | None = None,
        coreset: Coreset | None = None,
        schedule: Schedule | None = None,
        refinement: Schedule | None = None,
        init_epochs: int | None = None,
        centre_prior: bool = False,
        point_scale: float = 0.02,
        loss: Loss | None = None,
        optim: PyroOptim | None = None,
        augment: Callable[[torch.Tensor], torch.Tensor] | None = None,
        terms: Sequence[Term] = (),
        forget: float = 1.0,
        seed: int = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        self._spec: Spec = Spec(
            network=network if isinstance(network, Network) else Network(network),
            prior=prior,
            guide=guide,
            likelihood=likelihood,
            coreset=coreset,
            schedule=schedule,
            refinement=refinement,
            init_epochs=init_epochs,
            centre_prior=centre_prior,
            point_scale=point_scale,
            loss=loss,
            optim=optim,
            augment=augment,
            terms=terms,
            forget=forget,
            seed=seed,
        )
        with exclusive():
            self._state = State.initial(self._spec, resolve_device(device))
        self._refined: dict[str, Posterior] = {}  # by head, for this state and spec
        self._files = KnownFiles()
        self._guide_without_natural_steps: Any = None  # only a fit can tell that of a user's own

    @property
    def posterior(self) -> Posterior:
        """The recursion's posterior, which is the next task's prior."""
        return self._state.posterior

    @property
    def heads(self) -> dict[str, int]:
        """Each head's number of outputs, in order of arrival."""
        return dict(self._state.architecture.heads)

    @property
    def memory(self) -> dict[str, Rows]:
        """The coreset's inputs and targets, by head."""
        kept = group_by_head(self._state.memory)
        return {head: (as_given(x), y) for head, (x, y) in kept.items()}

    @property
    def history(self) -> tuple[History, ...]:
        """Each task's fit, in order: the ELBO and its terms by epoch, and whether it converged."""
        return self._state.history

    @property
    def device(self) -> torch.device:
        """Where the network, the posterior and the coreset are."""
        return self._state.architecture.device

    def observe(
        self,
        x: Any,
        y: Any = None,
        head: str = DEFAULT_HEAD,
        *,
        classes: int | None = None,
        weights: Any = None,
        allow_forgetting: bool = False,
        progress: Progress | None = None,
        callback: Callback | None = None,
    ) -> Self:
        """Learn a task. Until this returns, and if it raises, the learner is as it was.

        Args:
            x: One row for each example, as a tensor or an array. Bytes count as pixels / 255.
                If the first task's is a DataFrame, later ones are matched by their columns' names.
                Or a dict or a tuple of tensors, such as ids and their mask.
                Or a `Dataset` or `DataLoader` of pairs, in place of both `x` and `y`.
            y: Class numbers from 0, or whatever targets the likelihood takes. A row may have a
                class for each position, with −100 for padding.
            head: A new name adds a head. A known head grows if `y` holds a higher class.
            classes: The least number of classes that the head should have.
            weights: How many times each row counts, such as more for a rare class. Their sum is
                the evidence that the task brings, so keep it near the number of rows.
            allow_forgetting: Learn a batch of new classes even if, with no coreset, its head would
                forget the old classes that it lacks. By default such a batch is refused.
            progress: Called after each step with the phase (`"start"` or `"fit"`), the steps
                done, the steps in all, and the loss for each row. It may predict and save.
            callback: Called with an `Epoch` for each record of the fit's `History`. That has the
                newest figures, a `learner` that predicts from the fit so far, and `stop()`.
        """
        with self._exclusive():
            before = self._state
            state, task, outputs = self._checked_task(x, y, head, classes)
            task = task._replace(weights=validate_weights(weights, task.y))
            if not allow_forgetting:
                self._refuse_forgetting(state, task, outputs)
            name = f"Task {len(before.history) + 1} ({task.head!r})"
            watch = partial(self._watch, callback, task.head)
            try:
                with self._isolated("observe"):
                    after = recursion.observe(
                        self._spec, state, task, outputs, progress or _silent, watch
                    )
                    after = with_diagnosis(self._spec, after, task, name)
            except DivergenceError as error:
                raise DivergenceError(f"{name} {error}") from None
            if self._state is not before:
                raise InputError("A callback taught this learner. Teach a deepcopy of it.")
            self._state, self._refined, self._predictions = after, {}, 0
            if (self.schedule.variances, after.history[-1].variances) == ("natural", "separate"):
                self._guide_without_natural_steps = self.guide
        return self

    def refine(self, head: str | None = None, *, progress: Progress | None = None) -> Posterior:
        """The posterior, updated on a head's held-out rows. It predicts, and never becomes a prior.

        Args:
            head: Its name, which may be left out if there is only one.
            progress: As for `observe`, with the phase `"refine"`.
        """
        head = self._known_head(head)
        with self._exclusive():
            refined = self._refined  # a callback that changes a setting replaces this dict
            if head not in refined:
                try:
                    with self._isolated("refine", head):
                        arguments = self._spec, self._state, head, progress or _silent
                        refined[head] = recursion.refine(*arguments)
                except DivergenceError as error:
                    raise DivergenceError(f"The refinement of {head!r} {error}") from None
            return refined[head]

    def predict(
        self,
        x: Any,
        head: str | None = None,
        *,
        draws: int = 100,
        refine: bool = True,
        keep_outputs: bool = False,
        linearised: bool | None = None,
        seed: int | None = None,
    ) -> Any:
        """Average the likelihood over networks drawn from the posterior.

        Args:
            x: One row for each example.
            head: Its name, which may be left out if there is only one.
            draws: How many networks to average. With 0, the mean network alone predicts.
            refine: Whether to draw from the posterior as refined on the head's coreset.
            keep_outputs: Also return each network's `outputs`, such as logits, with the shape
                (draws, rows, outputs).
            linearised: Push the draws through the network's tangent at the posterior's mean, and
                not through the network itself. By default only the Kronecker guide does.
            seed: Fixes the draws. Without one, each call has fresh draws, as Thompson sampling
                needs. They follow from the learner's own seed, and never change what it learns.

        Returns:
            For classes or labels, an object with `labels`, `probs`, `entropy` and
            `mutual_information`. For numbers, one with `mean`, `stddev`, `epistemic_stddev`
            and `interval(level)`.
        """
        head = self._known_head(head)
        require_draws(draws)
        with self._exclusive():
            architecture = self._state.architecture
            x = with_columns_ordered(x, self._state.columns)
            x = architecture.checked(x)
            posterior = self.refine(head) if refine else self.posterior
            if seed is None:
                seed = derive_seed(self.seed, len(self.history), self._predictions)
                self._predictions += 1
            require_count("seed", seed, least=0)
            seed = derive_seed(int(seed), "predict")
            push = self._spec.pushforward(draws, linearised)(draws, seed, keep_outputs)
            return predictive(architecture, posterior, x, head, push, keep_outputs)

    def as_pyro(
        self, head: str | None = None, *, refine: bool = True
    ) -> tuple[Callable[..., Any], PosteriorGuide]:
        """One head as an ordinary Pyro model and guide, both called with `(x, y=None)`.

        The model's prior is the present posterior, and the guide starts there. Its sites are the
        weights, `outputs` and `y`. Training the guide leaves this learner as it is.

        Args:
            head: Its name, which may be left out if there is only one.
            refine: Whether to use the posterior as refined on the head's coreset.

        Example:
            >>> x = torch.randn(20, 3)
            >>> model, guide = vcl.VCL(vcl.mlp(3, 4)).observe(x, x[:, 0] > 0).as_pyro()
            >>> pyro.infer.Predictive(model, guide=guide, num_samples=7)(x)["y"].shape
            torch.Size([7, 20])
        """
        head = self._known_head(head)
        with self._exclusive():
            posterior = self.refine(head) if refine else self.posterior
            model = HeadModel(MultiHead(self._state.architecture, posterior, [head]), head)
            return model, PosteriorGuide(model, posterior)

    def sites(self, head: str | None = None) -> list[str]:
        """The names of the trunk's sample sites.

        Args:
            head: A head whose sites should follow the trunk's.
        """
        heads = [] if head is None else [self._known_head(head)]
        return list(self._state.architecture.sites(heads))

    def fixed(self) -> list[str]:
        """The names of the trunk's parameters that have no posterior, and stay as they were."""
        trunk = self._state.architecture.trunk
        fixed = trunk.fixed_tensors()
        return [name for name, _ in trunk.source.named_parameters() if name in fixed]

    def as_module(
        self, head: str | None = None, *, seed: int | None = None, refine: bool = True
    ) -> nn.Module:
        """One head as a plain torch module, from inputs to outputs such as logits.

        It holds nothing of Pyro or of this library, so `torch.export` and ONNX take it. Give it
        floats in place of bytes, divided by 255, and ids as `torch.long`. A network with its own
        head comes back as it was given, with the learned weights.

        Args:
            head: Its name, which may be left out if there is only one.
            seed: Take one draw of the weights with this seed, in place of their means. It is not
                linearised, so under the Kronecker guide it is noisier than a draw of `predict`.
            refine: Whether to use the posterior as refined on the head's coreset.

        Example:
            >>> x = torch.randn(20, 3)
            >>> vcl.VCL(vcl.mlp(3, 4)).observe(x, x[:, 0] > 0).as_module()(x).shape
            torch.Size([20, 2])
        """
        head = self._known_head(head)
        with self._exclusive():
            posterior = self.refine(head) if refine else self.posterior
            return plain_module(self._state.architecture, posterior, head, seed)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the posterior, the coreset and the settings, atomically.

        Args:
            path: The safetensors file. It is refused if something else has written it since this
                learner loaded or saved it.
        """
        content, path = self._serialise({}), Path(path)
        with self._files.writing(path):
            write_atomically(path, content)

    def _serialise(self, notes: Notes) -> bytes:
        with self._exclusive():
            spec = replace(self._spec.resolved(), schedule=self.schedule)
            # A head that had nothing to refine on has the posterior itself.
            refined = {head: q for head, q in self._refined.items() if q is not self.posterior}
            return vcl_file.serialise(spec, self._state, refined, notes)

    @classmethod
    def load(
        cls, path: str | PathLike[str], *, device: str | torch.device = "cpu", **parts: Any
    ) -> Self:
        """Read a saved learner.

        Args:
            path: The safetensors file that `save` wrote.
            device: Where to put it.
            parts: Any argument of `VCL`, in place of the saved one. A file holds no code, so
                pass your own network, prior, guide or other function or class again.
        """
        files = KnownFiles()
        file = ModelFile.read(files.note(Path(path)), vcl_file.KIND)
        learner = cls._from_file(file, device, parts)
        learner._files = files
        if TABLE_NOTE in file.document["notes"]:
            warnings.warn(
                f"{path} was made by `pyro-vcl learn`, so this learner takes encoded and scaled "
                "inputs. To predict from raw columns, use pyro_vcl.Model.load.",
                stacklevel=2,
            )
        return learner

    @classmethod
    def _from_file(
        cls, file: ModelFile, device: str | torch.device, parts: Mapping[str, Any]
    ) -> Self:
        with file.explained():
            settings = codecs.arguments(file.document["settings"], parts, CODECS, "VCL.load(path")
            settings["network"] = vcl_file.as_stored(settings["network"], file)
            learner = cls(**settings, device=device)
            with learner._isolated("load"):
                learner._state, refined = vcl_file.restore(file, learner._state)
        # A part that is passed in may not be the one that the saved refinements were made with.
        learner._refined = refined if parts.keys() <= {*UNUSED_BY_REFINEMENT} else {}
        return learner

    def _watch(
        self, callback: Callback | None, head: str, history: History, state: Callable[[], State]
    ) -> bool:
        """Give `callback` the fit so far, and return whether it asks to stop."""
        if callback is None:
            return False
        task_number = len(self._state.history) + 1
        epoch = Epoch(task_number, head, history, lambda: self._with_state(state()))
        return epoch.notify(callback)

    def _with_state(self, state: State) -> Self:
        learner = copy.copy(self)
        learner._state, learner._refined = state, {}
        return learner

    def _change(self, name: str, value: Any) -> None:
        old, self._spec = self._spec, replace(self._spec, **{name: value})
        is_new_part = name not in UNUSED_BY_REFINEMENT and value != getattr(old, name)
        if is_new_part or self.refinement != old.fits.refinement:
            self._refined = {}

    def _schedule_as_run(self) -> Schedule:
        schedule, falls_back = self._spec.fits.schedule, self._guide_without_natural_steps
        return without_natural_steps(schedule) if self.guide is falls_back else schedule

    def _checked_task(
        self, x: Any, y: Any, head: str, classes: int | None
    ) -> tuple[State, TaskRows, int]:
        """The state, with the form of the first task's rows; the task; and its head's outputs."""
        state, head = self._state, str(head)
        columns = state.columns if state.history else column_names(x)
        with self._isolated("read"):
            x = with_columns_ordered(x, state.columns)
            architecture, x, y = checked_rows(x, y, state.architecture)
        likelihood, known = architecture.likelihood, architecture.known_outputs(head)
        if isinstance(likelihood, CalibratedOneHot) and likelihood.classes_per_task:
            y, classes = checked_targets(y, len(x), likelihood, None, classes, self.device)
            y, outputs = likelihood.numbered_after(known or 0, y, classes)
        else:
            y, outputs = checked_targets(y, len(x), likelihood, known, classes, self.device)
        state = replace(state, architecture=architecture, columns=columns)
        task = TaskRows(head, x, y)
        if self._checks_scale and head not in architecture.heads:
            with self._isolated("scale"):
                require_ordinary_scale(self._spec, state, task)
        return state, task, outputs

    def _refuse_forgetting(self, state: State, task: TaskRows, outputs: int) -> None:
        spec, architecture = self._spec, state.architecture
        has_remedy = spec.coreset or spec.terms or spec.forget < 1 or not spec.method.forgets
        has_classes = spec.likelihood.has_classes and task.y.ndim == 1
        if task.head in architecture.heads and has_classes and not has_remedy:
            before = class_counts(architecture, state.posterior, task.head)
            refuse_late_classes(before, count_classes(task.y, outputs), task.head)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Sole use of Pyro, in the network's own precision."""
        with exclusive(), default_dtype(self._state.architecture.trunk.dtype):
            yield

    @contextmanager
    def _isolated(self, *phase: str) -> Iterator[None]:
        seed = derive_seed(self.seed, len(self._state.history), *phase)
        with self._exclusive(), isolated(seed, self.device):
            yield

    def _known_head(self, head: str | None) -> str:
        heads = self.heads
        if not heads:
            raise InputError("The learner has seen no data yet. Call observe first.")
        if head is None and len(heads) > 1:
            raise InputError(f"The learner has several heads. Name one of {listing(heads)}.")
        if head is not None and str(head) not in heads:
            raise unknown("head", head, heads)
        return next(iter(heads)) if head is None else str(head)
