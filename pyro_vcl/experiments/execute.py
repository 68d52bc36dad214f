"""Running a sweep's unfinished runs: in this process, in local ones, or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from ..devices import resolve_device
from ..errors import InputError
from ..files import locked
from . import cluster, processes
from .benchmarks.tasks import Task
from .folder import CONFIG
from .monitor import Monitor
from .results import MANIFEST, RUNS
from .setup import checked_learner, load_tasks, scoring_of, task_key
from .sweep import Run, Sweep, unfinished, write_manifest


def _by_tasks(
    runs: Sequence[Run], data_dir: Path | None, monitor: Monitor, device: str = "cpu"
) -> Iterator[tuple[list[Task], list[Run]]]:
    groups: dict[object, list[Run]] = {}
    for run in runs:
        groups.setdefault(task_key(run.config), []).append(run)
    for group in groups.values():
        yield load_tasks(group[0].config, data_dir, monitor, device), group


def validate(runs: Sequence[Run], data_dir: Path | None, device: str, monitor: Monitor) -> None:
    """Check each run against its data, which also downloads that once, before any worker."""
    place = resolve_device(device)
    for tasks, group in _by_tasks(runs, data_dir, monitor, device):
        for run in {run.config.model_copy(update={"seed": 0}): run for run in group}.values():
            try:
                checked_learner(run.config, tasks, place)
                scoring_of(run.config, tasks, data_dir, monitor, device)
            except InputError as error:
                raise InputError(f"In the run with {run.label}: {error}") from None


def execute(
    sweeps: Sequence[Sweep],
    out: Path,
    on_done: Callable[[Run, str | None], None],
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    device: str = "auto",
    data_dir: Path | None = None,
    monitor: Monitor | None = None,
) -> int:
    """Call `on_done` with each run and its error, if it failed. Returns the number that did."""
    if (out / CONFIG).exists() and not (out / MANIFEST).exists():
        raise InputError(f"{out} holds a single run. Give the sweep a folder of its own.")
    runs, monitor = unfinished(sweeps, out), monitor or Monitor()
    validate(runs, data_dir, "cpu" if scheduler else device, monitor)
    (out / RUNS).mkdir(parents=True, exist_ok=True)
    with locked(out / MANIFEST):
        write_manifest(out, sweeps)
        if scheduler:
            groups = _by_tasks(runs, data_dir, monitor)
            outcomes = cluster.outcomes(groups, out / RUNS, scheduler, device)
        else:
            outcomes = processes.outcomes(runs, out / RUNS, jobs, device, data_dir)
        failures = 0
        with closing(outcomes):
            for run, error in outcomes:
                failures += error is not None
                on_done(run, error)
    return failures
