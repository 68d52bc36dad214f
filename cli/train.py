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

from . import options


@click.command()
@options.config
@click.option("--out", type=options.PATH, metavar="DIR", help="By default a new folder in runs/.")
@click.option("--resume", is_flag=True, help="Continue the run in --out from its last task.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
@options.device
@options.data_dir
@options.as_json
@options.settings(RunConfig)
def train(
    config: str | None,
    out: Path | None,
    resume: bool,
    overwrite: bool,
    device: str,
    data_dir: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Learn a benchmark's tasks in turn, and score them.

    Defaults depend on the benchmark; a run folder's config.toml shows every value used.

    \b
    pyro-vcl train
    pyro-vcl train --tasks split-mnist --coreset kcenter --size 200
    pyro-vcl train --tasks split-cifar100 --scenario class --config best
    """
    from pyro_vcl.config import recipes

    if resume and (overwrite or out is None):
        raise click.UsageError("--resume needs the --out of the run, and no --overwrite.")
    if resume and out and not (out / "config.toml").is_file():
        raise InputError(
            f"{out} holds no run to resume. Check the path, or drop --resume to start one."
        )
    base = recipes.read(config) if config else {}
    if resume and out and not config:
        base = recipes.read(out / "config.toml")
    layers = [base, options.given(flags)]
    settings = recipes.resolve(layers, RunConfig, named=flags["network"])
    for key, choice in settings.unused.items():
        if flags[key] is not None:
            warnings.warn(f"{choice} does not use {flag(key)}.", stacklevel=1)

    from pyro_vcl.experiments import run

    from . import display

    began = time.monotonic()
    with nullcontext(out) if out else run.new_folder(settings) as out, display.Bars() as bars:
        if recipes.gives_way(layers):
            bars.say(f"Your settings tune a network, so {config} takes the {settings.guide} guide.")
        results = run.train(
            settings,
            out,
            device=device,
            data_dir=data_dir,
            resume=resume,
            overwrite=overwrite,
            monitor=bars,
        )
    (display.print_json if as_json else display.print_results)(results)
    bars.say(f"Saved in {out}, after {time.monotonic() - began:.0f} s.")
