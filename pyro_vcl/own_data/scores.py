"""Scores of a table model, beside those of the best guess that ignores the inputs."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ..metrics import auroc
from ..predictions import ClassPrediction, RealPrediction

THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)


def scores_beside_baseline(
    prediction: ClassPrediction | RealPrediction, y: np.ndarray
) -> dict[str, Any]:
    """The baseline knows the scored rows' own mean or class shares. No constant does better."""
    scores = prediction.score(torch.from_numpy(y))
    scores.pop("reliability", None)
    if isinstance(prediction, RealPrediction):
        return {"rows": len(y), **scores, "baseline": {"rmse": float(y.std())}}
    counts = np.bincount(y)
    known = torch.from_numpy(counts[: prediction.probs.shape[1]])  # as in the model's NLL
    nll = float(torch.special.entr(known.double() / known.sum()).sum()) if known.any() else None
    baseline = {"accuracy": int(counts.max()) / len(y), "nll": nll}
    return {"rows": len(y), **scores, "baseline": baseline}


def scores_by_class(
    prediction: ClassPrediction, y: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    """The AUC and average precision are means over classes with rows, each against the rest."""
    from sklearn.metrics import average_precision_score  # slow to import

    labels = prediction.labels.numpy()
    ranked = [
        (probs, y == number)
        for number, probs in enumerate(prediction.probs.T)
        if 0 < (y == number).sum() < len(y)
    ]
    aucs = [auroc(probs[~is_own], probs[is_own]) for probs, is_own in ranked]
    precisions = [float(average_precision_score(is_own, probs)) for probs, is_own in ranked]
    confusions: dict[str, dict[str, int]] = {}
    pairs, counts = np.unique(np.stack([y, labels], 1), axis=0, return_counts=True)
    for (true, predicted), count in zip(pairs, counts.tolist(), strict=True):
        confusions.setdefault(classes[true], {})[classes[predicted]] = count
    recall = {name: row.get(name, 0) / sum(row.values()) for name, row in confusions.items()}
    precision = {classes[n]: _share(y == n, labels == n) for n in np.union1d(y, labels)}
    scores = {
        "auc": fmean(aucs) if aucs else None,
        "average_precision": fmean(precisions) if precisions else None,
        "precision": precision,
        "recall": recall,
        "confusions": confusions,
    }
    if prediction.probs.shape[1] == 2:
        scores["thresholds"] = _thresholds(prediction.probs.numpy(), y, classes)
    return scores


def _thresholds(probs: np.ndarray, y: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """What calling a row the rarer class, from each probability up, would give."""
    rarer = int((y == 1).sum() <= (y == 0).sum())
    rows = []
    for threshold in THRESHOLDS:
        is_called, is_true = probs[:, rarer] >= threshold, y == rarer
        shares = {"precision": _share(is_true, is_called), "recall": _share(is_called, is_true)}
        rows.append({"threshold": threshold, "rows": int(is_called.sum()), **shares})
    return {"class": classes[rarer], "table": rows}


def _share(is_counted: np.ndarray, among: np.ndarray) -> float | None:
    return float(is_counted[among].mean()) if among.any() else None
