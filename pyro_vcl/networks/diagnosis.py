"""Whether a task's fit went well, and warnings if it did not."""

import math
import warnings
from contextlib import suppress
from dataclasses import replace

import torch
import torch.nn.functional as F

from ..errors import EarlyStopWarning, FitWarning, InputError
from ..predictions import ClassPrediction, LabelsPrediction, RealPrediction
from .coresets import TaskRows
from .model.predictive import Pushforward, predictive
from .state import Spec, State

ROWS, DRAWS = 500, 10
LEAST_EXPLAINED = 0.1


def with_diagnosis(spec: Spec, state: State, task: TaskRows, name: str) -> State:
    """`state`, whose last fit was to `task`, with a verdict on whether it learned that.

    A point estimate is judged by its mean network, since its variances are only a penalty's.
    """
    *earlier, history = state.history
    if history.converged is False:
        warnings.warn(
            f"{name} stopped early: after {history.epochs[-1]} epochs its fit is far from "
            "convergence. Give it more epochs, and natural steps if the guide allows them.",
            EarlyStopWarning,
            stacklevel=3,
        )
    draws = 0 if spec.method.is_point else DRAWS
    explained = _explained_variance(state, task, spec.pushforward(draws)(draws, seed=0))
    if explained is not None and explained < LEAST_EXPLAINED:
        warnings.warn(
            f"{name} has not been learned: on its own rows, the model explains "
            f"{max(explained, 0):.0%} of the targets' variance. Try more epochs or a wider "
            "network, and check that the inputs are scaled and can predict the targets.",
            FitWarning,
            stacklevel=3,
        )
    learned = None if explained is None else explained >= LEAST_EXPLAINED
    return replace(state, history=(*earlier, replace(history, learned=learned)))


def _explained_variance(state: State, task: TaskRows, push: Pushforward) -> float | None:
    """R² on some of the task's rows, which for classes is the Brier skill score."""
    rows = torch.randperm(len(task.y), device="cpu")[:ROWS].to(task.y.device)
    prediction, y = None, task.y[rows]
    with suppress(InputError):  # a likelihood whose distribution has no mean
        prediction = predictive(state.architecture, state.posterior, task.x[rows], task.head, push)
    if isinstance(prediction, ClassPrediction):
        classes = prediction.probs.shape[1]  # under `classes_per_task`, the labels run past these
        expected, y = prediction.probs, F.one_hot(y % classes, classes)
    elif isinstance(prediction, LabelsPrediction | RealPrediction):
        expected = prediction.mean if isinstance(prediction, RealPrediction) else prediction.probs
    else:
        return None
    y = y.to(expected).reshape(expected.shape)
    variance = float(y.var(0, correction=0).mean())
    error = float((expected - y).square().mean())
    return 1 - error / variance if variance and not math.isnan(error) else None
