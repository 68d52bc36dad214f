"""scikit-learn estimators over `Model`, with the defaults of `pyro-vcl learn`."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from ..catalogue import DEFAULT_HEAD
from ..config.recipes import needs_network, resolve_for_tables
from ..config.settings import ModelConfig
from ..errors import InputError, listing
from .api import Model, as_names, settings_of
from .caution import FarRows
from .drift import checked_forget
from .encoders.batches import Reading
from .encoders.labels import Labelled
from .encoders.targets import Target
from .model import TableModel, first_batch
from .readers.cells import Cells
from .readers.columns import text_of
from .readers.frames import from_frame
from .readers.table import Table, name_key, require_width

Estimator = TypeVar("Estimator")
PARAMETERS = """\
By default it is the exact head, which needs no tuning. Any argument from `width` to `size`,
or `config="network"`, makes it a Bayesian network. An argument that is `None` then takes its
value from `config`, or else from the defaults of `pyro-vcl learn`.

`X` may have missing values. A DataFrame may also have text, dates and nullable types. The
fitted `Model` is `model_`.

Args:
    config: A recipe's name, a TOML file, or a dict of any of `learn`'s settings.
{settings}
    forget: The share of the old evidence to keep at each batch, or `"auto"`. By default 1.
    categorical: A DataFrame's columns of names, as in `Model`. The first batch fixes them.
    text: A DataFrame's columns of free text. With no encoder, they become hashed n-grams.
    encoder: A pretrained network for those, by its name on Hugging Face or its folder.
    random_state: Fixes every random draw.
    device: `"cpu"`, `"cuda"`, `"cuda:N"`, `"mps"` or `"auto"`, as in `Model`."""


def _documented(estimator: type[Estimator]) -> type[Estimator]:
    """Fill in the docstring's arguments from the settings of the same names."""
    fields, names = ModelConfig.model_fields, inspect.signature(estimator).parameters
    lines = [f"    {name}: {ModelConfig.describe(name)}" for name in names if name in fields]
    parameters = PARAMETERS.format(settings="\n".join(lines))
    estimator.__doc__ = inspect.cleandoc(estimator.__doc__ or "").format(parameters=parameters)
    return estimator


def checked_labels(estimator: BaseEstimator, y: Any, rows: int, numeric: bool) -> np.ndarray:
    if y is None:
        name = type(estimator).__name__
        raise InputError(f"{name} requires y to be passed, but the target y is None.")
    if isinstance(y, pd.Series | list) and np.any(pd.isna(y)):
        raise InputError("y contains NaN or a missing label. Drop those rows.")
    return check_X_y(np.zeros((rows, 1)), y, y_numeric=numeric, estimator=estimator)[1]


def checked_weights(weights: Any, rows: int) -> np.ndarray:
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


def label_name(y: Any, table: Table) -> str:
    """A Series' own name, unless a column has it."""
    name, taken = getattr(y, "name", None), {"", *map(name_key, table.names)}
    name = name.strip() if isinstance(name, str) else "y"
    while name_key(name) in taken:
        name += "_"
    return name


@dataclass(frozen=True)
class GivenLabels:
    """A `Labeller` whose labels are values, and not text to be parsed.

    Attributes:
        classes: Those to have outputs for, in the outputs' order. A regression has none.
    """

    y: np.ndarray
    weights: np.ndarray
    classes: Sequence[Any] = ()

    def __call__(self, table: Table, target: Target, cells: Cells, regression: bool) -> Labelled:
        is_used = self.weights > 0
        y, weights = self.y[is_used], self.weights[is_used]
        table = table if is_used.all() else table.take(is_used)
        if regression:
            return Labelled(table, target.scaled_to(y), y, y, weights)
        target = replace(target, is_categorical=True) if not target.classes else target
        new = self.classes[len(target.classes) :]
        # With the readers' keys where they can be had, the command line can go on with the model.
        codes, keys, _ = cells.names(table, text_of(new))
        for label, code in zip(new, codes, strict=True):
            key = keys[code]
            while not key or key in target.classes:  # such as 'NA', or '1.0' beside '1'
                key += f"'{label}'"
            target = target.with_classes({key: str(label)})
        numbers = {label: number for number, label in enumerate(self.classes)}
        y = np.array([numbers[label] for label in y.tolist()])
        return Labelled(table, target, y, (y, list(target.classes)), weights)


