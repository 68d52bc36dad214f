"""Forgetting: one task's heads at several rates, weighted by their scores on unseen batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from ..predictions import ClassPrediction, RealPrediction
from .classes import ClassHead
from .head import NothingLeftError
from .inputs import Input
from .matrix import Matrix, Rearranged
from .quantities import QuantityHead

RATES = (1.0, 0.8, 0.4, 0.1)
SHORT_MEMORY = 0.5  # at lower rates, the next batch tunes the prior in place of the evidence
VOTE_DECAY = 0.5
BENEFIT_OF_DOUBT = 5.0  # rows that vote for forgetting nothing, in each batch
LEAST_WEIGHT = 0.02  # a lighter head is not worth its time in a prediction
MAX_VOTING_ROWS, STACKING_STEPS, RECENT_BATCHES = 4096, 100, 3


@dataclass(frozen=True)
class Blend:
    """One head, or one for each of `RATES`. They share their features.

    Attributes:
        votes: For each head, the rows of recent batches that it explained best.
    """

    heads: Sequence[Any]
    votes: Sequence[float] = (0.0,)

    @property
    def weights(self) -> list[float]:
        """A quantity takes the best head alone: a mixture's mean would lie between two regimes."""
        best = max(range(len(self.votes)), key=self.votes.__getitem__)
        if isinstance(self.heads[0], QuantityHead) or not self.votes[best]:
            return [float(at == best) for at in range(len(self.heads))]
        kept = [vote * (vote > LEAST_WEIGHT * sum(self.votes)) for vote in self.votes]
        return [vote / sum(kept) for vote in kept]

    @property
    def leader(self) -> ClassHead | QuantityHead:
        return self.heads[self.weights.index(max(self.weights))]

    def learn(
        self,
        x: Matrix,
        inputs: Sequence[Input],
        y: Tensor,
        forget: float | Literal["auto"],
        **batch: Any,
    ) -> Self:
        """`batch` holds the other arguments of a head's `learn`."""
        rates = RATES if forget == "auto" else (forget,)
        blend = self._for_rates(rates)
        if forget == "auto" and blend.heads[0].sums.rows:
            blend = blend._judged(x, inputs, y)
        pairs = zip(blend.heads, rates, strict=True)
        heads = [head.discounted(rate) if rate < 1 else head for head, rate in pairs]
        if len(heads) > 1 and not heads[0].sums.rows:  # they start alike, so one fit does for all
            return type(self)([heads[0].learn(x, inputs, y, **batch)])._for_rates(rates)
        return replace(blend, heads=[head.learn(x, inputs, y, **batch) for head in heads])

    def unlearn(
        self, x: Matrix, inputs: Sequence[Input], y: Tensor, weights: Tensor, source: int
    ) -> Self:
        heads: list[Any] = []
        for head in self.heads:
            try:
                heads.append(head.unlearn(x, inputs, y, weights, source))
            except NothingLeftError:
                if not heads:
                    raise
                heads.append(replace(heads[-1], gradients=head.gradients))
        is_recent = source in list(self.heads[0].ledger)[-RECENT_BATCHES:]
        return type(self)(heads, [0.0] * len(heads) if is_recent else self.votes)

    def predict(self, x: Matrix, inputs: Sequence[Input]) -> ClassPrediction | RealPrediction:
        pairs = zip(self.weights, self.heads, strict=True)
        parts = [(weight, head.predict(x, inputs)) for weight, head in pairs if weight]
        if len(parts) == 1:
            return parts[0][1]
        probs = torch.stack([weight * part.probs for weight, part in parts]).sum(0)
        # What the heads are sure is noise. Their disagreement is uncertainty too.
        noise = sum(weight * (part.entropy - part.mutual_information) for weight, part in parts)
        return ClassPrediction(probs, (torch.special.entr(probs).sum(1) - noise).clamp_min(0))

    def _for_rates(self, rates: Sequence[float]) -> Self:
        if len(rates) == len(self.heads):
            return self
        if len(rates) == 1:
            nearest = min(range(len(RATES)), key=lambda at: abs(RATES[at] - rates[0]))
            return type(self)([replace(self.heads[nearest], gradients=None)])
        [head] = self.heads
        heads = [head.changed(gradients={} if rate < SHORT_MEMORY else None) for rate in rates]
        return type(self)(heads, [0.0] * len(heads))

    def _judged(self, x: Matrix, inputs: Sequence[Input], y: Tensor) -> Self:
        """With what a batch says of each head, before any has learned it."""
        rows = torch.arange(len(y), device="cpu")
        if isinstance(self.heads[0], ClassHead):
            rows = rows[y < len(self.heads[0].sums.squares)]
        if not len(rows):
            return self
        rows = rows[:: len(rows) // MAX_VOTING_ROWS + 1]
        x, y = Rearranged(x, rows), y[rows]
        shares = stacked(torch.stack([_log_density(h.predict(x, inputs), y) for h in self.heads]))
        votes = VOTE_DECAY * shares.new_tensor(self.votes) + len(y) * shares
        return type(self)([head.validated(x, inputs, y) for head in self.heads], votes.tolist())


def stacked(log_densities: Tensor) -> Tensor:
    """The weights of the mixture that best explains some rows (Yao et al., 2018), by EM."""
    densities = log_densities.softmax(0)
    weights = torch.ones_like(densities[:, 0])
    for _ in range(STACKING_STEPS):
        weights = weights * (densities / (weights @ densities).clamp_min(1e-300)).sum(1)
        weights[0] += BENEFIT_OF_DOUBT
        weights /= weights.sum()
    return weights


def _log_density(prediction: ClassPrediction | RealPrediction, y: Tensor) -> Tensor:
    if isinstance(prediction, ClassPrediction):
        return prediction.probs.gather(1, y[:, None])[:, 0].log()
    scale = (prediction.stddev[:, 0] / 2**0.5).clamp_min(1e-100)  # Laplace's tails bear outliers
    return -(y - prediction.mean[:, 0]).abs() / scale - scale.log()
