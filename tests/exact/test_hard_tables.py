"""Rare classes, wide tables and classes that lie between others, beside scikit-learn's models."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LassoCV, LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

import pyro_vcl as vcl
from pyro_vcl.exact import basis, link

COLUMNS = {
    "normal": lambda z: z,
    "skewed": np.exp,
    "counts": lambda z: stats.poisson.ppf(stats.norm.cdf(z), 3),
    "categories": lambda z: np.array(["low", "mid", "high"])[np.digitize(z, [-0.5, 0.5])],
}


@pytest.fixture(autouse=True)
def fewer_units(monkeypatch):
    monkeypatch.setattr(basis, "MAX_UNITS", 200)


def table(kind, z):
    x = pd.DataFrame(COLUMNS[kind](z)).add_prefix("x")
    return x, pd.get_dummies(x, dtype=float).to_numpy()


def learned(rows, batches, **options):
    model = vcl.Model("y", **options)
    for places in np.array_split(range(len(rows)), batches):
        model.learn(rows.iloc[places])
    return model


@pytest.mark.parametrize(
    ("kind", "rows", "rare", "others"),
    [
        ("normal", 2000, 8, 1),
        ("skewed", 1000, 6, 1),
        ("counts", 3000, 20, 2),
        ("categories", 900, 12, 1),
    ],
)
def test_a_rare_class_is_ranked_as_well_as_by_logistic_regression(kind, rows, rare, others):
    gains = [gain_in_auc(kind, rows, rare, others, seed) for seed in range(3)]
    assert np.mean(gains) > -0.015


def gain_in_auc(kind, rows, rare, others, seed):
    random = np.random.default_rng([rows, seed])
    z = random.normal(size=(30_000, 7))
    strain = z[:, :5] @ [2, -2, 1.5, -1, 1] + random.logistic(size=len(z))
    is_rare = strain > np.quantile(strain, 1 - rare / rows)
    y = np.where(is_rare, "rare", np.where((z[:, 6] > 0) & (others > 1), "other", "usual"))
    train = np.sort([*np.flatnonzero(is_rare)[:rare], *np.flatnonzero(~is_rare)[:rows]])
    test = [*np.flatnonzero(is_rare)[rare:], *np.flatnonzero(~is_rare)[-1000:]]
    x, matrix = table(kind, z)
    peer = LogisticRegression().fit(matrix[train], is_rare[train]).decision_function(matrix[test])
    ours = learned(x.assign(y=y).iloc[train], 2).predict(x.iloc[test]).probability_rare
    return roc_auc_score(is_rare[test], ours) - roc_auc_score(is_rare[test], peer)


@pytest.mark.parametrize(
    ("kind", "rows", "columns"),
    [("normal", 120, 150), ("counts", 200, 200), ("categories", 200, 120)],
)
def test_a_few_useful_columns_among_many_are_found_as_by_the_lasso(kind, rows, columns):
    random = np.random.default_rng(rows)
    z = random.normal(size=(rows + 500, columns))
    y = z[:, -4:].sum(1) + random.normal(size=len(z))
    x, matrix = table(kind, z)
    peer = LassoCV(cv=3, tol=0.01).fit(matrix[:rows], y[:rows]).predict(matrix[rows:])
    ours = learned(x.assign(y=y)[:rows], 2, regression=True).predict(x[rows:]).prediction
    assert np.std(ours - y[rows:]) < 1.08 * np.std(peer - y[rows:])


def test_every_column_of_a_wide_table_has_a_term_of_its_own(monkeypatch):
    monkeypatch.setattr(basis, "MAX_FEATURES", 400)
    x = np.random.default_rng(0).normal(size=(300, 180))
    model = vcl.VCLRegressor(random_state=0).fit(x[:100], x[:100, -1])
    assert model.score(x[100:], x[100:, -1]) > 0.99


def test_classes_that_lie_between_others_gain_from_their_neighbours_outputs(monkeypatch):
    random = np.random.default_rng(0)
    z = random.normal(size=(2500, 8))
    y = np.digitize(z.sum(1) + random.normal(0, 0.3, len(z)), [-2, 0, 1, 3])

    def loss():
        model = vcl.VCLClassifier(random_state=0).fit(z[:1000], y[:1000])
        return log_loss(y[1000:], model.predict_proba(z[1000:]))

    mixed = loss()
    monkeypatch.setattr(link, "MAX_MIXED_CLASSES", 0)
    assert mixed < 0.92 * loss()


def test_the_discriminant_of_least_squares_outputs_is_that_of_the_inputs():
    random = np.random.default_rng(0)
    y = random.choice(3, 200, p=[0.7, 0.25, 0.05])
    x = random.normal(size=(200, 4)) + random.normal(size=(3, 4))[y]
    targets = np.eye(3)[y]
    outputs = LinearRegression().fit(x, targets).predict(x)
    shares, variances, residuals = map(
        torch.tensor, (targets.mean(0), targets.var(0), (targets - outputs).var(0))
    )
    pool = link.Pool(shares, 1, 0, counts=200 * shares, variances=variances, residuals=residuals)
    for ours, target in zip(pool.log_odds(torch.tensor(outputs)).T, targets.T, strict=True):
        theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(x, target).decision_function(x)
        np.testing.assert_allclose(ours, theirs, atol=1e-8)
