"""`pyro-vcl train`"""

import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from pyro_vcl.config.run import RunConfig
from pyro_vcl.config.settings import flag
from pyro_vcl.errors import InputError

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
@options.device
@options.data_dir
@options.as_json
@options.settings(RunConfig)
def train(
    config: str | None, out: Path | None, as_json: bool, settings: dict[str, Any], **flags: Any
) -> None:
    """Learn a benchmark's tasks in turn, and score them.

    The defaults depend on the benchmark. The run folder's config.toml shows every value used.

    \b
    pyro-vcl train
    pyro-vcl train --tasks split-mnist --coreset kcenter --size 200
    pyro-vcl train --tasks split-cifar100 --scenario class --config best
    """
    from pyro_vcl.config import recipes

    resume = flags["resume"]
    if resume and (flags["overwrite"] or out is None):
        raise click.UsageError("--resume needs the --out of the run, and no --overwrite.")
    if resume and out and not (out / "config.toml").is_file():
        raise InputError(
            f"{out} holds no run to resume. Check the path, or drop --resume to start one."
        )
    base = recipes.read(config) if config else {}
    if resume and out and not config:
        base = recipes.read(out / "config.toml")
    layers = [base, settings]
    resolved = recipes.resolve(layers, RunConfig, named=settings.get("network"))
    for key, choice in resolved.unused.items():
        if key in settings:
            warnings.warn(f"{choice} does not use {flag(key)}.", stacklevel=1)

    from pyro_vcl.experiments import run

    began = time.monotonic()
    with nullcontext(out) if out else run.new_folder(resolved) as out, display.Bars() as bars:
        if recipes.overrules_recipe(layers):
            bars.say(f"Your settings tune a network, so {config} takes the {resolved.guide} guide.")
        results = run.train(resolved, out, monitor=bars, **flags)
    display.print_results(results, as_json)
    bars.say(f"Saved in {out}, after {time.monotonic() - began:.0f} s.")
