"""What `learn` promises with no options, on tables whose right answers are known."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import confusion_matrix, log_loss, roc_auc_score

import pyro_vcl as vcl


@pytest.fixture
def random():
    return np.random.default_rng(0)


def taught(batches, **arguments):
    model = vcl.Model("y", **arguments)
    for batch in batches:
        model.learn(batch)
    return model


def parts(frame, cuts):
    return [frame.iloc[rows] for rows in np.array_split(range(len(frame)), cuts)]


def noisy_classes(random, rows):
    """And each row's true chance of the class 1."""
    frame = pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"])
    chance = 1 / (1 + np.exp(1 - 1.5 * frame.a + np.abs(frame.b)))
    return frame.assign(y=(random.random(rows) < chance).astype(int)), chance


def covered(predicted, y):
    return y.between(predicted.lower, predicted.upper)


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


def test_a_target_and_a_column_that_were_constant_get_their_scales_later(random):
    x = random.uniform(0, 1e-3, 2600)
    frame = pd.DataFrame({"x": x, "y": 100 * np.sin(6000 * x) + random.normal(0, 10, 2600)})
    with pytest.warns(UserWarning, match="'y' has had one value"):
        model = taught([pd.DataFrame({"x": [0.0] * 5, "y": 0.0})], regression=True)
    scores = model.learn(frame[:300]).learn(frame[300:600]).evaluate(frame[600:])
    assert scores["rmse"] < 11 and scores["coverage"] == pytest.approx(0.9, abs=0.04)


def test_new_categories_are_learned(random):
    def shops(names):
        shop = random.choice(list(names), 200)
        return pd.DataFrame(
            {"shop": shop, "x": random.normal(size=200), "y": np.isin(shop, ["a", "c"])}
        )

    model = taught([shops("ab")])
    with pytest.warns(UserWarning, match="categories that the model has not learned"):
        model.predict(shops("cd"))
    assert model.learn(shops("cd")).evaluate(shops("abcd"))["nll"] < 0.02


def test_thousands_of_categories_are_hashed_and_the_common_ones_named(random):
    codes = np.where(
        random.random(6000) < 0.5, random.integers(20, size=6000), random.integers(20, 5000, 6000)
    )
    frame = pd.DataFrame({"zip": [f"z{code}" for code in codes], "y": codes % 2})
    model = taught(parts(frame[:5000], 2))
    assert model.evaluate(frame[5000:][codes[5000:] < 20])["accuracy"] == 1
    assert len(model._model.schema.inputs) <= 200 + 256


def test_columns_come_and_go(cli, random):
    frame = pd.DataFrame(random.normal(size=(900, 2)), columns=["old", "new"]).assign(late=np.nan)
    frame["y"] = frame.old + 2 * frame.new
    frame[:100].drop(columns="new").to_csv("a.csv", index=False)
    frame[100:800].to_csv("b.csv", index=False)
    frame[800:].to_csv("c.csv", index=False)
    frame[800:].drop(columns="old").assign(late=1.0).to_csv("gone.csv", index=False)
    assert "'late', so it is not used until" in cli("learn m a.csv --regression").stderr
    assert "'new': the model has no such column. To learn" in cli("learn m b.csv").stderr
    cli("restore m")
    cli("learn m b.csv --add-columns")
    assert json.loads(cli("evaluate m c.csv --json").stdout)["rmse"] < 0.3
    cli("learn m a.csv --allow-missing", fails="same rows as update 1")
    for command in ("predict", "evaluate", "learn"):
        cli(command, "m gone.csv", fails="no column 'old'")
        cli(command, "m gone.csv --allow-missing")
    columns = json.loads(cli("inspect m --json").stdout)["columns"]
    assert [column["name"] for column in columns] == ["old", "new", "late"]
    cli("learn n a.csv --regression --epochs 1")
    cli("learn n b.csv --add-columns", fails="A network's inputs are fixed")


