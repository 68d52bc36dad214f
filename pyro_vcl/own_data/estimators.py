"""scikit-learn estimators over `Model`, with the defaults of `pyro-vcl learn`."""

import inspect
import warnings
from dataclasses import replace
from os import PathLike
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted

from ..catalogue import DEFAULT_HEAD
from ..config.recipes import needs_network, resolve_for_tables
from ..config.settings import ModelConfig
from ..errors import InputError, listing
from .api import Model, settings_of
from .array_batches import GivenLabels, checked_labels, checked_table, checked_weights, label_name
from .encoders.batches import Reading
from .learners.network import NetworkLearner
from .readers.cells import Cells
from .readers.table import Table

Estimator = TypeVar("Estimator")
PARAMETERS = """
    By default it is the exact head, which needs no tuning. Any argument from `width` to `size`,
    or `config="network"`, makes it a Bayesian network. An argument that is `None` then takes its
    value from `config`, or else from the defaults of `pyro-vcl learn`.

    `X` may have missing values. A DataFrame may also have text, dates and nullable types. The
    fitted `Model` is `model_`.

    Args:
        config: A recipe's name, a TOML file, or a dict of any of `learn`'s settings.
{settings}
        forget: The share of the old evidence to keep at each batch, or `"auto"`. By default 1.
        random_state: Fixes every random draw.
        device: A network's: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.
"""


def _documented(estimator: type[Estimator]) -> type[Estimator]:
    """Fill in the docstring's arguments from the settings of the same names."""
    fields, names = ModelConfig.model_fields, inspect.signature(estimator).parameters
    lines = [f"        {name}: {ModelConfig.describe(name)}" for name in names if name in fields]
    parameters = PARAMETERS.format(settings="\n".join(lines))
    estimator.__doc__ = (estimator.__doc__ or "").replace("\n    {parameters}\n", parameters)
    return estimator


