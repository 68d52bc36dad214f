"""`pyro-vcl sweep`, and `pyro-vcl reproduce`, which is five sweeps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pyro_vcl.config.run import RunConfig
from pyro_vcl.experiments.monitor import Resources

from . import display, options
from .help import Sectioned
from .report import write_and_print

shared_options = options.stacked(
    click.option(
        "--out",
        type=options.PATH,
        metavar="DIR",
        help="The folder for the runs and the report. Runs that have finished in it are skipped.",
    ),
    click.option(
        "--jobs",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="The number of local processes. By default one for each GPU, or else for each core.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Send the runs to this Dask scheduler."),
    click.option("--dry-run", is_flag=True, help="List the runs, but start none of them."),
    click.option("--quick", is_flag=True, help="Run only a preview, on the small embedded digits."),
    options.imports,
    options.device,
    options.data_dir,
    options.settings(RunConfig),
)


@click.command(cls=Sectioned, first=["method"])
@click.argument("source", metavar="NAME|FILE")
@shared_options
def sweep(source: str, **arguments: Any) -> None:
    """Run a grid of settings, and report on it.

    FILE is a train config with a [grid] table, [variants], or both. NAME is plasticity,
    coreset-size, task-accuracy, ordering, architecture or baselines. Flags override the file.
    """
    _run_studies([source], **arguments)


@click.command(cls=Sectioned, first=["method"])
@shared_options
def reproduce(**arguments: Any) -> None:
    """Run the VCL poster's five experiments, and write one report."""
    from pyro_vcl.experiments.sweep import POSTER_STUDIES

    _run_studies(POSTER_STUDIES, **arguments)


def _run_studies(
    sources: Sequence[str],
    quick: bool,
    out: Path | None,
    jobs: int | None,
    scheduler: str | None,
    dry_run: bool,
    imports: Sequence[str],
    device: str,
    data_dir: Path | None,
    settings: dict[str, Any],
) -> None:
    from pyro_vcl.experiments.sweep import Run, plan, unfinished

    if out is None and not dry_run:
        raise click.UsageError("Give --out DIR for the results, or --dry-run to list the runs.")
    if jobs and scheduler:
        raise click.UsageError("Give --jobs or --scheduler, not both.")
    sweeps = [plan(source, settings, quick, imports, out) for source in sources]

    waiting = {run.id for run in unfinished(sweeps, out)}
    everything = {run.id for study in sweeps for run in study.runs}
    count = f"{len(everything)} runs, of which {len(everything) - len(waiting)} have finished."
    if dry_run or out is None:
        for study in sweeps:
            rows = ([r.label, r.id, "to run" if r.id in waiting else "done"] for r in study.runs)
            display.print_table(study.title, ["Settings", "Folder", "State"], rows, text_columns=3)
        display.print_lines(count)
        return

    from pyro_vcl.experiments.execute import execute

    ended: list[str] = []

    def on_done(run: Run, error: str | None) -> None:
        ended.append(run.id)
        bars.overall("Runs", len(ended), len(waiting))
        outcome = f"FAILED. {error}" if error else "done"
        bars.say(f"[{len(ended)}/{len(waiting)}] {run.id} ({run.label}): {outcome}")

    with display.Bars() as bars:
        bars.say(count)
        bars.overall("Runs", 0, len(waiting))
        failures = execute(sweeps, out, on_done, Resources(device, data_dir, bars), jobs, scheduler)
    if failures < len(everything):
        write_and_print(out)
    if failures:
        raise click.ClickException(
            f"{failures} of {len(everything)} runs failed, for the reasons above. "
            "The same command tries them again, and skips the rest."
        )
