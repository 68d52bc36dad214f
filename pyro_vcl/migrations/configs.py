"""Configs. An old one keeps the defaults and the recipes that it was written for."""

import tomllib
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from . import require_format

if TYPE_CHECKING:
    from ..config.sections import Section

FORMAT = 5
# A saved config lists every setting, so it has all of these. Nobody writes them all by hand.
IN_EVERY_SAVED_CONFIG = {"objective", "kl_weight", "rank", "curvature_weight", "draws", "seed"}


@cache
def _frozen(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(f"{name}.toml").read_text("utf-8"))


def _first(group: str) -> dict[str, Any]:
    settings = dict(_frozen("first_settings")[group])
    return dict.fromkeys(settings.pop("unset")) | settings


FIRST_MODEL_SETTINGS = _first("model")
FIRST_RUN_SETTINGS = FIRST_MODEL_SETTINGS | _first("run")


def is_saved(settings: Mapping[str, Any]) -> bool:
    """Whether these are the resolved settings of a run or a model, and not a user's choices."""
    return settings.keys() >= IN_EVERY_SAVED_CONFIG


def migrate_file(
    source: object, document: dict[str, Any], assumed: int
) -> tuple[dict[str, Any], int]:
    """A file's settings, and the format whose defaults it needs. `assumed` is for one with none."""
    found = document.pop("format", min(assumed, 3) if "unless_tuned" in document else assumed)
    found = require_format(source, found, FORMAT)
    if found < 3:  # which knew only Adam's steps
        document = {"variances": "adam", **document}
    if found == 1 and is_saved(document):  # a user who wrote an ignored weight meant it
        document = without_ignored_weights(document)
    return document, max(found, 3)


def without_ignored_weights(saved: dict[str, Any]) -> dict[str, Any]:
    """In format 1, the exact guide ignored the objective's weights."""
    if saved["guide"] != "exact":
        return saved
    return saved | {"objective": "elbo", "kl_weight": 1.0, "refine_kl_weight": None}


def frozen_recipe(name: str, version: int) -> dict[str, Any] | None:
    """A shipped recipe as that format had it, or `None` if today's file stands."""
    recipe = _frozen(f"format_{max(version, 3)}").get(name) if version < FORMAT else None
    if recipe is None or name != "default" or version > 3:
        return recipe
    return {k: value for k, value in FIRST_MODEL_SETTINGS.items() if value is not None} | recipe


def migrate_sections(unfold: Callable[[int], list["Section"]]) -> list["Section"]:
    """`unfold` gives the sections of the defaults and the layers, with one format's recipes."""
    sections = unfold(FORMAT)
    oldest = min(section.source.format for section in sections)
    if oldest == 3:
        return _with_format_3_variances(_without_tuned_recipes(unfold(3)))
    return sections if oldest == FORMAT else unfold(oldest)


def _without_tuned_recipes(sections: list["Section"]) -> list["Section"]:
    """A file that is `unless_tuned` is left out if a later one sets how a network learns."""
    tuning = FIRST_MODEL_SETTINGS.keys() - {
        "seed",
        "draws",
        "coreset",
        "coreset_use",
        "size",
        "budget",
    }
    tops, dropped = [section for section in sections if not section.conditions], []
    for number, (settings, source, _) in enumerate(tops, 1):
        gives_way = settings.pop("unless_tuned", False) if source.format == 3 else False
        if not isinstance(gives_way, bool):
            raise InputError(f"unless_tuned must be true or false, but is {gives_way!r}.")
        if gives_way and any(tuning & later.settings.keys() for later in tops[number:]):
            dropped.append(source)
            message = f"Your settings tune a network, so {source.name} is left out."
            warnings.warn(message, stacklevel=1)
    return [section for section in sections if section.source not in dropped]


def _with_format_3_variances(sections: list["Section"]) -> list["Section"]:
    """Only plain VCL on a benchmark took natural steps by default."""
    defaults, *others = sections
    given = {k: v for other in others if not other.conditions for k, v in other.settings.items()}
    if (given.get("objective", "elbo"), given.get("start", "restart")) != ("elbo", "restart"):
        return sections
    plain = ("data", "benchmark"), ("method", "vcl"), ("guide", "normal")
    natural = defaults._replace(settings={"variances": "natural"}, conditions=plain)
    return [defaults, natural, *others]
