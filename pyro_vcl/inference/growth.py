"""Giving a head outputs for classes that it has not met before."""

import torch

from .model import MultiHead
from .posterior import Posterior
from .priors import moments


def with_new_outputs(
    model: MultiHead, posterior: Posterior, head: str, start_scale: float, exact: bool
) -> tuple[Posterior, Posterior]:
    """The prior and the starting point for `head`, which the model has already widened.

    New columns get the mean and variance of the initial prior.
    """
    name = model.output_site(head)
    site = model.sites([head])[name]
    _, old_scale = posterior[name].marginal(name)
    columns = slice(old_scale.shape[1], None)
    loc, variance = (t[:, columns] for t in moments(model.initial_prior(name, site), name))
    if exact:
        # Every earlier row had the target 0 for a new class, and that evidence counts: the
        # column has the others' covariance, and the prior's pull on its mean has shrunk.
        scale = old_scale[:, :1].expand_as(loc)
        prior = posterior.widened(
            name, scale.square() * (posterior.bases[name].T @ (loc / variance)), scale
        )
        return prior, prior
    if name in posterior.bases:
        basis = posterior.bases[name]
        loc, variance = basis.T @ loc, basis.square().T @ variance
    start = posterior.widened(name, loc, torch.full_like(loc, start_scale))
    return posterior.widened(name, loc, variance.sqrt()), start
