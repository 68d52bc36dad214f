"""`pyro-vcl evaluate`"""

from pathlib import Path
from typing import Any

import click

import pyro_vcl as vcl
from pyro_vcl.experiments.monitor import Resources

from . import display, options
from .help import Sectioned


@click.command(cls=Sectioned, first=["task", "refine", "unseen", "network"])
@click.argument("source", metavar="RUN|MODEL", type=options.PATH)
@click.argument("data", type=options.PATH, required=False)
@click.option(
    "--refine/--no-refine", default=True, help="Refine on the coreset first, as by default."
)
@options.gathered("settings", {"unseen": options.setting("unseen"), "network": options.network})
@options.imports
@options.task
@options.allow_missing
@options.loading
@options.data_dir
@options.as_json
def evaluate(source: Path, data: Path | None, as_json: bool, **flags: Any) -> None:
    """Score a run on its benchmark, or a model on labelled DATA."""
    loading = options.for_loading(flags)
    settings, data_dir = flags.pop("settings"), flags.pop("data_dir")
    imports = flags.pop("imports")
    if data is not None:
        for key in [*settings, "import"] if imports else settings:
            raise click.UsageError(f"--{key} is for a run folder. Drop it, or DATA.")
        with display.Bars() as bars:
            scores = vcl.Model.load(source, **loading, progress=bars.step).evaluate(data, **flags)
        return display.print_evaluation(scores, as_json)

    for_models = flags["task"], flags["allow_missing"], loading["dialect"], loading["encoder"]
    if source.is_file() or any(for_models):
        raise click.UsageError("Give a run folder alone, or a model file and the DATA to score.")

    from pyro_vcl.experiments.run import rescore

    with display.Bars() as bars:
        resources = Resources(loading["device"], data_dir, bars)
        results = rescore(source, settings, resources, refine=flags["refine"], imports=imports)
    display.print_results(results, as_json)
