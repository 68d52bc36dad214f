"""Fitting only those rows of an embedding that the data looks up.

Under a factorised guide the ELBO leaves every other row at its prior, so this changes no result.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.history import History
from ...core.posterior import Diagonal, Posterior
from ...core.priors import normal_parameters
from ..layers.embedding import SomeRows
from ..layers.latents import TypicalLatents
from ..layers.substitute import Substitute
from ..model.architecture import Architecture
from ..model.multi_head import MultiHead
from ..model.trunk import first_means, holder_of
from ..rows.batches import Data, chunks
from .base import OnRecord, Problem


class UsedRows:
    """A `problem`, with each of `tables` cut down to those rows."""

    def __init__(self, problem: Problem, tables: Collection[str]) -> None:
        architecture, prior, data = problem.architecture, problem.prior, problem.data
        self.problem, start = problem, problem.start or prior
        self._rows: dict[str, Tensor] = {}
        self._untouched: dict[str, Diagonal] = {}
        priors = {site: _as_factor(architecture, prior, site) for site in tables}
        factors = {site: factor for site, factor in priors.items() if factor}
        if not factors or architecture.augment or problem.terms or problem.rehearsed:
            # Each of these may bring other ids.
            return
        self._rows = _looked_up(architecture, start, data, factors)
        sites, some_rows = dict(architecture.trunk.sites), {}
        for name, rows in self._rows.items():
            site, factor = sites[name], factors[name]
            first: Any = start[name].marginal(name)[0] if name in start else site.initial
            has_kl = problem.schedule.weights[1] > 0  # or nothing draws a row to the prior
            self._untouched[name] = factor if has_kl else Diagonal(name, first, factor.scale)
            sites[name] = replace(site, shape=(len(rows), site.shape[1]), initial=first[rows])
            positions = rows.new_full(site.shape[:1], -1)
            positions[rows] = torch.arange(len(rows), device=rows.device)
            some_rows[name] = SomeRows(positions, first)
        trunk = replace(architecture.trunk, sites=sites, some_rows=some_rows)
        prior = self._cut(prior.updated(Posterior([factors[name] for name in self._rows])))
        architecture = replace(architecture, trunk=trunk)
        start = self._cut(start)
        self.problem = replace(problem, architecture=architecture, prior=prior, start=start)

    def _cut(self, posterior: Posterior) -> Posterior:
        factors = [
            Diagonal(site, *(part[rows] for part in posterior[site].marginal(site)))
            for site, rows in self._rows.items()
            if site in posterior
        ]
        return posterior.updated(Posterior(factors))

    def whole(self, fitted: Posterior) -> Posterior:
        """`fitted`, with the other rows put back."""
        factors = []
        for site, rows in self._rows.items():
            before, after = self._untouched[site].marginal(site), fitted[site].marginal(site)
            pairs = zip(before, after, strict=True)
            factors.append(Diagonal(site, *(old.index_copy(0, rows, new) for old, new in pairs)))
        return fitted.updated(Posterior(factors)) if factors else fitted

    def widening(self, on_record: OnRecord) -> OnRecord:
        def record(history: History, posterior: Callable[[], Posterior]) -> bool:
            return on_record(history, lambda: self.whole(posterior()))

        return record


def _as_factor(architecture: Architecture, prior: Posterior, site: str) -> Diagonal | None:
    """The site's prior, if that is independent Normals."""
    if site in prior:
        factor = prior[site]
        return factor if isinstance(factor, Diagonal) else None
    latents = TypicalLatents(architecture.device)
    first = architecture.initial_prior(site, architecture.trunk.sites[site], latents)
    normal = normal_parameters(first)
    return Diagonal(site, *normal) if normal and not latents.users else None


@torch.no_grad()
def _looked_up(
    architecture: Architecture, start: Posterior, data: Data, tables: Collection[str]
) -> dict[str, Tensor]:
    """The numbers of each table's rows that one pass over `data` uses, if it uses any."""
    model = MultiHead(architecture, start, data.keys())
    values = {
        name: start[name].marginal(name)[0] if name in start else first_means(site, model.device)
        for name, site in model.active.items()
    }
    is_used = {site: values[site].new_zeros(len(values[site]), dtype=torch.bool) for site in tables}

    def mark(site: str, _: object, arguments: Any, keywords: Any, __: Tensor) -> None:
        is_used[site][arguments[0] if arguments else keywords["input"]] = True

    for name in tables:
        for place in model.active[name].places:
            embedding, _ = holder_of(model.trunk, place)
            embedding.register_forward_hook(partial(mark, name), with_kwargs=True)
    with Substitute(values), model.in_training():  # in which a network may swap some ids
        for head, x, _ in chunks(data, architecture.chunk_rows):
            model.encode(head, x)
    return {site: used.nonzero()[:, 0] for site, used in is_used.items() if used.any()}
