"""A learner's arguments as JSON, and back. Code cannot be stored, so it is marked as custom."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from ..catalogue import GUIDES, name_of
from ..errors import InputError

CUSTOM = "custom"


class Codec(NamedTuple):
    describe: Callable[[Any], Any]
    build: Callable[[Any], Any]


def describe(spec: Any, codecs: Mapping[str, Codec]) -> dict[str, Any]:
    """Every field of the dataclass `spec`. One that has no codec must be JSON already."""
    values = {field.name: getattr(spec, field.name) for field in fields(spec)}
    return {
        name: codecs[name].describe(value) if name in codecs and value is not None else value
        for name, value in values.items()
    }


def arguments(
    stored: Mapping[str, Any], given: Mapping[str, Any], codecs: Mapping[str, Codec], call: str
) -> dict[str, Any]:
    """A learner's arguments: those `given`, and the `stored` ones for the rest.

    `call` is how the user's call of `load` begins, for the message that asks for more.
    """
    wanted = {name: value for name, value in stored.items() if name not in given}
    if missing := [name for name, value in wanted.items() if value == CUSTOM]:
        raise InputError(
            f"it was saved with your own {' and '.join(missing)}, and a file holds no code. Use "
            f"{call}, {', '.join(f'{name}=...' for name in missing)})."
        )
    return dict(given) | {
        name: codecs[name].build(value) if name in codecs and value is not None else value
        for name, value in wanted.items()
    }


def _are_plain(options: Mapping[str, Any]) -> bool:
    return all(value is None or isinstance(value, Real) for value in options.values())


def _describe_guide(guide: Any) -> object:
    options: dict[str, Any] = {}
    if isinstance(guide, partial) and not guide.args:
        guide, options = guide.func, guide.keywords
    name = guide if isinstance(guide, str) else name_of(guide, GUIDES)
    return {"name": name, "options": options} if name and _are_plain(options) else CUSTOM


def _build_guide(stored: Mapping[str, Any]) -> Any:
    name, options = stored["name"], stored["options"]
    return partial(GUIDES[name].load(), **options) if options else name


CODE = Codec(lambda _: CUSTOM, lambda _: None)
INFERENCE_CODECS = {"guide": Codec(_describe_guide, _build_guide), "loss": CODE, "optim": CODE}
"""For the arguments that `VCL` and `Continual` share."""
