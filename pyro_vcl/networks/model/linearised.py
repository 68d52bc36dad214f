"""Pushing a posterior through the network's tangent at its mean (Immer, Korzepa and Bauer, 2021).

For the means M and a draw M + δ, the outputs are f(x; M) + J(x) δ. A curvature describes that
tangent, so draws through the real network stray where such a posterior is wide.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from ...core.posterior import Diagonal, Posterior
from .failures import NETWORK_ERRORS
from .groups import MOST_FLOATS, group_size, in_groups
from .multi_head import MultiHead
from .predictive import Draws, Values
from .table_noise import TableNoise, large_tables
from .tangent import OUTPUTS, Tangent

MOST_OUTPUTS = 32  # with more, a backward pass for each costs more than a tangent for each draw
JACOBIAN_FOR_A_DRAW = 2**13  # entries of a row's Jacobian that cost about as much as one tangent
GROUP_FLOATS = 2**23  # of an activation, over the draws that share a pass of the mean network


@dataclass(frozen=True)
class Linearised:
    """A `Pushforward`. With few outputs, sites add to their covariance in closed form.

    With many, a dense layer draws only its own outputs. Both are right for each row alone. With
    `whole_networks` every site is drawn, which is right for rows together.
    """

    draws: int
    seed: int
    whole_networks: bool = False

    def __call__(
        self, model: MultiHead, posterior: Posterior, head: str, chunks: Iterable[Tensor]
    ) -> Iterator[Iterator[Draws]]:
        architecture = model.architecture
        moving = architecture.trunk.sites.keys() | architecture.norm_sites(head)
        moving |= {name for name, site in model.active.items() if site.is_weight}
        dense, small = self._not_drawn(model, posterior, head, moving)

        def draws_for(chunk: Tensor) -> Iterator[Draws]:
            tangent = Tangent(model, posterior, head, chunk)
            if architecture.heads[head] <= MOST_OUTPUTS:
                centre, root, closed = _in_closed_form(tangent, dense, small)
                deviations: Values = {}
            else:
                centre, deviations = tangent.with_deviations(dense)
                root, closed = None, []
            generator = torch.Generator(model.device).manual_seed(self.seed)
            drawn_tables = [site for site in large_tables(model, posterior) if site not in closed]
            tables = TableNoise(posterior, drawn_tables, self.draws, generator)
            factors = posterior.without([*closed, *dense, *tables.scales]).factors

            def draw() -> Values:
                noise = {
                    site + OUTPUTS: own.new_empty(own.shape[-1]).normal_(generator=generator)
                    for site, own in {"": centre, **deviations}.items()
                }
                drawn = {site: v for each in factors for site, v in each.draw(generator).items()}
                return {**noise, **drawn, **tables.keys()}

            def run(drawn: Values) -> Tensor:
                outputs = centre if root is None else centre + root @ drawn[OUTPUTS]
                if moving <= {*closed}:
                    return outputs
                return outputs + tangent.along(drawn, tables, deviations)

            first = draw()
            widest = len(chunk) * architecture.widest_activation
            floats = max(widest, centre.numel(), tangent.scores.largest)
            size = group_size(GROUP_FLOATS // floats, first)
            return in_groups(run, chain([first], (draw() for _ in range(self.draws - 1))), size)

        return map(draws_for, chunks)

    def _not_drawn(
        self, model: MultiHead, posterior: Posterior, head: str, moving: Collection[str]
    ) -> tuple[list[str], list[str]]:
        """The dense layers that a row meets once, and the other sites if they are small enough."""
        architecture, outputs = model.architecture, model.architecture.heads[head]
        if self.whole_networks:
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


def _in_closed_form(
    tangent: Tangent, dense: list[str], small: list[str]
) -> tuple[Tensor, Tensor | None, list[str]]:
    """The mean network's outputs, a root of their covariance, and the sites that it covers."""
    (centre, covariance), closed = tangent.with_covariance(dense), dense
    with suppress(*NETWORK_ERRORS):  # of a network that `vmap` cannot take
        if small:
            covariance, closed = tangent.by_jacobians(small) + covariance, dense + small
    return centre, _root(covariance).view(*centre.shape, -1) if closed else None, closed


def _root(covariance: Tensor) -> Tensor:
    """The symmetric one, which unlike the eigenvectors does not jump between similar rows."""
    values, vectors = torch.linalg.eigh(covariance.cpu())
    return (vectors * values.clamp_min(0).sqrt()[:, None] @ vectors.mT).to(covariance)
