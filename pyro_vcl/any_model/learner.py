"""`Continual`: a stateful face for `core/update.py`, which works on any Pyro model."""

from collections.abc import Callable, Collection
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from pyro.infer.autoguide import AutoNormal
from pyro.optim import PyroOptim

from ..catalogue import named_guide
from ..core import codecs
from ..core.guides import GuideFactory
from ..core.posterior import Posterior
from ..core.posterior_guide import PosteriorGuide
from ..core.priors import PosteriorAsPrior
from ..core.projection import Inference, Loss, exclusive
from ..devices import resolve_device
from ..errors import DivergenceError, InputError
from ..files import write_atomically
from ..storage.container import ModelFile
from . import continual_file
from .params import CarriedParams
from .update import ContinualSpec, ContinualState, update


class Continual:
    """Learn any Pyro model batch by batch: each batch's posterior is the next batch's prior.

    The posterior is Gaussian in unconstrained space. Every observed site and `pyro.factor`
    counts as evidence from the batch in hand. A `pyro.param` has no posterior: each batch
    refits it from its last value, with a warning the first time.

    Args:
        model: A model function or a `PyroModule`. `observe` leaves it as it is.
        guide: An autoguide class, any function from the model to a guide, or a guide's name.
            `"full"` carries the correlations between sites, which the default does not.
        local: Names or wildcard patterns of the sites that belong to one batch. They are
            inferred with it and then dropped. Discrete ones are summed out.
        steps: Steps of SVI on each batch. By default, until the ELBO stops rising.
        loss: A Pyro loss, such as `Trace_ELBO(num_particles=4)`. By default `Trace_ELBO()`.
        optim: An optimizer from `pyro.optim`. By default Adam, with steps scaled to the guide.
        point_scale: The standard deviation of the Normal that a point estimate becomes.
        seed: Fixes every draw. The learner leaves torch's own random state as it was.
        device: Where the model keeps its tensors.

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

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        guide: GuideFactory | str = AutoNormal,
        local: Collection[str] | None = None,
        steps: int | None = None,
        loss: Loss | None = None,
        optim: PyroOptim | None = None,
        point_scale: float = 0.02,
        seed: int = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        if not callable(model) or isinstance(model, type):
            raise InputError("model must be a Pyro model: a function, or a PyroModule's instance.")
        factory = named_guide(guide)
        if getattr(factory, "needs_network", False):
            raise InputError(
                f"The guide {guide!r} works on a VCL network only. For a linear-Gaussian model, "
                "guide='full' can reach the exact posterior."
            )
        self._model, self._device = model, resolve_device(device)
        self._inference = Inference(factory, point_scale, loss, optim)
        self._spec = ContinualSpec(
            guide=guide,
            local=local,
            steps=steps,
            loss=loss,
            optim=optim,
            point_scale=point_scale,
            seed=seed,
        )
        self._state = ContinualState()

    @property
    def posterior(self) -> Posterior:
        """The next batch's prior, over every global site so far, in unconstrained space."""
        return self._state.posterior

    def observe(self, /, *args: Any, **kwargs: Any) -> Self:
        """Learn a batch, once. If this raises, the learner is as it was.

        Args:
            args: Whatever the model takes.
            kwargs: Likewise.
        """
        with exclusive():
            try:
                self._state = update(
                    self._model,
                    self._spec,
                    self._inference,
                    self._state,
                    self._device,
                    args,
                    kwargs,
                )
            except DivergenceError as error:
                raise DivergenceError(f"Batch {self._state.batches + 1} {error}") from None
        return self

    def as_pyro(self) -> tuple[Callable[..., Any], PosteriorGuide]:
        """The model with the present posterior as its prior, and a guide that starts there.

        Both take the model's own arguments. The guide covers the global sites, so `Predictive`
        draws local and new ones from the model. Training it leaves this learner as it is. Running
        the model writes any learned `pyro.param` values into its parameters.

        Example:
            >>> def model(y=None):
            ...     mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
            ...     return pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
            >>> model_now, guide = vcl.Continual(model).observe(torch.tensor(3.0)).as_pyro()
            >>> pyro.infer.Predictive(model_now, guide=guide, num_samples=50)()["y"].shape
            torch.Size([50])
        """
        state = self._state
        if not state.batches:
            raise InputError("The learner has seen no data yet. Call observe first.")
        model = PosteriorAsPrior(state.posterior)(CarriedParams(state.params)(self._model))
        return model, PosteriorGuide(model, state.posterior)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the posterior, the parameters and the settings to `path`, atomically."""
        write_atomically(Path(path), continual_file.serialise(self._spec, self._state))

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
            model: The same model, since a file holds no code.
            device: Where the model keeps its tensors.
            parts: Any argument of `Continual`, in place of the saved one. Pass your own guide,
                loss or optim again.
        """
        with exclusive():
            file = ModelFile.read(Path(path), continual_file.KIND)
            with file.explained():
                call = "Continual.load(path, model"
                settings = codecs.arguments(
                    file.document["settings"], parts, codecs.INFERENCE_CODECS, call
                )
                learner = cls(model, **settings, device=device)
                learner._state = continual_file.restore(file, learner._device)
        return learner
