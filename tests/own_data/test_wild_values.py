"""One bad cell: among the inputs, or among a regression's labels."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from tables import customers, model_of

import pyro_vcl as vcl
from pyro_vcl.exact.basis import Basis
from pyro_vcl.migrations.tables import migrate_exact_heads

pytestmark = pytest.mark.usefixtures("few_units")


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.booleans(), st.sampled_from("xzy"), st.floats(-1e30, 1e30), st.integers(1, 20))
@example(False, "x", 9999999.0, 1)
@example(True, "x", 9999999.0, 1)
@example(True, "y", 9999999.0, 1)
@example(True, "y", -9999999.0, 20)
@example(True, "y", 1e11, 20)
def test_learning_and_unlearning_wild_values_leaves_the_scores(regression, column, value, rows):
    model, test = model_of(customers(0, regression=regression)), customers(2, 200, regression)
    bad, key = customers(1, regression=regression), "stddev" if regression else "entropy"
    if column == "y":  # the next test has labels beyond these
        value = np.clip(value, -1e11, 1e11) if regression else str(value)
    bad.loc[: rows - 1, column] = value
    before, uncertainty = model.evaluate(test), model.predict(test)[key].mean()
    after = model.learn(bad, keep_outliers=True).unlearn(bad).evaluate(test)
    for score in before.keys() & {"accuracy", "nll", "rmse", "coverage"}:
        assert after[score] == pytest.approx(before[score], rel=0.03)
    assert model.predict(test)[key].mean() == pytest.approx(uncertainty, rel=0.05)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_labels_that_rounded_the_others_away_are_not_unlearned_in_silence():
    bad = customers(1, regression=True).assign(y=lambda frame: 1e20 * frame.y)
    with pytest.raises(vcl.InputError, match="rounding has erased"):
        model_of(customers(0, regression=True)).learn(bad, keep_outliers=True).unlearn(bad)


def test_an_older_file_whose_sums_hold_a_wild_value_keeps_its_features():
    stored = model_of(customers(0))._model.learner.heads["default"].basis.to_json()
    del stored["wild"]

    def migrated():
        head = {"kind": "classes", "basis": json.loads(json.dumps(stored))}
        migrate_exact_heads([head], {"exact/0/records": torch.zeros(0)})
        return Basis.from_json(head["basis"])

    assert migrated().wild == 1000
    stored["ranges"] = dict.fromkeys(stored["ranges"], (-2.0, 1e7))
    assert migrated().wild is None


def test_a_rare_counts_interval_holds_its_prediction_and_its_errors_are_scored():
    frame = customers(0, 400, regression=True)
    frame["y"] = np.random.default_rng(0).poisson(0.05 * np.exp(2 * frame.x)).astype(float)
    model = model_of(frame)
    guess, scores = model.predict(frame), model.evaluate(frame)
    assert guess.prediction.between(guess.lower, guess.upper).all()
    errors = guess.prediction - frame.y
    assert (scores["bias"], scores["mean_absolute_error"]) == pytest.approx(
        (errors.mean(), errors.abs().mean())
    )


def test_two_classes_get_thresholds_and_one_row_may_be_a_dict_or_a_series():
    model, test = model_of(customers(0)), customers(1)
    guess, thresholds = model.predict(test), model.evaluate(test)["thresholds"]
    rarer = test.y.value_counts().idxmin()
    assert thresholds["class"] == rarer
    for row in thresholds["table"]:
        is_right = test.y[guess[f"probability_{rarer}"] >= row["threshold"]] == rarer
        assert row["precision"] == pytest.approx(is_right.mean())
        assert row["recall"] == pytest.approx(is_right.sum() / (test.y == rarer).sum())
    pd.testing.assert_frame_equal(model.predict(test.iloc[5]), guess.iloc[5:6])
    pd.testing.assert_frame_equal(model.predict(test.iloc[0].to_dict()), guess.iloc[:1])
    with pytest.raises(vcl.InputError, match="A dict is one row"):
        model.predict(test.to_dict("list"))
