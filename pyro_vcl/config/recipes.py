"""Resolving a run's settings. From the weakest to the strongest, they come from:

1. the config's fields, and what the method or the guide declares;
2. configs/default.toml, which has what was tuned for one benchmark;
3. the layers: a recipe, a file, and flags.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from ..catalogue import BASELINES, BENCHMARKS, NETWORKS, guide_named, guide_variant, scenario_of
from ..core.schedule import Schedule, resolve_fits
from ..errors import InputError, unknown
from ..files import user_path
from .documents import Layer, Source, read
from .own_code import explained, is_own_code
from .run import RunConfig
from .sections import (
    OWN_BENCHMARK,
    OWN_DATA,
    OWN_REGRESSION,
    Section,
    checked_sections,
    merged,
    unfolded,
)
from .settings import ModelConfig, flag, is_for_numbers
from .usage import Cause, unused

DEFAULT = Source("default", is_users=False)

Config = TypeVar("Config", bound=ModelConfig)


@dataclass(frozen=True)
class Resolution(Generic[Config]):
    """A config, and where each of its settings came from."""

    config: Config
    sources: Mapping[str, Source]

    @cached_property
    def unused(self) -> dict[str, Cause]:
        return unused(self.config)

    def warnings(self) -> list[str]:
        """One for each setting that the user gave, and that has no effect."""
        messages = []
        for key, cause in self.unused.items():
            source = self.sources[key]
            if source.is_users and getattr(self.config, key) is not None:
                name = f"{key}, which {source.name} sets" if source.is_file else flag(key)
                messages.append(cause.warning(name))
        return messages


def resolve(layers: Sequence[Layer], kind: type[Config], regression: bool = False) -> Config:
    """The config of these layers, with a warning for each setting in them that has no effect."""
    resolution = explain(layers, kind, regression)
    for message in resolution.warnings():
        warnings.warn(message, stacklevel=2)
    return resolution.config


def explain(
    layers: Sequence[Layer],
    kind: type[Config],
    regression: bool = False,
    trusted: Collection[str] = (),
) -> Resolution[Config]:
    """Later layers win. `trusted` names the modules or functions that a file may refer to."""
    sections = checked_sections(layers)
    facts = _facts_of_data(sections, kind, regression)
    given, given_by = merged(sections, {})
    if merged(sections, facts)[0].get("encoder"):  # whose vectors are not images
        dense = {"network": "mlp", "augment": False}
        sections.append(Section({key: dense[key] for key in dense.keys() - given.keys()}, DEFAULT))
    if issubclass(kind, RunConfig) and facts["data"] == "own":
        sections.append(Section({"tasks": _own_path(given["tasks"])}, given_by["tasks"]))

    values, _ = merged(sections, facts)
    facts["scenario"] = scenario_of(facts["tasks"], values.get("heads"), values.get("scenario"))
    for key in ("method", "network", "guide"):
        facts[key] = merged(sections, facts)[0].get(key, RunConfig.model_fields[key].default)
        if key == "network" and facts[key] not in NETWORKS:
            facts[key] = "cnn"  # whose defaults suit the user's own network best
    defaults = _guides_defaults(sections, facts, trusted, issubclass(kind, RunConfig))
    facts["variances"] = merged([*defaults, *sections], facts)[0]["variances"]
    values, sources = merged([*defaults, *sections], facts)
    values.pop("learner", None)  # which says how to read the other settings
    config = kind.checked(values)
    sources = {key: sources.get(key, DEFAULT) for key in kind.model_fields}
    if isinstance(config, RunConfig):
        _require_trusted(config, sources, trusted)
    return Resolution(config, sources)


def _require_trusted(
    config: RunConfig, sources: Mapping[str, Source], trusted: Collection[str]
) -> None:
    """Code that a flag names is the user's own choice."""
    flagged = [name for key, name in config.own_code.items() if not sources[key].is_file]
    config.require_trusted([*trusted, *flagged])


def _guides_defaults(
    sections: Sequence[Section], facts: Mapping[str, str], trusted: Collection[str], is_run: bool
) -> list[Section]:
    """The optimiser's settings as `VCL` would choose them, for this guide or baseline and loss."""
    (values, sources), method = merged(sections, facts), facts["method"]
    guide = guide_named(guide_variant(facts["guide"], values.get("temperature")))
    name, needs_adam = f"guide {facts['guide']}", False
    if method in BASELINES:
        guide, name = BASELINES[method].guide_entry, f"method {method}"
    own = {key: values[key] for key in ("guide", "loss") if is_own_code(values.get(key))}
    if own and is_run:
        config = RunConfig.parsed(own)
        _require_trusted(config, sources, trusted)

        from .build import own_guide  # which imports torch

        with explained(own):
            entry, needs_adam = own_guide(config)
        guide, name = entry if "guide" in own else guide, "your guide or loss"
    said = Schedule(variances=values.get("variances"))
    fit, refinement, _ = resolve_fits(said, guide, needs_adam=needs_adam)
    rates = {"lr": fit.lr, "refine_lr": refinement.lr, "refine_epochs": refinement.epochs or "auto"}
    return [
        Section(rates, Source(f"variances {fit.variances}", is_users=False)),
        Section({**guide.defaults, "variances": fit.variances}, Source(name, is_users=False)),
    ]


def _facts_of_data(sections: Sequence[Section], kind: type, regression: bool) -> dict[str, str]:
    given, _ = merged(sections, {})
    if not issubclass(kind, RunConfig):
        is_regression = regression or is_for_numbers(given.get("likelihood"))
        return {"data": "own", "tasks": OWN_REGRESSION if is_regression else OWN_DATA}
    tasks = given.get("tasks", RunConfig.model_fields["tasks"].default)
    if tasks in BENCHMARKS or is_own_code(tasks):
        return {"data": "benchmark", "tasks": tasks if tasks in BENCHMARKS else OWN_BENCHMARK}
    return {"data": "own", "tasks": OWN_DATA}


def _own_path(tasks: str) -> str:
    path = user_path(tasks)
    if tasks and path.exists():
        return str(path.resolve())
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"There is no file or folder at {tasks}. Check the path.")
    raise unknown("benchmark", tasks, BENCHMARKS)


def needs_network(layers: Sequence[Layer]) -> bool:
    """Whether `learn` takes a network, not the exact head: any setting but the seed asks for one.

    A layer may say instead which `learner` it is for. The last layer that has a say decides.
    """
    learner = "exact-head"
    for layer in layers:
        has_spoken = None  # the file whose `learner` also covers its `when` sections
        for settings, source, conditions in unfolded(layer, read):
            if "learner" in settings and not conditions:
                learner, has_spoken = settings["learner"], source
            elif source != has_spoken and (conditions or settings.keys() - {"seed"}):
                learner = "network"
    return learner == "network"


def resolve_for_tables(layers: Sequence[Layer], regression: bool = False) -> ModelConfig:
    """The settings of a new table model. The exact head uses only the seed."""
    if needs_network(layers):
        return resolve([{"recipe": "network"}, *layers], ModelConfig, regression)
    resolution = explain(layers, ModelConfig)
    for key, source in resolution.sources.items():
        if source.is_users and key != "seed":
            warnings.warn(f"The exact head does not use {key}.", stacklevel=2)
    return ModelConfig.parsed({"seed": resolution.config.seed})
