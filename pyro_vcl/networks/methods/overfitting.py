"""A fit at the means has no noise to keep it from learning noisy labels by heart."""

import torch
from torch import Tensor

from ...core.guides import site_means
from ...predictions import PADDING
from ..layers.substitute import Substitute
from ..likelihoods.classes import Categorical
from ..rows.batches import as_float
from .projection import NetworkProjection

ONE_IN, FEWEST_HIDDEN, MOST_HIDDEN = 8, 25, 256
MANY_PASSES = 20
CLEAR_RISE, CLEAR_ERRORS = 0.1, 2  # in nats for each label, and in standard errors


class Overfit(Exception):
    """The hidden rows' loss is clearly above its best, once `done` passes are over."""

    def __init__(self, done: int) -> None:
        self.done = done


def may_overfit(projection: NetworkProjection) -> bool:
    """Whether a fit to classes takes many passes that the user did not ask for."""
    rows, schedule, fit = projection.rows, projection.schedule, projection.fit
    is_long = not schedule.epochs and schedule.passes(rows) >= MANY_PASSES
    has_classes = type(fit.model.likelihood) is Categorical
    return is_long and has_classes and len(fit.data) == 1 and rows >= ONE_IN * FEWEST_HIDDEN


class HiddenLabels:
    """Hides a few rows' labels from the fit, and keeps the means that predict them best."""

    def __init__(self, projection: NetworkProjection) -> None:
        self.model, self.means = projection.fit.model, site_means(projection.guide)
        [(self.head, (x, y))] = projection.fit.data.items()
        rows = torch.randperm(len(y), device=y.device)[: min(len(y) // ONE_IN, MOST_HIDDEN)]
        self.x, self.y, self.shown = as_float(x[rows]), y[rows], y.index_fill(0, rows, PADDING)
        weights = self.model.row_weights.get(self.head)
        self.weights = torch.ones_like(rows) if weights is None else weights[rows]
        self.labels = ((self.y != PADDING).view(len(rows), -1).sum(1) * self.weights).sum()
        self._keep(self._losses(), 0)

    def targets(self, _x: Tensor, rows: Tensor) -> Tensor:
        return self.shown[rows]

    @torch.no_grad()
    def check(self, done: int, is_last: bool) -> None:
        """Only the last check may raise `Overfit`, since early steps overshoot and then recover.

        It first puts the best means back.
        """
        losses = self._losses()
        rise = losses - self.best_losses
        error = rise.std() * len(rise) ** 0.5
        if rise.sum() < 0:
            self._keep(losses, done)
        elif is_last and rise.sum() > max(CLEAR_RISE * self.labels, CLEAR_ERRORS * error):
            for site, best in self.best_means.items():
                self.means[site].copy_(best)
            raise Overfit(done)

    def _keep(self, losses: Tensor, done: int) -> None:
        self.best_losses, self.best_passes = losses, done
        self.best_means = {site: mean.detach().clone() for site, mean in self.means.items()}

    @torch.no_grad()
    def _losses(self) -> Tensor:
        model, size, losses = self.model, self.model.architecture.chunk_rows, []
        for x, y in zip(self.x.split(size), self.y.split(size), strict=True):
            with Substitute(self.means):
                outputs = model.head_outputs(self.head, model.encode(self.head, x))
            losses.append(-model.likelihood(*outputs).log_prob(y).view(len(y), -1).sum(1))
        return torch.cat(losses) * self.weights
