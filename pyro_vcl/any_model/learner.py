"""`Continual`, which holds a model and its state. `update.py` does the inference."""

import copy
from collections.abc import Callable, Collection
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from pyro.infer.autoguide import AutoNormal
from pyro.optim import PyroOptim
from torch import Tensor

from ..arguments import refuses_other_arguments
from ..catalogue import guide_factory
from ..core import codecs
from ..core.callbacks import Callback, Epoch
from ..core.guides import GuideFactory
from ..core.history import History, Progress
from ..core.posterior import Posterior
from ..core.posterior_guide import PosteriorGuide
from ..core.projection import Inference, Loss, exclusive
from ..devices import derive_seed, resolve_device, seeded
from ..errors import DivergenceError, InputError, require_count
from ..files import write_atomically
from ..storage.container import ModelFile, serialise
from ..storage.guard import KnownFiles
from .amortised import LocalGuide
from .buffers import CarriedBuffers
from .entries import FixedPrior
from .params import CarriedParams, forget_modules, scoped_params
from .prediction import draw_sites
from .state import ContinualSpec, ContinualState, restore, store
from .supports import TrueSupports
from .update import Update
from .watching import Watchers, showing

FILE_KIND = "Continual"
CODECS = {**codecs.INFERENCE_CODECS, "local_guide": codecs.CODE}


