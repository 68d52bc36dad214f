"""Noticing a variance that nothing confines, whose ELBO would rise without end."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.factors import Diagonal, Factor, Joint
from ..core.guides import Fit, freeze, start_at
from ..core.posterior import Posterior
from ..errors import DivergenceError, listing

SUSPECT_RATIO = 30  # of a fitted deviation to its prior's spread
WIDENING = 1000


def require_confined(
    guide: Any,
    fit: Fit,
    spreads: Mapping[str, Tensor],
    losses: Callable[[], Tensor],
    is_still_rising: bool = False,
) -> None:
    """A deviation far above its prior's may be right, as under a parent that has grown.

    But then a far wider one must raise the `losses`. That misses a flat ridge across sites, which
    shows as a huge deviation in a fit that `is_still_rising` at its end, or that rounding stopped.
    """
    q, unconfined = freeze(guide, fit), []
    for name, spread in spreads.items():
        ratios = q.stddev(name) / spread
        is_suspect = ratios > SUSPECT_RATIO
        is_huge = (ratios > WIDENING).any() and (is_still_rising or _is_singular(q[name]))
        if is_huge or (is_suspect.any() and _gains_by_widening(guide, q, name, is_suspect, losses)):
            unconfined.append(name)
    _refuse(unconfined)


def _is_singular(factor: Factor) -> bool:
    """Whether some entry follows from the others, up to about the rounding of its own width."""
    if not isinstance(factor, Joint) or factor.scale is not None:
        return False
    rounding = 100 * torch.finfo(factor.loc.dtype).eps * factor.factor.norm(dim=1)
    return bool((factor.factor.diagonal() < rounding).any())


def require_finite_variances(q: Posterior) -> None:
    _refuse([name for name in q if q.stddev(name).square().isinf().any()])


def _refuse(unconfined: list[str]) -> None:
    if unconfined:
        raise DivergenceError(
            f"diverged: the variance of {listing(unconfined)} grows without limit, as neither its "
            "prior nor the data confines it. Give it a proper prior, and an angle a bounded one, "
            "such as Uniform(-pi, pi)."
        )


@torch.no_grad()
def _gains_by_widening(
    guide: Any, q: Posterior, name: str, where: Tensor, losses: Callable[[], Tensor]
) -> bool:
    loc, scale = q[name].marginal(name)
    wide = scale.where(~where, WIDENING * scale)
    if wide.square().isinf().any():
        return True
    if not isinstance(guide, torch.nn.Module):
        return False
    saved, found = {leaf: leaf.clone() for leaf in guide.parameters()}, []
    try:
        for each in (scale, wide):
            start_at(guide, q.updated(Posterior([Diagonal(name, loc, each)])))
            found.append(losses())
    except torch.linalg.LinAlgError:
        return False
    finally:
        for leaf, value in saved.items():
            leaf.data = value
    narrow, widened = found
    return bool(widened.isfinite().all() and (widened < narrow).double().mean() > 0.25)
