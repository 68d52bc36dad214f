"""Draws of a model's sites."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from ..errors import InputError


@torch.no_grad()
def draw_sites(
    model: Callable[..., Any], draws: int, args: Any, kwargs: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Each site's values along a new first axis, which `Predictive` would pad for its plates."""
    runs = []
    for _ in range(draws):
        trace = prune_subsample_sites(poutine.trace(model).get_trace(*args, **kwargs))
        sites = (site for site in trace.nodes.values() if site["type"] == "sample")
        values = {s["name"]: s["value"] for s in sites if not isinstance(s["fn"], dist.Unit)}
        runs.append({name: torch.as_tensor(value) for name, value in values.items()})
    layouts = [{name: value.shape for name, value in run.items()} for run in runs]
    if any(layout != layouts[0] for layout in layouts):
        raise InputError(
            "The model's sites differ from one draw to the next, so they cannot be stacked. Ask "
            "for draws=1 in each call."
        )
    return {name: torch.stack([run[name] for run in runs]) for name in runs[0]}
