"""`pyro-vcl evaluate`"""

from pathlib import Path
from typing import Any

import click

from pyro_vcl.config.run import RunConfig

from . import options


@click.command()
@click.argument("source", metavar="RUN|MODEL", type=options.PATH)
@click.argument("data", type=options.PATH, required=False)
@click.option("--refine/--no-refine", default=True, help="Use the coreset, as by default, or not.")
@click.option("--unseen", metavar="BENCHMARK", help=RunConfig.model_fields["unseen"].description)
@options.network
@options.task
@options.allow_missing
@options.dialect
@options.encoding
@options.device
@options.data_dir
@options.as_json
def evaluate(
    source: Path,
    data: Path | None,
    refine: bool,
    unseen: str | None,
    network: str | None,
    task: str | None,
    allow_missing: bool,
    data_dir: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Score a run on its benchmark, or a model on labelled DATA."""
    if data is None and (
        source.is_file() or task or flags["dialect"] or flags["encoder"] or allow_missing
    ):
        raise click.UsageError("Give a run folder alone, or a model file and the DATA to score.")
    if data is not None and (unseen or network):
        flag = "--unseen" if unseen else "--network"
        raise click.UsageError(f"{flag} is for a run folder. Drop it, or DATA.")

    from . import display

    if data is not None:
        from pyro_vcl.own_data.api import Model

        with display.Bars() as bars:
            model = Model.load(source, **flags, progress=bars.step)
            scores = model.evaluate(data, task=task, allow_missing=allow_missing, refine=refine)
        (display.print_json if as_json else display.print_evaluation)(scores)
        return

    from pyro_vcl.experiments.run import rescore

    with display.Bars() as bars:
        results = rescore(
            source,
            refine=refine,
            settings=options.given({"unseen": unseen, "network": network}),
            device=flags["device"],
            data_dir=data_dir,
            monitor=bars,
        )
    (display.print_json if as_json else display.print_results)(results)
