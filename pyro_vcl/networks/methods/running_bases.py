"""Each layer's bases in a stream, where one batch is too small to choose them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...core.posterior import Posterior
from .basis import Moments, in_new_bases
from .curvature import squared_gradients

GROWTH = 1.3  # of the rows in the sums, between two decompositions
INPUTS, OUTPUTS, ROWS = "/input_sums", "/output_sums", "/summed_rows"


def with_running_bases(
    fitted: Posterior,
    prior: Posterior,
    uses: Mapping[str, tuple[Tensor, Tensor]],
    rows: int,
    earlier: float,
) -> Posterior:
    """`fitted`, with each layer's `uses` added to its sums, and new bases if those are due.

    The batch has this many `rows`, and the prior had learned the `earlier` ones.
    """
    statistics: dict[str, Tensor] = {}
    rotations, scales = {}, {}
    for site, (a, g) in uses.items():
        known, precision = prior.statistics, prior[site].marginal(site)[1] ** -2
        if len(known.get(site + OUTPUTS, ())) == g.shape[1]:  # unless its head has grown
            moments = Moments(known[site + INPUTS].clone(), known[site + OUTPUTS].clone())
            summed, at_last_turn = known[site + ROWS].tolist()
        else:
            moments, summed, at_last_turn = Moments.of(precision), earlier, earlier
        moments.add(a, g, 1.0)
        summed += rows
        if summed >= GROWTH * at_last_turn:
            turn = rotations[site] = moments.bases()
            scales[site] = (turn.squared().turn(precision) + squared_gradients(a, g, turn)).rsqrt()
            moments, at_last_turn = moments.in_bases(turn), summed
        counts = torch.tensor([summed, at_last_turn], dtype=a.dtype, device=a.device)
        statistics |= {site + INPUTS: moments.inputs, site + OUTPUTS: moments.outputs}
        statistics[site + ROWS] = counts
    return in_new_bases(fitted, prior, rotations, scales).updated(Posterior(statistics=statistics))


def without_sums(posterior: Posterior) -> Posterior:
    """A long fit chooses other bases, in which the sums would be wrong."""
    known = posterior.statistics.items()
    kept = {name: tensor for name, tensor in known if not name.endswith((INPUTS, OUTPUTS, ROWS))}
    return posterior if len(kept) == len(known) else replace(posterior, statistics=kept)
