"""A posterior or a history as the JSON and the tensors of a model file, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .history import CURVES_KEPT, History
from .posterior import Diagonal, Factor, Joint, Posterior

BY_SITE = {"bases": "basis", "output_bases": "output_basis", "statistics": "statistics"}
HISTORY_FACTS: dict[str, tuple[Any, ...]] = {  # an old fit's are stored by their places here
    "converged": (None, False, True),
    "learned": (None, False, True),
    "variances": (None, "natural", "separate", "adam"),
    "precision": ("full", "bfloat16"),
}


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
    if old := fits[:-CURVES_KEPT]:
        tensors |= _as_tables(old)
    for number, fit in enumerate(fits[-CURVES_KEPT:]):
        if fit.epochs:
            curves = [fit.epochs, fit.log_likelihood, *fit.kl_by_layer.values()]
            tensors[f"history/{number}"] = torch.tensor(curves, dtype=torch.float64, device="cpu")
        facts = {name: getattr(fit, name) for name in HISTORY_FACTS}
        stored.append({"layers": list(fit.kl_by_layer), **facts})
    return stored


def restore_history(stored: Any, tensors: Mapping[str, Tensor]) -> tuple[History, ...]:
    fits = _from_tables(tensors) if "history/old/records" in tensors else []
    for number, fit in enumerate(stored):
        curves = tensors.get(f"history/{number}")
        epochs, likelihood, *kl = map(tuple, [[], []] if curves is None else curves.tolist())
        by_layer = dict(zip(fit["layers"], kl, strict=True))
        facts = {name: fit[name] for name in HISTORY_FACTS}
        fits.append(History(tuple(map(int, epochs)), likelihood, by_layer, **facts))
    return tuple(fits)


def _as_tables(fits: Sequence[History]) -> dict[str, Tensor]:
    """A row for each fit. One with no records has the epoch 0."""
    records = [
        (f.epochs[-1], f.log_likelihood[-1], f.kl[-1]) if f.epochs else (0, 0, 0) for f in fits
    ]
    facts = [[known.index(getattr(f, name)) for name, known in HISTORY_FACTS.items()] for f in fits]
    return {
        "history/old/records": torch.tensor(records, dtype=torch.float64, device="cpu"),
        "history/old/facts": torch.tensor(facts, dtype=torch.uint8, device="cpu"),
    }


def _from_tables(tensors: Mapping[str, Tensor]) -> list[History]:
    fits = []
    rows = tensors["history/old/records"].tolist(), tensors["history/old/facts"].tolist()
    for (epoch, likelihood, kl), places in zip(*rows, strict=True):
        curves: Any = ((int(epoch),), (likelihood,), {"other": (kl,)}) if epoch else ()
        named = zip(HISTORY_FACTS.items(), places, strict=True)
        fits.append(History(*curves, **{name: known[place] for (name, known), place in named}))
    return fits
