"""How configs of formats 1 to 3 resolve. There, one setting could change many others."""

import tomllib
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any

from ..catalogue import BENCHMARKS
from . import documents
from .documents import Document, Source
from .sections import Section
from .settings import ModelConfig

TUNING = ModelConfig.model_fields.keys() - {"seed", "draws", "coreset", "size", "budget"}
# On a benchmark, a run with these settings took natural steps by default.
PLAIN = {"guide": "normal", "method": "vcl", "objective": "elbo", "start": "restart"}


@cache
def _recipes() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("format_3.toml").read_text("utf-8"))


def read(name: str) -> Document:
    """A shipped recipe as it was then, or else any recipe or file."""
    if name not in _recipes():
        return documents.read(name)
    return Document(_recipes()[name], Source(f"recipe {name}, format 3", False, True, 3))


def field_defaults() -> dict[str, Any]:
    """The defaults of the config's fields that have changed since."""
    settings = {key: value for key, value in _recipes()["default"].items() if key != "when"}
    return {**settings, "variances": "adam"}


def without_tuned_recipes(sections: Sequence[Section]) -> list[Section]:
    """A file that is `unless_tuned` is left out if a later one sets how a network learns."""
    tops = [section for section in sections if not section.conditions]
    dropped = [
        top.source
        for number, top in enumerate(tops, 1)
        if top.settings.get("unless_tuned")
        and any(TUNING & later.settings.keys() for later in tops[number:])
    ]
    for source in dropped:
        warnings.warn(f"Your settings tune a network, so {source.name} is left out.", stacklevel=1)
    return [section for section in sections if section.source not in dropped]


def variances(sections: Sequence[Section], facts: Mapping[str, str]) -> str:
    """How the variances are updated by default."""
    given: dict[str, Any] = {}
    for section in sections[1:]:  # the first has the fields' defaults
        if not section.conditions:
            given |= section.settings
    given |= facts
    is_plain = all(given.get(key, value) == value for key, value in PLAIN.items())
    return "natural" if is_plain and facts["tasks"] in BENCHMARKS else "adam"
