"""What a fit did: its ELBO epoch by epoch, and whether it converged."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

MAX_RECORDS = 50
CURVES_KEPT = 100  # of the newest fits, so that a stream's learner hardly grows

Progress = Callable[[str, int, int, float], None]
"""Called with the phase (`start`, `fit` or `refine`), steps done, steps in all, and loss a row."""


@dataclass(frozen=True)
class History:
    """One fit's learning curve, in nats for the whole task, whatever weights the objective had.

    There is a record after each epoch, or at most 50 even ones in a longer fit. An update that
    takes no steps has none. Once a learner has made 100 more fits, it keeps only the last record,
    with the whole KL under `"other"`.

    Args:
        epochs: The epoch of each record, from 1.
        log_likelihood: The expected log-likelihood, averaged over the steps since the last record.
        kl_by_layer: The KL to the prior at each record, by site. Sites that the guide or the
            prior ties together, and point estimates, are summed under `"other"`.
        converged: False if the fit ended far from the optimum. `None` if that is not known.
        learned: False if the model predicts the task's own rows little better than their mean.
        variances: How the fit really updated the variances, by one of the names in `Schedule`.
        precision: `"bfloat16"` if the fit's large matrix products had that type, or else `"full"`.
    """

    epochs: tuple[int, ...] = ()
    log_likelihood: tuple[float, ...] = ()
    kl_by_layer: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    converged: bool | None = None
    learned: bool | None = None
    variances: str | None = None
    precision: str = "full"

    @property
    def kl(self) -> tuple[float, ...]:
        """The whole KL to the prior at each record."""
        layers = self.kl_by_layer.values()
        return tuple(sum(kl[record] for kl in layers) for record in range(len(self.epochs)))

    @property
    def elbo(self) -> tuple[float, ...]:
        """The expected log-likelihood less the KL, at each record."""
        return tuple(fit - kl for fit, kl in zip(self.log_likelihood, self.kl, strict=True))


def extended(history: History, epoch: int, fit: float, kl: Mapping[str, float]) -> History:
    by_layer = {site: (*history.kl_by_layer.get(site, ()), nats) for site, nats in kl.items()}
    return History((*history.epochs, epoch), (*history.log_likelihood, fit), by_layer)


def with_newest(fits: tuple[History, ...], newest: History) -> tuple[History, ...]:
    if len(fits) < CURVES_KEPT:
        return *fits, newest
    old = len(fits) - CURVES_KEPT
    return fits[:old] + (last_record(fits[old]), *fits[old + 1 :], newest)  # noqa: RUF005 (faster)


def last_record(fit: History) -> History:
    epochs, likelihood, kl = fit.epochs[-1:], fit.log_likelihood[-1:], fit.kl[-1:]
    by_layer = {"other": kl} if kl else {}
    return replace(fit, epochs=epochs, log_likelihood=likelihood, kl_by_layer=by_layer)


def recorded_epochs(passes: int) -> set[int]:
    records = min(passes, MAX_RECORDS)
    return {math.ceil(number * passes / records) for number in range(1, records + 1)}


def to_json(history: History) -> dict[str, Any]:
    curves = ("epochs", "elbo", "log_likelihood", "kl")
    return {key: list(getattr(history, key)) for key in curves} | {
        "kl_by_layer": {site: list(kl) for site, kl in history.kl_by_layer.items()},
        "converged": history.converged,
        "learned": history.learned,
        "variances": history.variances,
        "precision": history.precision,
    }
