"""scikit-learn estimators over the same learner, with the defaults of `pyro-vcl learn`."""

import inspect
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from ..config.build import build_learner
from ..config.recipes import read, resolve
from ..config.settings import ModelConfig
from ..errors import expecting_early_stop
from .encoders.scaling import fit_scaling, scaled
from .encoders.targets import Target
from .model import new_target, warn_of_fading

Estimator = TypeVar("Estimator")
PARAMETERS = """
    Inputs are standardised by the first batch. An argument that is `None` takes its value from
    `config`, or else from the defaults of `pyro-vcl learn`.

    Args:
        config: A recipe's name, a TOML file, or a dict of any of `learn`'s settings.
{settings}
        random_state: Fixes every random draw.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.
"""


def _documented(estimator: type[Estimator]) -> type[Estimator]:
    """Fill in the docstring's arguments from the settings of the same names."""
    fields, names = ModelConfig.model_fields, inspect.signature(estimator).parameters
    lines = [f"        {name}: {fields[name].description}" for name in names if name in fields]
    parameters = PARAMETERS.format(settings="\n".join(lines))
    estimator.__doc__ = (estimator.__doc__ or "").replace("\n    {parameters}\n", parameters)
    return estimator


class _VCLEstimator(BaseEstimator):
    target_: Target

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

    def _begin(self, x: np.ndarray, regression: bool) -> None:
        given = self.get_params().items()
        flags = {k: v for k, v in given if v is not None and k in ModelConfig.model_fields}
        if isinstance(self.random_state, int | np.integer):
            flags["seed"] = int(self.random_state)
        else:
            flags["seed"] = int(check_random_state(self.random_state).randint(2**31 - 1))
        base = read(self.config) if isinstance(self.config, str) else self.config or {}
        self.config_ = resolve([base, flags], ModelConfig, regression)
        self.scaling_ = fit_scaling(x)
        self.learner_ = build_learner(self.config_, x.shape[1], self.device, regression)
        self.target_ = new_target("y", self.config_)

    def _observe(self, x: np.ndarray, y: np.ndarray, classes: int | None = None) -> None:
        with expecting_early_stop(self.config_.stops_early_unasked):
            self.learner_.observe(scaled(x, *self.scaling_), y, classes=classes)

    def _predict(self, x: Any) -> Any:
        check_is_fitted(self)
        x = validate_data(self, x, reset=False, dtype=np.float64)
        raw = self.learner_.predict(scaled(x, *self.scaling_), draws=self.config_.draws)
        return self.target_.decoded(raw)


@_documented
class VCLClassifier(ClassifierMixin, _VCLEstimator):
    """A Bayesian network classifier. `partial_fit` is one VCL update, and may bring new classes.

    {parameters}

    Example:
        >>> x, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> vcl.VCLClassifier(random_state=0).partial_fit(x, y).predict([[0.95]]).tolist()
        ['high']
    """

    classes_: np.ndarray

    @property
    def output_classes_(self) -> np.ndarray:
        """The classes in order of arrival, which is that of the learner's outputs."""
        return np.array(list(self.target_.classes), self.classes_.dtype)

    def fit(self, X: Any, y: Any) -> Self:
        """Forget everything, and learn the rows `X` and their labels `y`."""
        self._forget()
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn the rows `X` and their labels `y`. Passing them again would count them twice.

        `classes` may name further classes that the model should have outputs for.
        """
        is_first = not self.__sklearn_is_fitted__()
        x, y = validate_data(self, X, y, reset=is_first, dtype=np.float64)
        check_classification_targets(y)
        labels = unique_labels(y) if classes is None else unique_labels(y, np.asarray(classes))
        if is_first:
            self._begin(x, regression=False)
        else:
            labels = unique_labels(self.classes_, labels)
        target = self.target_.with_classes({label: label for label in labels.tolist()})
        numbers = target.class_numbers(y.tolist())
        warn_of_fading(self.target_, target, numbers, self.config_, 'config="new-classes"')
        self._observe(x, numbers, len(labels))
        self.target_, self.classes_ = target, labels
        self.learner_.refine()
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """For each row of `X`, the probability of each of `classes_`."""
        probs = self._predict(X).probs.numpy().astype(np.float64)
        probs = probs[:, self.target_.class_numbers(self.classes_.tolist())]
        return probs / probs.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row of `X`."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


@_documented
class VCLRegressor(RegressorMixin, _VCLEstimator):
    """A Bayesian network regressor that infers its noise. `partial_fit` is one VCL update.

    {parameters}

    Example:
        >>> x = torch.linspace(0, 1, 50)[:, None].numpy()
        >>> round(vcl.VCLRegressor(random_state=0).fit(x, 10 * x[:, 0]).predict([[0.5]]).item())
        5
    """

    @property
    def target_scaling_(self) -> tuple[np.ndarray, ...]:
        """The offset and the scale that standardise the targets."""
        return tuple(np.array([value]) for value in self.target_.scaling or ())

    def fit(self, X: Any, y: Any) -> Self:
        """Forget everything, and learn the rows `X` and their targets `y`."""
        self._forget()
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn the rows `X` and their targets `y`. Passing them again would count them twice."""
        is_first = not self.__sklearn_is_fitted__()
        x, y = validate_data(self, X, y, reset=is_first, dtype=np.float64, y_numeric=True)
        if is_first:
            self._begin(x, regression=True)
        self.target_, y = self.target_.standardised(y.astype(np.float64))
        self._observe(x, y)
        self.learner_.refine()
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean for each row of `X` and, with `return_std`, a new observation's deviation."""
        prediction = self._predict(X)
        mean, stddev = prediction.mean[:, 0].numpy(), prediction.stddev[:, 0].numpy()
        return (mean, stddev) if return_std else mean
