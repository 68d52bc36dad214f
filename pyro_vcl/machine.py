"""The cores and the memory that this process may use, in a container or a Slurm job too."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    limits = [float(os.cpu_count() or 1), *_from_slurm("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, then v1
            if len(numbers := _numbers(group, *files)) == 2:
                limits.append(numbers[0] / numbers[1])
    return math.ceil(min(limits))


def usable_memory() -> int:
    """In bytes."""
    limits = [psutil.virtual_memory().total]
    limits += [megabytes * 2**20 for megabytes in _from_slurm("SLURM_MEM_PER_NODE")]
    for group in _groups("memory"):
        limits += _numbers(group, "memory.max") + _numbers(group, "memory.limit_in_bytes")
    return min(limits)


def _from_slurm(*names: str) -> list[int]:
    values = (os.environ.get(name, "") for name in names)
    return [int(value) for value in values if value.isdecimal() and int(value)]


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups, and those above them, whose limits also bind."""
    yield from (CGROUPS, CGROUPS / controller)
    with suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / part for part in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """No limit is written as `max` or as -1, and gives no number."""
    with suppress(OSError):
        words = " ".join((group / name).read_text() for name in files).split()
        if all(word.isdecimal() and int(word) for word in words):
            return list(map(int, words))
    return []