def test_a_trend_goes_on_and_the_day_and_the_week_are_cycles(random):
    when = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(random.uniform(0, 80, 1600), "D"))
    days = (when - when.min()) / pd.Timedelta(days=1)
    truth = 2 * days + 20 * (when.dt.day_of_week == 5) + 10 * np.sin(2 * np.pi * days)
    frame = pd.DataFrame({"when": when, "y": truth + random.normal(0, 1, 1600)})
    assert taught([frame[days < 40]], regression=True).evaluate(frame[days > 40])["rmse"] < 1.3


def test_the_year_is_a_cycle_and_a_time_of_day_needs_no_date(random):
    when = pd.Series(pd.date_range("2020-01-01", "2023-12-31"))
    hour = random.integers(24, size=len(when))
    frame = pd.DataFrame({"date": when.dt.strftime("%Y-%m-%d"), "at": [f"{h}:30" for h in hour]})
    frame["y"] = (
        9 * (when.dt.month == 12)
        + 5 * np.cos(hour / 24 * 2 * np.pi)
        + random.normal(size=len(when))
    )
    model = taught([frame[when.dt.year < 2023]], regression=True)
    assert model.evaluate(frame[when.dt.year == 2023])["rmse"] < 1.2
    with pytest.raises(vcl.InputError, match="row 0, column 'date': '2023-02-30' is not a date"):
        model.predict(frame[:1].assign(date="2023-02-30"))


def test_each_days_chance_events_do_not_spoil_a_forecast(random):
    day, x = random.integers(62, size=8000), random.normal(size=8000)
    when = pd.Series(pd.Timestamp("2024-07-01") + pd.to_timedelta(day, "D"))
    weather = random.normal(0, 0.4, 62) + np.linspace(0, 0.8, 62) % 0.41
    frame = pd.DataFrame({"when": when, "month": when.dt.month, "day": when.dt.day, "x": x})
    frame["y"] = x / 2 + weather[day] + random.logistic(size=8000) > 1
    with pytest.warns(UserWarning, match="Ignoring 'day', 'month': a date column says the same"):
        scores = taught([frame[day < 31]]).evaluate(frame[day >= 31])
    assert scores["nll"] < scores["baseline"]["nll"]


@pytest.mark.parametrize("config", [None, {"epochs": 60, "width": 8, "lr": 0.03}])
def test_weights_are_relative_and_a_zero_drops_its_row(random, config):
    frame = pd.DataFrame({"x": random.normal(size=600), "y": [0, 1, 2] * 200, "w": [1, 3, 0] * 200})

    def predicted(rows):
        return taught([rows], weight="w", config=config).predict(frame[:50])

    first = predicted(frame)
    assert first.probability_1.mean() == pytest.approx(0.75, abs=0.04)
    pd.testing.assert_frame_equal(first, predicted(frame[frame.w > 0].eval("w = w * 1024")))
    with pytest.raises(vcl.InputError, match="row 1, column 'w': a weight must be"):
        predicted(frame.replace({"w": {3: -3}}))


def test_rows_with_no_label_are_skipped_and_counted(cli):
    Path("a.csv").write_text("x,y\n1,a\n2,\n3,b\n4,NA\n")
    output = cli("learn m a.csv")
    assert "Skipped 2 of 4 rows of a.csv for having no label, from row 3" in output.stderr
    assert "Learned 2 rows" in output.stdout
    Path("b.csv").write_text("x,y\n1,\n")
    cli("learn m b.csv", fails="No row of b.csv has a label")


def test_one_class_and_an_id_get_warnings(cli):
    pd.DataFrame({"id": [f"p{n}" for n in range(40)], "y": "ok"}).to_csv("a.csv", index=False)
    assert "look like an id" in cli("learn m a.csv").stderr
    assert "has seen one class, 'ok'" in cli("predict m a.csv").stderr
    cli("learn n a.csv --config network", fails="List the column in --ignore")


