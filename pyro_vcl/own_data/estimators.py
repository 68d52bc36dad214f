"""scikit-learn estimators over the same learner, with the defaults of `pyro-vcl learn`."""

import inspect
import warnings
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from ..config.recipes import needs_network, resolve_for_tables
from ..config.settings import ModelConfig
from ..data.tasks import DEFAULT_HEAD
from ..errors import InputError, listing
from .api import settings_of
from .encoders.batches import Batch, Reading, first_schema
from .encoders.schema import Schema
from .encoders.targets import Target
from .learners import NetworkLearner
from .model import TableModel, new_target
from .readers.cells import Cells
from .readers.frames import from_array

Estimator = TypeVar("Estimator")
PARAMETERS = """
    By default it is the exact head, which needs no tuning. Any argument from `width` to `size`,
    or `config="network"`, makes it a Bayesian network. An argument that is `None` then takes its
    value from `config`, or else from the defaults of `pyro-vcl learn`.

    Args:
        config: A recipe's name, a TOML file, or a dict of any of `learn`'s settings.
{settings}
        random_state: Fixes every random draw.
        device: A network's: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.
"""


def _documented(estimator: type[Estimator]) -> type[Estimator]:
    """Fill in the docstring's arguments from the settings of the same names."""
    fields, names = ModelConfig.model_fields, inspect.signature(estimator).parameters
    lines = [f"        {name}: {fields[name].description}" for name in names if name in fields]
    parameters = PARAMETERS.format(settings="\n".join(lines))
    estimator.__doc__ = (estimator.__doc__ or "").replace("\n    {parameters}\n", parameters)
    return estimator


class _VCLEstimator(BaseEstimator):
    model_: TableModel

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

    @property
    def learner_(self) -> Any:
        """A network's `VCL`, or else the exact head."""
        learner = self.model_.learner
        if isinstance(learner, NetworkLearner):
            return learner.vcl
        return learner.heads[DEFAULT_HEAD]

    @property
    def config_(self) -> ModelConfig:
        """The settings, resolved."""
        return self.model_.learner.config

    @property
    def scaling_(self) -> tuple[np.ndarray, ...]:
        """The offsets and the scales that standardise the inputs."""
        return tuple(np.array([(f.offset, f.scale) for f in self.model_.schema.features]).T)

    @property
    def _target(self) -> Target:
        return self.model_.targets[DEFAULT_HEAD]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)

    def _layers(self) -> list[Any]:
        given = self.get_params().items()
        flags = {k: v for k, v in given if v is not None and k in ModelConfig.model_fields}
        if isinstance(self.random_state, int | np.integer):
            flags["seed"] = int(self.random_state)
        else:
            flags["seed"] = int(check_random_state(self.random_state).randint(2**31 - 1))
        return [settings_of(self.config), flags]

    def _learn(self, x: np.ndarray, y: np.ndarray, weights: Any, labels: Any = None) -> None:
        """`labels` are the classes to have outputs for, or `None` in a regression."""
        weights, regression = _checked_weights(weights, len(y)), labels is None
        x, y, weights = (array[weights > 0] for array in (x, y, weights))
        table, cells = from_array(x), Cells()
        if self.__sklearn_is_fitted__():
            model, target = self.model_, self._target
            columns = model.schema.read(table, cells)
            schema = model.schema.grown(columns)
        else:
            config = resolve_for_tables(layers := self._layers(), regression)
            target = new_target("y", config)
            blank = Schema([], regression, grows=not needs_network(layers))
            schema, columns = first_schema(table, blank, target, Reading(), cells)
            model = TableModel.create(config, schema, self.device)
        if regression:
            target = target.scaled_to(y)
        else:
            target = target.with_classes({label: label for label in labels.tolist()})
            y = target.class_numbers(y.tolist())
        batch = Batch(schema, columns, target, y, y, weights)
        self.model_ = model.learn(batch, DEFAULT_HEAD)

    def _predict(self, x: Any) -> Any:
        check_is_fitted(self)
        x = validate_data(self, x, reset=False, dtype=np.float64)
        return self.model_.predict(from_array(x), DEFAULT_HEAD, Cells())


_SHARED = inspect.signature(_VCLEstimator).parameters


def _checked_weights(weights: Any, rows: int) -> np.ndarray:
    if weights is None:
        return np.ones(rows)
    if np.isscalar(weights):
        weights = np.full(rows, weights)
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise InputError(f"sample_weight has the shape {weights.shape}, for {rows} rows of X.")
    if weights.min() < 0 or not weights.any():
        raise InputError("A sample_weight cannot be negative, and they cannot all be zero.")
    return weights


