"""Synaptic intelligence (Zenke, Poole and Ganguli, 2017).

A weight's importance Ω grows by ω / (Δ² + ξ) after each task. Here Δ is how far the weight moved,
and ω = −Σ gradient · step is its part of the fall in the loss. Later tasks add c Σ Ω (θ − θ̃)².
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.history import History
from ....core.posterior import Posterior
from ...model.past import Past
from ...model.terms import Step, Term
from ..base import Problem
from .base import TermBaseline

DAMPING = 0.1  # ξ
IMPORTANCE = "/importance"


class _PathIntegral:
    """A term that adds nothing, and follows each weight's ω."""

    def __init__(self, sites: list[str]) -> None:
        self.sites = sites
        self.first: list[Tensor] = []
        self.gains: list[Tensor] = []
        self._last: list[tuple[Tensor, Tensor]] = []

    def __call__(self, step: Step) -> Tensor:
        weights = [step.weights(site) for site in self.sites]
        [(head, (x, y))] = step.batch.items()
        loss = F.cross_entropy(step.outputs(x, head), y)
        if loss.requires_grad:  # the check of convergence takes no step
            values = [each.detach().clone() for each in weights]
            self.first = self.first or values
            self.gains = self.gains or [torch.zeros_like(each) for each in values]
            for gain, now, (before, slope) in zip(self.gains, values, self._last, strict=False):
                gain.addcmul_(slope, before - now)
            slopes = torch.autograd.grad(loss, weights, materialize_grads=True)
            self._last = list(zip(values, slopes, strict=True))
        return loss.new_zeros(())


class SynapticIntelligence(TermBaseline):
    """`strength` is c."""

    def terms(self, past: Past) -> list[Term]:
        before = past.posterior
        held = [site for site in before if site + IMPORTANCE in before.statistics]
        anchors = {site: (before.mean(site), _importance(before, site)) for site in held}

        def penalty(step: Step) -> Any:
            parts = (w * (step.weights(site) - at).square() for site, (at, w) in anchors.items())
            return self.strength * step.rows * sum(part.sum() for part in parts)

        return [penalty] if anchors else []

    def update(self, problem: Problem, *args: Any, **kwargs: Any) -> tuple[Posterior, History]:
        path = _PathIntegral(list(problem.architecture.sites(problem.data)))
        followed = replace(problem, terms=(*problem.terms, path))
        fitted, history = super().update(followed, *args, **kwargs)
        importance = {}
        for site, first, gain in zip(path.sites, path.first, path.gains, strict=True):
            added = gain.clamp_min(0) / ((fitted.mean(site) - first).square() + DAMPING)
            importance[site + IMPORTANCE] = _importance(fitted, site) + added
        return fitted.updated(Posterior(statistics=importance)), history


def _importance(posterior: Posterior, site: str) -> Tensor:
    """Zero for a weight that is new."""
    mean = posterior.mean(site)
    known = posterior.statistics.get(site + IMPORTANCE, torch.zeros_like(mean))
    return F.pad(known, (0, mean.shape[-1] - known.shape[-1])) if mean.ndim else known
