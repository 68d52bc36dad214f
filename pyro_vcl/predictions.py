"""What a learner predicts for new rows. Each kind of prediction can score itself."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor

from . import metrics
from .errors import InputError

Scores = dict[str, Any]
SCORED_INTERVAL = 0.9
PADDING = -100
"""The label of a position that is neither learned nor scored, as in torch."""


class Averaged:
    """A prediction that is averaged over draws of the weights."""

    outputs: Tensor | None = None
    """Each drawn network's outputs, by draw, row and output, if `predict` was asked for them."""


def _entropy_terms(probs: Tensor) -> Tensor:
    """torch.special.entr, which Apple's GPUs lack before torch 2.7."""
    return 0 - probs * probs.clamp_min(torch.finfo(probs.dtype).tiny).log()


@dataclass(frozen=True)
class ClassPrediction(Averaged):
    """Class probabilities, averaged over draws of the weights.

    Args:
        probs: The probability of each class, with a row for each input. With a label for each
            position, it has the shape (rows, positions..., classes).
        mutual_information: The part of each row's entropy that comes from uncertainty about the
            weights, in nats.
    """

    probs: Tensor
    mutual_information: Tensor

    @classmethod
    def average(cls, draws: Iterable[Tensor]) -> Self:
        """Average `draws`, each of which holds one drawn network's probabilities."""
        return cls.pooled(probs[None] for probs in draws)

    @classmethod
    def pooled(cls, groups: Iterable[Tensor]) -> Self:
        """The same for `groups` of draws, each with its draws along the first axis."""
        count, total, entropy = 0, torch.zeros((), device="cpu"), torch.zeros((), device="cpu")
        for probs in groups:
            count += len(probs)
            total = sum(probs, total)  # the rounding of `sum(0)` depends on a row's place
            entropy = entropy + _entropy_terms(probs).sum(0)
        probs = total / count
        information = (_entropy_terms(probs) - entropy / count).sum(-1)
        return cls(probs, information.clamp_min(0))

    @property
    def labels(self) -> Tensor:
        """The most probable class of each row."""
        return self.probs.argmax(-1)

    @property
    def entropy(self) -> Tensor:
        """The entropy of each row, in nats."""
        return _entropy_terms(self.probs).sum(-1)

    def score(self, y: Tensor) -> Scores:
        """The accuracy, negative log-likelihood and calibration error against the labels `y`.

        A label beyond the known classes counts as wrong, and is left out of the NLL. One of −100
        is padding, and does not count.
        """
        probs, y = self.probs.cpu().flatten(0, -2), y.cpu().long().flatten()
        _require_one_each(y, len(probs))
        if not (is_real := y != PADDING).all():
            probs, y = probs[is_real], y[is_real]
        if not len(y):
            raise InputError(f"Every label is {PADDING}, for padding, so there is none to score.")
        is_known, bins = y < probs.shape[1], metrics.reliability(probs, y)
        any_known = bool(is_known.any())
        return {
            "accuracy": metrics.accuracy(probs, y),
            "unknown_rows": int((~is_known).sum()),
            "nll": metrics.nll(probs[is_known], y[is_known]) if any_known else None,
            "calibration_error": metrics.calibration_error(bins) if any_known else None,
            "reliability": bins,
        }


@dataclass(frozen=True)
class OpenPrediction(ClassPrediction):
    """Also has each row's `novelty`, from 0 to 1: how unlike every known class it is."""

    novelty: Tensor


