"""From least-squares outputs to class probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# The prior's means and deviations: for the slopes a, b, c and d, and for each class's bias.
SLOPE_MEANS, SLOPE_SPREADS, BIAS_SPREAD = (1.0, 0.0, 0.0, 0.0), (1.0, 5.0, 1.0, 1.0), 0.3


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
        has_biases: If not, d zₖ takes the place of biasₖ, where z is f − π standardised within its
            row. That suits many classes that arrive apart: biases would favour the newest ones,
            and z holds while the outputs shrink.
    """

    shares: Tensor
    spread: float
    floor: float
    has_biases: bool = True

    def probabilities(self, outputs: Tensor, parameters: Sequence[float]) -> Tensor:
        logits = self._logits(self._terms(outputs), outputs.new_tensor(parameters))
        return self._floored(logits.softmax(1))

    def fit(self, outputs: Tensor, y: Tensor, weights: Tensor) -> list[float]:
        """The most probable parameters: a, b and c, and then d or each class's bias."""
        from scipy.optimize import minimize  # slow to import

        classes, terms = len(self.shares), self._terms(outputs)
        slopes, biases = len(terms), classes if self.has_biases else 0
        centre = np.array([*SLOPE_MEANS[:slopes], *[0.0] * biases])
        precision = np.array([*SLOPE_SPREADS[:slopes], *[BIAS_SPREAD] * biases]) ** -2
        targets = F.one_hot(y, classes)

        def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            probs = self._logits(terms, torch.from_numpy(parameters)).softmax(1)
            true = probs.gather(1, y[:, None])[:, 0]
            floored = self._floored(true)
            errors = (probs - targets) * (weights * (1 - self.floor) * true / floored)[:, None]
            gradient = torch.cat(
                [terms.flatten(1) @ errors.flatten(), errors.sum(0)[:biases]]
            ).numpy()
            prior_gradient = precision * (parameters - centre)
            penalty = prior_gradient @ (parameters - centre) / 2
            return penalty - float(weights @ floored.log()), gradient + prior_gradient

        bounds = [(0, None), (0, None), (None, None), (0, None)][:slopes] + [(None, None)] * biases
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
        centred = outputs - self.shares
        terms = [positive.log() - shares, centred, shares]
        if not self.has_biases:
            variance = centred.square().mean(1, keepdim=True)
            terms.append(centred / (variance + softness**2).sqrt())
        return torch.stack(terms)

    def _logits(self, terms: Tensor, parameters: Tensor) -> Tensor:
        slopes, biases = parameters.tensor_split([len(terms)])
        logits = self._log_shares + torch.tensordot(slopes, terms, 1)
        return logits + biases if self.has_biases else logits
