"""Forgetting: one task's heads at several rates, weighted by their scores on unseen batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..predictions import ClassPrediction, OpenPrediction, RealPrediction
from .classes import ClassHead
from .head import NothingLeftError
from .inputs import Input
from .matrix import Matrix, Rearranged
from .quantities import QuantityHead

# The evidence tunes the prior of the first rate's head, and each next batch tunes the others'.
RATES = (1.0, 0.8, 0.4, 0.1)
REGRET_DECAY = 0.97
LEAST_WEIGHT = 0.02  # a lighter head is not worth its time in a prediction
MAX_SCORED_ROWS = 4096


@dataclass(frozen=True)
class Blend:
    """One head, or one for each of `RATES`.

    Attributes:
        regrets: For each head, how far it fell behind the best one on recent batches, squared. On
            a steady stream the longest memory is never far behind. Under drift it sometimes is,
            and the square lets such a batch outweigh many narrow wins.
    """

    heads: Sequence[Any]
    regrets: Sequence[float] = (0.0,)

    @property
    def weights(self) -> list[float]:
        """A quantity takes the best head alone: a mixture's mean would lie between two regimes."""
        least = min(self.regrets)
        best = self.regrets.index(least)
        if isinstance(self.heads[0], QuantityHead) or not least:
            return [float(at == best) for at in range(len(self.heads))]
        odds = [(least / regret) ** 2 for regret in self.regrets]
        kept = [odd if odd > LEAST_WEIGHT else 0.0 for odd in odds]
        return [odd / sum(kept) for odd in kept]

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
            blend = blend._scored_on(x, inputs, y)
        pairs = zip(blend.heads, rates, strict=True)
        heads = [head.discounted(rate) if rate < 1 else head for head, rate in pairs]
        return replace(blend, heads=[head.learn(x, inputs, y, **batch) for head in heads])

    def unlearn(
        self,
        x: Matrix,
        inputs: Sequence[Input],
        y: Tensor,
        weights: Tensor,
        source: int,
        rates: Sequence[float],
    ) -> Self:
        """If it is the newest batch, what was forgotten for it at these `rates` comes back."""
        heads: list[Any] = []
        if source != list(self.heads[0].ledger)[-1] or len(rates) != len(self.heads):
            rates = [1.0] * len(self.heads)
        for head, rate in zip(self.heads, rates, strict=True):
            try:
                head = head.discounted(1 / rate).unlearn(x, inputs, y, weights, source)
                narrow = head.narrowed()
                heads.append(head if narrow is head else narrow.fitted().calibrated())
            except NothingLeftError:
                if not heads:
                    raise
                # This head has forgotten the other batches, so it restarts from a longer memory.
                heads.append(replace(heads[-1], gradients=head.gradients))
        return type(self)(heads, [0.0] * len(heads))  # a bad batch sways every later score

    def predict(self, x: Matrix, inputs: Sequence[Input]) -> ClassPrediction | RealPrediction:
        pairs = zip(self.weights, self.heads, strict=True)
        parts = [(weight, head.predict(x, inputs)) for weight, head in pairs if weight]
        if len(parts) == 1:
            return parts[0][1]
        probs = torch.stack([weight * part.probs for weight, part in parts]).sum(0)
        # What the heads are sure is noise. Their disagreement is uncertainty too.
        noise = sum(weight * (part.entropy - part.mutual_information) for weight, part in parts)
        information = (torch.special.entr(probs).sum(1) - noise).clamp_min(0)
        novelty = torch.stack([weight * part.novelty for weight, part in parts]).sum(0)
        return OpenPrediction(probs, information, novelty)

    def novelty_limit(self, share: float) -> float | None:
        """The novelty that this `share` of the rows learned would exceed if they were new."""
        limit = 0.0
        for weight, head in zip(self.weights, self.heads, strict=True):
            known = head.only_records(~head.novelties.isnan())
            if not len(known.records):
                return None
            novelties, order = known.novelties.sort(descending=True)
            totals = known.records[order, 0].cumsum(0)
            limit += weight * novelties[torch.searchsorted(totals, share * totals[-1])].item()
        return limit

    def _for_rates(self, rates: Sequence[float]) -> Self:
        if len(rates) == len(self.heads):
            return self
        if len(rates) == 1:
            nearest = min(range(len(RATES)), key=lambda at: abs(RATES[at] - rates[0]))
            return type(self)([replace(self.heads[nearest], gradients=None)])
        [head] = self.heads
        heads = [head, *[replace(head, scales={}, gradients={})] * (len(rates) - 1)]
        return type(self)(heads, [0.0] * len(heads))

    def _scored_on(self, x: Matrix, inputs: Sequence[Input], y: Tensor) -> Self:
        """With regrets and priors updated by a batch that no head has learned yet."""
        rows = torch.arange(len(y), device="cpu")
        if isinstance(self.heads[0], ClassHead):
            rows = rows[y < len(self.heads[0].sums.squares)]
        if not len(rows):
            return self
        count, rows = len(rows), rows[:: len(rows) // MAX_SCORED_ROWS + 1]
        x, y = Rearranged(x, rows), y[rows]
        losses = [_loss(head.predict(x, inputs), y) for head in self.heads]
        pairs = zip(self.regrets, losses, strict=True)
        regrets = [REGRET_DECAY * old + count * (loss - min(losses)) ** 2 for old, loss in pairs]
        return type(self)([head.tuned_on_unseen(x, inputs, y) for head in self.heads], regrets)


def _loss(prediction: ClassPrediction | RealPrediction, y: Tensor) -> float:
    """The Brier score, or the logarithm of the mean absolute error, which has no unit."""
    if isinstance(prediction, ClassPrediction):
        errors = prediction.probs - F.one_hot(y, prediction.probs.shape[1])
        return float(errors.square().sum(1).mean())
    return math.log(float((prediction.mean[:, 0] - y).abs().mean()) + 1e-300)
