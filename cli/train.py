"""`pyro-vcl train`"""

import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from pyro_vcl.config.run import RunConfig
from pyro_vcl.errors import InputError
from pyro_vcl.experiments.replacement import recover

from . import display, options
from .help import Sectioned


@click.command(cls=Sectioned, first=["tasks", "config", "method"])
@options.config
@click.option(
    "--out",
    type=options.PATH,
    metavar="DIR",
    help="The run's folder. By default a new one in runs/.",
)
@click.option("--resume", is_flag=True, help="Continue the run in --out after its last task.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
@click.option(
    "--dry-run",
    is_flag=True,
    help="Print every setting and where it came from, but read no data and train nothing.",
)
@options.imports
@options.device
@options.data_dir
@options.as_json
@options.settings(RunConfig)
def train(
    config: str | None,
    out: Path | None,
    dry_run: bool,
    imports: tuple[str, ...],
    as_json: bool,
    settings: dict[str, Any],
    **flags: Any,
) -> None:
    """Learn a benchmark's tasks in turn, and score them.

    The defaults depend on the benchmark. --dry-run shows every value, and so does the run
    folder's config.toml.

    \b
    pyro-vcl train
    pyro-vcl train --tasks split-mnist --coreset kcenter --size 200
    pyro-vcl train --tasks split-cifar100 --scenario class --config best
    """
    from pyro_vcl.config import documents, recipes

    resume = flags["resume"]
    if resume and (flags["overwrite"] or out is None):
        raise click.UsageError("--resume needs the --out of the run, and no --overwrite.")
    if out:
        recover(out)
    if resume and out and not (out / "config.toml").is_file():
        raise InputError(
            f"{out} holds no run to resume. Check the path, or drop --resume to start one."
        )
    base = documents.read(config) if config else {}
    if resume and out and not config:
        base = documents.read(out / "config.toml")
    resolution = recipes.explain([base, settings], RunConfig, trusted=imports)
    resolved = resolution.config
    for message in resolution.warnings():
        warnings.warn(message, stacklevel=1)
    if dry_run:
        return _print_settings(resolution, as_json)

    from pyro_vcl.experiments import run

    began = time.monotonic()
    with nullcontext(out) if out else run.new_folder(resolved) as out, display.Bars() as bars:
        results = run.train(resolved, out, monitor=bars, **flags)
    display.print_results(results, as_json)
    bars.say(f"Saved in {out}, after {time.monotonic() - began:.0f} s.")


def _print_settings(resolution: Any, as_json: bool) -> None:
    from pyro_vcl.config.usage import unused

    values, idle = resolution.config.model_dump(), unused(resolution.config)
    sources = {key: source.name for key, source in resolution.sources.items()}
    if as_json:
        report = {"config": values, "sources": sources, "unused": list(idle)}
        return display.print_json(report | {"warnings": resolution.warnings()})
    rows = [
        [key, "–" if value is None else value, sources[key], "not used" if key in idle else ""]
        for key, value in values.items()
    ]
    display.print_table("Settings", ["Setting", "Value", "From", ""], rows, text_columns=4)