@refuses_other_arguments
class Continual:
    """Learn any Pyro model batch by batch: each batch's posterior is the next batch's prior.

    The posterior is Gaussian in unconstrained space. Every observed site and `pyro.factor`
    counts as evidence from the current batch. A `pyro.param` has no posterior: each batch
    refits it from its last value, with a warning the first time.

    Args:
        model: A Pyro model, as a function or a `PyroModule`. `observe` does not modify it.
        guide: An autoguide class, any function from the model to a new guide, or a guide's name.
            The default carries all the correlations of up to 200 global values to the next
            batch, as `"full"` does. It treats those of a larger model as independent.
        forget: The share of the old evidence to keep at each batch. What is discounted gives way
            to the model's own prior.
        local: Names or wildcard patterns of the latent sites that belong to one batch, such as
            `["z"]`. They are inferred with that batch and then dropped; discrete ones are summed
            out. All other sites are global. `[]` confirms that none is local, which silences
            the warning about a global site that has an entry for each row.
        local_guide: An ordinary Pyro guide for some or all of the local sites, such as a VAE's
            encoder. It takes the model's arguments. Its parameters are fitted and carried on.
        steps: The number of SVI steps on each batch. By default SVI runs until the ELBO stops
            rising, which for a small model's later batches takes only a few.
        loss: A Pyro loss, such as `Trace_ELBO(num_particles=4)`. The default is `Trace_ELBO()`,
            or `TraceEnum_ELBO()` if there are discrete sites.
        optim: An optimizer from `pyro.optim`, which each batch starts afresh. The default takes
            Newton's steps where it can, or else Adam's, scaled to the guide's deviations.
        point_scale: With a guide that gives point estimates, such as `AutoDelta`, the standard
            deviation of the Normal prior that is centred on each of them for the next batch.
        seed: The seed of every random draw. Torch's global random state is left as it was.
        device: The device on which the model keeps its tensors.
        progress: `True` for a progress bar. Or a function that is called after each step with
            `"fit"`, the steps done, the steps to the end of this stage, and the batch's loss.
        callback: Called with an `Epoch` for each record of a fit's `History`. That has the newest
            figures, a `learner` as it would be if the fit ended now, and `stop()`.

    Example:
        >>> def model(counts):
        ...     rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        ...     with pyro.plate("rows", len(counts)):
        ...         pyro.sample("count", dist.Poisson(rate), obs=counts)
        >>> learner = vcl.Continual(model)
        >>> for batch in torch.tensor([[4.0, 6.0, 5.0, 7.0], [6.0, 5.0, 7.0, 4.0]]):
        ...     _ = learner.observe(batch)
        >>> round(learner.posterior.mean("rate").exp().item())  # it describes the logarithm
        5
    """

    progress: Progress | bool = False
    callback: Callback | None = None

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        guide: GuideFactory | str | None = None,
        forget: float = 1.0,
        local: Collection[str] | None = None,
        local_guide: LocalGuide | None = None,
        steps: int | None = None,
        loss: Loss | None = None,
        optim: PyroOptim | None = None,
        point_scale: float = 0.02,
        seed: int = 0,
        device: str | torch.device = "cpu",
        progress: Progress | bool = False,
        callback: Callback | None = None,
    ) -> None:
        if not callable(model) or isinstance(model, type):
            raise InputError("model must be a Pyro model: a function, or a PyroModule's instance.")
        factory = (
            AutoNormal if guide is None else guide_factory(guide)
        )  # until a batch's size is known
        if getattr(factory, "needs_network", False):
            raise InputError(
                f"The guide {guide!r} works on a VCL network only. For a linear-Gaussian model, "
                "guide='full' can reach the exact posterior."
            )
        self._model, self._device = model, resolve_device(device)
        self._inference = Inference(factory, point_scale, loss, optim)
        self._spec = ContinualSpec(
            guide=guide,
            forget=forget,
            local=local,
            local_guide=local_guide,
            steps=steps,
            loss=loss,
            optim=optim,
            point_scale=point_scale,
            seed=seed,
        )
        self._state, self._files = ContinualState(), KnownFiles()
        self._predictions = 0  # those with no seed, since the last batch
        self.progress, self.callback = progress, callback

    @property
    def posterior(self) -> Posterior:
        """The next batch's prior, over every global site so far, in unconstrained space."""
        return self._state.posterior

    @property
    def history(self) -> tuple[History, ...]:
        """Each batch's fit. Its last `elbo` is a lower bound on log p(batch | earlier batches)."""
        return self._state.history

    @property
    def local_guide(self) -> LocalGuide | None:
        """The `local_guide`, which writes its learned parameters into your modules as it runs."""
        guide = self._spec.local_guide
        return None if guide is None else self._as_learned(guide)

    def observe(self, /, *args: Any, **kwargs: Any) -> Self:
        """Update the posterior with one batch. If this raises, the learner is unchanged.

        Observe each batch only once, or its evidence is counted twice.

        Args:
            *args: The model's positional arguments for this batch, including its observed data.
            **kwargs: The model's keyword arguments for this batch.

        Returns:
            This learner.

        Raises:
            InputError: If a Gaussian posterior cannot be carried for this model and batch.
            DivergenceError: If the loss stops being finite.
        """
        with exclusive():
            before = self._state
            name = f"Batch {before.batches + 1}"
            update = Update(self._model, self._spec, before, self._device, args, kwargs)
            try:
                with showing(self.progress, name) as on_step:
                    watchers = Watchers(on_step, self._watch if self.callback else None)
                    after = update.run(self._inference, watchers)
            except DivergenceError as error:
                raise DivergenceError(f"{name} {error}") from None
            if self._state is not before:
                raise InputError("A callback taught this learner. Teach a copy of it.")
            self._state, self._predictions = after, 0
        return self

    def _watch(self, history: History, state: Callable[[], ContinualState]) -> bool:
        def learner() -> "Continual":
            now = copy.copy(self)
            now._state = state()
            return now

        assert self.callback
        return Epoch(self._state.batches + 1, "", history, learner).notify(self.callback)

    def predict(
        self, /, *args: Any, draws: int = 100, seed: int | None = None, **kwargs: Any
    ) -> dict[str, Tensor]:
        """Run the model on draws from the posterior. This never changes what is learned later.

        Args:
            *args: The model's positional arguments, without the data that it should draw.
            draws: The number of runs. One is enough for a decision by Thompson sampling.
            seed: Fixes the draws. Without one, each call has fresh draws, which follow from the
                learner's own seed.
            **kwargs: The model's keyword arguments.

        Returns:
            Each site's values on its own scale, with the draws along a new first axis.

        Example:
            >>> def model(y=None):
            ...     mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
            ...     pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
            >>> vcl.Continual(model).observe(torch.tensor(3.0)).predict(draws=5)["y"].shape
            torch.Size([5])
        """
        require_count("draws", draws)
        if seed is not None:
            require_count("seed", seed, least=0)
        with exclusive():
            state = self._state
            if seed is None:
                seed = derive_seed(self._spec.seed, state.batches, "predict", self._predictions)
                self._predictions += 1
            params = CarriedParams(state.params, state.parameters)
            roots = self._model, self._spec.local_guide
            buffers = CarriedBuffers(state.buffers, params.leaves, *roots)
            model = self._with_posterior(buffers(params(self._model)))
            try:
                with seeded(derive_seed(int(seed)), self._device), scoped_params():
                    forget_modules()
                    return draw_sites(model, draws, args, kwargs)
            finally:
                buffers.restore()
                params.restore()

    def as_pyro(self) -> tuple[Callable[..., Any], PosteriorGuide]:
        """The model with the current posterior as its prior, and a guide that starts there.

        Both take the model's own arguments. The guide covers the global sites, so `Predictive`
        draws local and new ones from the model. Training it leaves this learner as it is. Running
        the model writes any learned values into its parameters and buffers.

        Example:
            >>> def model(y=None):
            ...     mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
            ...     return pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
            >>> model_now, guide = vcl.Continual(model).observe(torch.tensor(3.0)).as_pyro()
            >>> pyro.infer.Predictive(model_now, guide=guide, num_samples=50)()["y"].shape
            torch.Size([50])
        """
        if not self._state.batches:
            raise InputError("The learner has seen no data yet. Call observe first.")
        model = self._with_posterior(self._as_learned(self._model))
        return model, PosteriorGuide(model, self.posterior)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the posterior, the parameters, the buffers and the settings, but no code.

        Args:
            path: The safetensors file. It is refused if something else has written it since this
                learner loaded or saved it.
        """
        document, tensors = store(self._state)
        document["settings"] = codecs.describe(self._spec, CODECS)
        with self._files.writing(Path(path)):
            write_atomically(Path(path), serialise(FILE_KIND, document, tensors, {}))

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        model: Callable[..., Any],
        *,
        device: str | torch.device = "cpu",
        **parts: Any,
    ) -> Self:
        """Read a saved learner.

        Args:
            path: The safetensors file that `save` wrote.
            model: The model that it was learned with. A file holds no code.
            device: The device on which the model keeps its tensors.
            **parts: Arguments of `Continual` that replace the saved ones. If you gave it a guide
                of your own, a `local_guide`, a `loss` or an `optim`, pass that again.
        """
        with exclusive():
            files = KnownFiles()
            file = ModelFile.read(files.note(Path(path)), FILE_KIND)
            with file.explained():
                call = "Continual.load(path, model"
                settings = codecs.arguments(file.document["settings"], parts, CODECS, call)
                learner = cls(model, **settings, device=device)
                learner._state, learner._files = restore(file, learner._device), files
        return learner

    def _with_posterior(self, model: Callable[..., Any]) -> Callable[..., Any]:
        return FixedPrior(self.posterior)(TrueSupports(self._state.landmarks)(model))

    def _as_learned(self, function: Callable[..., Any]) -> Callable[..., Any]:
        state, roots = self._state, (self._model, self._spec.local_guide)
        params = CarriedParams(state.params, state.parameters)

        def learned(*args: Any, **kwargs: Any) -> Any:
            buffers = CarriedBuffers(state.buffers, params.leaves, *roots)
            return buffers(params(function))(*args, **kwargs)

        return learned
