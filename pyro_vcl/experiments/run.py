"""Training, evaluating and refining a run in its folder."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from ..config.build import adjust
from ..config.own_code import explained
from ..config.run import RunConfig
from ..config.settings import differences, flag
from ..config.usage import unused
from ..devices import resolve_device
from ..errors import DivergenceError, InputError, expecting_early_stop
from ..migrations.runs import FORMAT
from .benchmarks.tasks import Task
from .folder import RunFolder
from .monitor import Monitor, Resources, Results, Rules
from .protocol import fit_results, learn_tasks, score, with_matrix
from .replacement import staging, take_over
from .setup import checked_learner, load_tasks, own_parts, scoring_of
from .sweep import slug


def _with_config(results: Results, config: RunConfig) -> Results:
    context = {"departures": config.departures(), "config": config.model_dump()}
    return {"format": FORMAT, **results, **context}


@contextmanager
def new_folder(config: RunConfig) -> Iterator[Path]:
    """Make the first unused `runs/<tasks>-<number>`. It is removed again if it stays empty."""
    root = Path("runs")
    is_new = not root.exists()
    for number in count(1):
        root.mkdir(exist_ok=True)
        path = root / f"{slug(Path(config.tasks).stem)}-{number}"
        with suppress(FileExistsError):
            path.mkdir()
            break
    try:
        yield path
    finally:
        with suppress(OSError):  # which a folder with anything in it raises
            path.rmdir()
            if is_new:
                root.rmdir()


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
    """Learn and score each task in turn, saving the run in `out` after each."""
    resources = Resources(device, data_dir, monitor or Monitor())
    with explained(config.own_code):
        folder, place = RunFolder(out), resolve_device(resources.device)
        resume = resume and folder.is_started
        if resume:
            if changed := differences(folder.config(), config):
                raise InputError(
                    f"{out} was started with other settings: {changed}. Resume with the same ones, "
                    "or choose another --out."
                )
            resources = folder.with_own_data_dir(resources)
            tasks = tasks or folder.tasks(resources)
        elif not overwrite:
            folder.require_vacant()
        tasks = tasks or load_tasks(config, resources)
        learner = checked_learner(config, tasks, place)
        scoring = scoring_of(config, tasks, resources)

    out.mkdir(parents=True, exist_ok=True)
    with explained(config.own_code), staging(out) as waiting:
        target = RunFolder(waiting) if overwrite and folder.model.exists() else folder
        if resume and folder.model.exists():
            learner, results = folder.load(place, **own_parts(config, tasks))
            folder.publish(results)
        else:
            if not (resume or overwrite):
                folder.require_vacant()  # another process may have finished here meanwhile
            target.begin(config, place, resources.data_dir, folder.rules if resume else Rules())
            results = {"accuracy": []}
        try:
            with expecting_early_stop(config.variances == "adam"):  # the results say so, once
                for new in learn_tasks(learner, tasks, results, scoring, resources.monitor):
                    results = _with_config(new, config)
                    target.commit(learner, results)
                    if target is not folder:  # only now is there a model to replace the old one
                        take_over(out)
                        target = folder
                    resources.monitor.finished(results)
        except DivergenceError as error:
            done = len(results["accuracy"])
            kept = f" {out} keeps the model as it was after task {done}." if done else ""
            raise DivergenceError(f"{error}{kept}") from None
    return results


def rescore(
    path: Path,
    settings: dict[str, Any],
    resources: Resources,
    refine: bool = True,
    out: Path | None = None,
    imports: Collection[str] = (),
) -> Results:
    """Score a saved run, which stays as it is. `out` receives a copy with the new `settings`.

    `imports` are the modules whose code the user has allowed the run to name.
    """
    folder = RunFolder(path)
    saved, resources = folder.config(), folder.with_own_data_dir(resources)
    saved.require_trusted([*imports, settings.get("network", "")])
    if settings.get("network", saved.network) != saved.network:
        raise InputError(f"This run's network is {saved.network}. Drop --network.")
    config = RunConfig.checked(saved.model_dump() | settings)
    for key, cause in unused(config).items():
        if key in settings:
            warnings.warn(cause.warning(flag(key)), stacklevel=1)
    if out:
        RunFolder(out).require_vacant()
    with explained(config.own_code):
        place, tasks = resolve_device(resources.device), folder.tasks(resources)
        learner, stored = folder.load(place, **own_parts(config, tasks))
        adjust(learner, config)
        *earlier, _ = stored["accuracy"]
        scoring = scoring_of(config, tasks, resources)
        scores = score(learner, tasks[: len(earlier) + 1], scoring, resources.monitor, refine)
    is_same = config.model_copy(update={"unseen": saved.unseen}) == saved
    if is_same and (refine or config.coreset == "none"):
        scores |= {key: value for key, value in stored.items() if "forward_transfer" in key}
    else:
        earlier = [None] * len(earlier)  # those rows were scored another way
    results = with_matrix(scores, earlier, len(tasks)) | fit_results(learner, scores["tasks"])
    results = _with_config(results, config)
    if out:
        RunFolder(out).begin(config, learner.device, resources.data_dir, folder.rules)
        RunFolder(out).commit(learner, results)
    return results
