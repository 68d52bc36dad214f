"""Flags that several commands share. A setting's flag follows from its field in the config."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from pyro_vcl.config.settings import ModelConfig, flag

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path)


def _metavar(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    if parts := get_args(annotation):
        return "|".join(filter(None, map(_metavar, parts)))
    return {int: "N", float: "X", str: "TEXT"}.get(annotation, "") if callable(annotation) else ""


def settings(kind: type[ModelConfig]) -> Decorator:
    """A flag for each field. Values stay text here: the config converts and checks them."""

    def decorate(command: Any) -> Any:
        # What to run on reads better before how to learn it.
        fields = sorted(kind.model_fields.items(), key=lambda f: f[0] in ModelConfig.model_fields)
        for key, field in reversed(fields):
            if field.annotation is bool:
                names = f"{flag(key)}/{flag('no_' + key)}"
                option = click.option(names, default=None, help=field.description)
            elif key in ("ignore", "categorical", "text"):
                option = click.option(
                    flag(key),
                    metavar="COLUMNS",
                    multiple=True,
                    callback=lambda ctx, param, names: ",".join(names) or None,
                    help=field.description,
                )
            else:
                metavar = _metavar(field.annotation)
                option = click.option(flag(key), metavar=metavar, help=field.description)
            command = option(command)
        return command

    return decorate


class Sectioned(click.Command):
    """Help in sections. Each starts at the option that `sections` maps to its title."""

    def __init__(self, *arguments: Any, sections: dict[str, str], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.sections = sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        title, groups = "Options", defaultdict(list)
        for option in self.get_params(ctx):
            title = self.sections.get(str(option.name), title)
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                groups[title].append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def _check_device(ctx: click.Context, param: click.Parameter, value: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", value):
        raise click.BadParameter(f"{value!r} is not auto, cpu, cuda, cuda:N or mps.")
    return value


device = click.option(
    "--device",
    default="auto",
    metavar="auto|cpu|cuda|cuda:N|mps",
    callback=_check_device,
    help="auto takes a CUDA GPU if there is one.",
)
data_dir = click.option(
    "--data-dir",
    type=PATH,
    metavar="DIR",
    envvar="PYRO_VCL_DATA",
    help="Where the data sets are. By default PYRO_VCL_DATA, else your cache folder.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
config = click.option(
    "--config",
    metavar="NAME|FILE",
    help="A recipe (best, kronecker, early-stop, paper, poster, improved, new-classes, network) "
    "or a TOML file. Flags override it.",
)
allow_missing = click.option(
    "--allow-missing", is_flag=True, help="Count a column that DATA lacks as empty."
)
id_column = click.option(
    "--id", "id_column", metavar="COLUMN", help="A column to copy into the output."
)
network = click.option(
    "--network", metavar="MODULE:FUNCTION", help="A run's own network, which must be named again."
)
task = click.option("--task", metavar="NAME", help="Which of the model's heads.")


def encoding(command: Any) -> Any:
    """Where a model's encoders are, and where their vectors are kept."""
    command = click.option(
        "--cache",
        type=PATH,
        metavar="DIR",
        envvar="PYRO_VCL_CACHE",
        help="Keep the encoder's vectors here, so that nothing is encoded twice.",
    )(command)
    return click.option(
        "--encoder",
        multiple=True,
        metavar="NAME|FOLDER",
        help="A pretrained network for text or for images, from Hugging Face or a folder. The "
        "model remembers it; give it again only if it has moved.",
    )(command)


DIALECT = {
    "decimal": click.option(
        "--decimal", type=click.Choice([".", ","]), help="The decimal mark, if DATA is ambiguous."
    ),
    "dates": click.option(
        "--dates", type=click.Choice(["dmy", "mdy", "ymd"]), help="The order of ambiguous dates."
    ),
    "missing": click.option(
        "--missing", metavar="WORDS", help="What counts as missing, in place of NA, NaN and null."
    ),
    "encoding": click.option("--encoding", metavar="NAME", help="Such as cp1251, if not Unicode."),
    "header": click.option(
        "--header/--no-header", default=None, help="With none, the names are column1, column2, ..."
    ),
}


def of_model(flags: dict[str, Any]) -> dict[str, Any]:
    """Take out the flags that `Model.load` needs."""
    return {name: flags.pop(name) for name in ("dialect", "encoder", "cache", "device")}


def dialect(command: Any) -> Any:
    """How DATA is written. The command gets the flags that were given, as the dict `dialect`."""

    @wraps(command)
    def gathered(**flags: Any) -> Any:
        return command(dialect=given({name: flags.pop(name) for name in DIALECT}), **flags)

    for option in reversed(DIALECT.values()):
        gathered = option(gathered)
    return gathered
