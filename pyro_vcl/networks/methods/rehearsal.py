"""Rehearsal: a term that keeps the mean network's answers on the coreset as they were.

It is a prior on the function, as in K-priors (Khan and Swaroop, 2021). For a kept row that stands
for w rows, with margins ξ from its class to each other one before the fit and ξ′ now, it adds:

    ½ w · the mean of c(ξ) (ξ′ − ξ)²,    where c(ξ) = tanh(ξ/2) / 2ξ

Other targets take their likelihood's own curvature. The kept rows' labels are scored too. Neither
part moves the variances, or old rows would be counted again in every fit.
"""

import random
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor

from ..coresets import TaskRows
from ..layers.latents import TypicalLatents
from ..layers.reparam import FixedVariances
from ..likelihoods.base import logistic_bound
from ..likelihoods.classes import Categorical
from ..model.past import Past
from ..model.terms import Step
from ..rows.batches import Data, as_float, count_rows
from ..rows.memory import classes_of

ROWS, LABELLED_ROWS = 64, 16  # in a step. The others are perturbed, so their labels may not hold
MINIBATCHES, USES = 16, 3  # preparing a minibatch costs as much as using it
VARIATIONS, VARIATION_SHARE = 1024, 0.7
LEAST_WEIGHT = 1e-6  # so that rows can be drawn even if all the old evidence has been discounted
MODE, NEW = 'd', 0.3
HOLD, LABEL, SCORED, FULL, DRAWS = 1.0, 1.0, 16, False, 0


class _Minibatch(NamedTuple):
    head: str
    stemmed: Any
    y: Tensor
    weights: Tensor
    change: Callable[[Tensor], Tensor]
    """From the rows' present outputs, each one's cost of the change in them."""


class Rehearsal:
    """A few hundred rows are soon known by heart. So most are moved, each time, as far as a row of
    the new task lies from its class's mean, and the network's old answer there is held."""

    def __init__(self, past: Past, data: Data) -> None:
        self.past, self.new_rows = past, count_rows(data)
        self.variations = _variations(data) if past.architecture.likelihood.has_classes else None
        self.nx = next(iter(data.values()))[0]; self.sd = as_float(next(iter(past.kept.values())).x).std(0)
        self.weights = {head: self._row_weights(rows) for head, rows in past.kept.items()}
        self.old_rows = {head: float(weights.sum()) for head, weights in self.weights.items()}
        self._ready: deque[_Minibatch] = deque(maxlen=MINIBATCHES)
        self._random, self._steps = random.Random(int(torch.randint(2**31, (), device="cpu"))), 0

    def __call__(self, step: Step) -> Tensor:
        if self._steps % USES == 0:
            self._ready.append(self._prepare())
        self._steps += 1
        head, stemmed, y, weights, change = self._random.choice(self._ready)
        model = step._model  # noqa: SLF001 (a user's terms get only the mean network)
        with FixedVariances(), model.in_training(False):
            outputs, log_noise = model.head_outputs(head, model.features(head, stemmed, ROWS))
        with model.latents.of(""):  # kept rows are fitted too well to say anything of the noise
            noise = None if log_noise is None else log_noise.detach()
            errors = -model.likelihood(outputs[:SCORED], noise).log_prob(y[:SCORED]).mean()
        # More weight would let a few rows' noisy labels outvote all the data behind the prior.
        label_rows = sum(self.old_rows.values()) if FULL else min(sum(self.old_rows.values()), self.new_rows)
        return HOLD * weights @ change(outputs) + LABEL * label_rows * errors

    def _row_weights(self, rows: TaskRows) -> Tensor:
        """How many of the old rows each kept one stands for."""
        classes = classes_of(rows.y)
        return (self.past.counts(rows.head)[classes] / classes.bincount()[classes]).clamp_min(
            LEAST_WEIGHT
        )

    @torch.no_grad()
    def _prepare(self) -> _Minibatch:
        [head] = self._random.choices([*self.old_rows], [*self.old_rows.values()])
        at = torch.multinomial(self.weights[head], ROWS, replacement=True)
        rows = self.past.kept[head].take(at)
        x, variations = as_float(rows.x), self.variations
        if variations is not None and getattr(x, "shape", ())[1:] == variations.shape[1:]:
            moves = variations[torch.randint(len(variations), (ROWS - LABELLED_ROWS,)).to(at)]
            x0 = x.clone(); z = x[LABELLED_ROWS:]; K = self.past.kept[head]; u = lambda: torch.rand(len(z), *[1] * (z.ndim - 1))
            if "d" in MODE: z += moves
            if "m" in MODE: z.lerp_(as_float(K.x[torch.randint(len(K.y), (len(z),))]), 0.5 * u())
            if "s" in MODE: z.lerp_(as_float(K.x[torch.multinomial((rows.y[LABELLED_ROWS:, None] == K.y).float(), 1)[:, 0]]), u())
            if "n" in MODE: z.lerp_(as_float(self.nx[torch.randint(len(self.nx), (len(z),))]), NEW * u())
            if "o" in MODE: z.copy_(torch.nn.functional.dropout(z, 0.3))
            if "g" in MODE: z += torch.randn_like(z) * self.sd * 0.7
        if augment := self.past.architecture.augment:
            x = augment(x)
        stemmed, outputs, log_noise = self.past.run(head, x, DRAWS)
        if 'c' in MODE: outputs = self.past.run(head, x0, DRAWS)[1]
        weights = outputs.new_full((ROWS,), sum(self.old_rows.values()) / ROWS)
        return _Minibatch(
            head, stemmed, rows.y, weights, self._cost(head, outputs, log_noise, rows.y)
        )

    def _cost(
        self, head: str, before: Tensor, log_noise: Tensor | None, y: Tensor
    ) -> Callable[[Tensor], Tensor]:
        likelihood = self.past.architecture.likelihood
        if type(likelihood) is Categorical and y.ndim == 1:
            return _margin_cost(before, y, self.past.counts(head) > 0)
        with pyro.poutine.block(), TypicalLatents(before.device, self.past.posterior):
            root = likelihood.curvature_root(before, log_noise, y)
        return lambda outputs: (root * (outputs - before)).flatten(1).sum(1).square() / 2


def _margin_cost(before: Tensor, y: Tensor, is_known: Tensor) -> Callable[[Tensor], Tensor]:
    """A class that had no rows had no true margin. It is kept as far off as the others were."""
    own = y[:, None]
    margins = before.gather(1, own) - before
    usual = (margins * is_known).sum(1, keepdim=True) / (is_known.sum() - 1).clamp_min(1)
    margins = margins.where(is_known | (is_known.sum() < 2), usual)
    curvature = logistic_bound(margins) / (2 * (margins.shape[1] - 1))
    return lambda now: (curvature * (now.gather(1, own) - now - margins).square()).sum(1)


def _variations(data: Data) -> Tensor | None:
    """How some new rows differ from the mean of their class, in both directions."""
    x, y = next(iter(data.values()))
    at = torch.randperm(len(y), device=y.device)[:VARIATIONS]
    x, classes = as_float(x[at]), classes_of(y[at])
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return None
    sums = x.new_zeros(int(classes.max()) + 1, x[0].numel()).index_add_(0, classes, x.flatten(1))
    means = sums[classes] / classes.bincount()[classes, None]
    moves = VARIATION_SHARE * (x - means.view_as(x))
    return torch.cat([moves, -moves])
