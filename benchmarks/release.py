"""A step of early-stop, the headline command and `learn`, against an earlier commit."""

import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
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
EPOCHS_IN_A_ROUND = 10


def serve_epochs() -> None:
    """For each line of input, print the median seconds of a step in one epoch of a later task."""
    import pyro_vcl as vcl

    x, y = vcl.benchmark("split-mnist")[0].train
    schedule = vcl.Schedule(epochs=1, lr=1e-2, start="capped", start_log_variance=-11)
    learner = vcl.VCL(vcl.mlp(784, 256, 256), schedule=schedule).observe(x, y)
    for _ in sys.stdin:
        times: list[float] = []
        learner.observe(x, y, progress=lambda *_, times=times: times.append(time.perf_counter()))
        print(statistics.median(map(float.__sub__, times[1:], times)), flush=True)


def environment_of(commit: str, folder: Path) -> dict[str, str]:
    """One in which Python imports the package as it was at `commit`."""
    archive = subprocess.check_output(["git", "archive", commit, *INSTALLED_AS], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "source", filter="data")
    for source, place in INSTALLED_AS.items():
        shutil.move(folder / "source" / source, folder / place)
    return os.environ | {"PYTHONPATH": str(folder)}


def step_seconds(environments: dict[str, dict[str, str]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in environments}
    command, pipes = (
        [sys.executable, __file__, "--serve"],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(subprocess.Popen(command, env=env, text=True, **pipes))
            for name, env in environments.items()
        }
        for _ in range(rounds * EPOCHS_IN_A_ROUND):
            for name, worker in workers.items():
                print(file=worker.stdin, flush=True)
                times[name].append(float(worker.stdout.readline()))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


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
@click.argument("commit", default="f1767cd")
@click.option("--rounds", default=2, show_default=True)
@click.option("--only", multiple=True, type=click.Choice(["step", *COMMANDS]))
@click.option("--serve", is_flag=True, hidden=True)
def main(commit: str, rounds: int, only: tuple[str, ...], serve: bool) -> None:
    if serve:
        return serve_epochs()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        environments = {"Now": dict(os.environ), commit: environment_of(commit, Path(folder))}
        write_table(Path(folder, "table.csv"))
        for job in only or ("step", *COMMANDS):
            if job == "step":
                seconds = step_seconds(environments, rounds)
            else:
                rivals = {
                    n: command_in(folder, env, COMMANDS[job]) for n, env in environments.items()
                }
                seconds = medians(rivals, rounds)
            ratio = seconds["Now"] / seconds[commit]
            rows.append([job, *(f"{value:.3g}" for value in seconds.values()), f"{ratio:.2f}×"])
    print_table("Median seconds", ["Job", *environments, "Ratio"], rows)


if __name__ == "__main__":
    main()