@dataclass(kw_only=True, repr=False, eq=False)
class _VCLEstimator(BaseEstimator):
    """Users' pickles hold the names of its attributes. One that a pickle lacks has its default."""

    config: str | PathLike[str] | dict[str, Any] | None = None
    width: int | None = None
    shared_layers: int | None = None
    guide: str | None = None
    prior: str | None = None
    prior_scale: float | None = None
    kl_weight: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    coreset: str | None = None
    size: int | None = None
    forget: float | str | None = None
    categorical: str | Sequence[str] | None = None
    text: str | Sequence[str] | None = None
    encoder: str | PathLike[str] | None = None
    random_state: Any = None
    device: str = "cpu"

    @property
    def learner_(self) -> Any:
        """A network's `VCL`, or else the exact head."""
        return self.model_._learned.learner.unwrapped(DEFAULT_HEAD)

    @property
    def config_(self) -> ModelConfig:
        """The settings, resolved."""
        return self.model_._learned.learner.config

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Forget everything, learn one batch, and return this estimator.

        Args:
            X: The rows, as an array or a DataFrame.
            y: Each row's class or target.
            sample_weight: Each row's weight, relative to the others'.
        """
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        return self.partial_fit(X, y, sample_weight=sample_weight)

    def _table(self, x: Any) -> Table:
        """A DataFrame keeps its types. So does an array, for a model that has text or dates."""
        reset = not self.__sklearn_is_fitted__()
        if isinstance(x, pd.DataFrame) and not x.empty:
            validate_data(self, x, reset=reset, skip_check_array=True)
            table = from_frame(x, flags_as_numbers=True)
        elif reset or all(feature.is_numeric for feature in self.model_._learned.schema.features):
            x = validate_data(self, x, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan")
            require_width(Path("X"), x.shape[1])
            table = Table(Path("X"), [""] * x.shape[1], list(x.T), np.arange(len(x)))
        else:
            cells = validate_data(self, x, reset=reset, dtype=object, ensure_all_finite=False)
            table = from_frame(pd.DataFrame(cells).infer_objects(), flags_as_numbers=True)
        names = [name.strip() for name in getattr(self, "feature_names_in_", ())]
        if len({*map(name_key, names)} - {""}) < len(table.names):
            # Padded, so that they sort in their order.
            names = [f"x{place:05}" for place in range(len(table.names))]
        return replace(table, names=names, is_ordered=True)

    def _learn(self, table: Table, label: str, given: GivenLabels) -> None:
        arguments = self.get_params().items()
        settings = {k: v for k, v in arguments if v is not None and k in ModelConfig.model_fields}
        if isinstance(self.random_state, int | np.integer):
            settings["seed"] = int(self.random_state)
        layers = [dict(settings_of(self.config)), settings]
        forget = checked_forget(1 if self.forget is None else self.forget)
        if self.__sklearn_is_fitted__():
            model, state = self.model_, self._reconfigured(layers)
            _, batch = state.later_batch(
                table, Reading(DEFAULT_HEAD, embedder=model._embedder), given
            )
        else:
            model = Model(device=self.device, encoder=self.encoder or ())
            seed = settings.get("seed")
            if seed is None:
                seed = int(check_random_state(self.random_state).randint(2**31 - 1))
            reading = Reading(None, label, not given.classes, (), as_names(self.categorical))
            reading = replace(reading, text=as_names(self.text), embedder=model._embedder)
            seeded = [*layers, {"seed": seed}]
            # The label's column only holds its place. Its values are in `given`.
            names, columns = [*table.names, label], [*table.columns, table.rows]
            table = replace(table, names=names, columns=columns)
            state, batch = first_batch(table, None, reading, seeded, self.device, given)
        model._embedder.require_in_use(batch.schema.encoders)
        state = replace(state, forget=forget)
        update = state.scored_update(batch, DEFAULT_HEAD, state.forecast(batch, DEFAULT_HEAD))
        state.warn_of_surprise(update)
        model._model, model._device = state.updated(batch, update), self.device
        self.model_: Model = model
        self._layers_in_use: list[Any] = layers

    def _reconfigured(self, layers: list[Any]) -> TableModel:
        """The model's state, with whatever `set_params` has changed since the last batch."""
        state = self.model_._learned
        if self.device != self.model_._device:
            state = TableModel.load(Path("the model"), self.device, state.serialise())
        if layers == self._layers_in_use:
            return state
        # Every setting is resolved again, so that one that is now `None` gets its default back.
        learner = {"learner": "network" if needs_network(layers) else state.learner.name}
        layers = [{"seed": state.learner.config.seed}, *layers, learner]
        settings = resolve_for_tables(layers, state.schema.regression).model_dump()
        try:
            return state.configured([settings, learner])
        except InputError as error:
            message = f"The new parameters have no effect until `fit` starts again. {error}"
            warnings.warn(message, stacklevel=4)
            return state

    def _predict(self, x: Any) -> Any:
        check_is_fitted(self)
        state = self.model_._learned
        table, far_rows = self._table(x), FarRows(state.profile(DEFAULT_HEAD))
        encoded = state.encoded(table, Cells(embedder=self.model_._embedder))
        far_rows.add(table, encoded)
        far_rows.warn()
        return state.cautious_prediction(encoded, DEFAULT_HEAD)


