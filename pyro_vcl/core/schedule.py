"""How one projection is optimised. The command line's defaults come from here too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from ..errors import InputError, require_count, require_positive, unknown

CHOICES = {
    "variances": ("natural", "separate", "adam"),
    "precision": ("auto", "full", "bfloat16"),
    "objective": ("elbo", "likelihood", "kl"),
    "start": ("restart", "posterior", "capped", "random"),
}
LEARNING_RATES = {"natural": 5e-3, "separate": 1e-2, "adam": 2e-3}
AUTOMATIC_STEPS = {"natural": 1200, "separate": 1200, "adam": 500}
AUTOMATIC_MIN_EPOCHS = 3
ADAM_REFINEMENT_EPOCHS = 100
TOTAL_NATURAL_RATE = 20  # the sum of the natural steps' rates over a fit
MAX_NATURAL_RATE = 0.1
MAX_NATURAL_GAP = 3  # small natural steps are merged into one in every so many steps


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The objective of a projection, and the steps that maximise it.

    A guide may declare its own defaults for `lr`, `start` and `variances`. A learner fills those
    in where you left them out, and its `schedule` shows the result.

    Args:
        epochs: Passes over the data. `None` takes at least 3, and enough for 1,200 steps, or for
            500 with `variances="adam"`.
        batch_size: Rows in a step. `None` takes them all.
        lr: Adam's learning rate. By default 0.005 beside natural steps, 0.01 with separate rates,
            and otherwise 0.002.
        lr_decay: Whether the rate falls linearly to zero over the second half of the steps.
        objective: The whole ELBO, or only its `"likelihood"` or `"kl"` term.
        kl_weight: Multiplies the KL. Anything but 1 is not the exact VCL objective.
        start: Where the guide starts: at the last `"posterior"`; there, with its variances
            `"capped"` at the starting variance; or at `"random"` means of deviation 0.1.
            `"restart"`, the default, caps only the variances that take natural steps, which can
            grow back.
        start_log_variance: The starting variance of weights that have no posterior yet.
        variances: How the guide's variances are updated: by `"natural"` gradient steps; by Adam
            at `"separate"` rates, which are higher for scales and lower for correlations; or by
            `"adam"` at the rate of the means, which seldom converges. Natural steps need an
            `AutoNormal` guide, and any other falls back to separate rates. The default is natural
            steps, but `"adam"` if you choose another `start`, or an `optim` of your own.
        precision: The type of the matrix products of dense layers under an `AutoNormal` guide:
            `"full"` or `"bfloat16"`. With `"auto"`, large layers use bfloat16 for natural steps on
            classes of images that are given as bytes, if the CPU has instructions for it. The
            weights, the KL and predictions always have full precision.
        cuda_graph: Whether a dense network on a CUDA GPU records its step once and replays it,
            with the same result. By default it does, unless the learner has code of your own.
            A replay runs no Python, so your code must do the same work in every step.

    Example:
        >>> vcl.Schedule(epochs=20, batch_size=None).passes(rows=1000)
        20
    """

    epochs: int | None = None
    batch_size: int | None = 256
    lr: float = None  # type: ignore[assignment]  # `__post_init__` fills it in
    lr_decay: bool = True
    objective: Literal["elbo", "likelihood", "kl"] = "elbo"
    kl_weight: float = 1.0
    start: Literal["restart", "posterior", "capped", "random"] = None  # type: ignore[assignment]
    start_log_variance: float = -8.0
    variances: Literal["natural", "separate", "adam"] | None = None
    precision: Literal["auto", "full", "bfloat16"] = "auto"
    cuda_graph: bool | None = None

    # The arguments that took their default, which a guide's may replace.
    left_out: ClassVar[frozenset[str]] = frozenset()

    def __post_init__(self) -> None:
        # Programs that name another start were written for Adam's steps, and are tuned to them.
        variances = self.variances or ("natural" if self.start in (None, "restart") else "adam")
        defaults = {"variances": variances, "start": "restart", "lr": LEARNING_RATES.get(variances)}
        filled = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        vars(self).update(filled, left_out=frozenset(filled))  # the dataclass is frozen
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise unknown(name, getattr(self, name), allowed)
        for name in ("epochs", "batch_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_positive("lr", self.lr)
        require_positive("kl_weight", self.kl_weight)
        if not -40 <= self.start_log_variance <= 10:
            raise InputError("start_log_variance must lie between -40 and 10.")

    @property
    def weights(self) -> tuple[float, float]:
        """What multiplies the expected log-likelihood, and what multiplies the KL."""
        likelihood = 0.0 if self.objective == "kl" else 1.0
        kl = 0.0 if self.objective == "likelihood" else self.kl_weight
        return likelihood, kl

    @property
    def start_scale(self) -> float:
        """The standard deviation that goes with `start_log_variance`."""
        return math.exp(self.start_log_variance / 2)

    def batches(self, rows: int) -> int:
        """The steps in one pass over this many `rows`."""
        return math.ceil(rows / (self.batch_size or rows))

    def passes(self, rows: int) -> int:
        """The epochs of a fit to this many `rows`."""
        automatic = math.ceil(AUTOMATIC_STEPS[str(self.variances)] / self.batches(rows))
        return self.epochs or max(automatic, AUTOMATIC_MIN_EPOCHS)

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate at `step`, counted from 0, of a fit that takes `steps`."""
        return self.lr * min(1.0, 2 * (1 - step / steps)) if self.lr_decay else self.lr

    def natural_rate_at(self, step: int, steps: int) -> float:
        """The share of the way to its target that a precision moves at `step` of `steps`."""
        rate = min(TOTAL_NATURAL_RATE / steps, MAX_NATURAL_RATE)
        gap = min(int(MAX_NATURAL_RATE / rate), MAX_NATURAL_GAP)
        return rate * gap if step % gap == 0 else 0.0


def with_defaults(schedule: Schedule, defaults: Mapping[str, Any]) -> Schedule:
    """`schedule`, with a guide's `defaults` for the arguments that were left out of it."""
    changes: dict[str, Any] = {name: defaults.get(name) for name in schedule.left_out}
    return replace(schedule, **changes)


def default_refinement(schedule: Schedule) -> Schedule:
    """The task's objective at half its rate, from the posterior rather than from new means."""
    if schedule.variances != "adam":
        return replace(schedule, epochs=None, lr=schedule.lr / 2, start="posterior")
    start = "posterior" if schedule.start in ("random", "restart") else schedule.start
    return replace(schedule, epochs=ADAM_REFINEMENT_EPOCHS, lr=schedule.lr / 2, start=start)
