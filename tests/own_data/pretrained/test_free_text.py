"""Columns of free text."""

import json

import pandas as pd
import pytest
from content import table_of, tickets
from tables import customers

import pyro_vcl as vcl
from pyro_vcl.exact import solver
from pyro_vcl.own_data.encoders.embedded import hashed


def test_ngrams_have_unit_length_and_see_through_case_and_typos():
    usual, loud, typo, other, empty = hashed(
        ["lost my card", "LOST MY CARD", "lost my crad", "借款利率", ""], 4096
    )
    assert usual @ loud == pytest.approx(1) and other @ other == pytest.approx(1)
    assert usual @ typo > 0.5 > 0.1 > abs(usual @ other) and not empty.any()


@pytest.mark.parametrize("way", ["n-grams", "encoder", "network"])
def test_text_is_learned_as_classes_arrive(cli, request, way):
    flags = {"n-grams": [], "network": ["--config new-classes --width 100"]}.get(way)
    flags = ["--encoder", request.getfixturevalue("encoders") / "text"] if flags is None else flags
    for name, frame in {
        "one": tickets(0, ["card", "loan"]),
        "two": tickets(1, ["app"]),
        "test": tickets(2),
    }.items():
        frame.to_csv(f"{name}.csv", index=False)
    cli("learn model one.csv --text message --device cpu", *flags)
    cli("learn model two.csv --device cpu")
    assert json.loads(cli("evaluate model test.csv --json --device cpu").stdout)["accuracy"] > 0.9
    assert "text" in cli("inspect model").stdout
    cli("learn model two.csv --device cpu", fails="same rows")


@pytest.mark.parametrize("has_encoder", [False, True])
def test_an_estimator_takes_text_and_an_encoder(request, has_encoder):
    encoder = request.getfixturevalue("encoders") / "text" if has_encoder else None
    estimator = vcl.VCLClassifier(text="message", encoder=encoder, random_state=0)
    first, second, test = ((f[["message"]], f.iloc[:, -1]) for f in map(tickets, range(3)))
    assert estimator.fit(*first).partial_fit(*second).score(*test) > 0.9
    [column] = estimator.model_.summary()["columns"]
    assert bool(column.get("encoder")) == has_encoder


def test_text_counts_beside_other_columns_and_may_be_empty_or_late():
    def batch(seed):
        frame = customers(seed, 200, True).assign(
            message=(words := tickets(seed, rows=200)).message
        )
        frame.loc[:19, "message"] = None
        return frame.assign(y=frame.y + 3 * (words.label == "card") * frame.message.notna())

    model = vcl.Model("y", regression=True, text="message").learn(batch(0))
    assert model.evaluate(batch(1))["rmse"] < 0.55
    vcl.Model("y", regression=True).learn(customers(2, 10, True)).save("model")
    late = vcl.Model.load("model", text="message").learn(batch(0), add_columns=True)
    assert late.evaluate(batch(1))["rmse"] < 0.55


def test_novelty_tells_an_unknown_class_and_can_abstain(cli):
    vcl.Model(text="message").learn(tickets(0, ["card", "loan"], 200)).save("model")
    (test := tickets(1)).to_csv("test.csv", index=False)
    predicted, is_new = (
        table_of(cli("predict model test.csv --max-novelty 0.5")),
        test.label == "app",
    )
    assert predicted.novelty[is_new].min() > predicted.novelty[~is_new].max()
    assert predicted.prediction.tolist() == test.label.where(~is_new, "").tolist()
    table = vcl.Model("y").learn(customers(0))
    far = table.predict(pd.concat([customers(1, 1), customers(1, 1, shift=50)]), max_novelty=0.5)
    assert (far.prediction == "").tolist() == [False, True] and "novelty" not in table.predict(
        customers(1)
    )


def test_a_large_heads_estimates_find_the_prior_that_the_inverse_does(monkeypatch):
    def head():
        return vcl.Model(text="message").learn(tickets(0, rows=300))._model.learner.heads["default"]

    exact = head()
    monkeypatch.setattr(solver, "MAX_INVERTED", 0)
    estimated = head()
    assert estimated.solution.determined_shares.sum().item() == pytest.approx(
        estimated.solution.determined.trace().item(), rel=0.05
    )
    assert estimated.mean_leverage == pytest.approx(exact.mean_leverage, rel=0.15)
