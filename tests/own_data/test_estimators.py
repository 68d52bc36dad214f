import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from tables import customers

from pyro_vcl import VCLClassifier, VCLRegressor

QUICK = {"epochs": 20, "width": 16, "lr": 0.1, "config": {"draws": 10}}
EXCEPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": "weights are relative, not counts of rows"
}
NEED_A_GOOD_FIT = ("_train", "classifiers_classes", "class_weight")  # in the names of checks


@parametrize_with_checks(
    [VCLClassifier(), VCLRegressor(), VCLClassifier(**QUICK), VCLRegressor(**QUICK)],
    expected_failed_checks=lambda estimator: EXCEPTIONS,
)
def test_scikit_learns_checks(estimator, check, monkeypatch):
    monkeypatch.setattr("pyro_vcl.exact.basis.MAX_UNITS", 30)
    name = getattr(check, "func", check).__name__
    if estimator.epochs and not any(word in name for word in NEED_A_GOOD_FIT):
        estimator = clone(estimator).set_params(epochs=2)
    check(estimator)


def test_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), VCLClassifier(**QUICK, random_state=0))
    search = GridSearchCV(pipeline, {"vclclassifier__lr": [1e-7, 0.1]}, cv=2)
    search.fit(*load_wine(return_X_y=True))
    assert search.best_params_ == {"vclclassifier__lr": 0.1} and search.best_score_ > 0.9


@pytest.mark.parametrize("options", [{}, {"config": "new-classes", "width": 100}])
def test_a_later_class_takes_its_sorted_place(options):
    x, y = load_wine(return_X_y=True)
    y = np.array(["m", "z", "a-longer-name"])[y]
    model = VCLClassifier(**options, random_state=0)
    model.partial_fit(x[:130], y[:130]).partial_fit(x[130:], y[130:])
    assert model.classes_.tolist() == ["a-longer-name", "m", "z"]
    assert model.score(x, y) > 0.97


def test_a_network_refuses_a_late_class_unless_it_keeps_rows_as_the_message_says():
    x, y = load_wine(return_X_y=True)
    model = VCLClassifier(**QUICK, random_state=0).partial_fit(x[:130], y[:130])
    before = model.predict_proba(x)
    with pytest.raises(ValueError, match=r"no rows of '0', '1'.*estimator's size=200"):
        model.partial_fit(x[130:], y[130:])
    assert model.classes_.tolist() == [0, 1] and np.array_equal(model.predict_proba(x), before)
    model = clone(model).set_params(size=200).partial_fit(x[:130], y[:130])
    assert model.partial_fit(x[130:], y[130:]).score(x, y) > 0.9


def test_a_regressors_deviation_is_in_the_targets_units():
    x = np.random.default_rng(0).normal(size=(400, 2))
    model = VCLRegressor(epochs=50, lr=0.03, width=8, random_state=0).fit(
        x[:, :1], 50 * x[:, 0] + 20 * x[:, 1]
    )
    mean, deviation = model.predict([[1.0]], return_std=True)
    assert (mean[0], deviation[0]) == pytest.approx((50, 20), rel=0.2)


def test_class_weights_multiply_the_odds_and_sample_weights_move_the_fit():
    x, y = np.random.default_rng(0).normal(size=(400, 1)), np.arange(400) % 4 == 0

    def chance(sample_weight=None, **options):
        model = VCLClassifier(random_state=0, **options).fit(x[:200], y[:200], sample_weight)
        return (
            model.partial_fit(x[200:], y[200:], None, sample_weight).predict_proba(x)[:, 1].mean()
        )

    assert chance() == pytest.approx(0.25, abs=0.02)
    assert chance(class_weight="balanced") == pytest.approx(0.5, abs=0.02)
    assert chance(class_weight={True: 9}) == pytest.approx(0.75, abs=0.02)
    assert chance(np.where(y[:200], 9, 1)) == pytest.approx(0.75, abs=0.02)
    with pytest.raises(ValueError, match="class_weight must be"):
        chance(class_weight="equal")


def messy(seed):
    frame = customers(seed, 200)
    frame["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.index, "D")
    frame["visits"] = pd.array([1, None, 3, 4] * 50, "Int64")
    frame["member"] = pd.array([True, False, None, True] * 50, "boolean")
    frame.loc[:9, ["z", "shop"]] = None
    return frame.drop(columns="y").astype({"shop": "category"}), frame.y


@pytest.mark.usefixtures("few_units")
@pytest.mark.parametrize("options", [{}, QUICK])
def test_a_raw_dataframe_is_learned_pickled_and_handed_to_the_command_line(cli, options):
    (x, y), (test, truth) = messy(0), messy(1)
    model = VCLClassifier(**options, random_state=0).fit(x, y)
    assert model.score(test, truth) > 0.8 and model.feature_names_in_.tolist() == list(x)
    content = pickle.dumps(model)
    assert bytes(model.model_) in content and b"torch" not in content.replace(
        bytes(model.model_), b""
    )
    np.testing.assert_allclose(pickle.loads(content).predict_proba(test), model.predict_proba(test))
    with pytest.warns(UserWarning, match="valid feature names"):
        np.testing.assert_allclose(model.predict_proba(test.to_numpy()), model.predict_proba(test))
    model.model_.save("model")
    test.assign(y=truth).to_parquet("test.parquet")
    assert f"accuracy {model.score(test, truth):.1%}" in cli("learn model test.parquet").stdout


def test_a_frame_of_numbers_keeps_its_columns_order():
    x = pd.DataFrame({"b": [1.0, 3.0], "y": [True, False], "a": [10, 30]})
    columns = VCLRegressor(**QUICK).fit(x, x.y * 2.0).model_.summary()["columns"]
    assert [column["offset"] for column in columns] == [2, 0.5, 20]


def test_set_params_reaches_the_next_batch():
    Path("mine.toml").write_text("epochs = 4\nwidth = 3\nrefine_epochs = 2")
    x, y = load_wine(return_X_y=True)
    model = VCLClassifier(config=Path("mine.toml")).partial_fit(x, y)
    model.set_params(epochs=7, coreset="random", size=5).partial_fit(x, y)
    model.set_params(epochs=None, forget=0.5).partial_fit(x, y)
    assert [history.epochs[-1] for history in model.learner_.history] == [4, 7, 4]
    assert model.model_.summary()["stored_rows"] == 10 and model.model_.summary()["forget"] == 0.5
    with pytest.warns(UserWarning, match="no effect until `fit`.*width"):
        model.set_params(width=9).partial_fit(x, y)
    assert model.config_.width == 3 and model.fit(x, y).config_.width == 9


@pytest.mark.parametrize(
    "names", [["007", "08"], [False, True], [1.0, 2.0], ["1", "1.0"], ["", "NA"]]
)
def test_any_labels_stay_apart_and_usual_ones_match_the_readers(few_units, names):
    x = customers(0).drop(columns="y")
    y = np.array(names)[(x.x > 0).astype(int)]
    model = VCLClassifier(random_state=0).fit(x, y)
    assert model.score(x, y) > 0.9
    if names[1] not in ("1.0", "NA"):
        assert model.model_.evaluate(x.assign(y=y))["accuracy"] == model.score(x, y)
