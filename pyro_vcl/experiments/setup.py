"""From a run's configuration to its tasks, and to a learner that is known to suit them."""

from pathlib import Path
from typing import Any

import torch

from ..catalogue import BENCHMARKS
from ..config.build import build_learner
from ..config.networks import build_augmentation, build_network
from ..config.run import RunConfig, is_own_network
from ..config.settings import flag
from ..errors import InputError
from ..networks.learner import VCL, check_task
from .benchmarks.load import benchmark
from .benchmarks.tasks import Task
from .encoded import embedder_of, encoded
from .monitor import Monitor
from .protocol import Scoring


def load_tasks(
    config: RunConfig,
    data_dir: Path | None,
    monitor: Monitor,
    device: str = "cpu",
    as_released: bool = False,
) -> list[Task]:
    if config.tasks not in BENCHMARKS:
        from .own_tasks import own_tasks  # pandas is slow to import

        return own_tasks(config, as_released, embedder_of(config, device, monitor))
    defaults = RunConfig().group("columns")
    if given := [key for key, value in config.group("columns").items() if value != defaults[key]]:
        raise InputError(f"{config.tasks} has no columns. Drop {flag(given[0])}.")
    options = config.group("tasks")
    return _benchmark(options.pop("tasks"), options, config, data_dir, monitor, device)


def _benchmark(
    name: str,
    options: dict[str, Any],
    config: RunConfig,
    data_dir: Path | None,
    monitor: Monitor,
    device: str,
) -> list[Task]:
    """With its rows in the form that the run's network takes."""
    images = config.wants_images or bool(config.encoder)
    tasks = benchmark(
        name, **options, images=images, data_dir=data_dir, on_download=monitor.downloading
    )
    return encoded(tasks, embedder_of(config, device, monitor)) if config.encoder else tasks


def task_key(config: RunConfig) -> tuple[object, ...]:
    """Runs with the same key have the same tasks."""
    settings = config.group("tasks") | config.group("columns")
    return *settings.values(), config.wants_images, config.encoder, config.image_size


def scoring_of(
    config: RunConfig,
    tasks: list[Task],
    data_dir: Path | None,
    monitor: Monitor,
    device: str = "cpu",
) -> Scoring:
    unseen = None
    if config.unseen:
        options = {"validation": config.validation}
        others = _benchmark(config.unseen, options, config, data_dir, monitor, device)
        unseen = torch.cat([task.test[0] for task in others])
        if (own := tasks[0].test[0][0]).shape != unseen.shape[1:]:
            raise InputError(
                f"--unseen {config.unseen} has {unseen[0].numel()} inputs a row, and these tasks "
                f"have {own.numel()}. Choose images of the same size."
            )
    return Scoring(config.prediction_draws, config.score == "each", unseen, config.forward_transfer)


def own_code(config: RunConfig, tasks: list[Task]) -> dict[str, Any]:
    """The arguments of a run's learner that its model file cannot hold."""
    is_own = is_own_network(config.network)
    return {"network": build_network(config, tasks[0].train[0])} if is_own else {}


def checked_learner(config: RunConfig, tasks: list[Task], device: str | torch.device) -> VCL:
    """A new learner, once everything that can be known before training has been checked."""
    first = tasks[0]
    x, y = first.train
    network, augment = build_network(config, x), build_augmentation(config, x)
    learner = build_learner(config, x[0].numel(), device, network=network, augment=augment)
    if learner.coreset:
        for number, task in enumerate(tasks, 1):
            learner.coreset.require_room(number, len(task), task.name)
    check_task(learner, x, y, first.head, first.classes)
    return learner
