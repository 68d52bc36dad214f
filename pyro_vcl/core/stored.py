"""A posterior or a history as the JSON and the tensors of a model file, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .history import History
from .posterior import Diagonal, Factor, Joint, Posterior

BY_SITE = {"bases": "basis", "output_bases": "output_basis", "statistics": "statistics"}
HISTORY_FACTS = ("converged", "learned", "variances", "precision")


def store_posterior(posterior: Posterior, prefix: str, tensors: dict[str, Tensor]) -> Any:
    """Add its tensors to `tensors`, and return the JSON that describes them."""
    for number, factor in enumerate(posterior.factors):
        for key, value in vars(factor).items():
            if isinstance(value, Tensor):
                tensors[f"{prefix}/{number}/{key}"] = value
    for key, folder in BY_SITE.items():
        tensors |= {f"{prefix}/{folder}/{site}": t for site, t in getattr(posterior, key).items()}
    factors = [list(factor.shapes.items()) for factor in posterior.factors]
    return {"factors": factors} | {key: list(getattr(posterior, key)) for key in BY_SITE}


def restore_posterior(stored: Any, prefix: str, tensors: Mapping[str, Tensor]) -> Posterior:
    factors: list[Factor] = []
    for number, sites in enumerate(stored["factors"]):
        key = f"{prefix}/{number}"
        loc, scale = tensors[f"{key}/loc"], f"{key}/scale"
        if f"{key}/factor" in tensors:
            shapes = {site: tuple(shape) for site, shape in sites}
            factors.append(Joint(shapes, loc, tensors[f"{key}/factor"], tensors.get(scale)))
        else:
            factors.append(Diagonal(sites[0][0], loc, tensors[scale]))
    by_site = {
        key: {site: tensors[f"{prefix}/{folder}/{site}"] for site in stored[key]}
        for key, folder in BY_SITE.items()
    }
    posterior = Posterior(tuple(factors), **by_site)
    if not posterior.is_finite():
        raise ValueError(f"its {prefix} is not finite")
    return posterior


def store_history(fits: Sequence[History], tensors: dict[str, Tensor]) -> list[dict[str, Any]]:
    stored = []
    for number, fit in enumerate(fits):
        if fit.epochs:
            curves = [fit.epochs, fit.log_likelihood, *fit.kl_by_layer.values()]
            tensors[f"history/{number}"] = torch.tensor(curves, dtype=torch.float64, device="cpu")
        facts = {name: getattr(fit, name) for name in HISTORY_FACTS}
        stored.append({"layers": list(fit.kl_by_layer), **facts})
    return stored


def restore_history(stored: Any, tensors: Mapping[str, Tensor]) -> tuple[History, ...]:
    fits = []
    for number, fit in enumerate(stored):
        curves = tensors.get(f"history/{number}")
        epochs, likelihood, *kl = map(tuple, [[], []] if curves is None else curves.tolist())
        by_layer = dict(zip(fit["layers"], kl, strict=True))
        facts = {name: fit[name] for name in HISTORY_FACTS}
        fits.append(History(tuple(map(int, epochs)), likelihood, by_layer, **facts))
    return tuple(fits)
