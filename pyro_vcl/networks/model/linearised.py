"""Pushing a posterior through the network's tangent at its mean (Immer, Korzepa and Bauer, 2021).

For the means M and a draw M + δ, the outputs are f(x; M) + J(x) δ. A curvature describes that
tangent, so draws through the real network stray where such a posterior is wide.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.posterior import Diagonal, Posterior
from ..layers.affine import affine
from ..layers.substitute import Recorder, Substitute
from ..parts import Parts, tensors_of
from .groups import MOST_FLOATS, group_size, in_groups, transformable
from .multi_head import MultiHead
from .predictive import Draws, Values
from .probe import NETWORK_ERRORS
from .table_noise import TableNoise, large_tables

MOST_OUTPUTS = 32  # with more, a backward pass for each costs more than a tangent for each draw
JACOBIAN_FOR_A_DRAW = 2**13  # entries of a row's Jacobian that cost about as much as one tangent
NUDGE = 0.02  # of a draw, in a finite difference
OUTPUTS = "/outputs"  # among a draw's values, the noise of the part that is in closed form


@dataclass(frozen=True)
class Linearised:
    """A `Pushforward`. Where that costs less, sites add to the outputs' covariance in closed form.

    That is right for each row alone. With `whole_networks` every site is drawn, which is right for
    rows together.
    """

    draws: int
    seed: int
    whole_networks: bool = False

    def __call__(
        self, model: MultiHead, posterior: Posterior, head: str, chunks: Iterable[Tensor]
    ) -> Iterator[Iterator[Draws]]:
        architecture, tangent = model.architecture, _Tangent(model, posterior, head)
        moving = architecture.trunk.sites.keys() | architecture.norm_sites(head)
        moving |= {name for name, site in model.active.items() if site.is_weight}
        dense, small = self._in_closed_form(model, posterior, head, moving)

        def draws_for(chunk: Tensor) -> Iterator[Draws]:
            centre, covariance = tangent.through_dense(chunk, dense)
            closed = dense
            with suppress(*NETWORK_ERRORS):  # of a network that `vmap` cannot take
                if small:
                    covariance, closed = (
                        tangent.by_jacobians(chunk, small) + covariance,
                        dense + small,
                    )
            root = _root(covariance).view(*centre.shape, -1) if closed else None
            generator = torch.Generator(model.device).manual_seed(self.seed)
            tables = TableNoise(posterior, large_tables(model, posterior), self.draws, generator)
            factors = posterior.without([*closed, *tables.scales]).factors

            def draw() -> Values:
                noise = centre.new_empty(centre.shape[-1]).normal_(generator=generator)
                drawn = {site: v for each in factors for site, v in each.draw(generator).items()}
                return {OUTPUTS: noise, **drawn, **tables.keys()}

            def run(drawn: Values) -> Tensor:
                outputs = centre if root is None else centre + root @ drawn[OUTPUTS]
                return (
                    outputs + tangent.along(chunk, drawn, tables) if moving - {*closed} else outputs
                )

            first = draw()
            size = group_size(len(chunk), architecture.chunk_rows, first)
            return in_groups(run, chain([first], (draw() for _ in range(self.draws - 1))), size)

        return map(draws_for, chunks)

    def _in_closed_form(
        self, model: MultiHead, posterior: Posterior, head: str, moving: Collection[str]
    ) -> tuple[list[str], list[str]]:
        """The dense layers that a row meets once, and the other sites if they are small enough."""
        architecture, outputs = model.architecture, model.architecture.heads[head]
        if self.whole_networks or outputs > MOST_OUTPUTS:
            return [], []
        sites = {n: s for n, s in model.active.items() if isinstance(posterior[n], Diagonal)}
        dense = [name for name, site in sites.items() if architecture.is_plain_dense(name, site)]
        if architecture.traits.feature_axis:  # only a head has a row for each position
            return [name for name in dense if name not in architecture.trunk.sites], []
        others = [n for n in sites if n in moving and n not in (*dense, *architecture.large_tables)]
        entries = outputs * sum(math.prod(sites[name].shape) for name in others)
        return dense, others if entries <= min(
            JACOBIAN_FOR_A_DRAW * self.draws, MOST_FLOATS
        ) else []


class _Tangent:
    """The network's derivatives in its sites, at the posterior's means."""

    def __init__(self, model: MultiHead, posterior: Posterior, head: str) -> None:
        self.model, self.head = model, head
        marginals = {name: posterior[name].marginal(name) for name in model.active}
        self.means = {name: mean for name, (mean, _) in marginals.items()}
        self.scales = {name: scale for name, (_, scale) in marginals.items()}

    def _outputs(self, x: Tensor) -> Tensor:
        return self.model.head_outputs(self.head, self.model.encode(self.head, x))[0]

    def through_dense(self, x: Tensor, sites: Collection[str]) -> tuple[Tensor, Tensor]:
        """The mean network's outputs, and for each row their covariance from these dense layers.

        For inputs a, variances S and gradients g, each adds Σⱼ gₖⱼ gₗⱼ (a²ᵀS)ⱼ to outputs k and l.
        """
        with Recorder(self.means) as recorder, torch.set_grad_enabled(bool(sites)):
            outputs = self._outputs(x)
        if not sites:
            return outputs.detach(), outputs.new_zeros(())
        records = [record for record in recorder.records if record.layer.site in sites]
        rows, count = outputs.shape[:-1].numel(), outputs.shape[-1]
        covariance = outputs.new_zeros(rows, count, count)
        recorded, units = [record.output for record in records], outputs.new_ones(count).diag()
        by_output = [
            torch.autograd.grad(
                outputs, recorded, unit.expand_as(outputs), True, materialize_grads=True
            )
            for unit in (units if records else ())
        ]
        for (layer, a, _), *gradients in zip(records, *by_output, strict=True):
            variances = affine(a.square(), self.scales[layer.site].square())
            g = (torch.stack(gradients, 1) * variances.sqrt()[:, None])[:rows]
            covariance.baddbmm_(g, g.mT)
        return outputs.detach(), covariance

    def by_jacobians(self, x: Tensor | Parts, sites: Collection[str]) -> Tensor:
        """For each row, the outputs' covariance J S Jᵀ from sites of any kind."""
        values = {site: self.means[site] for site in sites}

        def outputs(values: Values, row: Any) -> Tensor:
            with Substitute({**self.means, **values}):
                return self._outputs(row)[0]

        def covariance(*tensors: Tensor) -> Tensor:
            batch = tuple(tensor[None] for tensor in tensors)
            row = replace(x, tensors=batch) if isinstance(x, Parts) else batch[0]
            jacobians = torch.func.jacrev(outputs)(values, row)
            roots = ((jacobians[site] * self.scales[site]).flatten(1) for site in sites)
            return reduce(torch.add, (root @ root.T for root in roots))

        entries = self.model.architecture.heads[self.head] * sum(map(Tensor.numel, values.values()))
        with transformable():
            return torch.vmap(covariance, chunk_size=2 * MOST_FLOATS // entries)(*tensors_of(x))

    def along(self, x: Tensor, drawn: Values, tables: TableNoise) -> Tensor:
        """J(x) δ for the sites that are `drawn`: how the outputs change on the way to them."""
        steps = {name: drawn[name] - mean for name, mean in self.means.items() if name in drawn}
        looked_up = {self.means[site]: site for site in tables.scales}

        def outputs_at(share: Tensor) -> Tensor:
            moved = {name: self.means[name] + share * step for name, step in steps.items()}
            noise = _AddToLookups(looked_up, lambda site, ids: share * tables.of(site, ids, drawn))
            with Substitute({**self.means, **moved}), noise:
                return self._outputs(x)

        one = torch.ones((), device=self.model.device)
        try:
            with transformable():
                return torch.func.jvp(outputs_at, (0 * one,), (one,))[1]
        except NETWORK_ERRORS:  # the same rows have just run, so some operation has no forward mode
            return (outputs_at(NUDGE * one) - outputs_at(-NUDGE * one)) / (2 * NUDGE)


class _AddToLookups(Messenger):
    def __init__(self, sites: Mapping[Tensor, str], added: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()
        self.sites, self.added = sites, added

    def _pyro_post_lookup(self, msg: Message) -> None:
        ids, table, _ = msg["args"]
        if site := self.sites.get(table):
            msg["value"] = self.added(site, ids) + msg["value"]


def _root(covariance: Tensor) -> Tensor:
    """The symmetric one, which unlike the eigenvectors does not jump between similar rows."""
    values, vectors = torch.linalg.eigh(covariance.cpu())
    return (vectors * values.clamp_min(0).sqrt()[:, None] @ vectors.mT).to(covariance)
