"""From a configuration to a learner and its tasks."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..coresets import Coreset, Kept
from ..data.benchmarks import benchmark
from ..data.download import OnBytes
from ..data.names import DEFAULT_ORDERS
from ..data.tasks import Task
from ..errors import InputError
from ..inference.catalogue import EXACT, GUIDES
from ..inference.likelihoods import Likelihood
from ..inference.network import mlp, random_features
from ..inference.priors import NamedPrior
from ..inference.schedule import Schedule
from ..learner import VCL, default_refinement
from .baselines import Replay
from .config import ModelConfig, RunConfig, flag

OWN_DATA_SETTINGS = ("label", "ignore", "categorical", "decimal")
TASK_SETTINGS = ("tasks", "order", "heads", "permutations", "validation", *OWN_DATA_SETTINGS)


def _method(config: ModelConfig) -> str:
    return config.method if isinstance(config, RunConfig) else "vcl"


def learner_class(config: ModelConfig) -> type[VCL]:
    return Replay if _method(config) in ("coreset-only", "joint") else VCL


def draws(config: ModelConfig) -> int:
    """The baselines are plain networks, and predict with their weights as they are."""
    return config.draws if _method(config) == "vcl" else 0


def adjustable_parts(config: ModelConfig) -> dict[str, Any]:
    """The arguments of `VCL` that may change from one task to the next."""
    schedule = Schedule(
        epochs=None if config.epochs == "auto" else config.epochs,
        batch_size=None if config.batch_size == "full" else config.batch_size,
        lr=config.lr,
        lr_decay=config.lr_decay,
        objective=config.objective if _method(config) in ("vcl", "ewc") else "likelihood",
        kl_weight=config.kl_weight,
        start=config.start,
        start_log_variance=config.start_log_variance,
    )
    batch_size = config.refine_batch_size or config.batch_size
    refinement = replace(
        default_refinement(schedule),
        epochs=config.refine_epochs,
        lr=config.refine_lr,
        batch_size=None if batch_size == "full" else batch_size,
        kl_weight=config.refine_kl_weight or config.kl_weight,
    )
    coreset = None
    if config.coreset != "none":
        coreset = Coreset(config.coreset, config.size, budget=config.budget)
    return {"schedule": schedule, "refinement": refinement, "coreset": coreset, "seed": config.seed}


def _guide(config: ModelConfig) -> Any:
    name = {"vcl": config.guide, "ewc": "ewc"}.get(_method(config), "delta")
    keys = {
        "low-rank": ["rank"],
        "kronecker": ["curvature_weight", "temperature"],
        "ewc": ["curvature_weight"],
    }.get(name)
    return partial(GUIDES[name], **{key: getattr(config, key) for key in keys}) if keys else name


def build_learner(
    config: ModelConfig,
    inputs: int,
    device: str | torch.device,
    likelihood: Likelihood | None = None,
) -> VCL:
    if config.guide == EXACT:
        network = random_features(inputs, config.width, seed=config.seed)
    else:
        hidden = [config.width]
        network = mlp(
            inputs, *hidden * config.shared_layers, head=hidden * (config.head_layers - 1)
        )
    return learner_class(config)(
        network,
        prior=NamedPrior(config.prior, config.prior_scale),
        guide=_guide(config),
        likelihood=likelihood,
        init_epochs=config.init_epochs,
        centre_prior=config.centre_prior,
        device=device,
        **adjustable_parts(config),
    )


def load_tasks(
    config: RunConfig, data_dir: Path | None, on_download: OnBytes | None = None
) -> list[Task]:
    if config.tasks not in DEFAULT_ORDERS:
        from ..tables.tasks import own_tasks  # pandas is slow to import

        return own_tasks(config)
    if given := [key for key in OWN_DATA_SETTINGS if getattr(config, key)]:
        raise InputError(f"{config.tasks} has no columns. Drop {flag(given[0])}.")
    return benchmark(
        config.tasks,
        order=config.order,
        heads=config.heads,
        permutations=config.permutations,
        validation=config.validation,
        data_dir=data_dir,
        on_download=on_download,
    )


def checked_learner(config: RunConfig, tasks: list[Task], device: str | torch.device) -> VCL:
    """A new learner, once everything that can be known before training has been checked."""
    first = tasks[0]
    x, y = first.train
    trial = build_learner(config, x.shape[1], device)
    if trial.coreset:
        for number, task in enumerate(tasks, 1):
            trial.coreset.require_room(number, len(task), task.name)
    with trial._isolated("check"):
        trial._prepare(Kept(first.head, x.to(trial.device), y.to(trial.device)), first.classes)
    return build_learner(config, x.shape[1], device)
