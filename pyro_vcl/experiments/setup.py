"""From a run's configuration to its tasks, and to a learner that is known to suit them."""

from pathlib import Path

import torch

from ..catalogue import BENCHMARKS
from ..config.build import build_learner
from ..config.settings import RunConfig, flag
from ..data.benchmarks import benchmark
from ..data.download import OnBytes
from ..data.tasks import Task
from ..errors import InputError
from ..learner import VCL, check_task


def load_tasks(
    config: RunConfig, data_dir: Path | None, on_download: OnBytes | None = None
) -> list[Task]:
    if config.tasks not in BENCHMARKS:
        from ..own_data.tasks import own_tasks  # pandas is slow to import

        return own_tasks(config)
    if given := [key for key, value in config.group("columns").items() if value]:
        raise InputError(f"{config.tasks} has no columns. Drop {flag(given[0])}.")
    options = config.group("tasks")
    return benchmark(options.pop("tasks"), **options, data_dir=data_dir, on_download=on_download)


def checked_learner(config: RunConfig, tasks: list[Task], device: str | torch.device) -> VCL:
    """A new learner, once everything that can be known before training has been checked."""
    first = tasks[0]
    x, y = first.train
    learner = build_learner(config, x.shape[1], device)
    if learner.coreset:
        for number, task in enumerate(tasks, 1):
            learner.coreset.require_room(number, len(task), task.name)
    check_task(learner, x, y, first.head, first.classes)
    return learner
