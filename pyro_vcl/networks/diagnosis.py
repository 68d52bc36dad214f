"""Whether a task's fit went well, and warnings if it did not."""

import math
import warnings
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import EarlyStopWarning, FitWarning, InputError
from ..predictions import PADDING, ClassPrediction, LabelsPrediction, RealPrediction
from .coresets import TaskRows
from .likelihoods.classes import aligned
from .methods.quick_fits import small_rows
from .model.past import class_counts
from .model.predictive import Pushforward, predictive
from .rows.memory import rows_by_class
from .state import Spec, State

ROWS, DRAWS = 500, 10
MOST_OUTPUTS = 2**24  # of all those rows, which may have a vocabulary at each position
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
    counts = class_counts(state.architecture, state.posterior, task.head)
    old_rows = round(float(rows_by_class(counts, task.y).sum()) - len(task.y))
    if old_rows > 0 and len(task.y) <= small_rows(old_rows) and len(history.epochs) < 2:
        return state  # its few rows say little, and the check would cost more than their fit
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
    architecture = state.architecture
    most = MOST_OUTPUTS // (architecture.traits.positions * architecture.heads[task.head])
    rows = torch.randperm(len(task.y), device="cpu")[: min(ROWS, max(most, 2))].to(task.y.device)
    prediction, y = None, task.y[rows]
    with suppress(InputError):  # a likelihood whose distribution has no mean
        prediction = predictive(architecture, state.posterior, task.x[rows], task.head, push)
    if isinstance(prediction, ClassPrediction):
        y = aligned(y, prediction.probs.shape[:-1])
        return _brier_skill(prediction.probs[y != PADDING], y[y != PADDING])
    if isinstance(prediction, LabelsPrediction | RealPrediction):
        expected = prediction.mean if isinstance(prediction, RealPrediction) else prediction.probs
    else:
        return None
    y = y.to(expected).reshape(expected.shape)
    return _skill(float((expected - y).square().mean()), float(y.var(0, correction=0).mean()))


def _brier_skill(probs: Tensor, y: Tensor) -> float | None:
    """With no one-hot targets, which for a vocabulary would be large."""
    y = y % probs.shape[1]  # under `classes_per_task`, the labels run past the classes
    errors = probs.square().sum(1) - 2 * probs.gather(1, y[:, None])[:, 0] + 1
    return _skill(float(errors.mean()), 1 - float((y.bincount() / len(y)).square().sum()))


def _skill(error: float, variance: float) -> float | None:
    return 1 - error / variance if variance and not math.isnan(error) else None
