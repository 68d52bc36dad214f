"""Reading TOML settings, and layering them: defaults, then a recipe, a file, and flags."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from ..catalogue import BENCHMARKS
from ..errors import InputError, require_format, unknown
from .settings import ModelConfig, RunConfig, choices, flag, from_format_1, is_for_numbers

FORMAT = 3
MAX_BYTES = 1_000_000
# What `when.tasks` calls data that is not a built-in benchmark.
OWN_DATA, OWN_REGRESSION = "own-data", "own-regression"
CONDITIONS = {
    "tasks": [*BENCHMARKS, OWN_DATA, OWN_REGRESSION],
    **{
        key: choices(RunConfig.model_fields[key].annotation)
        for key in ("guide", "method", "variances")
    },
}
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
        is_utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        try:
            text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252")
        document = tomllib.loads(text)
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{source} is not valid TOML: {error}. Correct it there.") from None
    require_format(source, version := document.pop("format", FORMAT), FORMAT)
    if version < 3:  # Adam moved every variance, and the defaults were those that go with it
        document = {"variances": "adam", **document}
    # A run's own config lists every setting. In any other, a weight is there because it is meant.
    is_resolved = document.keys() >= {"objective", "kl_weight", "method", "draws", "seed"}
    return from_format_1(document) if version == 1 and is_resolved else document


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


def resolve(layers: Sequence[Layer], kind: type[Config], regression: bool = False) -> Config:
    """Later layers win. A layer may name a `recipe` to start from, and have `when` sections."""
    stack = [read("default"), *(part for layer in layers for part in _with_recipe(layer, ()))]
    *_, likelihood = None, *(layer["likelihood"] for layer in stack if "likelihood" in layer)
    own = OWN_REGRESSION if regression or is_for_numbers(likelihood) else OWN_DATA
    chosen = {"tasks": "split-digits" if issubclass(kind, RunConfig) else own}
    chosen |= {"guide": "normal", "method": "vcl"}
    for layer in stack:
        chosen |= {key: layer[key] for key in CONDITIONS if isinstance(layer.get(key), str)}
    if issubclass(kind, RunConfig) and chosen["tasks"] not in BENCHMARKS:
        stack.append({"tasks": _own_data(chosen["tasks"])})
        chosen["tasks"] = OWN_DATA
    given = {key: value for layer in stack for key, value in layer.items()} | chosen
    is_plain = chosen["tasks"] in BENCHMARKS and all(given.get(k, v) == v for k, v in PLAIN.items())
    chosen.setdefault("variances", "natural" if is_plain else "adam")

    values: dict[str, Any] = {"variances": chosen["variances"]}
    for layer in stack:
        for settings in _applicable(layer, chosen):
            _overlay(values, settings)
    values.pop("learner", None)  # which only `needs_network` reads
    for key in ONLY_FLAGS:
        if key in values:
            raise InputError(f"{key} is not a setting of the experiment. Pass it as {flag(key)}.")
    if "grid" in values or "variants" in values:
        raise InputError("This config describes many runs. Run it with `pyro-vcl sweep`.")
    return kind.checked(values)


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


def _applicable(layer: Layer, chosen: Mapping[str, str]) -> Iterator[Layer]:
    layer = normalised(layer)
    sections = table(layer.pop("when", {}), "when")
    yield layer
    for key, cases in sections.items():
        if key not in CONDITIONS:
            raise unknown("condition", key, CONDITIONS)
        for value, settings in table(cases, f"when.{key}").items():
            if value not in CONDITIONS[key]:
                raise unknown(f"value of when.{key}", value, CONDITIONS[key])
            for name in normalised(table(settings, f"when.{key}.{value}")):
                if name in CONDITIONS:
                    raise InputError(f"[when.{key}.{value}] cannot set {name}. Move it to the top.")
                if name not in (*RunConfig.model_fields, "when"):
                    raise unknown("setting", name, RunConfig.model_fields)
            if value == chosen[key]:
                yield from _applicable(settings, chosen)


def _overlay(values: dict[str, Any], layer: Layer) -> None:
    """A layer's coreset replaces an earlier one whole, so that flags never clash with a file."""
    is_sized = layer.get("size") is not None or layer.get("budget") is not None
    if is_sized or layer.get("coreset") == "none":
        values.pop("size", None)
        values.pop("budget", None)
    if is_sized and values.get("coreset", "none") == "none":
        values["coreset"] = "random"
    values.update(layer)