class _VCLEstimator(BaseEstimator):
    model_: Model
    _layers_in_use: list[Any]

    def __init__(
        self,
        *,
        config: str | PathLike[str] | dict[str, Any] | None = None,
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
        forget: float | str | None = None,
        random_state: Any = None,
        device: str = "cpu",
    ) -> None:
        self.config = config
        self.width, self.shared_layers = width, shared_layers
        self.guide, self.prior, self.prior_scale = guide, prior, prior_scale
        self.kl_weight, self.epochs, self.batch_size, self.lr = kl_weight, epochs, batch_size, lr
        self.coreset, self.size, self.forget = coreset, size, forget
        self.random_state, self.device = random_state, device

    @property
    def learner_(self) -> Any:
        """A network's `VCL`, or else the exact head."""
        learner = self.model_._learned.learner
        if isinstance(learner, NetworkLearner):
            return learner.vcl
        return learner.blends[DEFAULT_HEAD].leader

    @property
    def config_(self) -> ModelConfig:
        """The settings, resolved."""
        return self.model_._learned.learner.config

    @property
    def scaling_(self) -> tuple[np.ndarray, ...]:
        """The offsets and the scales that standardise the inputs."""
        return tuple(
            np.array([(f.offset, f.scale) for f in self.model_._learned.schema.features]).T
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _reset(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)

    def _table(self, x: Any) -> Table:
        if not self.__sklearn_is_fitted__():
            return checked_table(self, x, reset=True)
        has_text = not all(feature.is_numeric for feature in self.model_._learned.schema.features)
        return checked_table(self, x, reset=False, has_text=has_text)

    def _layers(self) -> list[Any]:
        """With a seed only if `random_state` is one."""
        given = self.get_params().items()
        flags = {k: v for k, v in given if v is not None and k in ModelConfig.model_fields}
        if isinstance(self.random_state, int | np.integer):
            flags["seed"] = int(self.random_state)
        return [dict(settings_of(self.config)), flags]

    def _changes(self, layers: list[Any]) -> list[Any]:
        """What `set_params` asks of the next batch. An argument set to `None` counts too."""
        if layers == self._layers_in_use:
            return []
        model = self.model_._learned
        changes = [{"seed": model.learner.config.seed}, *layers]
        if needs_network(layers) or not model.schema.grows:
            changes += [{"learner": "network"}]
            changes = [resolve_for_tables(changes, model.schema.regression).model_dump()]
        try:
            model.configured(changes)
        except InputError as error:
            message = f"The new parameters have no effect until `fit` starts again. {error}"
            warnings.warn(message, stacklevel=4)
            return []
        return changes

    def _learn(self, table: Table, label: str, given: GivenLabels) -> None:
        layers, forget = self._layers(), 1 if self.forget is None else self.forget
        if self.__sklearn_is_fitted__():
            model, reading = self.model_, Reading(DEFAULT_HEAD)
            model._move(self.device)
            model._configure(self._changes(layers), forget)
        else:
            seed = layers[1].get("seed")
            seed = (
                int(check_random_state(self.random_state).randint(2**31 - 1))
                if seed is None
                else seed
            )
            model = Model(config=[*layers, {"seed": seed}], forget=forget, device=self.device)
            reading = Reading(label=label, regression=not given.classes)
            table = replace(
                table, names=[*table.names, label], columns=[*table.columns, table.rows]
            )
        state, task, batch = model._batch(table, reading, given)
        model._become(state.updated(batch, state.checked(batch, task, table.path, force=True)))
        self.model_, self._layers_in_use = model, layers

    def _predict(self, x: Any) -> Any:
        check_is_fitted(self)
        return self.model_._learned.predict(self._table(x), DEFAULT_HEAD, Cells())


_SHARED = inspect.signature(_VCLEstimator).parameters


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
    output_classes_: np.ndarray
    """The classes in order of arrival, which is that of the learner's outputs."""

    def __init__(
        self,
        *,
        config: str | PathLike[str] | dict[str, Any] | None = None,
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
        forget: float | str | None = None,
        random_state: Any = None,
        device: str = "cpu",
        class_weight: dict[Any, float] | str | None = None,
    ) -> None:
        # scikit-learn reads an estimator's parameters off this signature, so it repeats them.
        shared = {name: value for name, value in locals().items() if name in _SHARED}
        super().__init__(**shared)
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Forget everything, and learn the rows `X`, their labels `y` and any `sample_weight`."""
        self._reset()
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
        table = self._table(X)
        name, y = label_name(y, table), checked_labels(self, y, len(table), numeric=False)
        check_classification_targets(y)
        labels = unique_labels(y) if classes is None else unique_labels(y, np.asarray(classes))
        counts, known = {}, []
        if self.__sklearn_is_fitted__():
            labels, known = unique_labels(self.classes_, labels), self.output_classes_.tolist()
            counts = dict(zip(self.classes_.tolist(), self.class_count_, strict=True))
        self._class_weights(labels, np.ones(len(labels)))  # refuses bad ones before the fit
        weights, outputs = checked_weights(sample_weight, len(y)), [*known, *labels.tolist()]
        self._learn(table, name, GivenLabels(y, weights, outputs := list(dict.fromkeys(outputs))))
        totals = [counts.get(label, 0) + weights[y == label].sum() for label in labels.tolist()]
        self.classes_, self.class_count_ = labels, np.array(totals)
        self.output_classes_ = np.array(outputs, labels.dtype)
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
        probs = probs[:, self.output_classes_.argsort()]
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
        return tuple(
            np.array([value]) for value in self.model_._learned.targets[DEFAULT_HEAD].scaling or ()
        )

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Forget everything, and learn the rows `X`, their targets `y` and any `sample_weight`."""
        self._reset()
        return self.partial_fit(X, y, sample_weight=sample_weight)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the rows `X` and their targets `y`. Passing them again would count them twice.

        Each row's `sample_weight` is relative to the others'.
        """
        table = self._table(X)
        values = checked_labels(self, y, len(table), numeric=True).astype(np.float64)
        given = GivenLabels(values, checked_weights(sample_weight, len(table)))
        self._learn(table, label_name(y, table), given)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean for each row of `X` and, with `return_std`, a new observation's deviation."""
        prediction = self._predict(X)
        mean, stddev = prediction.mean[:, 0].numpy(), prediction.stddev[:, 0].numpy()
        return (mean, stddev) if return_std else mean
