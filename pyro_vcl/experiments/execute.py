"""Running a sweep's unfinished runs: in this process, in local ones, or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from ..config.own_code import explained
from ..devices import resolve_device
from ..errors import InputError
from ..files import locked
from . import cluster, processes
from .benchmarks.tasks import Task
from .monitor import Resources
from .replacement import CONFIG
from .results import MANIFEST, RUNS
from .setup import checked_learner, load_tasks, scoring_of, task_key
from .sweep import Run, Sweep, unfinished, write_manifest


def _by_tasks(runs: Sequence[Run], resources: Resources) -> Iterator[tuple[list[Task], list[Run]]]:
    """Each list of tasks, loaded once, with the runs that use it."""
    groups: dict[object, list[Run]] = {}
    for run in runs:
        groups.setdefault(task_key(run.config), []).append(run)
    for group in groups.values():
        with explained(group[0].config.own_code):
            tasks = load_tasks(group[0].config, resources)
        yield tasks, group


def validate(runs: Sequence[Run], resources: Resources) -> None:
    """Check each run against its data, which also downloads that once, before any worker."""
    place = resolve_device(resources.device)
    for tasks, group in _by_tasks(runs, resources):
        one_of_each = {run.config.model_copy(update={"seed": 0}): run for run in group}
        for run in one_of_each.values():
            try:
                with explained(run.config.own_code):
                    checked_learner(run.config, tasks, place)
                    scoring_of(run.config, tasks, resources)
            except InputError as error:
                raise InputError(f"In the run with {run.label}: {error}") from None


def execute(
    sweeps: Sequence[Sweep],
    out: Path,
    on_done: Callable[[Run, str | None], None],
    resources: Resources,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> int:
    """Call `on_done` with each run and its error, if it failed. Returns the number that did."""
    if (out / CONFIG).exists() and not (out / MANIFEST).exists():
        raise InputError(f"{out} holds a single run. Give the sweep a folder of its own.")
    runs, device = unfinished(sweeps, out), resources.device
    if scheduler:  # the device is then the workers', which this machine may lack
        resources = resources._replace(device="cpu")
    validate(runs, resources)
    (out / RUNS).mkdir(parents=True, exist_ok=True)
    with locked(out / MANIFEST):
        write_manifest(out, sweeps)
        if scheduler:
            outcomes = cluster.outcomes(_by_tasks(runs, resources), out / RUNS, scheduler, device)
        else:
            outcomes = processes.outcomes(runs, out / RUNS, jobs, device, resources.data_dir)
        failures = 0
        with closing(outcomes):
            for run, error in outcomes:
                if error is not None:
                    failures += 1
                on_done(run, error)
    return failures
