"""Forgetting on purpose: q^rate · p^(1 − rate) discounts all the evidence that led from p to q."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor

from ..errors import InputError
from .factors import Diagonal, Factor, Joint
from .posterior import Posterior

Moments = tuple[Tensor, Tensor]
"""The means and the variances of a site's independent Normals."""


def require_rate(forget: object) -> None:
    if isinstance(forget, bool) or not isinstance(forget, Real) or not 0 < float(forget) <= 1:
        raise InputError(
            "forget must be the share of the old evidence to keep at each batch, above 0 and at "
            f"most 1, but is {forget!r}. Try 0.9, or 1 to forget nothing."
        )


def tempered(posterior: Posterior, prior: Mapping[str, Moments], rate: float) -> Posterior:
    """Sites that `prior` lacks keep their factors. `prior` is in the posterior's bases."""
    factors = (
        _tempered(factor, prior, rate) if prior.keys() >= factor.shapes.keys() else factor
        for factor in posterior.factors
    )
    return replace(posterior, factors=tuple(factors))


def _tempered(factor: Factor, prior: Mapping[str, Moments], rate: float) -> Factor:
    def flat(tensor: Tensor) -> Tensor:
        return tensor.cpu().double().flatten()

    mean = torch.cat([flat(prior[site][0]) for site in factor.shapes])
    variance = torch.cat([flat(prior[site][1]) for site in factor.shapes])
    # With P for the prior's share of the new precision, the mean moves by Σ′ P (m₀ − m).
    loc, added = flat(factor.loc), (1 - rate) / variance
    pull, like = added * (mean - loc), factor.loc
    if isinstance(factor, Diagonal):
        new = 1 / (rate / flat(factor.scale) ** 2 + added)
        parts = (part.view_as(like).to(like) for part in (loc + new * pull, new.sqrt()))
        return Diagonal(factor.site, *parts)
    root = factor.factor.cpu().double()
    if factor.scale is None:
        precision = rate * torch.cholesky_inverse(root) + added.diag()
        covariance = torch.cholesky_inverse(torch.linalg.cholesky(precision))
        root = torch.linalg.cholesky(covariance)
        return Joint(factor.shapes, (loc + covariance @ pull).to(like), root.to(like))
    # Woodbury's identity, used twice, shows that the rank stays as it is.
    old = flat(factor.scale) ** 2
    new = 1 / (rate / old + added)
    core = torch.eye(root.shape[1]).to(root) + root.T @ (root * (added * new / old)[:, None])
    outer = root * (rate**0.5 * new / old)[:, None]
    root = torch.linalg.solve_triangular(torch.linalg.cholesky(core), outer.T, upper=False).T
    loc = loc + new * pull + root @ (root.T @ pull)
    return Joint(factor.shapes, loc.to(like), root.to(like), new.sqrt().to(like))
