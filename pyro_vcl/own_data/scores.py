"""Scores of a table model, beside those of the best guess that ignores the inputs."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ..metrics import auroc
from ..predictions import ClassPrediction, RealPrediction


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
    """The AUC is each class's against the rest, averaged over the classes that have rows."""
    truth, labels = torch.from_numpy(y), prediction.labels.numpy()
    aucs = [
        auroc(probs[truth != number], probs[truth == number])
        for number, probs in enumerate(prediction.probs.T)
        if 0 < (truth == number).sum() < len(y)
    ]
    confusions: dict[str, dict[str, int]] = {}
    pairs, counts = np.unique(np.stack([y, labels], 1), axis=0, return_counts=True)
    for (true, predicted), count in zip(pairs, counts.tolist(), strict=True):
        confusions.setdefault(classes[true], {})[classes[predicted]] = count
    recall = {name: row.get(name, 0) / sum(row.values()) for name, row in confusions.items()}
    return {"auc": fmean(aucs) if aucs else None, "recall": recall, "confusions": confusions}
