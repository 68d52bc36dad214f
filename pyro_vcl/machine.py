"""The memory that this process may use. psutil knows only the whole machine's."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_memory() -> int:
    """In bytes: the least that the machine, a Slurm job and any container allow."""
    limits = [psutil.virtual_memory().total]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) * 2**20)
    groups = {Path()}
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups.update([own, *own.parents])  # a parent's limit binds too
    for group in groups:
        version_1 = CGROUPS / "memory" / group / "memory.limit_in_bytes"
        for file in (version_1, CGROUPS / group / "memory.max"):
            with suppress(OSError, ValueError):  # no limit is written as "max"
                limits.append(int(file.read_text()))
    return min(limit for limit in limits if limit > 0)
