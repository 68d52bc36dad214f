"""Training, evaluating and refining a run in its folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from ..config.build import adjust
from ..config.run import RunConfig
from ..config.settings import differences
from ..devices import resolve_device
from ..errors import DivergenceError, InputError, expecting_early_stop
from ..files import locked
from .benchmarks.tasks import Task
from .folder import READER, RunFolder
from .monitor import Monitor, Results
from .protocol import fits, learn_tasks, score, with_matrix
from .results import RESULTS_FORMAT
from .setup import checked_learner, load_tasks, own_code, scoring_of


def _labelled(results: Results, config: RunConfig) -> Results:
    context = {"departures": config.departures(), "config": config.model_dump()}
    return {"format": RESULTS_FORMAT, **results, **context}


@contextmanager
def new_folder(config: RunConfig) -> Iterator[Path]:
    """The first unused `runs/<tasks>-<number>`. Making it claims it; an empty one goes again."""
    is_new = not (root := Path("runs")).exists()
    for number in count(1):
        root.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (path := root / f"{Path(config.tasks).stem}-{number}").mkdir()
            break
    try:
        yield path
    finally:
        with suppress(OSError):  # which a folder with anything in it raises
            for folder in [path, *[root] * is_new]:
                folder.rmdir()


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
        tasks = tasks or folder.tasks(data_dir, monitor, device)
    elif not overwrite:
        folder.require_vacant()
    tasks = tasks or load_tasks(config, data_dir, monitor, device)
    learner = checked_learner(config, tasks, place)
    data_dir = data_dir or (folder.data_dir() if resume else None)
    scoring = scoring_of(config, tasks, data_dir, monitor, device)

    out.mkdir(parents=True, exist_ok=True)
    with locked(folder.model):
        if resume and folder.model.exists():
            learner, results = folder.load(place, **own_code(config, tasks))
            folder.publish(results)
        else:
            if not (resume or overwrite):
                folder.require_vacant()  # another process may have finished here meanwhile
            folder.begin(config, place, data_dir, folder.reader if resume else READER)
            results = {"accuracy": []}
        try:
            with expecting_early_stop(config.variances == "adam"):  # the results say so, once
                for new in learn_tasks(learner, tasks, results, scoring, monitor):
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
    saved.require_named((settings := dict(settings or {})).get("network"))
    if settings.get("network", saved.network) != saved.network:
        raise InputError(f"This run's network is {saved.network}. Drop --network.")
    config = RunConfig.checked(saved.model_dump() | settings)
    if out:
        RunFolder(out).require_vacant()
    place, tasks = resolve_device(device), folder.tasks(data_dir, monitor, device)
    learner, stored = folder.load(place, **own_code(config, tasks))
    adjust(learner, config)
    *earlier, _ = stored["accuracy"]
    scoring = scoring_of(config, tasks, data_dir or folder.data_dir(), monitor, device)
    scores = score(learner, tasks[: len(earlier) + 1], scoring, monitor, refine)
    is_same = config.model_copy(update={"unseen": saved.unseen}) == saved
    if is_same and (refine or config.coreset == "none"):
        scores |= {key: value for key, value in stored.items() if "forward_transfer" in key}
    else:
        earlier = [None] * len(earlier)  # those rows were scored another way
    results = with_matrix(scores, earlier, len(tasks)) | fits(learner, scores["tasks"])
    results = _labelled(results, config)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        RunFolder(out).begin(config, learner.device, data_dir or folder.data_dir(), folder.reader)
        RunFolder(out).commit(learner, results)
    return results
