"""scikit-learn estimators over the same learner, with the defaults of `pyro-vcl learn`."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from .experiments.build import build_learner
from .experiments.config import ModelConfig
from .experiments.recipes import read, resolve
from .inference.likelihoods import Gaussian, Likelihood
from .scaling import fit_scaling, scaled
from .tables.model import warn_of_fading


class _VCLEstimator(BaseEstimator):
    """Inputs are standardised by the first batch.

    Parameters that are `None` take their value from `config`, else from `pyro-vcl learn`'s
    defaults. `config` is a recipe's name, a TOML file, or a dict of any of `learn`'s settings.
    """

    def __init__(
        self,
        *,
        config: str | dict[str, Any] | None = None,
        width: int | None = None,
        shared_layers: int | None = None,
        guide: str | None = None,
        prior: str | None = None,
        prior_scale: float | None = None,
        kl_weight: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        coreset: str | None = None,
        size: int | None = None,
        random_state: Any = None,
        device: str = "cpu",
    ) -> None:
        self.config = config
        self.width, self.shared_layers = width, shared_layers
        self.guide, self.prior, self.prior_scale = guide, prior, prior_scale
        self.kl_weight, self.epochs, self.batch_size, self.lr = kl_weight, epochs, batch_size, lr
        self.coreset, self.size = coreset, size
        self.random_state, self.device = random_state, device

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_") and bool(self.learner_.heads)

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)

    def _begin(self, x: np.ndarray, likelihood: Likelihood | None) -> None:
        given = self.get_params().items()
        flags = {k: v for k, v in given if v is not None and k in ModelConfig.model_fields}
        if isinstance(self.random_state, int | np.integer):
            flags["seed"] = int(self.random_state)
        else:
            flags["seed"] = int(check_random_state(self.random_state).randint(2**31 - 1))
        base = read(self.config) if isinstance(self.config, str) else self.config or {}
        self.config_ = resolve([base, flags], ModelConfig, regression=likelihood is not None)
        self.scaling_ = fit_scaling(x)
        self.learner_ = build_learner(self.config_, x.shape[1], self.device, likelihood)

    def _predict(self, x: Any) -> Any:
        check_is_fitted(self)
        x = validate_data(self, x, reset=False, dtype=np.float64)
        return self.learner_.predict(scaled(x, *self.scaling_), draws=self.config_.draws)


class VCLClassifier(ClassifierMixin, _VCLEstimator):
    """A Bayesian network classifier. `partial_fit` is one VCL update, and may bring new classes."""

    output_classes_: np.ndarray

    def fit(self, X: Any, y: Any) -> Self:
        self._forget()
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn a batch, once: a second pass over it would count its evidence twice."""
        is_first = not self.__sklearn_is_fitted__()
        x, y = validate_data(self, X, y, reset=is_first, dtype=np.float64)
        check_classification_targets(y)
        present = unique_labels(y) if classes is None else unique_labels(y, np.asarray(classes))
        if is_first:
            self._begin(x, None)
        known = present[:0] if is_first else self.output_classes_
        new = np.setdiff1d(unique_labels(known, present) if len(known) else present, known)
        if len(known):
            absent = np.setdiff1d(known, y).tolist()
            warn_of_fading(new.tolist(), absent, self.config_, 'config="new-classes"')
        # Outputs stay in order of arrival, while scikit-learn wants classes_ sorted.
        outputs = np.concatenate([known, new])
        order = np.argsort(outputs)
        numbers = order[np.searchsorted(outputs, y, sorter=order)]
        self.learner_.observe(scaled(x, *self.scaling_), numbers, classes=len(outputs))
        self.learner_.refine()
        self.output_classes_, self.classes_ = outputs, outputs[order]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        probs = self._predict(X).probs.cpu().numpy().astype(np.float64)
        probs = probs[:, np.argsort(self.output_classes_)]
        return probs / probs.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


class VCLRegressor(RegressorMixin, _VCLEstimator):
    """A Bayesian network regressor that infers its noise. `partial_fit` is one VCL update."""

    def fit(self, X: Any, y: Any) -> Self:
        self._forget()
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn a batch, once: a second pass over it would count its evidence twice."""
        is_first = not self.__sklearn_is_fitted__()
        x, y = validate_data(self, X, y, reset=is_first, dtype=np.float64, y_numeric=True)
        if is_first:
            self._begin(x, Gaussian())
            self.target_scaling_ = fit_scaling(y[:, None].astype(np.float64))
        offset, scale = self.target_scaling_
        self.learner_.observe(scaled(x, *self.scaling_), (y - offset) / scale)
        self.learner_.refine()
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean and, if asked, the deviation of a new observation."""
        prediction = self._predict(X)
        offset, scale = self.target_scaling_
        mean, stddev = (t[:, 0].cpu().numpy() * scale for t in (prediction.mean, prediction.stddev))
        return (mean + offset, stddev) if return_std else mean + offset
