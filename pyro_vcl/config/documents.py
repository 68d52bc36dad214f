"""Reading and writing the TOML files of settings."""

import math
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
from charset_normalizer import from_bytes

from ..errors import InputError, unknown
from ..files import user_path
from ..migrations.configs import FORMAT, frozen_recipe, migrate_file
from .settings import ModelConfig

MAX_BYTES = 1_000_000
ENCODINGS = ["utf_8", "utf_16", "cp1252"]

Layer = Mapping[str, Any]
"""Some settings, which may start from a `recipe` and have `when` sections."""


class Source(NamedTuple):
    """Where some settings came from. Only `migrations` looks at their `format`."""

    name: str
    is_users: bool = True
    is_file: bool = False
    format: int = FORMAT


FLAGS = Source("flag")


class Document(dict[str, Any]):
    """The settings in a file. Any other `Layer` counts as the caller's own flags."""

    def __init__(self, settings: Layer, source: Source) -> None:
        super().__init__(settings)
        self.source = source


def shipped() -> dict[str, Any]:
    files = sorted(resources.files("pyro_vcl.configs").iterdir(), key=lambda file: file.name)
    return {f.name.removesuffix(".toml"): f for f in files if f.name.endswith(".toml")}


def read(source: str | Path, version: int = FORMAT) -> Document:
    """A shipped recipe or study by name, or a TOML file, as that `version` of the format had it."""
    if isinstance(source, str) and (recipe := frozen_recipe(source, version)):
        return Document(recipe, Source(f"recipe {source}, format {version}", False, True, version))
    file = shipped().get(source) if isinstance(source, str) else None
    is_shipped = file is not None
    if file is None:
        file = user_path(source)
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
    document, version = migrate_file(source, document, version)
    name = f"recipe {source}" if is_shipped else str(source)
    return Document(document, Source(name, not is_shipped, is_file=True, format=version))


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
