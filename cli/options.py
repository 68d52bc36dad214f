"""Flags that several commands share. A setting's flag follows from its field in the config."""

import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from pyro_vcl.config.run import OwnCode, RunConfig
from pyro_vcl.config.settings import ModelConfig, flag

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path)
LISTS_OF_COLUMNS = ("ignore", "categorical", "text")
METAVARS = {"label": "COLUMN", "encoder": "NAME|FOLDER", "tasks": "NAME|PATH", "unseen": "NAME"}


def _metavar(annotation: Any) -> str:
    if annotation == OwnCode:
        return "MODULE:FUNCTION"
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    if parts := get_args(annotation):
        return "|".join(filter(None, map(_metavar, parts)))
    return {int: "N", float: "X", str: "TEXT"}.get(annotation, "") if callable(annotation) else ""


def setting(
    key: str, *aliases: str, kind: type[ModelConfig] = RunConfig, **options: Any
) -> Decorator:
    """The flag of one setting. Its value stays text here: the config converts and checks it."""
    annotation, text = kind.model_fields[key].annotation, kind.describe(key)
    if annotation is bool:
        return click.option(f"{flag(key)}/{flag('no_' + key)}", default=None, help=text)
    metavar = "COLUMNS" if key in LISTS_OF_COLUMNS else METAVARS.get(key) or _metavar(annotation)
    return click.option(flag(key), *aliases, metavar=metavar, help=text, **options)


def stacked(*decorators: Decorator) -> Decorator:
    """Several decorators as one."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def gathered(name: str, flags: dict[str, Decorator]) -> Decorator:
    """Add `flags` to a command, which receives those that were given as one dict, `name`."""

    def gather(command: Any) -> Any:
        @wraps(command)
        def call(**arguments: Any) -> Any:
            values = given({key: arguments.pop(key) for key in flags})
            return command(**arguments, **{name: values})

        return call

    return stacked(*flags.values(), gather)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def settings(kind: type[ModelConfig]) -> Decorator:
    """A flag for each field of `kind`, gathered as `settings`."""
    flags = {key: setting(key, kind=kind) for key in kind.model_fields}
    for key in flags.keys() & LISTS_OF_COLUMNS:  # these may be repeated
        flags[key] = setting(key, multiple=True, callback=lambda _, __, v: ",".join(v) or None)
    return gathered("settings", flags)


def _check_device(ctx: click.Context, param: click.Parameter, value: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", value):
        raise click.BadParameter(f"{value!r} is not auto, cpu, cuda, cuda:N or mps.")
    return value


device = click.option(
    "--device",
    default="auto",
    metavar="auto|cpu|cuda|cuda:N|mps",
    callback=_check_device,
    help="Where to compute. The default, auto, gives networks a CUDA GPU if there is one, and "
    "keeps a table's exact head on the CPU.",
)
data_dir = click.option(
    "--data-dir",
    type=PATH,
    metavar="DIR",
    envvar="PYRO_VCL_DATA",
    help="The folder of the benchmarks' data. By default PYRO_VCL_DATA, or else your cache folder.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
config = click.option(
    "--config",
    metavar="NAME|FILE",
    help="Take settings from a TOML file, or from a recipe: best, kronecker, patches, early-stop, "
    "paper, poster, improved, new-classes or network. Flags override them.",
)
allow_missing = click.option(
    "--allow-missing", is_flag=True, help="Treat a column that DATA lacks as empty."
)
id_column = click.option(
    "--id", "id_column", metavar="COLUMN", help="Copy this column of DATA into the output."
)
network = click.option(
    "--network",
    metavar="MODULE:FUNCTION",
    help="Allow the import of your own network, for a run that was trained with it.",
)
imports = click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="Allow a config or a saved run to name code in this module, as module:function. "
    "It may be repeated.",
)
task = click.option("--task", metavar="NAME", help="The task to use, if the model has several.")

DIALECT = {
    "decimal": setting("decimal", type=click.Choice([".", ","])),
    "dates": setting("dates", type=click.Choice(["dmy", "mdy", "ymd"])),
    **{key: setting(key) for key in ("missing", "encoding", "header")},
}
# What every command that reads DATA passes on to `Model.load`.
loading = stacked(
    gathered("dialect", DIALECT),
    click.option(
        "--encoder",
        multiple=True,
        metavar=METAVARS["encoder"],
        help=f"{RunConfig.describe('encoder')} The model remembers it, so give it again only if it "
        "has moved.",
    ),
    click.option(
        "--cache",
        type=PATH,
        metavar="DIR",
        envvar="PYRO_VCL_CACHE",
        help="Keep the encoder's vectors in this folder, so that nothing is encoded twice.",
    ),
    device,
)


def for_loading(flags: dict[str, Any]) -> dict[str, Any]:
    """Take the flags of `loading` out of `flags`."""
    return {name: flags.pop(name) for name in ("dialect", "encoder", "cache", "device")}
