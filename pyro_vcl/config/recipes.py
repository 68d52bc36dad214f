"""Reading TOML settings, and layering them: defaults, then a recipe, a file, and flags."""

import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from charset_normalizer import from_bytes

from ..catalogue import BENCHMARKS, NETWORKS, SCENARIOS, scenario_of
from ..errors import InputError, require_format, unknown
from .run import RunConfig
from .settings import ModelConfig, choices, flag, from_format_1, is_for_numbers

FORMAT = 3
MAX_BYTES = 1_000_000
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# What `when.tasks` calls data that is not a built-in benchmark.
OWN_DATA, OWN_REGRESSION = "own-data", "own-regression"


def _choices(key: str) -> list[str]:
    return choices(RunConfig.model_fields[key].annotation)


# They are decided in this order, so a `when` section may set those that follow its own.
CONDITIONS: dict[str, Sequence[str]] = {
    "tasks": [*BENCHMARKS, OWN_DATA, OWN_REGRESSION],
    "scenario": SCENARIOS,
    "method": _choices("method"),
    "network": NETWORKS,
    "guide": _choices("guide"),
    "variances": _choices("variances"),
}
TUNING = ModelConfig.model_fields.keys() - {"seed", "draws", "coreset", "size", "budget"}
# On a benchmark, a run with these settings takes natural steps by default.
PLAIN = {"guide": "normal", "method": "vcl", "objective": "elbo", "start": "restart"}
LEARNERS = ("exact-head", "network")
ONLY_FLAGS = ("device", "data_dir", "out", "resume", "overwrite", "json", "jobs", "scheduler")

Layer = Mapping[str, Any]
Config = TypeVar("Config", bound=ModelConfig)


def shipped() -> dict[str, Any]:
    files = sorted(resources.files("pyro_vcl.configs").iterdir(), key=lambda file: file.name)
    return {f.name.removesuffix(".toml"): f for f in files if f.name.endswith(".toml")}


def read(source: str | Path) -> dict[str, Any]:
    """A shipped recipe or study by name, or a TOML file."""
    file = shipped().get(source) if isinstance(source, str) else None
    if file is None:
        file = Path(source).expanduser()
        if not file.is_file():
            if file.suffix or len(file.parts) > 1:
                raise InputError(f"There is no config file at {source}. Check the path.")
            raise unknown("config", str(source), shipped())
    with file.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{source} is too large to be a config. Give a TOML file of settings.")
    try:
        document = tomllib.loads(_decoded(content, source))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {error}. Correct it there.") from None
    version = document.pop("format", FORMAT)
    require_format(source, version, FORMAT)
    if version < 3:  # those formats knew only Adam's steps, and rely on their defaults
        document = {"variances": "adam", **document}
    # Only a run's saved config lists weights that it ignored. A user who wrote one meant it.
    is_resolved = document.keys() >= {"objective", "kl_weight", "method", "draws", "seed"}
    return from_format_1(document) if version == 1 and is_resolved else document


