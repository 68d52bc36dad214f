"""The benchmark protocol: learn each task in turn, and score all tasks so far."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from .. import metrics
from ..core import history
from ..core.callbacks import Callback
from ..errors import InputError, expecting_early_stop
from ..networks.forgetting import measuring_forgetting
from ..networks.internals import fresh_copy
from ..networks.learner import VCL
from ..networks.rows.arrays import checked_inputs, finite_tensor
from .baselines import BaselineLearner
from .benchmarks.tasks import Task
from .description import described
from .monitor import Monitor, Results

HEADLINES = ("accuracy", "rmse")  # the score that is kept after every task
AVERAGED = (*HEADLINES, "nll", "calibration_error", "coverage")
UNCERTAINTIES = ("entropy", "mutual_information", "epistemic_stddev")


@dataclass(frozen=True)
class Scoring:
    """What to measure. `run_tasks` describes each field."""

    draws: int
    score_each: bool = True
    unseen: Any = None
    forward_transfer: bool = False


def score(
    learner: VCL, tasks: Sequence[Task], scoring: Scoring, monitor: Monitor, refine: bool = True
) -> Results:
    """Each task's scores on its test rows as the learner is now, and their averages."""
    scores, aurocs = [], []
    for task in tasks:
        if refine:
            learner.refine(task.head, progress=monitor.step)
        predict = partial(learner.predict, head=task.head, draws=scoring.draws, refine=refine)
        if isinstance(learner, VCL):  # and not an object that only behaves like one
            predict = partial(predict, seed=learner.seed)
        x, y = task.test
        prediction = predict(x)
        scores.append(prediction.score(finite_tensor(y, "y")))
        if scoring.unseen is not None:
            aurocs.append(_aurocs(prediction, predict(scoring.unseen)))
    results: Results = {"tasks": _names(tasks)}
    for key in AVERAGED:
        if key in scores[0]:
            values = [each[key] for each in scores]
            results[f"average_{key}"] = None if None in values else fmean(values)
            results[f"task_{key}" if key in HEADLINES else key] = values
    if "reliability" in scores[0]:
        tables = [each["reliability"] for each in scores]
        by_bin = zip(*tables, strict=True)
        results["reliability"] = [list(map(sum, zip(*rows, strict=True))) for rows in by_bin]
    if aurocs:
        results["unseen_auroc"] = {key: [each[key] for each in aurocs] for key in aurocs[0]}
    return results


def _aurocs(seen: Any, unseen: Any) -> dict[str, float]:
    """How well each measure of uncertainty, summed over targets, ranks unseen rows above seen."""

    def by_row(prediction: Any, key: str) -> Any:
        values = getattr(prediction, key)
        return values.reshape(len(values), -1).sum(1)

    keys = [key for key in UNCERTAINTIES if hasattr(seen, key)]
    return {key: metrics.auroc(by_row(seen, key), by_row(unseen, key)) for key in keys}


def _names(tasks: Sequence[Task]) -> list[str]:
    return [task.name or str(number) for number, task in enumerate(tasks, 1)]


def with_matrix(scores: Results, earlier: list[Any], task_count: int) -> Results:
    """Add the matrix of the headline score. A row that was not scored is `None`."""
    headline = "rmse" if "task_rmse" in scores else "accuracy"
    matrix: list[Any] = [*earlier, scores.get(f"task_{headline}")]
    forgetting = transfer = None
    if None not in matrix:
        # The metrics take higher to be better, so errors are negated.
        merits = matrix if headline == "accuracy" else [[-error for error in row] for row in matrix]
        forgetting, transfer = metrics.forgetting(merits), metrics.backward_transfer(merits)
    return scores | {
        headline: matrix,
        "forgetting": forgetting,
        "backward_transfer": transfer,
        "complete": len(matrix) == task_count,
    }


def fit_results(learner: VCL, names: Sequence[str]) -> Results:
    """The history of the fit to each of the tasks `names`, and which of those fits went wrong."""
    histories = learner.history[-len(names) :]
    named = list(zip(names, histories, strict=True))
    return {
        "history": [history.to_json(each) for each in histories],
        "stopped_early": [name for name, each in named if each.converged is False],
        "not_learned": [name for name, each in named if each.learned is False],
    }


