"""What a callback receives during a fit."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from ..errors import InputError
from .history import History


class Epoch:
    """The fit so far, as a `callback` of `observe`, `run_tasks` or `Continual` receives it.

    Attributes:
        task: The task's or the batch's number, from 1.
        head: The head that learns it. It is empty under `Continual`.
        number: The epochs done, which under `Continual` are steps.
        elbo, log_likelihood, kl, kl_by_layer: The newest figures of `history`, in nats.
        history: This fit's records so far.
    """

    def __init__(self, task: int, head: str, history: History, learner: Callable[[], Any]) -> None:
        self.task, self.head, self.history = task, head, history
        self.number = history.epochs[-1]
        self.elbo, self.kl = history.elbo[-1], history.kl[-1]
        self.log_likelihood = history.log_likelihood[-1]
        self.kl_by_layer = {site: kl[-1] for site, kl in history.kl_by_layer.items()}
        self._learner: Callable[[], Any] | None = learner
        self._stops = False

    @cached_property
    def learner(self) -> Any:
        """A copy of the learner, as it would be if the fit ended now. Use it to predict or save."""
        if self._learner is None:
            raise InputError("The fit has moved on. Read epoch.learner inside the callback.")
        return self._learner()

    def stop(self) -> None:
        """End this task's fit here, and keep what it has learned."""
        self._stops = True

    def notify(self, callback: "Callback") -> bool:
        """Call `callback`, and say whether it stopped the fit."""
        callback(self)
        self._learner = None
        return self._stops


Callback = Callable[[Epoch], object]
