"""A network's derivatives in its sites, at the posterior's means."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.posterior import Posterior
from ..layers.affine import affine
from ..layers.substitute import Record, Recorder, Substitute
from ..parts import Parts, tensors_of
from .failures import NETWORK_ERRORS
from .groups import MOST_FLOATS, transformable
from .multi_head import MultiHead
from .predictive import Values
from .scores import ScoreSizes
from .table_noise import TableNoise

NUDGE = 0.02  # of a draw, in a finite difference
OUTPUTS = "/outputs"  # after a dense layer's site, it names the standard noise of its outputs
TABLES = "/tables"  # the share of the tables' noise that is added

Lookups = dict[str, list[Tensor]]
"""For each table, a tensor for each time that a row looks it up."""


class Tangent:
    """For one chunk of rows, `x`."""

    def __init__(self, model: MultiHead, posterior: Posterior, head: str, x: Tensor) -> None:
        self.model, self.head, self.x, self.stemmed = model, head, x, model.stemmed(x)
        marginals = {name: posterior[name].marginal(name) for name in model.active}
        self.means = {name: mean for name, (mean, _) in marginals.items()}
        self.scales = {name: scale for name, (_, scale) in marginals.items()}
        self.scores = ScoreSizes()  # of the mean network's pass

    def _outputs(self, row: Any = None) -> Tensor:
        """Of the chunk, or of a `row` of it."""
        stemmed, rows = (self.stemmed, len(self.x)) if row is None else (self.model.stemmed(row), 1)
        return self.model.head_outputs(self.head, self.model.features(self.head, stemmed, rows))[0]

    def _mean_pass(self, sites: Collection[str]) -> tuple[Tensor, list[Record]]:
        with Recorder(self.means) as recorder, self.scores:
            outputs = self._outputs()
        return outputs, [record for record in recorder.records if record.layer.site in sites]

    def _deviations(self, record: Record) -> Tensor:
        """Of a dense layer's outputs: √(a²ᵀS), for inputs a and variances S."""
        return affine(record.inputs.square(), self.scales[record.layer.site].square()).sqrt_()

    def with_deviations(self, sites: Collection[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean network's outputs, and the deviations of these dense layers' own."""
        outputs, records = self._mean_pass(sites)
        return outputs.detach(), {each.layer.site: self._deviations(each) for each in records}

    def with_covariance(self, sites: Collection[str]) -> tuple[Tensor, Tensor]:
        """The mean network's outputs, and for each row their covariance from these dense layers.

        For deviations d and gradients g, each adds Σⱼ gₖⱼ gₗⱼ dⱼ² to outputs k and l.
        """
        with torch.set_grad_enabled(bool(sites)):
            outputs, records = self._mean_pass(sites)
        rows, count = outputs.shape[:-1].numel(), outputs.shape[-1]
        covariance = outputs.new_zeros(rows, count, count)
        recorded, units = [record.output for record in records], outputs.new_ones(count).diag()
        by_output = [
            torch.autograd.grad(
                outputs, recorded, unit.expand_as(outputs), True, materialize_grads=True
            )
            for unit in (units if records else ())
        ]
        for record, *gradients in zip(records, *by_output, strict=True):
            g = (torch.stack(gradients, 1) * self._deviations(record)[:, None])[:rows]
            covariance.baddbmm_(g, g.mT)
        return outputs.detach(), covariance

    def by_jacobians(self, sites: Collection[str]) -> Tensor:
        """For each row, the outputs' covariance J S Jᵀ from sites of any kind.

        A large table's Jacobian is taken in what the row looks up, and not in the whole table.
        """
        x: Tensor | Parts = self.x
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
        floats += self.scores.largest // len(x)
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

    def along(self, drawn: Values, tables: TableNoise, deviations: Values) -> Tensor:
        """J(x) δ: how the outputs change on the way to what is `drawn`.

        A dense layer that has `deviations` has had only its outputs drawn. The start does not
        depend on the draw, so under `vmap` the mean network runs once for all.
        """
        start = {name: mean for name, mean in self.means.items() if name in drawn}
        steps = {name: drawn[name] - mean for name, mean in start.items()}
        for site, own in deviations.items():
            start[site + OUTPUTS] = own.new_zeros(own.shape[-1])
            steps[site + OUTPUTS] = drawn[site + OUTPUTS]
        start[TABLES] = torch.zeros((), device=self.model.device)
        steps[TABLES] = start[TABLES] + 1

        def outputs_at(values: Values) -> Tensor:
            def noise(site: str, ids: Tensor) -> Tensor:
                return values[TABLES] * tables.of(site, ids, drawn)

            with (
                Substitute({**self.means, **values}),
                self._adding(tables.scales, noise),
                _AddToOutputs(deviations, values),
            ):
                return self._outputs()

        try:
            with transformable():
                return torch.func.jvp(outputs_at, (start,), (steps,))[1]
        except NETWORK_ERRORS:  # the same rows have just run, so some operation has no forward mode
            ahead, behind = (
                outputs_at({name: start[name] + share * steps[name] for name in steps})
                for share in (NUDGE, -NUDGE)
            )
            return (ahead - behind) / (2 * NUDGE)


class _AddToOutputs(Messenger):
    def __init__(self, deviations: Values, noise: Values) -> None:
        super().__init__()
        self.deviations, self.noise = deviations, noise

    def _pyro_post_preactivation(self, msg: Message) -> None:
        if (site := msg["args"][0].site) in self.deviations:
            msg["value"] = msg["value"] + self.deviations[site] * self.noise[site + OUTPUTS]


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
