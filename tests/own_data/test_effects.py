"""Reasons for predictions, against Shapley values that are worked out from `predict` alone."""

import io
import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tables import customers, model_of

import pyro_vcl as vcl

pytestmark = pytest.mark.usefixtures("few_units")


def typical_row(model):
    return model.summary(importance=True)["typical_row"]["default"]


def output_of(model, rows, guess):
    """The mean, or else the probability of the class that `guess` names."""
    predicted = model.predict(pd.DataFrame(rows))
    return predicted[f"probability_{guess}" if isinstance(guess, str) else "prediction"].to_numpy()


def brute_force(model, row, guess):
    """Each column's gain as it joins, averaged over every order of joining."""
    typical = typical_row(model)
    orders, gains = list(permutations(typical)), dict.fromkeys(typical, 0.0)
    for order in orders:
        rows = [typical | {name: row[name] for name in order[:n]} for n in range(len(order) + 1)]
        for name, gain in zip(order, np.diff(output_of(model, rows, guess)), strict=True):
            gains[name] += gain / len(orders)
    return gains


def effects_in(row):
    return dict(zip(row.filter(like="reason_"), row.filter(like="effect_"), strict=True))


@pytest.mark.parametrize("regression", [False, True])
def test_effects_are_the_shapley_values_with_the_largest_first(regression):
    model = model_of(customers(0, regression=regression), customers(1, regression=regression))
    rows = customers(2, 3, regression)
    rows.loc[1, "z"] = np.nan
    explained = model.predict(rows, explain=3)
    for (_, row), (_, found) in zip(rows.iterrows(), explained.iterrows(), strict=True):
        effects = effects_in(found)
        assert effects == pytest.approx(brute_force(model, row, found.prediction), abs=1e-5)
        assert sorted(effects.values(), key=abs, reverse=True) == list(effects.values())
    pd.testing.assert_frame_equal(model.predict(rows, explain=1), explained.iloc[:, :-4])


def wide(seed, rows):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 12))).add_prefix("x")
    return frame.assign(y=3 * frame.x0 - frame.x1 + np.random.default_rng(9).normal(0, 0.1, rows))


def with_notes(seed, rows):
    frame = customers(seed, rows, regression=True)
    return frame.assign(note=np.where(frame.x > 0, "paid on time", "never paid at all"))


@pytest.mark.parametrize(
    ("table", "options"),
    [(wide, {}), (with_notes, {"text": "note"}), (wide, {"config": {"epochs": 3, "draws": 4}})],
    ids=["many columns", "text", "network"],
)
def test_effects_add_up_to_the_distance_from_the_typical_row(table, options, monkeypatch):
    monkeypatch.setattr("pyro_vcl.own_data.encoders.batches.NGRAM_INPUTS", 64)
    monkeypatch.setattr("pyro_vcl.exact.basis.EMBEDDING_FEATURES", 120)
    model = model_of(table(0, 100), **options)
    explained = model.predict(table(1, 2), explain=99)
    usual = model.predict(typical_row(model)).prediction.item()
    total = explained.filter(like="effect_").sum(axis=1)
    assert total.to_numpy() == pytest.approx(explained.prediction.to_numpy() - usual, abs=1e-4)


def test_estimated_variances_hardly_change_the_effects(monkeypatch):
    def with_classes(frame):
        return frame.assign(y=np.where(frame.y > 0, "high", "low"))

    model, rows = model_of(with_classes(wide(0, 200))), wide(1, 20)
    rows["x5"], rows.loc[0, "x7"] = typical_row(model)["x5"], 8

    def effects():
        return pd.DataFrame([effects_in(r) for _, r in model.predict(rows, explain=12).iterrows()])

    estimated = effects()
    monkeypatch.setattr("pyro_vcl.exact.head.Mixtures", type(None))
    assert 1e-6 < np.abs(estimated - effects()).max(axis=None) < 0.02
    assert np.abs(estimated.x5).max() < 1e-6


def test_on_a_linear_table_effects_and_importance_are_slopes_times_distances():
    frame, rows = wide(0, 400), wide(1, 5)
    model = model_of(frame)
    assert typical_row(model) == pytest.approx(frame.drop(columns="y").median().to_dict(), abs=0.06)
    effects = pd.DataFrame([effects_in(r) for _, r in model.predict(rows, explain=12).iterrows()])
    slopes = pd.Series({"x0": 3, "x1": -1}).reindex(effects.columns, fill_value=0)
    expected = slopes * (rows[effects.columns] - pd.Series(typical_row(model)))
    assert np.abs(effects - expected).max(axis=None) < 0.1
    distances = (frame - frame.median()).abs().mean()[effects.columns]
    importance = model.summary(importance=True)["importance"]["default"]
    assert importance == pytest.approx((slopes.abs() * distances).to_dict(), abs=0.08)
    assert list(importance)[:2] == ["x0", "x1"]


def test_a_shape_follows_the_true_curve_within_its_band():
    model = model_of(customers(0, 600, regression=True))
    shape = model._model.effects("default").shape("z")
    errors = shape.effects - (np.square(shape.values) - typical_row(model)["z"] ** 2)
    assert np.abs(errors - errors.mean()).max() < (shape.upper - shape.lower).max() < 0.3


def test_the_shape_for_two_classes_follows_the_less_usual_one_and_stays_a_probability():
    model = model_of(customers(0, 40))
    shape = model._model.effects("default").shape("x")
    typical = model.predict(typical_row(model)).filter(like="probability").iloc[0].to_numpy()
    assert shape.output == typical.argmin()
    steps = np.diff(
        [0 * shape.lower - typical.min(), shape.lower, shape.effects, shape.upper], axis=0
    )
    assert steps.min() > -1e-6 and shape.upper.max() + typical.min() < 1 + 1e-6


def test_the_commands_give_reasons_and_importance_and_keep_names_as_text(cli):
    name = "=<b>$x$"
    frame = customers(0).rename(columns={"x": name})
    frame.to_csv("rows.csv", index=False)
    model_of(frame).save("model")
    explained = pd.read_csv(io.StringIO(cli("predict model rows.csv --explain 2").stdout))
    assert list(explained)[-4:] == ["reason_1", "effect_1", "reason_2", "effect_2"]
    assert explained.reason_1.mode().item() == f"'{name}"
    importance = json.loads(cli("inspect model --json").stdout)["importance"]["default"]
    assert next(iter(importance)) == name
    shown = f"{100 * importance[name]:.1f} points"
    assert shown in cli("inspect model").stdout
    cli("report model --out page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    assert shown in page
    assert name not in page
    with pytest.raises(vcl.InputError, match="--explain"):
        vcl.Model.load("model").predict(frame, explain=0)
