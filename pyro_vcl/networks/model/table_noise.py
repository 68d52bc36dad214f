"""A prediction's noise for only those rows of a large embedding that it looks up."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.posterior import Diagonal, Posterior
from .multi_head import MultiHead
from .predictive import Values

LEAST_POOL, POOL_FOR_A_DRAW, PRIME = 2**16, 64, 2**31 - 1


def large_tables(model: MultiHead, posterior: Posterior) -> list[str]:
    return [s for s in model.architecture.large_tables if isinstance(posterior[s], Diagonal)]


class TableNoise:
    """An id's noise is a window of one pool of Normals, at a place that a draw's key hashes it to.

    So it does not depend on which other ids are looked up. The hash is pairwise independent, and
    the pool is so large that its own error is an eighth of that of the average, or less.
    """

    def __init__(
        self, posterior: Posterior, sites: Collection[str], draws: int, generator: torch.Generator
    ) -> None:
        self.scales = {site: posterior[site].marginal(site)[1] for site in sites}
        self.generator, self.windows = generator, {}
        for site, scale in self.scales.items():
            pool = scale.new_empty(max(LEAST_POOL, POOL_FOR_A_DRAW * draws) + scale.shape[1])
            self.windows[site] = pool.normal_(generator=generator).unfold(0, scale.shape[1], 1)

    def keys(self) -> Values:
        """They stand for one draw of the tables."""
        generator = self.generator
        return {
            key_name(site): torch.randint(PRIME, (2,), generator=generator, device=scale.device)
            for site, scale in self.scales.items()
        }

    def of(self, site: str, ids: Tensor, drawn: Values) -> Tensor:
        """What the draw adds to the means of these rows."""
        (slope, shift), windows = drawn[key_name(site)], self.windows[site]
        places = (ids.long() * slope + shift) % PRIME % len(windows)
        return F.embedding(places, windows).mul_(F.embedding(ids, self.scales[site]))


def key_name(site: str) -> str:
    return f"{site}/key"
