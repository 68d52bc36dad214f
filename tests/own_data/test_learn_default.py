"""The probabilities and intervals of `learn` with no options, against known answers."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from streams import covered, line, noisy_classes, parts, taught


@pytest.mark.filterwarnings("ignore:The model has seen one class")
@pytest.mark.parametrize(
    "order", ["at once", "by input", "by class", "rare first", "by both", "one", "small"]
)
def test_probabilities_are_near_the_true_ones_in_any_order(random, order):
    (train, _), (test, chance) = noisy_classes(random, 1000), noisy_classes(random, 3000)
    batches = {
        "at once": [train],
        "by input": parts(train.sort_values("a"), 5),
        "by class": parts(train.sort_values("y"), 5),
        "rare first": parts(train.sort_values("y", ascending=False), 5),
        "by both": parts(train.sort_values(["y", "a"]), 5),
        "one": parts(train, [1]),
        "small": parts(train, 50),
    }
    assert taught(batches[order]).evaluate(test)["nll"] < 1.08 * log_loss(test.y, chance)


def test_labels_that_are_pure_noise_get_their_base_rate(random):
    frame = pd.DataFrame(random.normal(size=(2500, 3))).assign(y=random.random(2500) < 0.2)
    scores = taught([frame[:500]], config="new-classes").evaluate(frame[500:])
    assert scores["nll"] < 1.01 * scores["baseline"]["nll"]


def test_skewed_prices_in_sorted_batches_get_honest_intervals(random):
    size = random.uniform(0, 3, 5000)
    frame = pd.DataFrame({"size": size, "y": np.exp(2 * size + random.normal(0, 0.5, 5000))})
    test, mean = frame[1000:], np.exp(2 * size[1000:] + 0.125)
    predicted = taught(parts(frame[:1000].sort_values("size"), 5), regression=True).predict(test)
    fifths = covered(predicted, test.y).groupby(pd.qcut(predicted.prediction, 5)).mean()
    assert fifths.between(0.85, 0.95).all() and (predicted.lower > 0).all()
    assert np.median(np.abs(predicted.prediction / mean - 1)) < 0.1


def test_an_intervals_width_follows_a_column_that_only_sets_the_noise(random):
    frame = pd.DataFrame(random.uniform(-1, 1, (5000, 2)), columns=["a", "b"])
    frame["y"] = 5 * frame.a + (0.1 + frame.b.abs()) * random.normal(size=5000)
    test = frame[2000:]
    predicted = taught(parts(frame[:2000], 4), regression=True).predict(test)
    assert covered(predicted, test.y).groupby(pd.qcut(test.b, 5)).mean().between(0.84, 0.96).all()


def test_counts_with_zeros_have_no_negative_bound(random):
    x = random.normal(size=3000)
    frame = pd.DataFrame({"x": x, "y": random.poisson(np.exp(x))})
    predicted = taught([frame[:1000]], regression=True).predict(frame[1000:])
    assert predicted.min().min() >= 0 and covered(predicted, frame.y[1000:]).mean() > 0.85


@pytest.mark.parametrize("flaw", ["copies", "uneven weights", "tiny weights"])
def test_rows_that_are_worth_less_than_their_count_are_not_overfitted(random, monkeypatch, flaw):
    monkeypatch.setattr("pyro_vcl.exact.head.MAX_DOUBLE_ROWS", 10)
    train = {
        "copies": pd.concat([line(random, 100).assign(w=1)] * 5),
        "uneven weights": line(random, 600).assign(w=np.exp(random.normal(0, 1.5, 600))),
        "tiny weights": line(random, 100).assign(w=1e-50),
    }[flaw]
    scores = taught([train], regression=True, weight="w").evaluate(line(random, 2000))
    assert scores["rmse"] < 1.1 and scores["coverage"] > 0.84


def test_a_very_skewed_target_is_predicted_inside_its_interval(random):
    frame = line(random, 1400).eval("y = exp(2 * a + (y - a - b) / 5)")
    predicted = taught([frame[:400]], regression=True).predict(frame[400:])
    assert covered(predicted, predicted.prediction).all()
    assert np.median(np.abs(predicted.prediction / np.exp(2 * frame.a[400:]) - 1)) < 0.06


@pytest.mark.parametrize("depends_on_x", [False, True])
def test_a_target_that_is_mostly_zero_keeps_its_mean_and_its_coverage(random, depends_on_x):
    x = random.random(5500)
    chance = x / 2 if depends_on_x else 0.3
    frame = pd.DataFrame(
        {"x": x, "y": (random.random(5500) < chance) * random.lognormal(3, 1, 5500)}
    )
    predicted = taught([frame[:1500]], regression=True).predict(test := frame[1500:])
    assert predicted.prediction.mean() == pytest.approx(frame.y[:1500].mean(), rel=0.15)
    assert covered(predicted, test.y).groupby(pd.qcut(test.x, 5)).mean().min() > 0.85


def test_a_gap_or_a_category_that_was_never_learned_widens_the_interval(random):
    frame = line(random, 1500, noise=0.1).assign(shop=random.choice(list("pqrstuvw"), 1500))
    frame["y"] += frame.shop.map(dict(zip("pqrstuvw", random.normal(size=8), strict=True)))
    model, test = taught([frame[:500]], regression=True), frame[500:]
    assert model.predict(test).stddev.mean() < 0.13
    for column in ("b", "shop"):
        assert model.evaluate(test.drop(columns=column), allow_missing=True)["coverage"] > 0.8


@pytest.mark.parametrize("typo", [0, 90])
def test_a_typo_in_an_input_widens_the_interval_but_does_not_wreck_the_prediction(random, typo):
    size = random.uniform(4, 9, 600)
    frame = pd.DataFrame({name: size * random.normal(1, 0.01, 600) for name in "abc"})
    frame["y"] = size**3 * random.lognormal(0, 0.1, 600)
    model = taught(parts(frame.sort_values("a"), 5), regression=True)
    predicted = model.predict(frame.assign(c=typo))
    assert predicted.prediction.max() < 1.5 * frame.y.max()
    assert (predicted.stddev > model.predict(frame).stddev).mean() > 0.9


def test_a_line_that_is_certain_goes_on_beyond_its_range(random):
    frame = pd.DataFrame({"t": np.arange(330.0)}).eval("y = 3 * t - 400")
    frame["y"] += random.normal(0, 5, 330)
    assert taught([frame[:300]], regression=True).evaluate(frame[300:])["rmse"] < 10


def test_images_of_classes_that_arrive_apart_are_all_kept():
    digits = load_digits(as_frame=True).frame.rename(columns={"target": "y"})
    train, test = digits[::2], digits[1::2]
    model = taught([train[train.y < 4], train[train.y.between(4, 7)], train[train.y > 7]])
    scores = model.evaluate(test)
    assert scores["accuracy"] > 0.96 and scores["calibration_error"] < 0.04
    model.save("m")
    assert Path("m").stat().st_size < 20e6
