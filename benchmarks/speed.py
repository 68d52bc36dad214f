"""Every job that users call, timed beside a peer or a floor. The worst ratio comes first.

For one core, set OMP_NUM_THREADS=1. The part `release` needs MNIST and the project's git history.
"""

import platform
import warnings

import click
import pyro
import torch
from speed_any_model import any_model
from speed_networks import files, laplace, libraries, predictions, rehearsal, steps
from speed_release import release
from speed_tables import commands, tables
from timing import Timing, print_table

from pyro_vcl.devices import resolve_device

NETWORKS = steps, rehearsal, libraries, laplace, predictions, files
PARTS = {part.__name__: part for part in (*NETWORKS, any_model, release, tables, commands)}


def show(title: str, timings: list[Timing]) -> None:
    """By how far each is from its target."""
    timings = sorted(timings, key=lambda each: each.ratio / (each.target or 1), reverse=True)
    rows = [
        [t.job, f"{1000 * t.seconds:,.1f}", t.peer, f"{t.ratio:.3g}", f"{t.target or 0:.2g}"]
        for t in timings
    ]
    columns = ["Job", "ms", "Beside", "Ratio", "Target"]
    if rows:
        width = len(columns) - (timings[0].target is None)
        print_table(title, columns[:width], [row[:width] for row in rows])


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--device", default="cpu", show_default=True)
@click.option("--only", default="", help="Only the networks or commands whose name has this text.")
def main(parts: tuple[str, ...], device: str, only: str) -> None:
    place = resolve_device(device)
    name = torch.cuda.get_device_name(place) if place.type == "cuda" else platform.machine()
    print(
        f"{place} ({name}), {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, Pyro {pyro.__version__}"
    )
    timings = []
    with warnings.catch_warnings(action="ignore"):
        for timing in (each for part in parts or PARTS for each in PARTS[part](place, only)):
            click.echo(f"{timing.job}: {timing.ratio:.3g} ({timing.seconds:.3g} s)", err=True)
            timings.append(timing)
    show("With a target", [each for each in timings if each.target])
    show("Beside a floor", [each for each in timings if not each.target])


if __name__ == "__main__":
    main()
