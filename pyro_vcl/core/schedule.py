"""How one projection is optimised."""

import math
from dataclasses import dataclass
from typing import Literal

from ..errors import InputError, require_count, require_positive, unknown

AUTOMATIC_STEPS = 500
AUTOMATIC_MIN_EPOCHS = 3


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The objective of a projection, and the Adam steps that maximise it.

    Args:
        epochs: Passes over the data. `None` takes enough for 500 steps, and at least 3.
        batch_size: Rows in a step. `None` takes them all.
        lr: Adam's learning rate.
        lr_decay: Whether the rate falls linearly to zero over the second half of the steps.
        objective: The whole ELBO, or only its `"likelihood"` or `"kl"` term.
        kl_weight: Multiplies the KL. Anything but 1 is not the exact VCL objective.
        start: Where the guide starts: at the last `"posterior"`; there, with its variances
            `"capped"` at the starting variance; or at `"random"` means of deviation 0.1.
        start_log_variance: The starting variance of weights that have no posterior yet.

    Example:
        >>> vcl.Schedule(epochs=20, batch_size=None).passes(rows=1000)
        20
    """

    epochs: int | None = None
    batch_size: int | None = 256
    lr: float = 2e-3
    lr_decay: bool = True
    objective: Literal["elbo", "likelihood", "kl"] = "elbo"
    kl_weight: float = 1.0
    start: Literal["posterior", "capped", "random"] = "posterior"
    start_log_variance: float = -8.0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_positive("lr", self.lr)
        require_positive("kl_weight", self.kl_weight)
        if self.objective not in (objectives := ("elbo", "likelihood", "kl")):
            raise unknown("objective", self.objective, objectives)
        if self.start not in (starts := ("posterior", "capped", "random")):
            raise unknown("start", self.start, starts)
        if not -40 <= self.start_log_variance <= 10:
            raise InputError("start_log_variance must lie between -40 and 10.")

    @property
    def weights(self) -> tuple[float, float]:
        """What multiplies the expected log-likelihood, and what multiplies the KL."""
        return float(self.objective != "kl"), self.kl_weight * (self.objective != "likelihood")

    @property
    def start_scale(self) -> float:
        return math.exp(self.start_log_variance / 2)

    def batches(self, rows: int) -> int:
        """The steps in one pass over this many `rows`."""
        return math.ceil(rows / (self.batch_size or rows))

    def passes(self, rows: int) -> int:
        """The epochs of a fit to this many `rows`."""
        automatic = math.ceil(AUTOMATIC_STEPS / self.batches(rows))
        return self.epochs or max(automatic, AUTOMATIC_MIN_EPOCHS)

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate at `step`, counted from 0, of a fit that takes `steps`."""
        return self.lr * min(1.0, 2 * (1 - step / steps)) if self.lr_decay else self.lr
