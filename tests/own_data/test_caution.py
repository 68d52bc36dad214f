"""Rows far from those learned, and intervals that have missed."""

import copy
import io
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import customers, model_of

import pyro_vcl as vcl
from pyro_vcl.own_data import progress
from pyro_vcl.own_data.profiles import Numbers

pytestmark = pytest.mark.usefixtures("few_units")
LEARNERS = pytest.mark.parametrize("config", [None, {"epochs": 20}], ids=["exact", "network"])


def vans(seed, rows=150):
    random = np.random.default_rng(seed)
    km, age = random.integers(5_000, 60_000, rows), random.integers(1, 10, rows)
    price = 30_000 - 0.15 * km - 900 * age + random.normal(0, 800, rows)
    return pd.DataFrame({"km": km, "age": age, "y": price})


def width(predicted):
    return predicted.upper - predicted.lower


@LEARNERS
def test_a_far_row_is_named_and_its_interval_grows_with_its_distance(config):
    model = model_of(vans(0), config=config)
    rows = pd.DataFrame({"km": [25e3, 1e5, 25e4, 25e5, 25e6], "age": 4})
    with pytest.warns(UserWarning, match=r"row 2, column 'km': 250,000 is far.*rows: 3, 4") as said:
        predicted = model.predict(rows, max_novelty=0.5)
    assert len(said) == 1
    assert (np.diff([width(predicted), predicted.stddev, predicted.novelty]) > 0).all()
    assert width(predicted)[4] > 50 * width(predicted)[0]
    assert predicted.prediction.isna()[[0, 2, 3, 4]].tolist() == [False, True, True, True]
    with warnings.catch_warnings(action="error"):
        model.predict(vans(1))


@LEARNERS
def test_a_far_rows_classes_become_equally_likely(config):
    rows = pd.DataFrame({"x": [0.9, 1e4], "z": 0, "shop": "a"})
    with pytest.warns(UserWarning, match="column 'x'"):
        predicted = model_of(customers(0), config=config).predict(rows, max_novelty=0.6)
    assert predicted.prediction.tolist() == ["stay", ""]
    assert predicted.probability_stay[1] == pytest.approx(0.5, abs=0.01)


def test_the_command_warns_of_a_far_row_and_can_leave_its_prediction_empty(cli):
    model_of(vans(0)).save("model")
    pd.DataFrame({"km": [25_000, 25_000_000], "age": 4}).to_csv("far.csv", index=False)
    result = cli("predict model far.csv --max-novelty 0.5")
    assert "far.csv, row 3, column 'km'" in result.stderr
    assert [line.startswith(",") for line in result.stdout.splitlines()[1:]] == [False, True]
    cli("predict model far.csv --max-novelty 0.5 --reject-share 0.1", fails="only one of them")


def test_the_week_after_a_short_record_is_not_far():
    days = pd.date_range("2024-03-01", periods=3).repeat(30)
    model = model_of(vans(0, 90).assign(day=days))
    with warnings.catch_warnings(action="error"):
        predicted = model.predict(vans(1).assign(day=pd.Timestamp("2024-03-12")))
    assert (
        width(predicted).median() < 2 * width(model.predict(vans(1, 90).assign(day=days))).median()
    )


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("share", [0, 0.05, 0.2])
def test_about_the_chosen_share_of_ordinary_rows_is_rejected(regression, share):
    model = model_of(*(customers(seed, 300, regression) for seed in range(3)))
    model.save("model")
    guess = vcl.Model.load("model").predict(customers(9, 3000, regression), reject_share=share)
    is_rejected = guess.prediction.isna() if regression else guess.prediction == ""
    assert is_rejected.mean() == pytest.approx(share, rel=0.4)


def test_a_network_cannot_choose_its_limit_by_a_share():
    with pytest.raises(vcl.InputError, match="use --max-novelty"):
        model_of(vans(0), config={"epochs": 1}).predict(vans(1), reject_share=0.1)


def coverages(batches):
    updates = model_of(*batches).summary(importance=False)["updates"]
    return [update["score_before"]["coverage"] for update in updates[1:]]


@pytest.mark.filterwarnings("ignore:This batch surprises")
def test_misses_widen_the_intervals_of_a_rising_label_only(monkeypatch):
    steady = [vans(seed, 60) for seed in range(30)]
    levels = 200 * 1.25 ** np.arange(30)
    rising = [batch.assign(y=batch.y + y) for batch, y in zip(steady, levels, strict=True)]
    assert np.mean(coverages(steady)) == pytest.approx(0.9, abs=0.025)
    assert np.mean(coverages(rising)) == pytest.approx(0.9, abs=0.05)
    monkeypatch.setattr("pyro_vcl.own_data.caution.MISS_RATE", 0)
    assert np.mean(coverages(rising)) < 0.8


