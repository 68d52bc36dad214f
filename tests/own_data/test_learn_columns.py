"""How `learn` with no options takes categories, dates, pixels, and columns that change."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from streams import line, parts, taught

import pyro_vcl as vcl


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


def is_taken_for_pixels(x):
    frame = pd.DataFrame(x).add_prefix("x").assign(y=np.arange(len(x)) % 2)
    return bool(taught([frame], config={"epochs": 1, "width": 1})._model.schema.pixel_row)


def test_only_images_are_taken_for_pixels(random):
    flags = np.hstack([random.integers(2, size=(200, 40)), random.integers(101, size=(200, 24))])
    survey = (random.normal(size=(200, 1)) + random.normal(size=(200, 64))).round().clip(-2, 2) + 2
    series = random.normal(size=(200, 64)).cumsum(1)
    assert not any(map(is_taken_for_pixels, (flags, survey, series, random.random((200, 64)))))
    assert is_taken_for_pixels(load_digits().data[:200])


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
