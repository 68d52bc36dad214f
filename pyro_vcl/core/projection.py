"""The projection: the member of a guide's family that is nearest to prior × likelihood."""

import copy
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyro
import torch
from pyro.infer import ELBO, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoGuide
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..devices import seeded
from ..errors import DivergenceError, InputError, require_positive
from .guides import Fit, GuideFactory, checked_guide, freeze
from .optimizer import FusedAdam
from .posterior import Posterior
from .schedule import Schedule

OnStep = Callable[[int, int, float], None]
"""Called with the steps done, the steps in all, and the latest loss that has been read."""

STEPS_BETWEEN_READS = 50  # of the loss on a GPU, which must finish its work before each read

Loss: TypeAlias = ELBO | Callable[..., Any]

_PYRO_LOCK = threading.RLock()  # Pyro's handler stack is global, so threads must take turns


@contextmanager
def exclusive() -> Iterator[None]:
    """Sole use of Pyro, in the settings that our models need, whatever the caller's are."""
    with _PYRO_LOCK, pyro.settings.context(module_local_params=False), torch.inference_mode(False):
        yield


@contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Also an empty parameter store and a seeded generator. The caller's come back afterwards."""
    with exclusive(), pyro.get_param_store().scope(), seeded(seed, device):
        yield


@contextmanager
def fitting() -> Iterator[None]:
    """Gradients on, and Pyro's checks off: they would repeat on every step."""
    with pyro.validation_enabled(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Encountered NaN")  # a DivergenceError follows
        yield


@dataclass(frozen=True)
class Inference:
    """The Pyro parts of a projection. `None` stands for `Trace_ELBO` and for Adam."""

    guide: GuideFactory
    point_scale: float
    loss: Loss | None = None
    optim: PyroOptim | None = None

    def __post_init__(self) -> None:
        require_positive("point_scale", self.point_scale)
        if isinstance(self.guide, AutoGuide):
            raise InputError("Each fit needs a new guide. Pass its class, as in guide=AutoNormal.")
        if isinstance(self.loss, type) or not (self.loss is None or callable(self.loss)):
            raise InputError("loss must be a Pyro loss, such as Trace_ELBO(num_particles=4).")
        if not isinstance(self.optim, PyroOptim | None):
            raise InputError('optim must be from pyro.optim, such as Adam({"lr": 0.01}).')


class Projection:
    """Maximises E_q[log p(data | θ)] − KL(q ‖ prior) by SVI (Nguyen et al., 2018).

    Use it inside `fitting()`, and in a parameter store that holds no other guide. A `guide`
    is one that `checked_guide` has already made for this fit.
    """

    def __init__(self, fit: Fit, inference: Inference, guide: Any = None) -> None:
        self.fit = fit
        self.guide = checked_guide(inference.guide, fit) if guide is None else guide
        self.guide(*fit.example, **fit.keywords)  # creates its parameters
        # Copies: a loss remembers its model's plates, and an optimizer its parameters.
        self.loss = copy.copy(inference.loss or Trace_ELBO())
        optimizer = copy.deepcopy(inference.optim) or FusedAdam(lr=0.0)
        self.svi = SVI(fit.model, self.guide, optimizer, self.loss)
        self._steps = 0

    def step(self, batch: Any) -> float | Tensor:
        """One step of SVI. A subclass says what a batch is, and adds its handlers."""
        return self.svi.step(*batch, **self.fit.keywords)

    def optimise(
        self,
        epochs: Iterable[Iterable[Any]],
        steps: int,
        schedule: Schedule,
        on_step: OnStep | None = None,
    ) -> None:
        """Take a step on each batch of each epoch, which makes `steps` in all."""
        self._steps = steps
        optimizer, done = self.svi.optim, 0
        gap = 1 if self.fit.model.device.type == "cpu" else STEPS_BETWEEN_READS
        latest = math.nan
        for batches in epochs:
            losses: list[float] = []
            unread: list[Any] = []
            for batch in batches:
                if isinstance(optimizer, FusedAdam):
                    optimizer.follow(schedule, done, steps)
                done += 1
                try:
                    unread.append(self.step(batch))
                except torch.linalg.LinAlgError as error:
                    raise self._diverged(done) from error
                if done == 1 or len(unread) == gap:
                    losses += self._read(unread, done)
                    unread, latest = [], losses[-1]
                if on_step:
                    on_step(done, steps, latest)
            if unread:
                losses += self._read(unread, done)
                latest = losses[-1]
            if isinstance(optimizer, PyroLRScheduler):
                if optimizer.pt_scheduler_constructor is ReduceLROnPlateau:
                    optimizer.step(sum(losses) / len(losses))
                else:
                    optimizer.step()

    def posterior(self) -> Posterior:
        """The fitted guide, with the prior's factors for every site that it does not cover."""
        try:
            fitted = freeze(self.guide, self.fit)
        except torch.linalg.LinAlgError as error:
            raise self._diverged(self._steps) from error
        if not fitted.is_finite():
            raise self._diverged(self._steps)
        return self.fit.prior.updated(fitted)

    def _read(self, losses: list[Any], done: int) -> list[float]:
        """The losses of the last steps as numbers, which must be finite."""
        numbers = torch.stack(losses).tolist() if isinstance(losses[0], Tensor) else losses
        for step, loss in enumerate(numbers, done - len(numbers) + 1):
            if not math.isfinite(loss):
                raise self._diverged(step)
        return numbers

    def _diverged(self, step: int) -> DivergenceError:
        return DivergenceError(
            f"diverged at step {step} of {self._steps}. "
            "Lower the learning rate, or scale the inputs."
        )
