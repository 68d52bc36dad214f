"""Timing rivals in turn, so that a change in the machine's speed affects them all alike."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import psutil
import torch

Call = Callable[[], object]
CONTEST_SECONDS, MOST_ROUNDS = 1.5, 50


class Timing(NamedTuple):
    """A job's seconds beside a peer's, and the highest ratio that we aim for, if there is one."""

    job: str
    peer: str
    seconds: float
    peer_seconds: float
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.seconds / self.peer_seconds


def synchronise() -> None:
    if torch.cuda.is_available() and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()


def clock(function: Call, calls: int = 1) -> float:
    """The mean seconds of a call."""
    synchronise()
    began = time.perf_counter()
    for _ in range(calls):
        function()
    synchronise()
    return (time.perf_counter() - began) / calls


def contest(job: str, ours: Call, peer: str, theirs: Call, target: float | None = None) -> Timing:
    """The median of rounds in which each has a turn. A slow job has one round."""
    rounds = [(clock(ours), clock(theirs))]
    while sum(map(sum, rounds)) < CONTEST_SECONDS and len(rounds) < MOST_ROUNDS:
        rounds.append((clock(ours), clock(theirs)))
    return Timing(
        job, peer, *map(statistics.median, zip(*rounds[1:] or rounds, strict=True)), target
    )


def in_new_process(
    *arguments: object, env: Mapping[str, str] | None = None
) -> tuple[float, float, str]:
    """The seconds, peak resident megabytes and output of `python <arguments>`."""
    began, peak = time.perf_counter(), 0
    command = [sys.executable, *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        while True:
            try:
                peak = max(peak, _peak_bytes(process))
                output, _ = process.communicate(timeout=0.05)
                break
            except (subprocess.TimeoutExpired, psutil.ZombieProcess):
                continue
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - began, peak / 1e6, output


def _peak_bytes(process: psutil.Process) -> int:
    """Linux records the true peak, which sampling could miss."""
    if not psutil.LINUX:
        return process.memory_info().rss
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return next((1024 * int(line.split()[1]) for line in status if "VmHWM" in line), 0)


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    lines = [columns, ["---"] * len(columns), *rows]
    print(
        f"\n{title}\n",
        *("| " + " | ".join(map(str, line)) + " |" for line in lines),
        sep="\n",
        flush=True,
    )
