"""Estimators and models that release 0.1.0 pickled keep working. Never regenerate the fixture.

Such a pickle names `Model`, the estimators, `Reading`, `Dialect` and `Embedder` by their modules'
paths, and holds their attributes by name.
"""

import lzma
import pickle
from pathlib import Path

import pandas as pd
import pytest
from sklearn.base import clone

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-5" / "pickles"
SECOND, EXPECTED = pd.read_csv(FIXTURES / "second.csv"), pd.read_csv(FIXTURES / "expected.csv")
X = SECOND[["x", "shop"]]


@pytest.fixture
def pickled():
    return pickle.loads(lzma.decompress((FIXTURES / "estimators.pickle.xz").read_bytes()))


@pytest.mark.parametrize("name", EXPECTED.columns.drop("model"))
def test_an_estimator_predicts_as_it_did_and_learns_on(pickled, name):
    def predictions(estimator):
        return estimator.predict_proba(X)[:, 0] if "classifier" in name else estimator.predict(X)

    estimator = pickled[name]
    assert predictions(estimator) == pytest.approx(EXPECTED[name], rel=1e-3)
    estimator.partial_fit(X, SECOND.kind if "classifier" in name else SECOND.amount)
    assert len(estimator.model_.summary()["updates"]) == 2
    assert predictions(estimator) != pytest.approx(EXPECTED[name], rel=1e-3)
    again = pickle.loads(pickle.dumps(estimator))
    assert predictions(again) == pytest.approx(predictions(estimator), rel=1e-3)


@pytest.mark.parametrize("name", EXPECTED.columns.drop("model"))
def test_an_estimator_has_the_defaults_of_newer_arguments(pickled, name):
    assert clone(pickled[name]).get_params()["categorical"] is None


def test_a_model_predicts_as_it_did_and_still_ignores_letter_case(pickled):
    model, shouted = pickled["model"], SECOND.assign(shop=SECOND.shop.str.upper())
    for frame in (SECOND, shouted):
        found = model.predict(frame).probability_high.tolist()
        assert found == pytest.approx(EXPECTED.model, rel=1e-3)
    summary = model.learn(shouted).summary()
    assert summary["columns"][0]["categories"] == ["north", "south"]
    assert summary["dialect"]["missing"] == "none"


@pytest.mark.usefixtures("few_units")
def test_a_model_that_had_learned_nothing_keeps_its_arguments(pickled):
    summary = pickled["untaught model"].learn(SECOND).summary()
    assert summary["kind"] == "regression" and summary["tasks"]["default"]["label"] == "amount"
    assert (summary["ignored"], summary["forget"]) == (["kind"], 0.5)
    assert summary["config"] == {"seed": 3}
