"""How a fit is optimised: what the user said, and the one function that decides the rest.

Importing this does not import torch, since the command line's defaults come from here too.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..catalogue import GUIDES, Guide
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
START_EPOCHS = 3
REFINEMENT_EPOCHS, ADAM_REFINEMENT_EPOCHS, SHARED_REFINEMENT_STEPS = 20, 100, 300
TOTAL_NATURAL_RATE = 20  # the sum of the natural steps' rates over a fit
MAX_NATURAL_RATE = 0.1
MAX_NATURAL_GAP = 3  # small natural steps are merged into one in every so many steps


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The objective of a projection, and the steps that maximise it.

    `lr`, `start` and `variances` stay `None` where you leave them out, since their defaults depend
    on the guide. A learner's `schedule` shows what runs.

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
            steps, but an `optim` of your own moves every parameter.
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
    lr: float | None = None
    lr_decay: bool = True
    objective: Literal["elbo", "likelihood", "kl"] = "elbo"
    kl_weight: float = 1.0
    start: Literal["restart", "posterior", "capped", "random"] | None = None
    start_log_variance: float = -8.0
    variances: Literal["natural", "separate", "adam"] | None = None
    precision: Literal["auto", "full", "bfloat16"] = "auto"
    cuda_graph: bool | None = None

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in (*allowed, getattr(Schedule, name)):
                raise unknown(name, getattr(self, name), allowed)
        for name in ("epochs", "batch_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.lr is not None:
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
        steps = AUTOMATIC_STEPS[str(self.variances or resolve_fits(self).schedule.variances)]
        return self.epochs or max(math.ceil(steps / self.batches(rows)), AUTOMATIC_MIN_EPOCHS)

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate at `step`, counted from 0, of a fit that takes `steps`."""
        lr = self.lr or resolve_fits(self).schedule.lr_at(0, 1)
        return lr * min(1.0, 2 * (1 - step / steps)) if self.lr_decay else lr

    def natural_rate_at(self, step: int, steps: int) -> float:
        """The share of the way to its target that a precision moves at `step` of `steps`."""
        rate = min(TOTAL_NATURAL_RATE / steps, MAX_NATURAL_RATE)
        gap = min(int(MAX_NATURAL_RATE / rate), MAX_NATURAL_GAP)
        return rate * gap if step % gap == 0 else 0.0


class Fits(NamedTuple):
    """The arguments of `VCL` of these names, as they run."""

    schedule: Schedule
    refinement: Schedule
    init_epochs: int


def resolve_fits(
    schedule: Schedule | None = None,
    guide: Guide = GUIDES["normal"],
    refinement: Schedule | None = None,
    init_epochs: int | None = None,
    centre_prior: bool = False,
    needs_adam: bool = False,
) -> Fits:
    """Decide all that the user left out. With `needs_adam`, their loss or optim allows no other."""

    def filled(said: Schedule) -> Schedule:
        variances = said.variances or guide.defaults.get("variances", "natural")
        if needs_adam:
            variances = "adam"
        elif variances == "natural" and not guide.is_mean_field:
            variances = "separate" if "variances" in guide.uses and not guide.is_point else "adam"
        lr = said.lr or guide.defaults.get("lr", LEARNING_RATES[variances])
        start = said.start or guide.defaults.get("start", "restart")
        return replace(said, variances=variances, lr=lr, start=start)

    fit = filled(schedule or Schedule())
    by_adam = fit.variances == "adam"
    refinement = refinement or replace(
        fit,
        epochs=ADAM_REFINEMENT_EPOCHS if by_adam else None,
        lr=fit.lr_at(0, 1) / 2,
        start="capped" if by_adam and fit.start == "capped" else "posterior",
    )
    if init_epochs is None:  # Adam needs the maximum-likelihood means, and so does a centred prior
        usual = guide.defaults.get("init_epochs", START_EPOCHS if by_adam else 0)
        init_epochs = START_EPOCHS if centre_prior else usual
    return Fits(fit, filled(refinement), init_epochs)


def without_natural_steps(schedule: Schedule) -> Schedule:
    """For a user's own guide that turns out, once it is built, not to be mean-field."""
    return replace(schedule, variances="separate") if schedule.variances == "natural" else schedule


def refinement_for_rows(refinement: Schedule, rows: int, is_shared: bool) -> Schedule:
    """A resolved `refinement`, for a head that has this many `rows` in the coreset."""
    if refinement.start == "restart":  # that would throw away the variances that are to be refined
        return replace(refinement, start="posterior")
    if refinement.epochs or refinement.variances == "adam":
        return refinement
    # A head of its own needs only a nudge. A shared one has moved away from its older tasks.
    epochs = math.ceil(SHARED_REFINEMENT_STEPS / refinement.batches(rows)) if is_shared else 0
    return replace(refinement, epochs=max(epochs, REFINEMENT_EPOCHS))
