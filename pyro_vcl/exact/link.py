"""From least-squares outputs to class probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# The prior's means and deviations: for the three slopes, and then for each class's bias.
SLOPE_MEANS, SLOPE_SPREADS, BIAS_SPREAD = (1.0, 0.0, 0.0), (1.0, 5.0, 1.0), 0.3


def moderated(outputs: Tensor, leverage: Tensor, shares: Tensor) -> Tensor:
    """Uncertain outputs shrink towards the classes' shares of the rows."""
    return shares + (outputs - shares) / (1 + leverage[:, None]).sqrt()


@dataclass(frozen=True)
class Link:
    """logitₖ = log πₖ + a log(f⁺ₖ / πₖ) + b (fₖ − πₖ) + c log πₖ + biasₖ.

    A least-squares output f estimates its class's probability, but can be negative; f⁺ is a
    smooth positive part. So a = 1 takes f as it is, which suits noisy labels, b is the usual
    logit scale, which suits separable ones, and with both at zero the answer is the shares π.

    Attributes:
        shares: Each class's share of the rows, π.
        spread: The outputs' deviation within a class, which sets how smooth f⁺ is.
        floor: The chance of a class at random. With it no class is impossible, and one freak row
            cannot flatten every probability.
    """

    shares: Tensor
    spread: float
    floor: float

    def probabilities(self, outputs: Tensor, parameters: Sequence[float]) -> Tensor:
        logits = self._logits(self._terms(outputs), outputs.new_tensor(parameters))
        return self._floored(logits.softmax(1))

    def fit(
        self, outputs: Tensor, y: Tensor, weights: Tensor, with_biases: bool = True
    ) -> list[float]:
        """The most probable parameters: a, b and c, and then each class's bias."""
        from scipy.optimize import minimize  # slow to import

        classes, terms = len(self.shares), self._terms(outputs)
        centre = np.array([*SLOPE_MEANS, *[0.0] * classes])
        precision = np.array([*SLOPE_SPREADS, *[BIAS_SPREAD] * classes]) ** -2
        targets = F.one_hot(y, classes)

        def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            probs = self._logits(terms, torch.from_numpy(parameters)).softmax(1)
            true = probs.gather(1, y[:, None])[:, 0]
            floored = self._floored(true)
            errors = (probs - targets) * (weights * (1 - self.floor) * true / floored)[:, None]
            gradient = torch.cat([terms.flatten(1) @ errors.flatten(), errors.sum(0)]).numpy()
            prior_gradient = precision * (parameters - centre)
            penalty = prior_gradient @ (parameters - centre) / 2
            return penalty - float(weights @ floored.log()), gradient + prior_gradient

        bias_bounds = (None, None) if with_biases else (0, 0)
        bounds = [(0, None), (0, None), (None, None), *[bias_bounds] * classes]
        return minimize(loss, centre, jac=True, bounds=bounds, method="L-BFGS-B").x.tolist()

    @property
    def _log_shares(self) -> Tensor:
        return self.shares.clamp_min(1e-9).log()

    def _floored(self, probs: Tensor) -> Tensor:
        return (1 - self.floor) * probs + self.floor / len(self.shares)

    def _terms(self, outputs: Tensor) -> Tensor:
        softness = max(self.spread / 2, 1e-3)
        positive = F.softplus((outputs / softness).clamp_min(-30)) * softness
        shares = self._log_shares.expand_as(outputs)
        return torch.stack([positive.log() - shares, outputs - self.shares, shares])

    def _logits(self, terms: Tensor, parameters: Tensor) -> Tensor:
        return self._log_shares + torch.tensordot(parameters[:3], terms, 1) + parameters[3:]
