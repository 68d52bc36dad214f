"""The jobs that `speed.py` times beside an earlier release, which it takes from git."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import continual
import psutil
import streams
import torch
from timing import Timing, in_new_process

import pyro_vcl as vcl

ROOT, RELEASE = Path(__file__).parents[1], "ec32fed"
INSTALLED_AS = {"pyro_vcl": "pyro_vcl", "configs": "pyro_vcl/configs", "cli": "pyro_vcl_cli"}
TURN = 1.0  # seconds
HEADLINE = "train --tasks split-mnist --coreset kcenter --size 200 --out run"
UPDATE_TARGETS = {200: 1 / 30, 1: 1 / 100}  # by the rows in a batch


def environment_of(commit: str, folder: Path) -> dict[str, str]:
    """One in which Python imports the package as it was at `commit`."""
    archive = subprocess.check_output(["git", "archive", commit, *INSTALLED_AS], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "source", filter="data")
    for source, place in INSTALLED_AS.items():
        shutil.move(folder / "source" / source, folder / place)
    return os.environ | {"PYTHONPATH": str(folder)}


def in_turns(words: list[str], environments: list[dict[str, str]], folder: str) -> list[float]:
    """The seconds of a command in each environment, as they take turns to run.

    A shared machine's speed drifts within a minute, so running one after the other is not fair.
    """
    command, seconds = [sys.executable, "-P", "-m", "pyro_vcl_cli", *words], {}
    for environment in environments:
        place, silent = tempfile.mkdtemp(dir=folder), subprocess.DEVNULL
        process = psutil.Popen(command, env=environment, cwd=place, stdout=silent, stderr=silent)
        process.suspend()
        seconds[process] = 0.0
    while running := [process for process in seconds if process.returncode is None]:
        for process in running:
            began = time.perf_counter()
            process.resume()
            try:
                if process.wait(TURN):
                    raise RuntimeError(f"{words} failed")
            except psutil.TimeoutExpired:
                process.suspend()
            seconds[process] += time.perf_counter() - began
    return list(seconds.values())


def update_seconds(guide: str, size: int, updates: int) -> float:
    """The mean CPU time of an update on MNIST, after 2,000 rows."""
    [task] = vcl.benchmark("split-mnist", order="0-9")
    x, y = streams.shuffled(*task.train, 0, 2000 + size * updates)
    learner, began = streams.taught(x[:2000], y[:2000], 2000, guide, 0), time.process_time()
    for batch in zip(x[2000:].split(size), y[2000:].split(size), strict=True):
        learner.observe(*batch)
    return (time.process_time() - began) / updates


def batch_seconds(updates: int) -> list[tuple[str, float, float]]:
    """Each job on small batches, with its target and its time under the installed version."""
    jobs = [
        (f"An update of {size}: `{guide}`", target, update_seconds(guide, size, count))
        for guide in streams.GUIDES
        for size, target in UPDATE_TARGETS.items()
        for count in [min(updates, 18_000 // size)]
    ]
    later = ((name, continual.learn(name, 0)[0]) for name in continual.STREAMS)
    return jobs + [(f"`Continual`, a later batch: {name}", 0.2, each) for name, each in later]


def release(device: torch.device, _only: str) -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as folder:
        now, before = dict(os.environ), environment_of(RELEASE, Path(folder))
        seconds = in_turns([*HEADLINE.split(), "--device", str(device)], [now, before], folder)
        yield Timing("The README's command", RELEASE, *seconds, 0.6)
        new, old = (
            json.loads(in_new_process(__file__, updates, env=environment)[2])
            for updates, environment in ((2000, now), (3, before))
        )
    for (job, target, ours), (*_, theirs) in zip(new, old, strict=True):
        yield Timing(job, RELEASE, ours, theirs, target)


if __name__ == "__main__":
    print(json.dumps(batch_seconds(int(sys.argv[1]))))