def _transfer(learner: VCL, task: Task, draws: int, monitor: Monitor) -> float:
    """How much better the task just learned scores than it does when it is learned alone."""
    alone = fresh_copy(learner)
    with expecting_early_stop(True):
        alone.observe(*task.train, task.head, classes=task.classes, progress=monitor.step)
    own, other = (score(each, [task], Scoring(draws), monitor) for each in (learner, alone))
    if "average_rmse" in own:
        return other["average_rmse"] - own["average_rmse"]
    return own["average_accuracy"] - other["average_accuracy"]


def learn_tasks(
    learner: VCL,
    tasks: Sequence[Task],
    results: Results,
    scoring: Scoring,
    monitor: Monitor,
    callback: Callback | None = None,
) -> Iterator[Results]:
    """Learn the tasks after those that `results` covers, yielding the results after each."""
    if scoring.unseen is not None and hasattr(x := tasks[0].test[0], "shape"):
        checked_inputs(scoring.unseen, tuple(x.shape[1:]))
    for number, task in list(enumerate(tasks, 1))[len(results.get("tasks", ())) :]:
        monitor.starting(number, len(tasks), task.name)
        with measuring_forgetting():
            options: Any = {"classes": task.classes, "progress": monitor.step, "callback": callback}
            learner.observe(*task.train, task.head, **options)
        scores: Results = {"tasks": _names(tasks[:number])}
        if number == len(tasks):
            scores = score(learner, tasks, scoring, monitor)
        elif scoring.score_each:
            scores = score(learner, tasks[:number], Scoring(scoring.draws), monitor)
        if scoring.forward_transfer:
            gains = list(results.get("task_forward_transfer", []))
            if number > 1:  # the first task is learned alone anyway
                gains.append(_transfer(learner, task, scoring.draws, monitor))
            scores |= {"task_forward_transfer": gains, "forward_transfer": fmean(gains or [0.0])}
        matrix: list[Any] = next((results[key] for key in HEADLINES if key in results), [])
        results = with_matrix(scores, matrix, len(tasks)) | fit_results(learner, scores["tasks"])
        yield results


def run_tasks(
    learner: VCL,
    tasks: Sequence[Task],
    *,
    draws: int = 100,
    score_each: bool = True,
    unseen: Any = None,
    forward_transfer: bool = False,
    callback: Callback | None = None,
) -> Results:
    """Teach a learner each task in turn, and score it on the tasks so far.

    Args:
        learner: The learner to teach. It continues from whatever it has already learned.
        tasks: The tasks in the order of learning, from `benchmark` or your own `Task` objects.
        draws: The number of networks that each prediction draws and averages. A `baseline`
            draws none.
        score_each: Whether to score all tasks so far after every task, or only at the end. The
            first takes time quadratic in the number of tasks.
        unseen: Inputs unlike those of any task. At the end, each head's uncertainty is scored by
            its AUROC at telling them from its task's test rows.
        forward_transfer: Whether to also learn each task alone, and compare. It doubles the work.
        callback: A function that is called during each fit, as for `VCL.observe`.

    Returns:
        A dict with the scores of results.json, which `pyro_vcl.plots` can draw. For regression,
        `rmse` takes the place of `accuracy`, and `coverage` that of the other scores. Its `config`
        has the settings that the learner used, but not the benchmark's, which tasks do not carry.

    Example:
        >>> tasks = vcl.benchmark("split-digits", order="0/1,2/3")
        >>> results = vcl.run_tasks(vcl.VCL(vcl.mlp(64, 20)), tasks)
        >>> [len(row) for row in results["accuracy"]]
        [1, 2]
    """
    tasks = list(tasks)
    if not tasks or not all(isinstance(task, Task) for task in tasks):
        raise InputError(
            "tasks must list at least one Task, as in Task(train=(x, y), test=(x, y))."
        )
    if isinstance(learner, BaselineLearner):
        draws = 0
    scoring = Scoring(draws, score_each, unseen, forward_transfer)
    *_, results = learn_tasks(learner, tasks, {}, scoring, Monitor(), callback)
    when = "each" if score_each else "end"
    return results | described(
        learner, tasks, draws=draws, score=when, forward_transfer=forward_transfer
    )