@_documented
@dataclass(kw_only=True, repr=False, eq=False)
class VCLClassifier(ClassifierMixin, _VCLEstimator):
    """A Bayesian classifier. `partial_fit` is one update, and may bring new classes.

    {parameters}
        class_weight: A dict of weights, or `"balanced"`. They multiply the predicted
            probabilities, which is what weighting the loss aims at.

    Attributes:
        classes_: The classes, sorted.
        class_count_: The total weight of each class's rows.
        output_classes_: The classes in order of arrival, which is that of the learner's outputs.

    Example:
        >>> x, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> vcl.VCLClassifier(random_state=0).partial_fit(x, y).predict([[0.95]]).tolist()
        ['high']
    """

    class_weight: dict[Any, float] | str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        super().fit(X, y, sample_weight)
        named = self.class_weight if isinstance(self.class_weight, dict) else {}
        if absent := named.keys() - self.classes_.tolist():
            warnings.warn(f"class_weight names {listing(absent)}, which y lacks.", stacklevel=2)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn one more batch, and return this estimator. Rows passed twice count twice.

        Args:
            X: The rows, as an array or a DataFrame.
            y: Each row's class.
            classes: Further classes that the model should have outputs for.
            sample_weight: Each row's weight, relative to the others'.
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
        weights = checked_weights(sample_weight, len(y))
        outputs = list(dict.fromkeys([*known, *labels.tolist()]))
        self._learn(table, name, GivenLabels(y, weights, outputs))
        totals = [counts.get(label, 0) + weights[y == label].sum() for label in labels.tolist()]
        self.classes_: np.ndarray = labels
        self.class_count_: np.ndarray = np.array(totals)
        self.output_classes_: np.ndarray = np.array(outputs, labels.dtype)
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
        """Return each row's probability of each of `classes_`.

        Args:
            X: The rows, with the columns that were learned.
        """
        probs = self._predict(X).probs.numpy().astype(np.float64)
        probs = probs[:, self.output_classes_.argsort()]
        probs = probs * self._class_weights(self.classes_, self.class_count_)
        return probs / probs.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's most probable class.

        Args:
            X: The rows, with the columns that were learned.
        """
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
        scaling = self.model_._learned.targets[DEFAULT_HEAD].scaling
        return tuple(np.array([value]) for value in scaling or ())

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn one more batch, and return this estimator. Rows passed twice count twice.

        Args:
            X: The rows, as an array or a DataFrame.
            y: Each row's target.
            sample_weight: Each row's weight, relative to the others'.
        """
        table = self._table(X)
        values = checked_labels(self, y, len(table), numeric=True).astype(np.float64)
        given = GivenLabels(values, checked_weights(sample_weight, len(table)))
        self._learn(table, label_name(y, table), given)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return each row's predictive mean.

        Args:
            X: The rows, with the columns that were learned.
            return_std: Return a pair: the means, and the standard deviations of new observations.
        """
        prediction = self._predict(X)
        mean, stddev = prediction.mean[:, 0].numpy(), prediction.stddev[:, 0].numpy()
        return (mean, stddev) if return_std else mean
