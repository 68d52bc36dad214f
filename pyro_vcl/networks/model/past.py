"""What a fit may use of earlier tasks: the coreset, and the mean network as it was."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pyro
import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.posterior import Posterior
from ..coresets import TaskRows
from ..layers.substitute import Substitute
from ..rows.batches import Data
from ..rows.memory import count_classes, pooled
from .architecture import Architecture
from .multi_head import MultiHead
from .sampling import Sampled

LEAST_SHARE, BY_CHANCE = 0.1, 1e-6
COUNTS = "/rows"
"""After an output layer's site, it names the statistic of how many rows each class has had."""


def class_counts(architecture: Architecture, posterior: Posterior, head: str) -> Tensor:
    """One count for each output. Targets that are no classes all count in the first."""
    none = torch.zeros(0, device=architecture.device)
    known = posterior.statistics.get(architecture.output_site(head) + COUNTS, none)
    return F.pad(known, (0, architecture.heads[head] - len(known)))


def absent_classes(before: Tensor, batch: Tensor) -> list[int]:
    """From each class's counts: those that a batch lacks, if that matters and is no accident."""
    is_absent = (before > 0) & (batch == 0)
    old, new, lost = float(before.sum()), float(batch.sum()), float(before[is_absent].sum())
    if lost <= LEAST_SHARE * old:
        return []
    # If the rows came in random order, this bounds the chance that any such classes are absent.
    log_chance = int((before > 0).sum()) * math.log(2) - lost * math.log1p(new / old)
    return is_absent.nonzero()[:, 0].tolist() if log_chance < math.log(BY_CHANCE) else []


class Past:
    """`kept` has the coreset's rows that are for rehearsal, by head."""

    def __init__(
        self, architecture: Architecture, posterior: Posterior, kept: Sequence[TaskRows] = ()
    ) -> None:
        self.architecture, self.posterior = architecture, posterior
        heads = dict.fromkeys(part.head for part in kept)
        self.kept = {head: pooled([part for part in kept if part.head == head]) for head in heads}

    @cached_property
    def heads(self) -> list[str]:
        """Those that have learned something."""
        architecture, posterior = self.architecture, self.posterior
        return [
            head
            for head in architecture.heads
            if posterior.factors
            and all(site in posterior for site in architecture.head_sites(head))
        ]

    def counts(self, head: str) -> Tensor:
        return class_counts(self.architecture, self.posterior, head)

    def is_outweighed_by(self, data: Data) -> bool:
        """Whether `data` lacks old classes of a head whose rows are rehearsed."""
        return self.architecture.likelihood.has_classes and any(
            absent_classes(self.counts(head), count_classes(y, self.architecture.heads[head]))
            for head, (_, y) in data.items()
            if head in self.kept and y.ndim == 1
        )

    @cached_property
    def _network(self) -> tuple[MultiHead, Substitute]:
        model = MultiHead(self.architecture, self.posterior, self.heads)
        means = {site: self.posterior[site].marginal(site)[0] for site in self.posterior}
        return model, Substitute(means)

    @torch.no_grad()
    def run(self, head: str, x: Tensor, draws: int = 0) -> tuple[Any, Tensor, Tensor | None]:
        """The stem's output, the head's outputs as a mean over `draws`, and its `log_noise`."""
        with pyro.poutine.block():  # which hides all this from a step that is under way
            model, at_means = self._network
            with at_means:
                stemmed, log_noise = model.stemmed(x), model.log_noise(head)
                if not draws:
                    outputs, _ = model.head_outputs(head, model.features(head, stemmed, len(x)))
                    return stemmed, outputs, log_noise
            push = Sampled(draws, int(torch.randint(2**31, (), device="cpu")))
            [each] = push(model, self.posterior, head, [x])
            return stemmed, torch.cat([group.outputs.clone() for group in each]).mean(0), log_noise
