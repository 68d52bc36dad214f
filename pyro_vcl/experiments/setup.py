"""From a run's configuration to its tasks, and to a learner that is known to suit them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ..catalogue import BENCHMARKS
from ..config.build import build_coreset, build_learner, own_arguments
from ..config.networks import build_augmentation, build_network
from ..config.own_code import imported, is_own_code
from ..config.run import RunConfig
from ..config.usage import unused
from ..devices import seeded
from ..errors import InputError
from ..networks.internals import check_task, spec_of
from ..networks.learner import VCL
from ..networks.likelihoods.classes import CalibratedOneHot
from ..networks.rows.arrays import finite_tensor
from ..networks.rows.batches import Rows
from .benchmarks.load import benchmark
from .benchmarks.tasks import VALIDATION_SHARE, Task, hold_out
from .encoded import embedder_of, encoded
from .monitor import Resources, Rules
from .protocol import Scoring


def load_tasks(config: RunConfig, resources: Resources, rules: Rules | None = None) -> list[Task]:
    if is_own_code(config.tasks):
        return _own_benchmark(config, resources)
    if config.tasks not in BENCHMARKS:
        from .own_tasks import own_tasks  # pandas is slow to import

        rules = rules or Rules()
        return own_tasks(config, embedder_of(config, resources, rules.plain_encoder), rules)
    options = config.group("tasks")
    return _benchmark(options.pop("tasks"), config, resources, **options)


def _benchmark(name: str, config: RunConfig, resources: Resources, **options: Any) -> list[Task]:
    """A benchmark's tasks, with their rows in the form that the run's network takes."""
    images = config.wants_images or bool(config.encoder)
    options |= {"data_dir": resources.data_dir, "on_download": resources.monitor.downloading}
    tasks = benchmark(name, images=images, **options)
    return encoded(tasks, embedder_of(config, resources)) if config.encoder else tasks


def _own_benchmark(config: RunConfig, resources: Resources) -> list[Task]:
    with seeded(0, torch.device("cpu")):  # every seed of a sweep must get the same data
        tasks = imported(config.tasks)()
        tasks = list(tasks) if isinstance(tasks, Iterable) else []
    if not tasks or not all(isinstance(task, Task) for task in tasks):
        raise InputError(
            f"--tasks {config.tasks} must return a list of pyro_vcl.Task, as in "
            '[Task("first", train=(x, y), test=(x, y))].'
        )
    for number, task in enumerate(tasks):
        train, test = _as_tensors(*task.train), _as_tensors(*task.test)
        if config.validation:
            train, test = hold_out(train, VALIDATION_SHARE)
        tasks[number] = replace(task, train=train, test=test)
    return encoded(tasks, embedder_of(config, resources)) if config.encoder else tasks


def _as_tensors(x: Any, y: Any) -> Rows:
    return finite_tensor(x, "x"), finite_tensor(y, "y")


def task_key(config: RunConfig) -> tuple[object, ...]:
    """Runs with the same key have the same tasks."""
    settings = config.group("tasks") | config.group("columns")
    return *settings.values(), config.wants_images, config.encoder, config.image_size


def scoring_of(config: RunConfig, tasks: list[Task], resources: Resources) -> Scoring:
    unseen = None
    if config.unseen:
        others = _benchmark(config.unseen, config, resources, validation=config.validation)
        unseen = torch.cat([task.test[0] for task in others])
        own = tasks[0].test[0][0]
        if own.shape != unseen.shape[1:]:
            raise InputError(
                f"--unseen {config.unseen} has {unseen[0].numel()} inputs a row, and these tasks "
                f"have {own.numel()}. Choose images of the same size."
            )
    return Scoring(config.prediction_draws, config.score == "each", unseen, config.forward_transfer)


def own_parts(config: RunConfig, tasks: list[Task]) -> dict[str, Any]:
    """The user's own code, which a model file cannot hold, as arguments for loading one."""
    parts = own_arguments(config)
    if is_own_code(config.coreset):
        parts["coreset"] = build_coreset(config)
    if is_own_code(config.network):
        parts["network"] = build_network(config, tasks[0].train[0])
    return parts


def checked_learner(config: RunConfig, tasks: list[Task], device: str | torch.device) -> VCL:
    """A new learner, once everything that can be known before training has been checked."""
    first = tasks[0]
    x, y = first.train
    network, augment = build_network(config, x), build_augmentation(config, x)
    likelihood = None
    if config.outputs_by_task and "outputs_by_task" not in unused(config):
        likelihood = CalibratedOneHot(classes_per_task=first.classes)
    learner = build_learner(
        config, x[0].numel(), device, network=network, augment=augment, likelihood=likelihood
    )
    method, heads = spec_of(learner).method, [task.head for task in tasks]
    for number, task in enumerate(tasks, 1):
        coreset, is_shared = learner.coreset, task.head in heads[: number - 1]
        if coreset and method.holds_out(coreset, number, len(task), is_shared):
            coreset.require_room(number, len(task), task.name)
    check_task(learner, x, y, first.head, first.classes)
    return learner