@pytest.mark.filterwarnings("ignore:This batch surprises")
def test_unlearning_a_batch_takes_back_the_misses_that_it_caused():
    bad, test = vans(1).assign(y=lambda frame: frame.y + 20_000), vans(9)
    model = model_of(vans(0)).learn(bad, keep_outliers=True).learn(vans(2)).unlearn(bad)
    assert [update["misses"] for update in model.summary()["updates"]][2] is None
    typical = model._model.effects("default").typical
    assert model._model.cautious_prediction(typical, "default").stretch == 1
    assert model.evaluate(test)["rmse"] == pytest.approx(
        model_of(vans(0), vans(2)).evaluate(test)["rmse"], rel=0.03
    )


def test_ranges_follow_learning_unlearning_and_merging():
    base, more = model_of(vans(0)), vans(1).assign(km=lambda frame: 10 * frame.km)
    base.save("base")
    north, south = vcl.Model.load("base").learn(vans(2)), vcl.Model.load("base")
    with warnings.catch_warnings(action="ignore"):
        south.learn(more)
    merged = vcl.Model.merge([north, south], base=base)
    median = pd.concat([vans(0), more, vans(2)]).km.median()
    typical = merged.summary(importance=True)["typical_row"]["default"]
    assert typical["km"] == pytest.approx(median, rel=0.05)
    with warnings.catch_warnings(action="error"):
        merged.predict(more)
    with pytest.warns(UserWarning, match="far outside"):
        merged.unlearn(more).predict(more)


@pytest.mark.filterwarnings("ignore:This batch surprises")
def test_a_merge_does_not_add_up_the_misses_of_its_copies():
    base, batches = model_of(vans(0, 40)), [vans(s).eval("y = y + 3000") for s in (1, 2, 3)]
    merged = vcl.Model.merge([copy.deepcopy(base).learn(batch) for batch in batches], base=base)
    assert width(merged.predict(vans(4))).mean() < 5000  # the noise alone gives 2,600


def test_unlearning_leaves_the_histogram_of_a_later_column_alone():
    later = vans(2).assign(doors=np.arange(150) % 5, paint=["red", None, "blue"] * 50)
    model = model_of(vans(0), vans(1)).learn(later, add_columns=True).unlearn(vans(1))
    expected = model_of(vans(0)).learn(later, add_columns=True)._model.profile("default")
    found = model._model.profile("default")
    assert (found.numbers["doors"], found.categories) == (
        expected.numbers["doors"],
        expected.categories,
    )


@pytest.mark.parametrize("codes", [[9999999], [-99999, 9999999], [999, 9999999] * 20])
def test_codes_that_were_learned_do_not_hide_a_far_row(codes):
    coded = vans(1)
    coded.loc[: len(codes) - 1, "age"] = codes
    with warnings.catch_warnings(action="ignore"):
        model = model_of(vans(0), coded)
    with pytest.warns(UserWarning, match="25,000 is far outside .* 1 to 9,") as said:
        predicted = model.predict(pd.DataFrame({"km": 25e3, "age": [4, 25_000, 9999999]}))
    assert "Other such rows" not in str(said[0].message) and said[0].filename == __file__
    assert width(predicted)[1] > 50 * width(predicted)[0]


VALUES = st.lists(st.floats(-1e30, 1e30) | st.just(np.nan), min_size=1, max_size=30).map(np.array)


@given(VALUES, VALUES)
def test_a_histogram_holds_every_value_and_gives_a_batch_back(first, second):
    both = Numbers().plus(Numbers.of(first)).plus(Numbers.of(second))
    for histogram, values in (both, [*first, *second]), (both.plus(Numbers.of(second), -1), first):
        values = np.array(values)
        assert histogram.missing == np.isnan(values).sum()
        inside = [((low <= values) & (values <= high)).sum() for low, high, _ in histogram.bins]
        assert inside == [count for *_, count in histogram.bins]
        assert sum(inside) + histogram.missing == len(values)


def test_a_terminal_gets_a_bar_unless_progress_is_false(monkeypatch):
    monkeypatch.setattr("pyro_vcl.own_data.progress.DELAY_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", terminal := io.StringIO())
    model_of(vans(0), vans(1)).predict(vans(2))
    terminal.isatty = lambda: True
    model_of(vans(0), vans(1), progress=False).predict(vans(2))
    assert terminal.getvalue() == ""
    model_of(vans(0), vans(1)).predict(vans(2))
    assert all(phase in terminal.getvalue() for phase in ("score", "learn", "predict"))


def test_a_users_callback_gets_no_phase_that_it_may_not_know():
    phases = set()
    model = model_of(vans(0), vans(1), config={"epochs": 2}, progress=lambda p, *_: phases.add(p))
    model.predict(vans(2))
    assert phases == {"fit"}


def test_a_bar_that_tqdm_has_been_told_to_hide_does_no_harm(monkeypatch):
    monkeypatch.setattr(progress, "tqdm", partial(progress.tqdm, disable=True))
    bar = progress.Bar()
    for done in (1, 2):
        bar("learn", done, 2, 0.0)
    assert bar.done == 2
