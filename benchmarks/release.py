"""The headline command and `learn`, against an earlier commit."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import psutil
from timing import print_table

ROOT = Path(__file__).parents[1]
INSTALLED_AS = {"pyro_vcl": "pyro_vcl", "configs": "pyro_vcl/configs", "cli": "pyro_vcl_cli"}
TURN = 1.0  # seconds
SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
COMMANDS = {
    "train": "train --tasks split-mnist --coreset kcenter --size 200 --out run",
    "learn": "learn model.safetensors ../table.csv",
}


def environment_of(commit: str, folder: Path) -> dict[str, str]:
    """One in which Python imports the package as it was at `commit`."""
    archive = subprocess.check_output(["git", "archive", commit, *INSTALLED_AS], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "source", filter="data")
    for source, place in INSTALLED_AS.items():
        shutil.move(folder / "source" / source, folder / place)
    return os.environ | {"PYTHONPATH": str(folder)}


def in_turns(
    commands: dict[str, tuple[list[str], dict[str, str]]], folder: str
) -> dict[str, float]:
    """The seconds of each command, with its environment, as they take turns to run.

    A shared machine's speed drifts within a minute, so running one after the other is not fair.
    """
    seconds, running = dict.fromkeys(commands, 0.0), {}
    for name, (words, environment) in commands.items():
        command = [sys.executable, "-P", "-m", "pyro_vcl_cli", *words, "--device", "cpu"]
        place = tempfile.mkdtemp(dir=folder)
        running[name] = psutil.Popen(command, env=environment, cwd=place, **SILENT)
        running[name].suspend()
    while running:
        for name, process in list(running.items()):
            began = time.perf_counter()
            process.resume()
            try:
                if process.wait(TURN):
                    raise RuntimeError(f"{commands[name][0]} failed under {name}")
                del running[name]
            except psutil.TimeoutExpired:
                process.suspend()
            seconds[name] += time.perf_counter() - began
    return seconds


def write_table(path: Path) -> None:
    x = np.random.default_rng(0).normal(size=(100_000, 50))
    header = ",".join([*(f"x{column}" for column in range(50)), "label"])
    np.savetxt(path, np.c_[x, x[:, 0] * x[:, 1] > x[:, 2]], "%.5g", ",", header=header, comments="")


@click.command(help=__doc__)
@click.argument("commit", default="f1d3cd1")
@click.option("--only", multiple=True, type=click.Choice(list(COMMANDS)))
def main(commit: str, only: tuple[str, ...]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        environments = {"Now": dict(os.environ), commit: environment_of(commit, Path(folder))}
        write_table(Path(folder, "table.csv"))
        for job in only or COMMANDS:
            commands = {name: (COMMANDS[job].split(), env) for name, env in environments.items()}
            seconds = in_turns(commands, folder)
            ratio = seconds["Now"] / seconds[commit]
            rows.append([job, *(f"{value:.3g}" for value in seconds.values()), f"{ratio:.2f}×"])
    print_table("Seconds", ["Job", *environments, "Ratio"], rows)


if __name__ == "__main__":
    main()
