"""From least-squares outputs to class probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

BIAS_SPREAD = 0.3
MAX_MIXED_CLASSES = 10
HALF_TRUSTED_ROWS = 30


class Slope(NamedTuple):
    """A Normal prior, cut off at two ends. By default no output may count against its class."""

    mean: float
    spread: float
    least: float | None = 0.0
    most: float | None = None


SLOPES = Slope(1, 1), Slope(0, 5), Slope(0, 1, least=None), Slope(0, 1)
# The full fit's logits have been calibrated already, so a pool may only soften them.
POOL_SLOPES = Slope(1, 1, most=1), Slope(0, 0.15), Slope(1, 0.5), Slope(0, 0.5)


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
        mixing: If above 0, every output of a few classes also counts for every class, by a
            coefficient with this prior deviation. Least squares leaves a class that lies between
            two others with too weak an output.
    """

    shares: Tensor
    spread: float
    floor: float
    has_biases: bool = True
    mixing: float = 0.0

    def probabilities(self, outputs: Tensor, parameters: Sequence[float]) -> Tensor:
        return self._floored(self.logits(outputs, parameters).softmax(1))

    def logits(self, outputs: Tensor, parameters: Sequence[float]) -> Tensor:
        terms, covariates = self._terms(outputs), self._covariates(outputs)
        return self._logits(terms, covariates, outputs.new_tensor(parameters))

    def fit(self, outputs: Tensor, y: Tensor, weights: Tensor) -> list[float]:
        """The most probable parameters: the slopes, and then each covariate's for each class."""
        from scipy.optimize import minimize  # slow to import

        classes, terms, covariates = (
            len(self.shares),
            self._terms(outputs),
            self._covariates(outputs),
        )
        spreads = [BIAS_SPREAD, *[self.mixing] * classes][: covariates.shape[1]]
        priors = [*self._slopes, *(Slope(0, s, least=None) for s in np.repeat(spreads, classes))]
        centre = np.array([prior.mean for prior in priors], float)
        precision = np.array([prior.spread for prior in priors], float) ** -2
        targets = F.one_hot(y, classes)

        def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            probs = self._logits(terms, covariates, torch.from_numpy(parameters)).softmax(1)
            true = probs.gather(1, y[:, None])[:, 0]
            floored = self._floored(true)
            errors = (probs - targets) * (weights * (1 - self.floor) * true / floored)[:, None]
            gradient = torch.cat(
                [terms.flatten(1) @ errors.flatten(), (covariates.T @ errors).flatten()]
            ).numpy()
            prior_gradient = precision * (parameters - centre)
            penalty = prior_gradient @ (parameters - centre) / 2
            return penalty - float(weights @ floored.log()), gradient + prior_gradient

        bounds = [(prior.least, prior.most) for prior in priors]
        return minimize(loss, centre, jac=True, bounds=bounds, method="L-BFGS-B").x.tolist()

    @property
    def _slopes(self) -> Sequence[Slope]:
        return SLOPES[:3] if self.has_biases else SLOPES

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

    def _covariates(self, outputs: Tensor) -> Tensor:
        """What each class has a coefficient of its own for."""
        ones = outputs.new_ones(len(outputs), int(self.has_biases))
        is_mixed = self.mixing and 2 < len(self.shares) <= MAX_MIXED_CLASSES
        return torch.cat([ones, outputs - self.shares], 1) if is_mixed else ones

    def _logits(self, terms: Tensor, covariates: Tensor, parameters: Tensor) -> Tensor:
        slopes, others = parameters.tensor_split([len(terms)])
        logits = self._log_shares + torch.tensordot(slopes, terms, 1)
        return logits + covariates @ others.reshape(-1, len(self.shares))


@dataclass(frozen=True, kw_only=True)
class Pool(Link):
    """logitₖ = log πₖ + tₖ a hₖ + (1 − tₖ) (b hₖ + c gₖ) + d gₖ + biasₖ.

    It takes the full fit's logits and a second fit's outputs, side by side. The first give h, and
    the second give g by linear discriminant analysis. That sets each class against the rest, since
    a rare one may straddle the others. The trust tₖ grows with a class's rows.

    Attributes:
        counts: Each class's rows.
        variances, residuals: Of each class's one-hot target, and of the second fit's errors on it.
    """

    counts: Tensor
    variances: Tensor
    residuals: Tensor

    def log_odds(self, outputs: Tensor) -> Tensor:
        """Of each class against the rest.

        By Bayes's rule, with a Normal for the target both before and after the inputs are known.
        """
        before = (self.shares - 0.5) / self.variances.clamp_min(1e-9)
        return self.shares.logit(1e-9) + (outputs - 0.5) / self.residuals.clamp_min(1e-9) - before

    @property
    def _slopes(self) -> Sequence[Slope]:
        return POOL_SLOPES

    def _terms(self, outputs: Tensor) -> Tensor:
        logits, second = outputs.chunk(2, 1)
        trust = 1 - 1 / (1 + (self.counts / HALF_TRUSTED_ROWS) ** 2)
        both = torch.stack([logits, F.logsigmoid(self.log_odds(second))]) - self._log_shares
        # Each fit's logits are fixed only up to a constant. The trusted classes give them one zero.
        anchors = (trust * self.shares).log().log_softmax(0)
        h, g = both - (both + anchors).logsumexp(2, keepdim=True)
        # Its odds are extreme for an odd row, so beside a trusted fit they stop at the floor.
        floored = g.maximum(np.log(self.floor) - self._log_shares)
        return torch.stack([trust * h, (1 - trust) * h, (1 - trust) * g, g.lerp(floored, trust)])
