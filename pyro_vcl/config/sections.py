"""Layers of settings, unfolded into a flat list of checked sections, and merged again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..catalogue import BENCHMARKS, NETWORKS, SCENARIOS
from ..errors import InputError, unknown
from ..migrations.configs import is_saved, migrate_sections
from .documents import FLAGS, Layer, Source, normalised, read, table
from .run import RunConfig
from .settings import ModelConfig, choices, flag

# What `when.tasks` calls data that is not a built-in benchmark.
OWN_DATA, OWN_REGRESSION, OWN_BENCHMARK = "own-data", "own-regression", "own-benchmark"
LEARNERS = ("exact-head", "network")
ONLY_FLAGS = ("device", "data_dir", "out", "resume", "overwrite", "json", "jobs", "scheduler")

# They are decided in this order, so a `when` section may set those that follow its own.
CONDITIONS: dict[str, Sequence[str]] = {
    "tasks": [*BENCHMARKS, OWN_DATA, OWN_REGRESSION, OWN_BENCHMARK],
    "data": ["benchmark", "own"],
    "scenario": SCENARIOS,
    "method": choices(RunConfig.model_fields["method"].annotation),
    "network": NETWORKS,
    "guide": choices(RunConfig.model_fields["guide"].annotation),
    "variances": choices(RunConfig.model_fields["variances"].annotation),
}

Conditions = tuple[tuple[str, str], ...]


class Section(NamedTuple):
    """Settings that apply where all of `conditions` hold."""

    settings: dict[str, Any]
    source: Source
    conditions: Conditions = ()


def checked_sections(layers: Sequence[Layer]) -> list[Section]:
    """Those of the defaults, and then of each layer."""

    def unfold(version: int) -> list[Section]:
        reader = partial(read, version=version)
        return [part for layer in (reader("default"), *layers) for part in unfolded(layer, reader)]

    sections = migrate_sections(unfold)
    for section in sections:
        for key, value in section.settings.items():
            check_setting(key, value)
    return sections


def unfolded(
    layer: Layer, read: Callable[[str], Layer], recipes: tuple[str, ...] = ()
) -> Iterator[Section]:
    """The sections of `layer`, in order. Each comes after those of the recipe that it names."""
    source = getattr(layer, "source", FLAGS)
    is_whole = layer.keys() >= ModelConfig.model_fields.keys()  # a model's own settings
    if is_whole or (source.is_file and is_saved(layer)):
        source = source._replace(is_users=False)
    for settings, conditions in _tables(layer, ()):
        recipe = settings.pop("recipe", None)
        if recipe is not None:
            check_setting("recipe", recipe)
            if recipe in recipes:
                raise InputError(f"The recipe {recipe!r} starts from itself. Remove its `recipe`.")
            for section in unfolded(read(recipe), read, (*recipes, recipe)):
                yield section._replace(conditions=conditions + section.conditions)
        yield Section(settings, source, conditions)


def _tables(layer: Layer, conditions: Conditions) -> Iterator[tuple[dict[str, Any], Conditions]]:
    """The layer's own settings, and then those of each of its `when` tables."""
    settings = normalised(layer)
    when = table(settings.pop("when", {}), "when")
    yield settings, conditions
    for key, cases in when.items():
        for value, inner in table(cases, f"when.{key}").items():
            _check_section(table(inner, f"when.{key}.{value}"), (*conditions, (key, value)))
            yield from _tables(inner, (*conditions, (key, value)))


def check_setting(key: str, value: Any) -> None:
    """Refuse a wrong name or value, even one that a later layer would replace."""
    if key in ONLY_FLAGS:
        raise InputError(f"{key} is not a setting of the experiment. Pass it as {flag(key)}.")
    if key in ("grid", "variants", "quick", "report"):
        raise InputError("This config describes many runs. Run it with `pyro-vcl sweep`.")
    if key == "recipe":
        if not isinstance(value, str):
            raise InputError(f"recipe must be a recipe's name or a path, but is {value!r}.")
    elif key == "learner":
        if value not in LEARNERS:
            raise unknown("learner", value, LEARNERS)
    else:
        RunConfig.parsed({key: value})


def _check_section(settings: Layer, conditions: Conditions) -> None:
    key, value = conditions[-1]
    if key not in CONDITIONS:
        raise unknown("condition", key, CONDITIONS)
    if value not in CONDITIONS[key]:
        raise unknown(f"value of when.{key}", value, CONDITIONS[key])
    order = list(CONDITIONS)
    decided = order[: max(order.index(key) for key, _ in conditions) + 1]
    for name in normalised(settings):
        if name in (*decided, "learner"):
            raise InputError(f"[when.{key}.{value}] cannot set {name}. Move it to the top.")


def merged(
    sections: Sequence[Section], facts: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, Source]]:
    """The settings of the sections whose conditions are among `facts`, and each one's source."""
    values: dict[str, Any] = {}
    sources: dict[str, Source] = {}
    for settings, source, conditions in sections:
        if all(facts.get(key) == value for key, value in conditions):
            settings = _implied(settings, values) | settings
            values |= settings
            sources |= dict.fromkeys(settings, source)
    return values, sources


def _implied(settings: Layer, earlier: Layer) -> dict[str, Any]:
    """A coreset or a scenario replaces an earlier one whole, so that flags never clash with it."""
    implied: dict[str, Any] = {}
    if settings.get("scenario"):
        implied["heads"] = "multi" if settings["scenario"] == "task" else "single"
    elif earlier.get("scenario") and settings.get("heads", earlier["heads"]) != earlier["heads"]:
        implied["scenario"] = None
    is_sized = settings.get("size") is not None or settings.get("budget") is not None
    if is_sized or settings.get("coreset") == "none":
        implied |= {key: None for key in ("size", "budget") if key in earlier}
    if is_sized and earlier.get("coreset", "none") == "none":
        implied["coreset"] = "random"
    return implied
