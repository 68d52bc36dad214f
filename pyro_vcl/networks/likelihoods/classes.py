"""Likelihoods for one class a row, or one at each of its positions."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.distributions import constraints
from torch import Tensor

from ...errors import InputError, require_count, require_positive
from ...predictions import PADDING, ClassPrediction
from .base import Likelihood, logistic_bound, random_signs
from .gaussian import Gaussian


class _Softmax(dist.TorchDistribution):
    """`dist.Categorical`, scored by one fused kernel."""

    arg_constraints: dict[str, object] = {}  # noqa: RUF012

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self._scored: tuple[Tensor, Tensor] | None = None
        super().__init__(logits.shape[:-1], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.logits.shape[-1] - 1)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return dist.Categorical(logits=self.logits).sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        # A step scores its targets twice: for the fit's history, and for its loss.
        if self._scored is None or self._scored[0] is not value:
            self._scored = value, self._log_prob(value)
        return self._scored[1]

    def _log_prob(self, y: Tensor) -> Tensor:
        if (self.logits.ndim, y.ndim) == (2, 1):
            return -F.cross_entropy(self.logits, y, reduction="none")
        y = aligned(y, self.batch_shape)
        losses = F.cross_entropy(self.logits.flatten(0, -2), y.flatten(), reduction="none")
        return -losses.view_as(y)  # 0 where the label is `PADDING`, which torch ignores


def aligned(y: Tensor, shape: torch.Size) -> Tensor:
    """Labels for outputs of this `shape`. A loader's batch may end before the longest row does."""
    if y.shape == shape:
        return y
    if y.numel() == len(y) == shape.numel():
        return y.view(shape)
    if y.ndim == len(shape):
        kept = y[tuple(map(slice, shape))]
        if kept.shape == shape and (kept != PADDING).sum() == (y != PADDING).sum():
            return kept
    raise InputError(
        f"y has labels of shape {tuple(y.shape[1:])} for each row, but the network gives classes "
        f"of shape {tuple(shape[1:])}. As in the first task, give one label a row or one for "
        f"each position, with {PADDING} for padding."
    )


def without_padding(root: Tensor, y: Tensor) -> Tensor:
    """A root of the curvature in a head's outputs, with none at the padded positions of `y`."""
    return root if root.ndim == 2 else root * (aligned(y, root.shape[:-1]) != PADDING)[..., None]


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Softmax classification. Targets are class numbers, from 0.

    A row has one, or one for each of its positions with −100 for padding.
    """

    has_classes = True
    takes_positions = True
    observed_curvature = True

    def __call__(self, outputs: Tensor, log_noise: Tensor | None = None) -> dist.Distribution:
        return _Softmax(outputs)

    def average(self, draws: Iterable[dist.Distribution]) -> ClassPrediction:
        return ClassPrediction.average(draw.logits.softmax(-1) for draw in draws)

    def fisher_root(self, outputs: Tensor, log_noise: Tensor | None, temperature: float) -> Tensor:
        probs = (outputs / temperature).softmax(-1)
        if probs.shape[-1] == 2:  # the Fisher matrix has rank one, so no draw is needed
            root = probs.prod(-1).sqrt()
            return torch.stack([root, -root], -1)
        drawn = torch.multinomial(probs.flatten(0, -2), 1).view(probs.shape[:-1])
        return probs - F.one_hot(drawn, probs.shape[-1])

    def curvature_root(self, outputs: Tensor, log_noise: Tensor | None, y: Tensor) -> Tensor:
        """The bound on each margin from a row's own class, averaged over the other classes.

        That class is `y`. One whose logit in `outputs` is −∞ does not count, nor does `log_noise`.
        """
        own = aligned(y, outputs.shape[:-1]).clamp_min(0)[..., None]
        others = outputs.isfinite().sum(-1, keepdim=True) - 1
        margins = outputs.gather(-1, own).nan_to_num() - outputs  # padding's stand-in may be −∞
        probs = outputs.softmax(-1)  # among many classes, the likely rivals' shares are too small
        curvature = (logistic_bound(margins) / others.clamp_min(1)).maximum(probs * (1 - probs))
        root = (curvature.sqrt() * random_signs(outputs)).scatter(-1, own, 0.0)
        return without_padding(root.scatter(-1, own, -root.sum(-1, keepdim=True)), y)


class NoisyOneHot(_Softmax):
    """Scores a class as a regression on its one-hot vector, and draws one from `logits`."""

    def __init__(self, outputs: Tensor, noise: float, logits: Tensor) -> None:
        super().__init__(logits)
        self.normal = dist.Normal(outputs, outputs.new_full((), noise), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        one_hot = F.one_hot(value, self.logits.shape[-1]).to(self.logits)
        return self.normal.log_prob(one_hot).sum(-1)


@dataclass(frozen=True)
class OneHot(Categorical):
    """Classification as regression on one-hot targets, which `guide="exact"` solves exactly.

    Args:
        noise: The standard deviation of the targets around the outputs.
        sharpness: Probabilities are the softmax of the outputs times this.
    """

    noise: float = 0.1
    sharpness: float = 12.0
    takes_positions = False
    observed_curvature = False

    def __post_init__(self) -> None:
        require_positive("noise", self.noise)
        require_positive("sharpness", self.sharpness)

    def __call__(self, outputs: Tensor, log_noise: Tensor | None = None) -> dist.Distribution:
        return NoisyOneHot(outputs, self.noise, outputs * self.sharpness)

    def fisher_root(self, outputs: Tensor, log_noise: Tensor | None, temperature: float) -> Tensor:
        return Gaussian(self.noise).fisher_root(outputs, None, temperature)

    curvature_root = Likelihood.curvature_root


@dataclass(frozen=True)
class CalibratedOneHot(OneHot):
    """`OneHot`, whose probabilities the exact guide calibrates on leave-one-out errors.

    Args:
        noise: The standard deviation of the targets around the outputs.
        sharpness: As for `OneHot`, in a head that the exact guide has not calibrated.
        classes_per_task: For tasks that share a head and have this many classes each. Every task
            then gets outputs of its own, and a class's probability is its sum over the tasks.
            This helps where a class looks different in each task. In the learner's `memory` and
            in `as_pyro`, the classes are numbered through all the tasks.
    """

    classes_per_task: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classes_per_task is not None:
            require_count("classes_per_task", self.classes_per_task, least=2)

    def numbered_after(self, outputs: int, y: Tensor, classes: int) -> tuple[Tensor, int]:
        """Number a new task's labels after its head's outputs, and count the outputs it then needs.

        Args:
            outputs: How many outputs the head has so far.
            y: The task's labels, from 0.
            classes: How many classes the task has.
        """
        assert self.classes_per_task
        if classes > self.classes_per_task:
            raise InputError(
                f"This task has {classes} classes, but classes_per_task is "
                f"{self.classes_per_task}. Start a new learner with a larger one."
            )
        return y + outputs, outputs + self.classes_per_task

    def _summed_over_tasks(self, probs: Tensor) -> Tensor:
        if self.classes_per_task is None:
            return probs
        return probs.unflatten(1, (-1, self.classes_per_task)).sum(1)

    def average(self, draws: Iterable[dist.Distribution]) -> ClassPrediction:
        probs = (draw.logits.softmax(1) for draw in draws)
        return ClassPrediction.average(map(self._summed_over_tasks, probs))