def _decoded(content: bytes, source: str | Path) -> str:
    """The text, in the first of `ENCODINGS` that fits. A config is too short to guess from."""
    matches = from_bytes(
        content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise InputError(f"{source} is not text in a known encoding. Save it as UTF-8.")
    return str(min(matches, key=lambda match: ENCODINGS.index(match.encoding)))


def to_toml(config: ModelConfig) -> str:
    return tomli_w.dumps({"format": FORMAT, **config.model_dump(exclude_none=True)})


def table(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a table, written [{name}], but is {value!r}.")
    return dict(value)


def normalised(layer: Layer) -> dict[str, Any]:
    """Keys may be spelled as flags are, with hyphens."""
    renamed = {key.replace("-", "_"): value for key, value in layer.items()}
    if len(renamed) < len(layer):
        raise InputError("A setting is given twice, with a hyphen and an underscore. Keep one.")
    return renamed


def resolve(
    layers: Sequence[Layer], kind: type[Config], regression: bool = False, named: str | None = None
) -> Config:
    """Later layers win. A layer may name a `recipe` to start from, and have `when` sections.

    `named` is the network that the user asked for by flag.
    """
    stack = _stack(layers)
    given = _merged(stack, {})
    tasks = OWN_REGRESSION if regression or is_for_numbers(given.get("likelihood")) else OWN_DATA
    tasks = _name(given, "tasks", "split-digits" if issubclass(kind, RunConfig) else tasks)
    if issubclass(kind, RunConfig) and tasks not in BENCHMARKS:
        stack.append({"tasks": _own_data(tasks)})
        tasks = OWN_DATA
    if _merged(stack, {"tasks": tasks}).get("encoder"):  # which rules out a network for images
        stack.append({"network": given.get("network", "mlp")})
    chosen = _conditions(stack, tasks)
    values = {"variances": chosen["variances"], **_merged(stack, chosen)}
    values.pop("learner", None)  # which only `needs_network` reads
    for key in ONLY_FLAGS:
        if key in values:
            raise InputError(f"{key} is not a setting of the experiment. Pass it as {flag(key)}.")
    if "grid" in values or "variants" in values:
        raise InputError("This config describes many runs. Run it with `pyro-vcl sweep`.")
    if isinstance(config := kind.checked(values), RunConfig):
        config.require_named(named)
    return config


def overrules_recipe(layers: Sequence[Layer]) -> bool:
    """Whether the user's settings replace a part of their recipe."""
    return len(_stack(layers)) < len(_whole_stack(layers))


def _whole_stack(layers: Sequence[Layer]) -> list[Layer]:
    return [read("default"), *(part for layer in layers for part in _with_recipe(layer, ()))]


def _stack(layers: Sequence[Layer]) -> list[Layer]:
    """A layer that is `unless_tuned` is left out if a later one sets how a network learns."""
    stack = _whole_stack(layers)
    return [
        {key: value for key, value in layer.items() if key != "unless_tuned"}
        for at, layer in enumerate(stack, 1)
        if not (layer.get("unless_tuned") and any(TUNING & later.keys() for later in stack[at:]))
    ]


def _conditions(stack: Sequence[Layer], tasks: str) -> dict[str, str]:
    chosen = {"tasks": tasks}
    given = _merged(stack, chosen)
    chosen["scenario"] = scenario_of(tasks, given.get("heads"), given.get("scenario"))
    for key, default in {"method": "vcl", "network": "mlp", "guide": "normal"}.items():
        chosen[key] = _name(_merged(stack, chosen), key, default)
        if key == "network" and chosen[key] not in NETWORKS:
            chosen[key] = "cnn"  # whose defaults suit the user's own network best
    given = _merged(stack, {}) | chosen
    is_plain = tasks in BENCHMARKS and all(given.get(k, v) == v for k, v in PLAIN.items())
    usual = "natural" if is_plain else "adam"
    return chosen | {"variances": _name(_merged(stack, chosen), "variances", usual)}


def _name(values: Layer, key: str, default: str) -> str:
    """A value of another type is left for the config to refuse."""
    return value if isinstance(value := values.get(key), str) else default


def _merged(stack: Sequence[Layer], chosen: Mapping[str, str]) -> dict[str, Any]:
    """The settings, with those of the sections whose conditions are known to hold."""
    values: dict[str, Any] = {}
    for layer in stack:
        for settings in _applicable(layer, chosen):
            _overlay(values, settings)
    return values


def needs_network(layers: Sequence[Layer]) -> bool:
    """Whether `learn` takes a network, not the exact head: any setting but the seed asks for one.

    A layer may say instead which `learner` it is for. The last layer that has a say decides.
    """
    learner = "exact-head"
    for layer in [part for given in layers for part in _with_recipe(given, ())]:
        learner = layer.get("learner", "network" if layer.keys() - {"seed"} else learner)
        if learner not in LEARNERS:
            raise unknown("learner", learner, LEARNERS)
    return learner == "network"


def resolve_for_tables(layers: Sequence[Layer], regression: bool = False) -> ModelConfig:
    """The settings of a new table model. The exact head uses only the seed."""
    if needs_network(layers):
        return resolve([{"recipe": "network"}, *layers], ModelConfig, regression)
    return ModelConfig.checked({"seed": resolve(layers, ModelConfig).seed})


def _own_data(tasks: str) -> str:
    path = Path(tasks).expanduser()
    if tasks and path.exists():
        return str(path.resolve())
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"There is no file or folder at {tasks}. Check the path.")
    raise unknown("benchmark", tasks, BENCHMARKS)


def _with_recipe(layer: Layer, seen: tuple[str, ...]) -> Iterator[Layer]:
    layer = normalised(layer)
    if "recipe" in layer:
        recipe = str(layer.pop("recipe"))
        if recipe in seen:
            raise InputError(f"The recipe {recipe!r} starts from itself. Remove its `recipe` key.")
        yield from _with_recipe(read(recipe), (*seen, recipe))
    yield layer


def _applicable(layer: Layer, chosen: Mapping[str, str], decided: int = 0) -> Iterator[Layer]:
    """`decided` counts the conditions that an enclosing section can no longer set."""
    layer = normalised(layer)
    sections = table(layer.pop("when", {}), "when")
    yield layer
    for key, cases in sections.items():
        if key not in CONDITIONS:
            raise unknown("condition", key, CONDITIONS)
        fixed = list(CONDITIONS)[: max(decided, list(CONDITIONS).index(key) + 1)]
        for value, settings in table(cases, f"when.{key}").items():
            if value not in CONDITIONS[key]:
                raise unknown(f"value of when.{key}", value, CONDITIONS[key])
            for name in normalised(table(settings, f"when.{key}.{value}")):
                if name in fixed:
                    raise InputError(f"[when.{key}.{value}] cannot set {name}. Move it to the top.")
                if name not in (*RunConfig.model_fields, "when"):
                    raise unknown("setting", name, RunConfig.model_fields)
            if value == chosen.get(key):
                yield from _applicable(settings, chosen, len(fixed))


def _overlay(values: dict[str, Any], layer: Layer) -> None:
    """A layer's coreset or scenario replaces an earlier one whole, so flags never clash with it."""
    if layer.get("scenario"):
        values["heads"] = "multi" if layer["scenario"] == "task" else "single"
    elif layer.get("heads", values.get("heads")) != values.get("heads"):
        values.pop("scenario", None)
    is_sized = layer.get("size") is not None or layer.get("budget") is not None
    if is_sized or layer.get("coreset") == "none":
        values.pop("size", None)
        values.pop("budget", None)
    if is_sized and values.get("coreset", "none") == "none":
        values["coreset"] = "random"
    values.update(layer)