def test_evaluate_agrees_with_scikit_learn_and_names_the_baseline(cli, random):
    x = random.normal(size=600)
    frame = pd.DataFrame(
        {"x": x, "y": pd.cut(x + random.normal(size=600), [-9, -1, 1, 9], labels=list("abc"))}
    )
    frame[:300].to_csv("a.csv", index=False)
    (test := frame[300:]).to_csv("b.csv", index=False)
    cli("learn m a.csv")
    scores, predicted = (
        json.loads(cli("evaluate m b.csv --json").stdout),
        vcl.Model.load("m").predict(test),
    )
    probs, shares = predicted.filter(like="probability"), test.y.value_counts(normalize=True)
    assert scores["auc"] == pytest.approx(roc_auc_score(test.y, probs, multi_class="ovr"))
    confusions = confusion_matrix(test.y, predicted.prediction)
    assert [
        [scores["confusions"][a].get(b, 0) for b in "abc"] for a in "abc"
    ] == confusions.tolist()
    assert list(scores["recall"].values()) == pytest.approx(
        confusions.diagonal() / confusions.sum(1)
    )
    expected = {"accuracy": shares.max(), "nll": -(shares * np.log(shares)).sum()}
    assert scores["baseline"] == pytest.approx(expected)
    for command in ("evaluate", "learn"):
        assert f"majority class: accuracy {shares.max():.1%}" in cli(command, "m b.csv").stdout


def is_taken_for_pixels(x):
    frame = pd.DataFrame(x).add_prefix("x").assign(y=np.arange(len(x)) % 2)
    return bool(taught([frame], config={"epochs": 1, "width": 1})._model.schema.pixel_row)


def test_only_images_are_taken_for_pixels(random):
    flags = np.hstack([random.integers(2, size=(200, 40)), random.integers(101, size=(200, 24))])
    survey = (random.normal(size=(200, 1)) + random.normal(size=(200, 64))).round().clip(-2, 2) + 2
    series = random.normal(size=(200, 64)).cumsum(1)
    assert not any(map(is_taken_for_pixels, (flags, survey, series, random.random((200, 64)))))
    assert is_taken_for_pixels(load_digits().data[:200])


@pytest.mark.parametrize("regression", [False, True])
def test_a_saved_model_predicts_and_learns_on_as_one_in_memory(random, regression):
    first, second, test = parts(noisy_classes(random, 300)[0], 3)
    model = taught([first], regression=regression)
    model.save("m")
    loaded = vcl.Model.load("m")
    pd.testing.assert_frame_equal(loaded.predict(test), model.predict(test), rtol=1e-5)
    after = (m.learn(second).predict(test) for m in (loaded, model))
    pd.testing.assert_frame_equal(*after, rtol=1e-3)


def test_tasks_share_the_columns_and_leave_each_other_alone(cli, random):
    frame, _ = noisy_classes(random, 200)
    frame.assign(shop="a").to_csv("a.csv", index=False)
    frame.assign(shop="b", a=frame.a * 9, y=frame.b > 0).to_csv("b.csv", index=False)
    cli("learn m a.csv")
    before = cli("predict m a.csv").stdout
    cli("learn m b.csv --task other")
    assert cli("predict m a.csv").stdout == before
    assert json.loads(cli("evaluate m b.csv --task other --json").stdout)["accuracy"] > 0.97


