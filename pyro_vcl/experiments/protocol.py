"""The benchmark protocol: learn each task in turn, and score all tasks so far."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from .. import metrics
from ..data.tasks import Task
from ..learner import VCL
from .monitor import Monitor, Results


def score(
    learner: VCL, tasks: Sequence[Task], draws: int, monitor: Monitor, refine: bool = True
) -> Results:
    """Each task's accuracy, NLL and calibration on its test rows, as the learner is now."""
    accuracies, nlls, bins = [], [], []
    for task in tasks:
        if refine:
            learner.refine(task.head, progress=monitor.step)
        x, y = task.test
        probs = learner.predict(x, task.head, draws=draws, refine=refine).probs.cpu()
        accuracies.append(metrics.accuracy(probs, y))
        nlls.append(metrics.nll(probs, y))
        bins.append(metrics.reliability(probs, y))
    errors = [metrics.calibration_error(task_bins) for task_bins in bins]
    return {
        "tasks": [task.name for task in tasks],
        "average_accuracy": fmean(accuracies),
        "average_nll": fmean(nlls),
        "average_calibration_error": fmean(errors),
        "task_accuracy": accuracies,
        "nll": nlls,
        "calibration_error": errors,
        "reliability": [[sum(c) for c in zip(*b, strict=True)] for b in zip(*bins, strict=True)],
    }


def with_history(scores: Results, matrix: list[Any], task_count: int) -> Results:
    """Add the accuracy matrix, in which a row that was not scored is `None`."""
    is_whole = None not in matrix
    return scores | {
        "accuracy": matrix,
        "forgetting": metrics.forgetting(matrix) if is_whole else None,
        "backward_transfer": metrics.backward_transfer(matrix) if is_whole else None,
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
        scores: Results = {"tasks": [seen.name for seen in tasks[:number]]}
        if score_each or number == len(tasks):
            scores = score(learner, tasks[:number], draws, monitor)
        matrix = [*matrix, scores.get("task_accuracy")]
        yield with_history(scores, matrix, len(tasks))


def run_tasks(
    learner: VCL, tasks: Sequence[Task], *, draws: int = 100, score_each: bool = True
) -> Results:
    """Teach `learner` each task, and return results that `pyro_vcl.plots` can draw.

    Scoring every task after every task is quadratic; `score_each=False` scores at the end only.
    """
    *_, results = learn_tasks(learner, tasks, [], draws, score_each, Monitor())
    return results