@_documented
class VCLClassifier(ClassifierMixin, _VCLEstimator):
    """A Bayesian classifier. `partial_fit` is one update, and may bring new classes.

    {parameters}
        class_weight: A dict of weights, or `"balanced"`. They multiply the predicted
            probabilities, which is what weighting the loss aims at.

    Example:
        >>> x, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> vcl.VCLClassifier(random_state=0).partial_fit(x, y).predict([[0.95]]).tolist()
        ['high']
    """

    classes_: np.ndarray
    class_count_: np.ndarray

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
        class_weight: dict[Any, float] | str | None = None,
    ) -> None:
        # scikit-learn reads an estimator's parameters off this signature, so it repeats them.
        shared = {name: value for name, value in locals().items() if name in _SHARED}
        super().__init__(**shared)
        self.class_weight = class_weight

    @property
    def output_classes_(self) -> np.ndarray:
        """The classes in order of arrival, which is that of the learner's outputs."""
        return np.array(list(self._target.classes), self.classes_.dtype)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Forget everything, and learn the rows `X`, their labels `y` and any `sample_weight`."""
        self._forget()
        self.partial_fit(X, y, sample_weight=sample_weight)
        named = self.class_weight if isinstance(self.class_weight, dict) else {}
        if absent := named.keys() - self.classes_.tolist():
            warnings.warn(f"class_weight names {listing(absent)}, which y lacks.", stacklevel=2)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn the rows `X` and their labels `y`. Passing them again would count them twice.

        `classes` may name further classes that the model should have outputs for. Each row's
        `sample_weight` is relative to the others'.
        """
        is_first = not self.__sklearn_is_fitted__()
        x, y = validate_data(self, X, y, reset=is_first, dtype=np.float64)
        check_classification_targets(y)
        labels = unique_labels(y) if classes is None else unique_labels(y, np.asarray(classes))
        counts = {}
        if not is_first:
            labels = unique_labels(self.classes_, labels)
            counts = dict(zip(self.classes_.tolist(), self.class_count_, strict=True))
        self._class_weights(labels, np.ones(len(labels)))  # refuses bad ones before the fit
        self._learn(x, y, sample_weight, labels)
        weights = _checked_weights(sample_weight, len(y))
        totals = [counts.get(label, 0) + weights[y == label].sum() for label in labels.tolist()]
        self.classes_, self.class_count_ = labels, np.array(totals)
        return self

    def _class_weights(self, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
        if self.class_weight == "balanced":
            return 1 / np.where(counts > 0, counts, counts.max())
        given = self.class_weight or {}
        if not isinstance(given, dict) or not all(0 < w < np.inf for w in given.values()):
            raise InputError(
                f"class_weight must be 'balanced' or a dict of weights above 0, not {given!r}."
            )
        return np.array([given.get(label, 1.0) for label in labels.tolist()])

    def predict_proba(self, X: Any) -> np.ndarray:
        """For each row of `X`, the probability of each of `classes_`."""
        probs = self._predict(X).probs.numpy().astype(np.float64)
        probs = probs[:, self._target.class_numbers(self.classes_.tolist())]
        probs = probs * self._class_weights(self.classes_, self.class_count_)
        return probs / probs.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row of `X`."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


@_documented
class VCLRegressor(RegressorMixin, _VCLEstimator):
    """A Bayesian regressor that infers its noise. `partial_fit` is one update.

    {parameters}

    Example:
        >>> x = torch.linspace(0, 1, 50)[:, None].numpy()
        >>> round(vcl.VCLRegressor(random_state=0).fit(x, 10 * x[:, 0]).predict([[0.5]]).item())
        5
    """

    @property
    def target_scaling_(self) -> tuple[np.ndarray, ...]:
        """The offset and the scale that standardise the targets."""
        return tuple(np.array([value]) for value in self._target.scaling or ())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Forget everything, and learn the rows `X`, their targets `y` and any `sample_weight`."""
        self._forget()
        return self.partial_fit(X, y, sample_weight=sample_weight)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the rows `X` and their targets `y`. Passing them again would count them twice.

        Each row's `sample_weight` is relative to the others'.
        """
        is_first = not self.__sklearn_is_fitted__()
        x, y = validate_data(self, X, y, reset=is_first, dtype=np.float64, y_numeric=True)
        self._learn(x, y.astype(np.float64), sample_weight)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean for each row of `X` and, with `return_std`, a new observation's deviation."""
        prediction = self._predict(X)
        mean, stddev = prediction.mean[:, 0].numpy(), prediction.stddev[:, 0].numpy()
        return (mean, stddev) if return_std else mean
