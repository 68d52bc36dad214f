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
import torch.nn.functional as F
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.posterior import Diagonal, Posterior
from ..layers.affine import affine
from ..layers.substitute import Recorder, Substitute
from ..parts import Parts, tensors_of
from .failures import NETWORK_ERRORS
from .groups import MOST_FLOATS, group_size, in_groups, transformable
from .multi_head import MultiHead
from .predictive import Draws, Values
from .table_noise import TableNoise, large_tables

MOST_OUTPUTS = 32  # with more, a backward pass for each costs more than a tangent for each draw
JACOBIAN_FOR_A_DRAW = 2**13  # entries of a row's Jacobian that cost about as much as one tangent
NUDGE = 0.02  # of a draw, in a finite difference
OUTPUTS = "/outputs"  # among a draw's values, the noise of the part that is in closed form

Lookups = dict[str, list[Tensor]]
"""For each table, a tensor for each time that a row looks it up."""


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
            drawn_tables = [site for site in large_tables(model, posterior) if site not in closed]
            tables = TableNoise(posterior, drawn_tables, self.draws, generator)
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
        others = [name for name in sites if name in moving and name not in dense]
        whole = (sites[name] for name in others if name not in architecture.large_tables)
        entries = outputs * sum(math.prod(site.shape) for site in whole)
        is_small = entries <= min(JACOBIAN_FOR_A_DRAW * self.draws, MOST_FLOATS)
        return dense, others if is_small else []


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
        """For each row, the outputs' covariance J S Jᵀ from sites of any kind.

        A large table's Jacobian is taken in what the row looks up, and not in the whole table.
        """
        tables = [site for site in sites if site in self.model.architecture.large_tables]
        values = {site: self.means[site] for site in sites if site not in tables}
        offsets = self._zeros_for_lookups(x[:1], tables) if tables else {}

        def outputs(values: Values, offsets: Lookups, row: Any) -> tuple[Tensor, Lookups]:
            ids: Lookups = {site: [] for site in tables}

            def offset(site: str, own: Tensor) -> Tensor:
                ids[site].append(own.flatten())
                return offsets[site][len(ids[site]) - 1].view(*own.shape, -1)

            with Substitute({**self.means, **values}), self._adding(tables, offset):
                return self._outputs(row)[0], ids

        def covariance(*tensors: Tensor) -> Tensor:
            batch = tuple(tensor[None] for tensor in tensors)
            row = replace(x, tensors=batch) if isinstance(x, Parts) else batch[0]
            jacobian = torch.func.jacrev(outputs, argnums=(0, 1), has_aux=True)
            (by_site, by_lookup), ids = jacobian(values, offsets, row)
            roots = [by_site[site] * self.scales[site] for site in values]
            for site in filter(ids.get, tables):
                own = torch.cat(ids[site]).long()
                scaled = torch.cat(by_lookup[site], 1) * F.embedding(own, self.scales[site])
                roots.append(_summed_by_id(scaled, own))
            return reduce(torch.add, (root.flatten(1) @ root.flatten(1).T for root in roots))

        floats = sum(map(Tensor.numel, chain(values.values(), *offsets.values())))
        entries = self.model.architecture.heads[self.head] * floats
        with transformable():
            by_row = torch.vmap(covariance, chunk_size=max(2 * MOST_FLOATS // entries, 1))
            return by_row(*tensors_of(x))

    def _zeros_for_lookups(self, row: Any, tables: Collection[str]) -> Lookups:
        zeros: Lookups = {site: [] for site in tables}

        def note(site: str, ids: Tensor) -> Tensor:
            zeros[site].append(self.means[site].new_zeros(ids.numel(), self.means[site].shape[1]))
            return self.means[site].new_zeros(())

        with Substitute(self.means), self._adding(tables, note):
            self._outputs(row)
        return zeros

    def _adding(self, tables: Iterable[str], added: Callable[[str, Tensor], Tensor]) -> Messenger:
        return _AddToLookups({self.means[site]: site for site in tables}, added)

    def along(self, x: Tensor, drawn: Values, tables: TableNoise) -> Tensor:
        """J(x) δ for the sites that are `drawn`: how the outputs change on the way to them."""
        steps = {name: drawn[name] - mean for name, mean in self.means.items() if name in drawn}

        def outputs_at(share: Tensor) -> Tensor:
            moved = {name: self.means[name] + share * step for name, step in steps.items()}

            def noise(site: str, ids: Tensor) -> Tensor:
                return share * tables.of(site, ids, drawn)

            with Substitute({**self.means, **moved}), self._adding(tables.scales, noise):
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


def _summed_by_id(gradients: Tensor, ids: Tensor) -> Tensor:
    """Lookups of one id share their noise, so their gradients, along axis 1, go to one place."""
    places = torch.searchsorted(ids.sort().values, ids)[:, None].expand_as(gradients)
    return torch.zeros_like(gradients).scatter_add(1, places, gradients)


def _root(covariance: Tensor) -> Tensor:
    """The symmetric one, which unlike the eigenvectors does not jump between similar rows."""
    values, vectors = torch.linalg.eigh(covariance.cpu())
    return (vectors * values.clamp_min(0).sqrt()[:, None] @ vectors.mT).to(covariance)
