"""From a run's configuration to its tasks, and to a learner that is known to suit them."""

from pathlib import Path
from typing import Any

import torch

from ..catalogue import BENCHMARKS
from ..config.build import build_learner
from ..config.settings import RunConfig, flag
from ..data.benchmarks import benchmark
from ..data.download import OnBytes
from ..data.tasks import Task
from ..errors import InputError
from ..learner import VCL, check_task
from .protocol import Scoring


def load_tasks(
    config: RunConfig,
    data_dir: Path | None,
    on_download: OnBytes | None = None,
    as_released: bool = False,
) -> list[Task]:
    if config.tasks not in BENCHMARKS:
        from ..own_data.tasks import own_tasks  # pandas is slow to import

        return own_tasks(config, as_released)
    defaults = RunConfig().group("columns")
    if given := [key for key, value in config.group("columns").items() if value != defaults[key]]:
        raise InputError(f"{config.tasks} has no columns. Drop {flag(given[0])}.")
    options = config.group("tasks")
    return benchmark(options.pop("tasks"), **options, data_dir=data_dir, on_download=on_download)


def scoring_of(
    config: RunConfig, tasks: list[Task], data_dir: Path | None, on_download: OnBytes | None = None
) -> Scoring:
    unseen = None
    if config.unseen:
        where: Any = {"data_dir": data_dir, "on_download": on_download}
        others = benchmark(config.unseen, validation=config.validation, **where)
        unseen = torch.cat([task.test[0] for task in others])
        if (own := tasks[0].test[0].shape[1]) != unseen.shape[1]:
            raise InputError(
                f"--unseen {config.unseen} has {unseen.shape[1]} inputs a row, and these tasks "
                f"have {own}. Choose images of the same size."
            )
    return Scoring(config.prediction_draws, config.score == "each", unseen, config.forward_transfer)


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
