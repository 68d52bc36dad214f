"""What `Continual` refuses, and what it warns of."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.factors import Joint
from ..core.model import Shape
from ..core.posterior import Posterior
from ..errors import InputError, listing
from .reach import Reach, by_entry
from .state import ContinualState
from .survey import Survey, corner, is_same_support


def require_consistent(
    sites: Survey, state: ContinualState, params: Collection[str], shares_rows: bool
) -> None:
    """Refuse a batch with nothing to learn, or whose sites have changed their meaning.

    With `shares_rows`, the user has confirmed that a site with an entry for each row is global.
    """
    if not sites.latents:
        raise InputError("The model has no continuous latent site. Add a pyro.sample to infer.")
    if carried := sorted(sites.local.intersection(state.posterior)):
        raise InputError(f"{listing(carried)} already has a posterior, so it cannot be local.")
    if others := sorted(sites.amortised - sites.local):
        raise InputError(
            f"Your own guide draws {listing(others)}, which cannot become the next prior. If the "
            "model has such a site in each batch, list it in local=[...]. Otherwise leave it out."
        )
    for name in sites.globals:
        if name in state.posterior:
            _require_carried(name, sites, state, shares_rows)
        centring = name.removesuffix("decentered") + "centered"  # as LocScaleReparam names them
        if name.endswith("_decentered") and centring in params:
            raise InputError(
                f"{name!r} would change its meaning as its centring is learned. Fix the centring, "
                "as in LocScaleReparam(centered=0.0)."
            )
    if known := sorted(sites.observed.intersection(state.posterior)):
        raise InputError(
            f"{listing(known)} was latent in an earlier batch, and is observed in this one. If "
            "each batch has its own, list it in local=[...]."
        )
    if not sites.observed:
        raise InputError("The model observes nothing in this batch. Pass it its targets too.")


def _require_carried(name: str, sites: Survey, state: ContinualState, shares_rows: bool) -> None:
    site = sites.latents[name]
    before, now = tuple(state.posterior[name].shapes[name]), site.shape
    if before != now and not _may_grow(name, before, sites, shares_rows):
        raise InputError(
            f"{name!r} had shape {before} in an earlier batch, and now has {now}. If each batch "
            "has its own, list it in local=[...]. A global site may only grow: along a plate that "
            "is not subsampled, an axis of to_event, or a MultivariateNormal. If it then has an "
            "entry for each row, confirm that it is shared with local=[]."
        )
    landmark, earlier = site.landmark, state.landmarks[name]
    if before != now and landmark.ndim == earlier.ndim:
        landmark = landmark[corner(earlier.shape)]
    if not is_same_support(landmark, earlier):
        raise InputError(
            f"The support of {name!r} is not that of the earlier batches, so its posterior "
            "no longer applies. Give it bounds that do not depend on the batch."
        )


def _may_grow(name: str, before: Shape, sites: Survey, shares_rows: bool) -> bool:
    site = sites.latents[name]
    now, axes, plates = site.shape, site.growing_axes, len(site.plates)
    if site.is_subsampled or len(before) != len(now) or before[axes:] != now[axes:]:
        return False
    sizes = list(zip(before, now, strict=True))
    follows_rows = any(old != new and new in sites.data_sizes for old, new in sizes[plates:])
    is_shared = shares_rows or not (follows_rows or name in sites.per_row)
    return is_shared and all(old <= new for old, new in sizes)


def require_subsampled_apart(sites: Survey, prior: Posterior) -> None:
    for name, site in sites.globals.items():
        if site.is_subsampled and name in prior and isinstance(prior[name], Joint):
            raise InputError(f"A joint guide cannot subsample {name!r}. Use AutoNormal.")


def sites_with_twins(sites: Survey, params: Collection[str]) -> list[str]:
    """The global sites that a parameter is named after, as `u_loc` is after `u`."""
    return [name for name in sites.globals if f"{name}_loc" in params]


def require_no_inner_guide(twins: Collection[str], reach: Reach) -> None:
    for name in twins:
        if name in reach.is_reached and not reach.is_reached[name].any():
            raise InputError(
                f"The data depends on the parameter '{name}_loc', and not on the site {name!r}. "
                "So the model keeps its own guide in parameters, as Pyro's variational GPs do, "
                "and each batch would overwrite the last. Write the likelihood in terms of the "
                f"sampled {name!r}."
            )


def warn_of_likely_mistakes(
    sites: Survey, reach: Reach, state: ContinualState, params: Collection[str], shares_rows: bool
) -> None:
    messages = []
    new = [name for name in sites.globals if name not in state.posterior]
    if (per_row := [name for name in sites.per_row if name in new]) and not shares_rows:
        messages.append(
            f"{listing(per_row)} has an entry for each observation, and will be carried to the "
            "next batch's rows. If each batch has its own, list it in local=[...]. If it is "
            "shared, pass local=[] to confirm that."
        )
    if not state.batches and sites.unmatched:
        messages.append(f"No latent site matches {listing(sites.unmatched)} in local.")
    if new_params := set(params) - set(state.params):
        messages.append(
            f"The parameters {listing(sorted(new_params))} have no posterior. Each batch refits "
            "them, and nothing holds them to earlier batches. To remember their evidence, make "
            "them latent sites with pyro.sample or PyroSample."
        )
    for name in reach.hierarchical.intersection(new):
        is_reached, site = reach.is_reached[name], sites.latents[name]
        if (by_entry(is_reached, site) & by_entry(~is_reached, site)).any():
            messages.append(
                f"No data reaches some values of {name!r}, which will sway the sites that its "
                "prior depends on. If they are groups to come, declare them with pyro.plate in "
                "place of to_event."
            )
    if doubtful := sorted(reach.doubtful & reach.hierarchical & sites.globals.keys()):
        messages.append(
            f"This batch may have no data for some entries of {listing(doubtful)}. They are fitted "
            "all the same, and would then sway the sites that their prior depends on. If they are "
            "groups to come, let the plate grow as their data arrives."
        )
    for message in messages:
        warnings.warn(message, stacklevel=6)


def warn_of_unsaved(modules: Collection[str]) -> None:
    if modules:
        warnings.warn(
            f"The fit changed the buffers of {listing(modules)}, which has no name to save them "
            "under. Make it an attribute of a PyroModule, or call it through a module that has "
            "parameters and is registered with pyro.module.",
            stacklevel=5,
        )


def require_finite_data(args: Any, kwargs: Mapping[str, Any], observed: Mapping[str, Any]) -> None:
    """For a fit that has failed. Some distributions take NaN for a missing value, so not before."""
    named = {f"The observed site {name!r}": value for name, value in observed.items()}
    named |= {f"Argument {number}": value for number, value in enumerate(args, 1)}
    named |= {f"The argument {name!r}": value for name, value in kwargs.items()}
    for name, value in named.items():
        if isinstance(value, Tensor) and value.isnan().any():
            index = torch.atleast_1d(value).isnan().nonzero()[0].tolist()
            raise InputError(
                f"{name} has a NaN at {index}. Drop that row, or put a number there even if it "
                "is masked, since a NaN spoils the gradient behind a mask too."
            )
