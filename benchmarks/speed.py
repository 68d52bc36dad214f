"""Speed and memory, as ratios to peers in the same run. Prints the tables of docs/speed.md."""

import json
import platform
from pathlib import Path
from typing import Any

import click
import operations
import pyro
import steps
import torch
from timing import in_new_process, print_table

import pyro_vcl as vcl
from pyro_vcl.devices import resolve_device

PARTS = ("steps", "operations", "headline", "scaling")


def workload(*arguments: object) -> tuple[float, float, Any]:
    seconds, megabytes, output = in_new_process(
        Path(__file__).with_name("workloads.py"), *arguments
    )
    return seconds, megabytes, json.loads(output.splitlines()[-1])


def headline(device: torch.device) -> None:
    total, megabytes, phases = workload("headline", device)
    phases |= {"The rest": total - sum(phases.values()), "In all": total}
    rows = [[phase, f"{seconds:.1f}"] for phase, seconds in phases.items()]
    print_table(
        f"The headline command, which peaks at {megabytes:.0f} MB", ["Phase", "Seconds"], rows
    )


def scaling(device: torch.device) -> None:
    sizes = [(5, 6000), (5, 60_000), (50, 6000)]
    results = [workload("scaling", device, *size) for size in sizes]
    rows = [
        [f"{tasks} of {count:,} rows", f"{micro:.0f}", f"{micro / results[0][2]:.2f}×", f"{mb:.0f}"]
        for (tasks, count), (_, mb, micro) in zip(sizes, results, strict=True)
    ]
    print_table("Scaling", ["Tasks", "µs a training row", "Ratio", "Peak MB"], rows)
    rows = [[count, f"{workload('draws', device, count)[1]:.0f}"] for count in (10, 500)]
    print_table("Predicting 10,000 images", ["Draws", "Peak MB"], rows)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--device", default="cpu", show_default=True)
def main(parts: tuple[str, ...], device: str) -> None:
    place = resolve_device(device)
    name = torch.cuda.get_device_name(place) if place.type == "cuda" else platform.machine()
    print(
        f"{place} ({name}), {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, Pyro {pyro.__version__}"
    )
    task = vcl.benchmark("split-mnist")[0]
    in_process = {"steps": steps.run, "operations": operations.run}
    for part in parts or PARTS:
        if part in in_process:
            in_process[part](task, place)
        else:
            globals()[part](place)


if __name__ == "__main__":
    main()
