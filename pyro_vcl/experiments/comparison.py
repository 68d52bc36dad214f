"""Comparing learners that were built in Python, with each other and with saved runs."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ..devices import seeded
from ..errors import InputError
from ..files import write_atomically
from ..migrations.runs import INDEX_FORMAT
from ..networks.learner import VCL
from .benchmarks.tasks import Task
from .monitor import Results
from .protocol import run_tasks
from .results import COMPARISON, comparison_of, holds_runs


def compare(
    learners: Mapping[str, Callable[[int], VCL]],
    tasks: Sequence[Task],
    *,
    seeds: Iterable[int] = (0, 1, 2),
    **options: Any,
) -> dict[str, list[Results]]:
    """Run each of several learners on the same tasks, once for each seed.

    Args:
        learners: For each label, a function from a seed to a new learner with that seed. The seed
            also fixes what the function draws from torch, such as a module's first weights.
        tasks: As for `run_tasks`.
        seeds: The seeds, which every learner shares.
        options: The other arguments of `run_tasks`, such as `draws`.

    Returns:
        A dict from each label to its seeds' results. `load_results` returns the same shape, so
        `saved | mine` joins the two for `report` and `pyro_vcl.plots`.

    Example:
        >>> tasks = vcl.benchmark("split-digits", order="0/1")
        >>> learners = {"VCL": lambda seed: vcl.VCL(vcl.mlp(64, 20), seed=seed)}
        >>> [run["config"]["seed"] for run in vcl.compare(learners, tasks, seeds=[3, 4])["VCL"]]
        [3, 4]
    """
    tasks, seeds = list(tasks), list(seeds) if isinstance(seeds, Iterable) else []
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("seeds must list different seeds, such as [0, 1, 2].")
    # All are built first, so that a mistake in the last one shows before any training.
    built = {label: _learners(label, build, seeds) for label, build in learners.items()}
    return {
        label: [run_tasks(waiting.pop(0), tasks, **options) for _ in seeds]
        for label, waiting in built.items()
    }


def _learners(label: str, build: Callable[[int], VCL], seeds: list[int]) -> list[VCL]:
    learners = []
    for seed in map(int, seeds):
        with seeded(seed, torch.device("cpu")):
            learners.append(build(seed) if callable(build) else None)
    if len({learner.seed for learner in learners if isinstance(learner, VCL)}) < len(seeds):
        raise InputError(
            f"{label!r} must be a function that gives a new learner for each seed, as in "
            "lambda seed: VCL(network, seed=seed)."
        )
    return learners


def report(results: Any, folder: str | PathLike[str], *, title: str = "Comparison") -> None:
    """Write report.html, report.tex, results.csv and figures/, as a sweep does.

    The results are kept too, so that `load_results` and `pyro-vcl report` can read the folder.

    Args:
        results: One run's results, a list of results for several seeds, or a dict of either by
            label. They may come from `run_tasks`, `compare` and `load_results`.
        folder: Where to write. An earlier report there is replaced.
        title: The table's heading.
    """
    from ..plots import by_label  # matplotlib is slow to import
    from .report import write_report

    folder = Path(folder)
    groups = {str(label) or title: runs for label, runs in by_label(results).items()}
    comparison_of(groups, title)  # which refuses what cannot be reported
    if holds_runs(folder) or folder.is_file():
        raise InputError(f"{folder} is a file, a run or a sweep. Give the report its own folder.")
    folder.mkdir(parents=True, exist_ok=True)
    stored = {"format": INDEX_FORMAT, "title": title, "results": groups}
    write_atomically(folder / COMPARISON, json.dumps(stored) + "\n")
    write_report(folder)
