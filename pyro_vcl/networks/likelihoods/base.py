"""The protocol of a likelihood, with defaults that follow from its distribution alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine import block
from torch import Tensor

from ...core.priors import base_support
from ...devices import seeded
from ...errors import InputError, require_count
from ...predictions import PADDING, ClassPrediction, LabelsPrediction, Prediction, RealPrediction

Function = Callable[[Tensor], dist.Distribution]


class Likelihood(ABC):
    """How a head's outputs explain the targets. A subclass needs only `__call__`.

    `VCL` also takes a plain function from outputs to a distribution. Wrap one in
    `Likelihood.of` if it needs more than one output for each target.

    Example:
        >>> class Robust(vcl.Likelihood):
        ...     def __call__(self, outputs, log_noise=None):
        ...         return dist.StudentT(3.0, outputs, 0.1).to_event(1)
        >>> x = torch.randn(50, 2)
        >>> learner = vcl.VCL(vcl.mlp(2), likelihood=Robust()).observe(x, x[:, 0])
        >>> learner.predict(x).mean.shape
        torch.Size([50, 1])
    """

    outputs_per_target = 1
    """How many outputs a head needs for each column of targets."""
    has_classes = False
    """Whether targets are class numbers, so that a head gains outputs as classes arrive."""
    takes_positions = False
    """Whether a row may have a class for each position, and so outputs of more dimensions."""
    learns_noise = False
    """Whether each head has a latent `log_noise`, which `__call__` then receives."""
    observed_curvature = False
    """Whether natural steps take curvature from the observed targets, not from `fisher_root`."""

    @staticmethod
    def of(function: Function, outputs_per_target: int = 1) -> "Likelihood":
        """A likelihood from a function.

        Args:
            function: From outputs, with a row for each example, to a Pyro distribution.
            outputs_per_target: How many outputs it reads for each column of targets.
        """
        require_count("outputs_per_target", outputs_per_target)
        return _FromFunction(function, outputs_per_target)

    @abstractmethod
    def __call__(self, outputs: Tensor, log_noise: Tensor | None = None) -> dist.Distribution:
        """The distribution of the targets, with one batch entry for each row of `outputs`."""

    def targets(self, y: Tensor) -> tuple[Tensor, int]:
        """Check and convert the targets `y`, and say how many outputs a head needs for them."""
        if self.has_classes:
            return class_numbers(y, self.takes_positions)
        y = y.to(torch.get_default_dtype()).reshape(len(y), -1)
        width = y.shape[1] * self.outputs_per_target
        noise = y.new_zeros(1, width) if self.learns_noise else None
        try:
            distribution = self(y.new_full((2, width), 0.5), noise)
        except (IndexError, RuntimeError, ValueError) as error:
            raise InputError(_wrong_width(width, f"it fails: {error}")) from error
        if distribution.batch_shape != (2,) or distribution.event_shape.numel() != y.shape[1]:
            found = f"2 rows give the shape {tuple(distribution.shape())}, not (2, {y.shape[1]})"
            raise InputError(_wrong_width(width, found))
        y = y.view(len(y), *distribution.event_shape)
        support = base_support(distribution)
        is_fixed = not any(isinstance(bound, Tensor) for bound in vars(support).values())
        if is_fixed and not (is_valid := distribution.support.check(y)).all():
            raise InputError(
                f"Row {int((~is_valid).nonzero()[0, 0])} of y lies outside the likelihood's "
                f"support, {support}. Correct it, or choose another likelihood."
            )
        return y, width

    def average(self, draws: Iterable[dist.Distribution]) -> Prediction:
        """Combine the distributions of many weight `draws`, holding only one at a time."""
        if self.has_classes:
            return ClassPrediction.average(draw.probs for draw in draws)
        return RealPrediction.average(map(_moments, draws))

    def fisher_root(self, outputs: Tensor, log_noise: Tensor | None, temperature: float) -> Tensor:
        """For each row of `outputs` a vector g, with E[g gᵀ] their Fisher information.

        By default g is the score of a drawn target, given `log_noise`. The Kronecker guide's
        `temperature` applies to logits, so the default ignores it.
        """
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            distribution = self(outputs, log_noise)
            # A Normal's `sample` checks its scale, and so waits for a GPU.
            draw = distribution.rsample if distribution.has_rsample else distribution.sample
            log_density = distribution.log_prob(draw().detach()).sum()
            return torch.autograd.grad(log_density, outputs)[0]

    def curvature_root(self, outputs: Tensor, log_noise: Tensor | None, y: Tensor) -> Tensor:
        """Likewise, for a quadratic that stands in for the loss of targets `y` around `outputs`.

        By default that is the Fisher information, given `log_noise`.
        """
        return self.fisher_root(outputs, log_noise, 1.0)


def logistic_bound(margins: Tensor) -> Tensor:
    """The curvature of a quadratic above the logistic loss (Jaakkola and Jordan, 2000).

    A confident row has almost no Fisher information, though its loss rises a few logits away.
    """
    margins = margins.abs().clamp_min(1e-3)
    return (margins / 2).tanh() / (2 * margins)


def random_signs(like: Tensor) -> Tensor:
    return torch.randint_like(like, 2) * 2 - 1


def class_numbers(y: Tensor, takes_positions: bool = False) -> tuple[Tensor, int]:
    y = y if y.is_floating_point() else y.long()
    is_padded = takes_positions and y.ndim > 1
    y = y.flatten() if y.numel() == len(y) else y  # labels in a column
    is_negative = (y < 0) & (y != PADDING) if is_padded else y < 0
    if is_negative.any() or (y.is_floating_point() and (y != y.round()).any()):
        raise InputError(
            f"Class labels must be whole numbers from 0, or {PADDING} at a padded position. "
            "For real-valued targets, use likelihood=Gaussian()."
        )
    if y.ndim > 1 and not takes_positions:
        raise InputError(
            "This likelihood takes one class a row. For one at each position, use Categorical() "
            "and a guide other than the exact one."
        )
    return y.long(), max(int(y.max()) + 1, 2)


def _wrong_width(width: int, found: str) -> str:
    return (
        f"The likelihood does not fit these targets. With {width} outputs a row, {found}. "
        "If it reads more outputs, use Likelihood.of(function, outputs_per_target=...)."
    )


def _moments(distribution: dist.Distribution) -> tuple[Tensor, Tensor]:
    rows = distribution.batch_shape[0]
    try:
        return distribution.mean.reshape(rows, -1), distribution.variance.reshape(rows, -1)
    except NotImplementedError:
        raise InputError(
            "The likelihood's distribution has no mean and variance to average. Draw from it "
            "with Predictive and as_pyro(), or subclass Likelihood and define average."
        ) from None


@dataclass(frozen=True)
class _FromFunction(Likelihood):
    function: Function
    outputs_per_target: int = 1

    def __call__(self, outputs: Tensor, log_noise: Tensor | None = None) -> dist.Distribution:
        distribution = self.function(outputs)
        if not isinstance(distribution, dist.torch_distribution.TorchDistributionMixin):
            raise InputError(
                f"The likelihood returned a {type(distribution).__name__}. Return a distribution "
                "from pyro.distributions (not torch.distributions)."
            )
        return distribution.to_event(max(len(distribution.batch_shape) - 1, 0))

    @cached_property
    def _example(self) -> Any:
        """What the function returns, at the least width that it is sure to accept."""
        distribution = None
        outputs = torch.full((2, self.outputs_per_target), 0.5)
        with (
            block(hide_types=["sample"]),  # its latent variables are no part of a fit here
            seeded(0, outputs.device),
            suppress(IndexError, RuntimeError, ValueError),  # `targets` explains a failure
        ):
            distribution = self.function(outputs)
        while isinstance(distribution, dist.Independent):
            distribution = distribution.base_dist
        return distribution

    @property
    def has_classes(self) -> bool:  # type: ignore[override]
        return isinstance(self._example, dist.Categorical)

    @property
    def observed_curvature(self) -> bool:  # type: ignore[override]
        return isinstance(self._example, dist.Categorical | dist.Bernoulli)

    def average(self, draws: Iterable[dist.Distribution]) -> Prediction:
        if isinstance(self._example, dist.Bernoulli):
            return LabelsPrediction.average(_moments(draw)[0] for draw in draws)
        return super().average(draws)


def as_likelihood(likelihood: Any) -> Likelihood:
    if isinstance(likelihood, type) or not callable(likelihood):
        raise InputError(
            "likelihood must be an object such as Gaussian(), or a function from outputs to a "
            f"distribution, but is {likelihood!r}."
        )
    return likelihood if hasattr(likelihood, "targets") else Likelihood.of(likelihood)
