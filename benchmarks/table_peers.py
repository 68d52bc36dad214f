"""What `learn` is compared with on tables. Each takes batches and test rows, and returns a loss."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from real_tables import RealTable
from sklearn import ensemble, linear_model, neural_network
from sklearn.preprocessing import StandardScaler

Batches = Sequence[pd.DataFrame]
LEAST_PROBABILITY = 1e-4  # spares the peers, whose probabilities can be exactly zero
PASSES = 10


def loss(table: RealTable, test: pd.DataFrame, guesses: object, classes: Sequence = ()) -> float:
    """The RMSE of predicted values, or the NLL of probabilities that have a column for a class."""
    y = test[table.label].to_numpy()
    if table.regression:
        return float(np.sqrt(np.mean((np.asarray(guesses) - y) ** 2)))
    true = (np.asarray(guesses) * (y[:, None] == np.asarray(classes))).sum(1)
    return float(-np.log(true.clip(LEAST_PROBABILITY)).mean())


def base_rate(table: RealTable, batches: Batches, test: pd.DataFrame, seed: int) -> float:
    y = pd.concat(batches)[table.label]
    if table.regression:
        return loss(table, test, y.mean())
    shares = y.value_counts(normalize=True)
    return loss(table, test, shares, shares.index)


def boosted_trees(table: RealTable, batches: Batches, test: pd.DataFrame, seed: int) -> float:
    """On all the rows at once."""
    train = pd.concat(batches)
    x = pd.concat([train, test]).drop(columns=table.label)
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    kind = f"HistGradientBoosting{'Regressor' if table.regression else 'Classifier'}"
    model = getattr(ensemble, kind)(early_stopping=True, random_state=seed)
    model.fit(x[: len(train)], train[table.label])
    if table.regression:
        return loss(table, test, model.predict(x[len(train) :]))
    return loss(table, test, model.predict_proba(x[len(train) :]), model.classes_)


def _standardised(table: RealTable, train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """The training rows, and then the test rows."""
    x = pd.get_dummies(pd.concat([train, test]).drop(columns=table.label), dtype=float)
    return np.nan_to_num(StandardScaler().fit(x[: len(train)]).transform(x))


def sparse_linear(table: RealTable, batches: Batches, test: pd.DataFrame, seed: int) -> float:
    """The lasso, or L1 logistic regression, cross-validated on all the rows at once."""
    train = pd.concat(batches)
    x, test_x = np.split(_standardised(table, train, test), [len(train)])
    if table.regression:
        return loss(table, test, linear_model.LassoCV().fit(x, train[table.label]).predict(test_x))
    model = linear_model.LogisticRegressionCV(
        Cs=np.logspace(-2, 1, 7),
        l1_ratios=[1],
        solver="liblinear",
        scoring="neg_log_loss",
        random_state=seed,
    ).fit(x, train[table.label])
    return loss(table, test, model.predict_proba(test_x), model.classes_)


def partial_fit(table: RealTable, batches: Batches, test: pd.DataFrame, seed: int) -> float:
    """scikit-learn's MLP. It is told every category, class and scale in advance."""
    train = pd.concat(batches)
    x = _standardised(table, train, test)
    y, options = train[table.label].to_numpy(), {}
    if table.regression:
        centre, scale = y.mean(), y.std()
        model, y = neural_network.MLPRegressor(random_state=seed), (y - centre) / scale
    else:
        model, options = neural_network.MLPClassifier(random_state=seed), {"classes": np.unique(y)}
    for rows in np.split(np.arange(len(train)), np.cumsum([len(b) for b in batches])[:-1]):
        for _ in range(PASSES):
            model.partial_fit(x[rows], y[rows], **options)
    if table.regression:
        return loss(table, test, model.predict(x[len(train) :]) * scale + centre)
    return loss(table, test, model.predict_proba(x[len(train) :]), model.classes_)


def river_forest(table: RealTable, batches: Batches, test: pd.DataFrame, seed: int) -> float:
    """River's adaptive random forest, a row at a time."""
    from river import forest

    def records(frame: pd.DataFrame) -> list[dict]:
        rows = frame.drop(columns=table.label).to_dict("records")
        return [{name: value for name, value in row.items() if pd.notna(value)} for row in rows]

    train = pd.concat(batches)
    names = list(train.select_dtypes(exclude="number"))
    kind = forest.ARFRegressor if table.regression else forest.ARFClassifier
    options = {"leaf_prediction": "mean"} if table.regression else {}  # its models need scaling
    model = kind(nominal_attributes=names, seed=seed, **options)
    for x, y in zip(records(train), train[table.label], strict=True):
        model.learn_one(x, y)
    if table.regression:
        return loss(table, test, [model.predict_one(x) for x in records(test)])
    probs = pd.DataFrame(map(model.predict_proba_one, records(test))).fillna(0)
    return loss(table, test, probs, probs.columns)