@dataclass(frozen=True)
class LabelsPrediction(Averaged):
    """Independent yes-or-no labels. Each tensor has a column for each label.

    Args:
        probs: The probability of a yes.
        mutual_information: The part of the entropy that comes from the weights, in nats.
    """

    probs: Tensor
    mutual_information: Tensor

    @classmethod
    def average(cls, draws: Iterable[Tensor]) -> Self:
        """Average `draws`, each of which holds one drawn network's probabilities of a yes."""
        both = ClassPrediction.average(map(_no_and_yes, draws))
        return cls(both.probs[..., 1], both.mutual_information)

    @property
    def labels(self) -> Tensor:
        """1 where a yes is more probable than a no, and otherwise 0."""
        return (self.probs > 0.5).long()

    @property
    def entropy(self) -> Tensor:
        """The entropy of each label, in nats."""
        return _entropy_terms(_no_and_yes(self.probs)).sum(-1)

    def score(self, y: Tensor) -> Scores:
        """Score each 0 or 1 in `y` as one decision between two classes."""
        decisions = _no_and_yes(self.probs.flatten()), self.mutual_information.flatten()
        return ClassPrediction(*decisions).score(y.flatten())


def _no_and_yes(probs: Tensor) -> Tensor:
    return torch.stack([1 - probs, probs], -1)


@dataclass(frozen=True)
class RealPrediction(Averaged):
    """Moments of the predictive distribution, with one column for each target.

    Args:
        mean: The predictive mean.
        stddev: The standard deviation of a new observation, from the weights and the noise.
        epistemic_stddev: The standard deviation that comes from the weights alone.
    """

    mean: Tensor
    stddev: Tensor
    epistemic_stddev: Tensor
    least = -math.inf  # no observation can be lower

    @classmethod
    def average(cls, draws: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """Combine `draws`, each of which holds one drawn network's mean and noise variance."""
        count = 0
        mean = spread = noise = torch.zeros((), device="cpu")
        for centre, variance in draws:  # Welford's update: a sum of squares would cancel
            count += 1
            step = centre - mean
            mean = mean + step / count
            spread = spread + step * (centre - mean)
            noise = noise + variance
        return cls(mean, ((spread + noise) / count).sqrt(), (spread / count).sqrt())

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds a new observation with probability `level`."""
        if not 0 < level < 1:
            raise InputError(f"An interval's level must lie between 0 and 1, but is {level}.")
        return self._quantile((1 - level) / 2), self._quantile((1 + level) / 2)

    def _quantile(self, share: float) -> Tensor:
        """The quantile of a Normal with these moments."""
        return self.mean + NormalDist().inv_cdf(share) * self.stddev

    def score(self, y: Tensor) -> Scores:
        """The root mean squared error against `y`, and the share of `y` in the 90% interval."""
        _require_one_each(y, self.mean.numel())
        y = y.to(self.mean).reshape(self.mean.shape)
        low, high = self.interval(SCORED_INTERVAL)
        return {
            "rmse": float((self.mean - y).square().mean().sqrt()),
            "coverage": int(((low <= y) & (y <= high)).sum()) / y.numel(),
        }


@dataclass(frozen=True)
class CountPrediction(RealPrediction):
    """Moments of a count. Its intervals are whole numbers, and never negative."""

    least = 0.0

    def _quantile(self, share: float) -> Tensor:
        """The quantile of a negative binomial (a Gamma-Poisson mixture) with these moments."""
        from scipy.stats import nbinom  # slow to import

        mean, spread = (t.cpu().double().numpy() for t in (self.mean, self.epistemic_stddev))
        excess = (spread**2 / mean).clip(1e-9)  # over a Poisson's variance, which is its mean
        quantile = nbinom.ppf(share, mean / excess, 1 / (1 + excess))
        return torch.from_numpy(quantile).to(self.mean)


@dataclass(frozen=True)
class OpenQuantity(RealPrediction):
    """A distribution that may be skewed. `quantiles` maps probabilities to its quantiles.

    Also has each row's `novelty`, from 0 to 1: how unlike the rows learned it is.
    """

    quantiles: Callable[[Tensor], Tensor]
    novelty: Tensor
    least: float = -math.inf

    def _quantile(self, share: float) -> Tensor:
        return self.quantiles(self.mean.new_tensor([share]))


def _require_one_each(y: Tensor, predictions: int) -> None:
    if y.numel() != predictions:
        raise InputError(
            f"There are {y.numel():,} targets to score, for {predictions:,} predictions."
        )


Prediction = ClassPrediction | LabelsPrediction | RealPrediction