@pytest.mark.parametrize(
    ("flags", "learner", "kl_weight"),
    [
        ("--seed 3", "exact-head", None),
        ("--config new-classes", "exact-head", None),
        ("--config new-classes --width 9", "network", 1),
        ("--config network", "network", "auto"),
        ("--draws 5", "network", "auto"),
        ("--kl-weight 0.05", "network", 0.05),
        ("--regression --config network", "network", 0.2),
    ],
)
def test_which_options_ask_for_the_network(cli, random, monkeypatch, flags, learner, kl_weight):
    monkeypatch.setattr("pyro_vcl.core.schedule.AUTOMATIC_STEPS", {"natural": 5, "adam": 5})
    noisy_classes(random, 300)[0].to_csv("a.csv", index=False)
    cli("learn m a.csv", flags)
    cli("learn m a.csv --force", flags)
    summary = json.loads(cli("inspect m --json").stdout)
    assert (summary["learner"], summary["config"].get("kl_weight")) == (learner, kl_weight)
    if learner == "network":
        with pytest.warns(UserWarning, match=r"raw columns, use pyro_vcl\.Model\.load"):
            used = vcl.VCL.load("m").schedule.kl_weight
        assert used == (0.3 if kl_weight == "auto" else kl_weight)
    else:
        cli("learn m a.csv --epochs 3", fails="start a new model with --config network")
        with pytest.raises(vcl.InputError, match=r"Use pyro_vcl\.Model\.load"):
            vcl.VCL.load("m")


def test_help_leads_with_the_few_options_that_matter(cli):
    lead, rest = cli("learn --help").stdout.split("Options:")[1].split("Reading DATA:")
    assert [w for w in lead.split() if w.startswith("--")] == [
        "--label",
        "--regression",
        "--ignore",
    ]
    assert rest.index("--add-columns") < rest.index("Network") < rest.index("--epochs")


def line(random, rows, noise=1.0):
    frame = pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"])
    return frame.assign(y=frame.a + frame.b + random.normal(0, noise, rows))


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


def test_rows_from_before_a_column_arrived_do_not_count_as_its_mean(random):
    later = line(random, 600, noise=0.3).eval("b = b + 3").eval("y = y + 3")
    model = taught([line(random, 1000, noise=0.3).drop(columns="b")], regression=True)
    assert model.learn(later[:300], add_columns=True).evaluate(later[300:])["rmse"] < 0.45


@pytest.mark.parametrize(
    "start", [[0.3, 0.1 + 0.2], ["2024-01-01 00:00:00", "2024-01-01 00:00:01"]]
)
def test_a_tiny_spread_in_the_first_batch_does_not_blunt_a_column(random, start):
    days = np.sort(random.uniform(0, 60, 400))
    x = pd.Timestamp(start[0]) + pd.to_timedelta(days, "D") if isinstance(start[0], str) else days
    frame = pd.DataFrame({"x": x, "y": days + random.normal(0, 0.3, 400)})
    model = taught([pd.DataFrame({"x": start, "y": [0.2, 0.4]}), frame[::2]], regression=True)
    assert model.evaluate(frame[1::2])["rmse"] < 0.36


def test_a_flag_that_agrees_with_one_days_date_is_kept_and_gaps_tell_rows_apart():
    first = pd.DataFrame({"date": "2024-03-01", "working_day": 1, "b": [1, 2], "y": [0, 1]})
    model = taught([first, first[:1].assign(b=None), first[:1].assign(working_day=None)])
    assert not model._model.schema.ignored and len(model._model.updates) == 3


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


def test_a_wild_label_gets_a_warning(random):
    frame = line(random, 50)
    with pytest.warns(UserWarning, match="row 7: the label 1e\\+06 is far from all the rest"):
        taught([frame.assign(y=frame.y.mask(frame.index == 7, 1e6))], regression=True)


def test_images_of_classes_that_arrive_apart_are_all_kept():
    digits = load_digits(as_frame=True).frame.rename(columns={"target": "y"})
    train, test = digits[::2], digits[1::2]
    model = taught([train[train.y < 4], train[train.y.between(4, 7)], train[train.y > 7]])
    scores = model.evaluate(test)
    assert scores["accuracy"] > 0.96 and scores["calibration_error"] < 0.04
    model.save("m")
    assert Path("m").stat().st_size < 20e6
