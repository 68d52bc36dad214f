"""The benchmark protocol: learn each task in turn, and score all tasks so far."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from .. import metrics
from ..data.tasks import Task
from ..errors import InputError
from ..learner import VCL
from ..networks.arrays import finite_tensor
from .monitor import Monitor, Results

HEADLINES = ("accuracy", "rmse")  # the score that is kept after every task
AVERAGED = (*HEADLINES, "nll", "calibration_error", "coverage")


def score(
    learner: VCL, tasks: Sequence[Task], draws: int, monitor: Monitor, refine: bool = True
) -> Results:
    """Each task's scores on its test rows as the learner is now, and their averages."""
    scores = []
    for task in tasks:
        if refine:
            learner.refine(task.head, progress=monitor.step)
        x, y = task.test
        prediction = learner.predict(x, task.head, draws=draws, refine=refine)
        scores.append(prediction.score(finite_tensor(y, "y")))
    results: Results = {"tasks": _names(tasks)}
    columns = {key: [each[key] for each in scores] for key in AVERAGED if key in scores[0]}
    results |= {f"average_{k}": None if None in v else fmean(v) for k, v in columns.items()}
    results |= {f"task_{k}" if k in HEADLINES else k: v for k, v in columns.items()}
    if "reliability" in scores[0]:
        bins = zip(*(each["reliability"] for each in scores), strict=True)
        results["reliability"] = [[sum(c) for c in zip(*b, strict=True)] for b in bins]
    return results


def _names(tasks: Sequence[Task]) -> list[str]:
    return [task.name or str(number) for number, task in enumerate(tasks, 1)]


def with_history(scores: Results, earlier: list[Any], task_count: int) -> Results:
    """Add the matrix of the headline score. A row that was not scored is `None`."""
    headline = "rmse" if "task_rmse" in scores else "accuracy"
    matrix: list[Any] = [*earlier, scores.get(f"task_{headline}")]
    forgetting = transfer = None
    if None not in matrix:
        merits = matrix if headline == "accuracy" else [[-error for error in row] for row in matrix]
        forgetting, transfer = metrics.forgetting(merits), metrics.backward_transfer(merits)
    return scores | {
        headline: matrix,
        "forgetting": forgetting,
        "backward_transfer": transfer,
        "complete": len(matrix) == task_count,
    }


def learn_tasks(
    learner: VCL,
    tasks: Sequence[Task],
    matrix: list[Any],
    draws: int,
    score_each: bool,
    monitor: Monitor,
) -> Iterator[Results]:
    """Learn the tasks after those that `matrix` covers, yielding the results after each."""
    for number, task in list(enumerate(tasks, 1))[len(matrix) :]:
        monitor.starting(number, len(tasks), task.name)
        learner.observe(*task.train, task.head, classes=task.classes, progress=monitor.step)
        scores: Results = {"tasks": _names(tasks[:number])}
        if score_each or number == len(tasks):
            scores = score(learner, tasks[:number], draws, monitor)
        results = with_history(scores, matrix, len(tasks))
        matrix = next(results[key] for key in HEADLINES if key in results)
        yield results


def run_tasks(
    learner: VCL, tasks: Sequence[Task], *, draws: int = 100, score_each: bool = True
) -> Results:
    """Teach a learner each task in turn, and score it on the tasks so far.

    Args:
        learner: It goes on from whatever it has already learned.
        tasks: From `benchmark`, or your own `Task` objects.
        draws: How many networks each prediction averages.
        score_each: Whether to score after every task, which is quadratic, or at the end only.

    Returns:
        The keys of results.json, which `pyro_vcl.plots` can draw. For regression, `rmse` takes
        the place of `accuracy` in them, and `coverage` that of the other scores.

    Example:
        >>> tasks = vcl.benchmark("split-digits", order="0/1,2/3")
        >>> results = vcl.run_tasks(vcl.VCL(vcl.mlp(64, 20)), tasks)
        >>> [len(row) for row in results["accuracy"]]
        [1, 2]
    """
    if not (tasks := list(tasks)) or not all(isinstance(task, Task) for task in tasks):
        raise InputError(
            "tasks must list at least one Task, as in Task(train=(x, y), test=(x, y))."
        )
    *_, results = learn_tasks(learner, tasks, [], draws, score_each, Monitor())
    return results
