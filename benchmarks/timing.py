"""Timing rivals in turn, so that a change in the machine's speed affects them all alike."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import psutil
import torch


def synchronise() -> None:
    if torch.cuda.is_available() and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()


def clock(function: Callable[[], object]) -> float:
    synchronise()
    began = time.perf_counter()
    function()
    synchronise()
    return time.perf_counter() - began


def medians(
    rivals: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1
) -> dict[str, float]:
    """Median seconds for a call. Each round gives each rival `calls` in a row."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, function in rivals.items():
            times[name] += [clock(function) for _ in range(calls)]
    return {name: statistics.median(seconds) for name, seconds in times.items()}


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
