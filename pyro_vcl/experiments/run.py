"""Training, evaluating and refining a run in its folder."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from ..config.build import adjust
from ..config.settings import RunConfig, differences
from ..data.tasks import Task
from ..devices import resolve_device
from ..errors import DivergenceError, InputError
from ..files import locked
from .folder import RunFolder
from .monitor import Monitor, Results
from .protocol import learn_tasks, score, with_history
from .results import RESULTS_FORMAT
from .setup import checked_learner, load_tasks


def _labelled(results: Results, config: RunConfig) -> Results:
    context = {"departures": config.departures(), "config": config.model_dump()}
    return {"format": RESULTS_FORMAT, **results, **context}


def new_folder(config: RunConfig) -> Path:
    """The first unused `runs/<tasks>-<number>`."""
    names = (Path("runs") / f"{Path(config.tasks).stem}-{number}" for number in count(1))
    return next(path for path in names if not path.exists())


def train(
    config: RunConfig,
    out: Path,
    *,
    device: str = "auto",
    data_dir: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor | None = None,
    tasks: list[Task] | None = None,
) -> Results:
    folder, monitor, place = RunFolder(out), monitor or Monitor(), resolve_device(device)
    resume = resume and folder.is_started
    if resume:
        if changed := differences(folder.config(), config):
            raise InputError(
                f"{out} was started with other settings: {changed}. Resume with the same ones, "
                "or choose another --out."
            )
        tasks = tasks or folder.tasks(data_dir, monitor)
    elif not overwrite:
        folder.require_vacant()
    tasks = tasks or load_tasks(config, data_dir, monitor.downloading)
    learner = checked_learner(config, tasks, place)

    out.mkdir(parents=True, exist_ok=True)
    with locked(folder.model):
        if resume and folder.model.exists():
            learner, results = folder.load(place)
            folder.publish(results)
        else:
            if not (resume or overwrite):
                folder.require_vacant()  # another process may have finished here meanwhile
            folder.begin(config, place, data_dir)
            results = {"accuracy": []}
        each = config.score == "each"
        try:
            for new in learn_tasks(
                learner, tasks, results["accuracy"], config.prediction_draws, each, monitor
            ):
                results = _labelled(new, config)
                folder.commit(learner, results)
                monitor.finished(results)
        except DivergenceError as error:
            done = len(results["accuracy"])
            kept = f" {out} keeps the model as it was after task {done}." if done else ""
            raise DivergenceError(f"{error}{kept}") from None
    return results


def rescore(
    path: Path,
    *,
    refine: bool = True,
    settings: Mapping[str, Any] | None = None,
    out: Path | None = None,
    device: str = "auto",
    data_dir: Path | None = None,
    monitor: Monitor | None = None,
) -> Results:
    """Score a saved run, which stays as it is. `out` receives a copy with the new `settings`."""
    folder, monitor = RunFolder(path), monitor or Monitor()
    saved = folder.config()
    config = RunConfig.checked(saved.model_dump() | dict(settings or {}))
    if out:
        RunFolder(out).require_vacant()
    learner, stored = folder.load(resolve_device(device))
    tasks = folder.tasks(data_dir, monitor)
    adjust(learner, config)
    *earlier, _ = stored["accuracy"]
    scores = score(learner, tasks[: len(earlier) + 1], config.prediction_draws, monitor, refine)
    if config != saved or (not refine and config.coreset != "none"):
        earlier = [None] * len(earlier)  # those rows were scored another way
    results = _labelled(with_history(scores, earlier, len(tasks)), config)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        RunFolder(out).begin(config, learner.device, data_dir or folder.data_dir())
        RunFolder(out).commit(learner, results)
    return results
