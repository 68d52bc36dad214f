"""The headline command and `learn`, against an earlier commit."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from timing import medians, print_table

ROOT = Path(__file__).parents[1]
INSTALLED_AS = {"pyro_vcl": "pyro_vcl", "configs": "pyro_vcl/configs", "cli": "pyro_vcl_cli"}
MODEL = "model.safetensors"
COMMANDS = {
    "train": "train --tasks split-mnist --coreset kcenter --size 200 --out run --overwrite",
    "learn": f"learn {MODEL} table.csv",
}


def environment_of(commit: str, folder: Path) -> dict[str, str]:
    """One in which Python imports the package as it was at `commit`."""
    archive = subprocess.check_output(["git", "archive", commit, *INSTALLED_AS], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "source", filter="data")
    for source, place in INSTALLED_AS.items():
        shutil.move(folder / "source" / source, folder / place)
    return os.environ | {"PYTHONPATH": str(folder)}


def command_in(folder: str, environment: dict[str, str], words: str) -> Callable[[], None]:
    def run() -> None:
        Path(folder, MODEL).unlink(missing_ok=True)
        command = [sys.executable, "-P", "-m", "pyro_vcl_cli", *words.split(), "--device", "cpu"]
        subprocess.run(command, env=environment, cwd=folder, capture_output=True, check=True)

    return run


def write_table(path: Path) -> None:
    x = np.random.default_rng(0).normal(size=(100_000, 50))
    header = ",".join([*(f"x{column}" for column in range(50)), "label"])
    np.savetxt(path, np.c_[x, x[:, 0] * x[:, 1] > x[:, 2]], "%.5g", ",", header=header, comments="")


@click.command(help=__doc__)
@click.argument("commit", default="f1d3cd1")
@click.option("--rounds", default=2, show_default=True)
@click.option("--only", multiple=True, type=click.Choice(list(COMMANDS)))
def main(commit: str, rounds: int, only: tuple[str, ...]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        environments = {"Now": dict(os.environ), commit: environment_of(commit, Path(folder))}
        write_table(Path(folder, "table.csv"))
        for job in only or COMMANDS:
            rivals = {n: command_in(folder, env, COMMANDS[job]) for n, env in environments.items()}
            seconds = medians(rivals, rounds)
            ratio = seconds["Now"] / seconds[commit]
            rows.append([job, *(f"{value:.3g}" for value in seconds.values()), f"{ratio:.2f}×"])
    print_table("Median seconds", ["Job", *environments, "Ratio"], rows)


if __name__ == "__main__":
    main()
