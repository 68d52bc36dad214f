"""Estimators and models that a release pickled keep working. Never regenerate a fixture."""

import lzma
import pickle
from pathlib import Path

import pandas as pd
import pytest
from sklearn.base import clone

FIXTURES = Path(__file__).parents[1] / "fixtures"
SECOND = pd.read_csv(FIXTURES / "format-5/pickles/second.csv")
X = SECOND[["x", "shop"]]
ESTIMATORS = pd.read_csv(FIXTURES / "format-5/pickles/expected.csv").columns.drop("model")


@pytest.fixture(params=["format-5", "format-6"])
def folder(request):
    return FIXTURES / request.param / "pickles"


@pytest.fixture
def pickled(folder):
    return pickle.loads(lzma.decompress((folder / "estimators.pickle.xz").read_bytes()))


@pytest.fixture
def expected(folder):
    return pd.read_csv(folder / "expected.csv")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_predicts_as_it_did_and_learns_on(pickled, expected, name):
    def predictions(estimator):
        return estimator.predict_proba(X)[:, 0] if "classifier" in name else estimator.predict(X)

    estimator = pickled[name]
    assert predictions(estimator) == pytest.approx(expected[name], rel=1e-3)
    estimator.partial_fit(X, SECOND.kind if "classifier" in name else SECOND.amount)
    assert len(estimator.model_.summary()["updates"]) == 2
    assert predictions(estimator) != pytest.approx(expected[name], rel=1e-3)
    again = pickle.loads(pickle.dumps(estimator))
    assert predictions(again) == pytest.approx(predictions(estimator), rel=1e-3)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_has_the_defaults_of_newer_arguments(pickled, name):
    assert clone(pickled[name]).get_params()["categorical"] is None


def test_a_model_predicts_as_it_did_and_still_ignores_letter_case(pickled, expected):
    model, shouted = pickled["model"], SECOND.assign(shop=SECOND.shop.str.upper())
    for frame in (SECOND, shouted):
        found = model.predict(frame).probability_high.tolist()
        assert found == pytest.approx(expected.model, rel=1e-3)
    model.learn(shouted).save("model")
    summary = model.summary()
    assert summary["columns"][0]["categories"] == ["north", "south"]
    assert summary["dialect"]["missing"] == "none"


@pytest.mark.usefixtures("few_units")
def test_a_model_that_had_learned_nothing_keeps_its_arguments(pickled):
    summary = pickled["untaught model"].learn(SECOND).summary()
    assert summary["kind"] == "regression" and summary["tasks"]["default"]["label"] == "amount"
    assert (summary["ignored"], summary["forget"]) == (["kind"], 0.5)
    assert summary["config"] == {"seed": 3}


@pytest.mark.parametrize("folder", [FIXTURES / "format-6/pickles"])
def test_a_model_that_had_learned_nothing_keeps_its_recipe(pickled):
    summary = pickled["untaught network"].learn(SECOND).summary()
    assert (summary["learner"], summary["config"]["epochs"]) == ("network", 2)
