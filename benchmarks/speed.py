"""Speed and memory, as ratios to peers in the same run. Prints the tables of docs/speed.md."""

import json
import platform
import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
import operations
import pyro
import steps
import torch
from timing import in_new_process, print_table

import pyro_vcl as vcl
from pyro_vcl.devices import resolve_device

PARTS = ("steps", "operations", "headline", "recipes", "scaling", "files", "jobs")
COMMAND = ("-m", "pyro_vcl_cli")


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


def recipes(device: torch.device) -> None:
    results = {}
    for recipe in ("default", "kronecker"):
        with tempfile.TemporaryDirectory() as out:
            flags = ("--config", recipe, "--out", out, "--device", device)
            results[recipe] = in_new_process(*COMMAND, "train", "--tasks", "split-mnist", *flags)
    rows = [
        [recipe, f"{seconds:.0f}", f"{seconds / results['default'][0]:.2f}×", f"{megabytes:.0f}"]
        for recipe, (seconds, megabytes, _) in results.items()
    ]
    print_table("Split MNIST with no coreset", ["Recipe", "Seconds", "Ratio", "Peak MB"], rows)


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


def files(device: torch.device) -> None:
    rows, header = [], ",".join("abcdefghij") + ",label"
    with tempfile.TemporaryDirectory() as folder:
        model, data = Path(folder, "model.safetensors"), Path(folder, "data.csv")
        for count in (1000, 100_000, 1_000_000):
            x = np.random.default_rng(count).normal(size=(count, 10))
            np.savetxt(data, np.c_[x, x[:, :3].argmax(1)], "%.5g", ",", header=header, comments="")
            if model.exists():
                _, megabytes, seconds = workload("predict_file", device, model, data)
                rows.append([f"{count:,}", f"{seconds:.1f}", f"{megabytes:.0f}"])
            else:
                in_new_process(
                    *COMMAND, "learn", model, data, "--config=network", "--device", device
                )
    print_table("`predict` on a CSV file of 10 columns", ["Rows", "Seconds", "Peak MB"], rows)


def jobs(device: torch.device) -> None:
    seconds = {}
    for count in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            study = Path(folder, "study.toml")
            study.write_text(
                'tasks = "split-mnist"\nepochs = 3\nscore = "end"\n[grid]\nseed = [0, 1, 2, 3]'
            )
            flags = ("--out", folder, "--jobs", count, "--device", device)
            seconds[count] = in_new_process(*COMMAND, "sweep", study, *flags)[0]
    rows = [[count, f"{s:.0f}", f"{s / seconds[1]:.2f}×"] for count, s in seconds.items()]
    print_table("A sweep of four short Split MNIST runs", ["`--jobs`", "Seconds", "Ratio"], rows)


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
