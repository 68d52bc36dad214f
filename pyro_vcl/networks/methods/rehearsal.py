"""Rehearsal: a term that keeps the network's answers on the coreset as they were.

It is a prior on the function, as in K-priors (Khan and Swaroop, 2021). For a kept row that stands
for w rows, with margins ξ from its class to each other one before the fit and ξ′ now, it adds:

    ½ w · the mean of c(ξ) (ξ′ − ξ)²,    where c(ξ) = tanh(ξ/2) / 2ξ

Other targets take their likelihood's own curvature. The kept rows' labels are scored too. Neither
part moves the variances, or old rows would be counted again in every fit.

No prior on the weights can say where old classes end and new ones begin. So when a task lacks
old classes, the kept rows stand for all the old ones. Otherwise the prior does most of the work,
and they stand for no more rows than the task has.
"""

import random
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyro
import torch
import torch.nn.functional as F
from torch import Tensor

from ..coresets import TaskRows
from ..layers.latents import TypicalLatents
from ..layers.reparam import FixedVariances
from ..likelihoods.base import logistic_bound
from ..likelihoods.classes import Categorical
from ..model.past import Past
from ..model.terms import Step, Term
from ..rows.batches import as_float, count_rows
from ..rows.memory import classes_of, rows_by_class
from ..rows.weights import mean_weight
from .base import Problem

ROWS, LABELLED_ROWS = 64, 16  # in a step. The others are perturbed, so their labels may not hold
MINIBATCHES, USES = 16, 3  # preparing a minibatch costs as much as using it
NEW_ROWS, MOST_BLEND, MOST_DROPPED = 1024, 0.3, 0.3
FEW_INPUTS = 30  # with fewer, one that is dropped may be all that tells a row's class
LEAST_WEIGHT = 1e-6  # so that rows can be drawn even if all the old evidence has been discounted
Cost = Callable[[Tensor], Tensor]
"""From some rows' present outputs, each one's cost of the change in them."""


class _Minibatch(NamedTuple):
    head: str
    stemmed: Any
    y: Tensor
    cost: Cost


class Rehearsal:
    """A `Term`, whose rows pass through the network with the same kind of noise as the task's.

    Args:
        draws: How many of the old networks are averaged for its answers. With 0, the mean one.
    """

    def __init__(self, past: Past, problem: Problem, draws: int) -> None:
        self.past, self.draws, data = past, draws, problem.data
        new = count_rows(data) * mean_weight(problem.row_weights)
        self.weights = {head: self._row_weights(rows) for head, rows in past.kept.items()}
        self.old_rows = {head: float(weights.sum()) for head, weights in self.weights.items()}
        self.total, self.new_rows = sum(self.old_rows.values()), None
        if past.is_outweighed_by(data):
            self.label_weight = min(self.total, 2 * new)
            x, y = next(iter(data.values()))
            self.new_rows = as_float(x[torch.randperm(len(y), device=y.device)[:NEW_ROWS]])
        else:
            self.total = min(self.total, new)
            self.label_weight = self.total * LABELLED_ROWS / ROWS
        self._ready: deque[_Minibatch] = deque(maxlen=MINIBATCHES)
        self._random, self._steps = random.Random(int(torch.randint(2**31, (), device="cpu"))), 0

    def __call__(self, step: Step) -> Tensor:
        if self._steps % USES == 0:
            self._ready.append(self._prepare())
        self._steps += 1
        return self._loss(self._random.choice(self._ready), step)

    def on_same_rows(self) -> Term:
        """For a fit that compares the losses of its steps."""
        return partial(self._loss, self._prepare())

    def _loss(self, minibatch: _Minibatch, step: Step) -> Tensor:
        head, stemmed, y, cost = minibatch
        model = step._model  # noqa: SLF001 (a user's terms get only the mean network)
        with FixedVariances(), model.in_training(False):
            outputs, log_noise = model.head_outputs(head, model.features(head, stemmed, ROWS))
        with model.latents.of(""):  # kept rows are fitted too well to say anything of the noise
            noise = None if log_noise is None else log_noise.detach()
            fit = model.likelihood(outputs[:LABELLED_ROWS], noise).log_prob(y[:LABELLED_ROWS]).sum()
        return self.total * cost(outputs).mean() - self.label_weight / LABELLED_ROWS * fit

    def _row_weights(self, rows: TaskRows) -> Tensor:
        """How many of the old rows each kept one stands for."""
        classes, counts = classes_of(rows.y), rows_by_class(self.past.counts(rows.head), rows.y)
        own = 1 if rows.weights is None else rows.weights
        return (own * counts[classes] / classes.bincount()[classes]).clamp_min(LEAST_WEIGHT)

    @torch.no_grad()
    def _prepare(self) -> _Minibatch:
        [head] = self._random.choices([*self.old_rows], [*self.old_rows.values()])
        rows = self.past.kept[head].take(torch.multinomial(self.weights[head], ROWS, True))
        x, architecture = as_float(rows.x), self.past.architecture
        is_plain = isinstance(x, Tensor) and x.is_floating_point()
        if is_plain and architecture.likelihood.has_classes and rows.y.ndim == 1:
            x[LABELLED_ROWS:] = self._perturbed(x[LABELLED_ROWS:])
        if architecture.augment:
            x = architecture.augment(x)
        stemmed, outputs, log_noise = self.past.run(head, x, self.draws)
        return _Minibatch(head, stemmed, rows.y, self._cost(head, outputs, log_noise, rows.y))

    def _perturbed(self, x: Tensor) -> Tensor:
        """A few hundred rows are soon known by heart. So each is moved a little towards a new row,
        where the new classes would take its ground first, and some of its inputs are dropped."""
        if self.new_rows is not None and x.shape[1:] == self.new_rows.shape[1:]:
            others = self.new_rows[torch.randint(len(self.new_rows), (len(x),), device=x.device)]
            x = x.lerp(others, x.new_empty(len(x), *[1] * (x.ndim - 1)).uniform_(0, MOST_BLEND))
        inputs = x[0].numel()
        return F.dropout(x, MOST_DROPPED * inputs / (inputs + FEW_INPUTS))

    def _cost(self, head: str, before: Tensor, log_noise: Tensor | None, y: Tensor) -> Cost:
        likelihood = self.past.architecture.likelihood
        if type(likelihood) is Categorical and y.ndim == 1:
            return _margin_cost(before, y, self.past.counts(head) > 0)
        with pyro.poutine.block(), TypicalLatents(before.device, self.past.posterior):
            root = likelihood.curvature_root(before, log_noise, y)
        return lambda now: (root * (now - before)).sum(-1).square().view(len(y), -1).sum(1) / 2


def _margin_cost(before: Tensor, y: Tensor, is_known: Tensor) -> Cost:
    """A class that had no rows had no true margin. It is kept as far off as the others were."""
    own = y[:, None]
    margins = before.gather(1, own) - before
    usual = (margins * is_known).sum(1, keepdim=True) / (is_known.sum() - 1).clamp_min(1)
    margins = margins.where(is_known | (is_known.sum() < 2), usual).scatter(1, own, 0.0)
    curvature = logistic_bound(margins) / (2 * (margins.shape[1] - 1))
    return lambda now: (curvature * (now.gather(1, own) - now - margins).square()).sum(1)
