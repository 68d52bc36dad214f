"""Batches that would give wrong results are refused, and honest ones are not."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from tables import customers, model_of

import pyro_vcl as vcl
from pyro_vcl.own_data.encoders import repeats

pytestmark = [
    pytest.mark.usefixtures("few_units"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
FEW = settings(max_examples=6, suppress_health_check=list(HealthCheck))
SEEDS = st.integers(0, 10**6)


def refused(model, batch, message, **flags):
    before = bytes(model)
    with pytest.raises(vcl.InputError, match=message):
        model.learn(batch, **flags)
    assert bytes(model) == before


def rows_of(model):
    return [update["rows"] for update in model.summary()["updates"]]


def assert_predict_alike(model, other, test):
    pd.testing.assert_frame_equal(model.predict(test), other.predict(test), rtol=1e-4)


@FEW
@given(
    st.integers(40, 200), st.floats(0, 0.5), st.booleans(), st.sampled_from(["date", "text", "gap"])
)
def test_an_overlapping_export_is_refused_or_gives_only_its_new_rows(rows, start, regression, kind):
    frame = customers(rows, 2 * rows, regression)
    frame["more"] = {
        "date": pd.date_range("2024-01-01", periods=2 * rows),
        "text": [f"name {row % 7}" for row in range(2 * rows)],
        "gap": frame.x.where(frame.index > rows),
    }[kind]
    model, export = model_of(frame[:rows]), frame[int(start * rows) :]
    export.iloc[::-1, ::-1].to_csv("export.csv", index=False, float_format="%.15g")
    refused(model, "export.csv", f"repeats {rows - int(start * rows)} rows.*--new-rows-only")
    assert rows_of(deepcopy(model).learn(export, force=True)) == [rows, len(export)]
    assert_predict_alike(
        model.learn(export, new_rows_only=True), model_of(frame[:rows], frame[rows:]), frame
    )
    refused(model, export[5:], "every row", new_rows_only=True)
    assert rows_of(model.unlearn(export[::-1]).learn(frame[rows + 1 :])) == [rows, 0, rows - 1]


@pytest.mark.parametrize(("window", "step"), [(4, 1), (14, 5)])
def test_a_short_rolling_window_gives_each_row_once(window, step):
    frame = customers(0, 60, regression=True)
    model = model_of(frame[:window])
    for start in range(step, 4 * step, step):
        export = frame[start : start + window]
        refused(model, export, f"repeats {window - step} rows")
        model.learn(export, new_rows_only=True)
    assert rows_of(model) == [window, step, step, step]


def survey(random, rows, levels):
    answers = pd.DataFrame(random.integers(levels, size=(rows, 2)), columns=["a", "b"])
    return answers.assign(y=np.where(answers.a + random.normal(size=rows) > 1, "yes", "no"))


def test_a_few_different_answers_may_come_again():
    answers = pd.DataFrame({"a": range(8), "y": ["yes", "no"] * 4})
    assert rows_of(model_of(answers[:7], answers[1:])) == [7, 7]


@FEW
@given(
    SEEDS, st.integers(2, 40), st.lists(st.integers(10, 400), min_size=3, max_size=5), st.booleans()
)
def test_rows_that_repeat_by_chance_are_learned(seed, levels, sizes, is_sorted):
    frame = survey(np.random.default_rng(seed), sum(sizes), levels)
    frame = frame.sort_values(["y", "a"]) if is_sorted else frame
    batches = [frame.iloc[rows] for rows in np.split(range(len(frame)), np.cumsum(sizes)[:-1])]
    assert rows_of(model_of(*batches)) == sizes


def test_among_chance_repeats_the_flag_takes_a_whole_history_and_never_guesses(random):
    frame = survey(random, 1500, 12)
    model = model_of(frame[:600])
    refused(model, frame[:700], "repeats 600 rows")
    refused(model, frame[100:700], "also repeat by chance", new_rows_only=True)
    model.learn(frame[:700], new_rows_only=True).learn(frame[700:], new_rows_only=True)
    assert rows_of(model) == [600, 100, 800]


def test_the_hashes_are_bounded_and_a_sample_still_finds_an_overlap(monkeypatch):
    monkeypatch.setattr(repeats, "MAX_HASHES", 500)
    frame = customers(0, 1300)
    model = deepcopy(model_of(frame[:400], frame[400:800], frame[800:1200]))
    assert [len(own) for own in model._model.hashes.values()] == [128, 128, 400]
    refused(model, frame[:300], "repeats at least")
    refused(model, frame, "does not keep each row's hash", new_rows_only=True)
    assert rows_of(model.learn(frame[1000:], new_rows_only=True))[-1] == 100


def test_a_model_with_no_hashes_does_not_guess_which_rows_are_new():
    folder = Path(__file__).parents[1] / "fixtures/format-6"
    model = vcl.Model.load(folder / "cases.safetensors")
    refused(model, pd.read_csv(folder / "second.csv")[1:], "Cannot tell", new_rows_only=True)


def test_copies_that_share_rows_are_not_merged():
    base, frame = model_of(customers(0)), customers(1)
    copies = [deepcopy(base).learn(rows) for rows in (frame[:80], frame[40:])]
    with pytest.raises(vcl.InputError, match="some of the same rows"):
        vcl.Model.merge(copies, base=base)
    refused(vcl.Model.merge(copies, base=base, approximate=True), frame[90:], "repeats 30 rows")


def prices(seed, rows=120):
    frame = customers(seed, rows, regression=True)
    return frame.assign(y=10_000 + 2000 * frame.y)


@FEW
@given(
    st.integers(30, 300),
    st.integers(1, 9),
    st.sampled_from([9_999_999, -1e12]),
    st.booleans(),
    st.sampled_from([1, 0.8]),
)
@example(100, 8, 0, False, 1)
@example(100, 1, 99_999, False, 1)
@example(100, 8, 9_999_999, True, 1)
def test_wild_labels_are_refused_by_name_or_left_out(rows, count, value, is_first, forget):
    earlier, batch = [] if is_first else [prices(0)], prices(1, rows)
    wild = batch.index[2::3][:count]
    batch.loc[wild, "y"] = value
    model = (
        model_of(*earlier, forget=forget) if earlier else vcl.Model(regression=True, forget=forget)
    )
    with pytest.raises(vcl.InputError, match=r": row 2 \(.*--keep-outliers.*--drop-outliers"):
        model.learn(batch)
    assert rows_of(deepcopy(model).learn(batch, keep_outliers=True))[-1] == rows
    with pytest.warns(UserWarning, match=r"Left out of .*: row 2 \("):
        [*_, update] = model.learn(batch, drop_outliers=True).summary()["updates"]
    assert [each["row"] for each in update["outliers"]] == list(wild)
    assert model.evaluate(prices(2))["rmse"] < 650


def test_rows_that_were_left_out_are_reported_and_their_batch_is_unlearned(cli):
    frame = prices(1, 200)
    frame.loc[150, "y"] = 12_000_000
    frame[:100].to_csv("a.csv", index=False)
    frame.to_csv("b.csv", index=False)
    cli("learn model a.csv --regression")
    cli("learn model b.csv --new-rows-only", fails="row 152 (12,000,000)")
    result = cli("learn model b.csv --new-rows-only --drop-outliers")
    assert "Left out 100 rows" in result.stdout
    cli("report model")
    assert "row 152 (12,000,000)" in Path("model.html").read_text(encoding="utf-8")
    cli("unlearn model b.csv")
    prices(9, 500).to_csv("new.csv", index=False)
    rmse = json.loads(cli("evaluate model new.csv --json").stdout)["rmse"]
    assert rmse == pytest.approx(model_of(frame[:100]).evaluate("new.csv")["rmse"], rel=0.03)


def test_a_networks_first_batch_takes_its_scale_from_the_rows_that_it_learns():
    batch = prices(0).assign(y=lambda frame: frame.y.mask(frame.index == 3, 1e9))
    model = vcl.Model(regression=True, config={"epochs": 1, "width": 2})
    assert model.learn(batch, drop_outliers=True).evaluate(prices(1))["rmse"] < 10_000


@FEW
@given(st.integers(10, 200), st.sampled_from([1000, 100, 0.01, 0.001, -1]), st.booleans())
@example(120, 2.2, False)
def test_a_batch_in_other_units_is_refused(rows, factor, is_dated):
    first, batch = prices(0), prices(1, rows).assign(y=lambda frame: factor * frame.y)
    if is_dated:
        first["day"] = pd.date_range("2024-01-01", periods=120)
        batch["day"] = pd.date_range("2024-05-01", periods=rows)
    refused(model_of(first), batch, "would wreck the model")
    if factor >= 100:
        refused(model_of(first, forget=0.5), batch, "other units", drop_outliers=True)
    elif 0 < factor < 3:
        assert rows_of(model_of(first, batch, forget=0.5)) == [120, rows]


@FEW
@given(st.integers(2, 6), st.integers(150, 300), st.booleans())
def test_swapped_classes_are_refused_unless_the_model_forgets(classes, rows, as_numbers):
    def batch(seed, names):
        frame = customers(seed, rows, regression=True)
        return frame.assign(y=np.array(names)[pd.qcut(frame.y, classes, labels=False)])

    names = list(range(classes)) if as_numbers else list("abcdef")[:classes]
    swapped = batch(1, [names[-1], *names[1:-1], names[0]])
    refused(model_of(batch(0, names)), swapped, "swapped: rows .*--forget", drop_outliers=True)
    assert rows_of(model_of(batch(0, names), swapped, forget="auto")) == [rows, rows]


def test_a_swap_of_a_rare_class_is_refused():
    first, later = (customers(seed, 300, regression=True) for seed in (0, 1))
    model = model_of(first.assign(y=first.y > first.y.quantile(0.95)))
    refused(model, later.assign(y=later.y.rank() <= 297), "swapped")


@pytest.mark.parametrize("by", ["shop", "x"])
def test_large_labels_that_an_input_explains_are_learned(by):
    batch = prices(1)
    batch.loc[:5, "y"] *= 1000
    batch.loc[:5, by] = "machine" if by == "shop" else batch.x[:6] + 5
    assert rows_of(model_of(batch)) + rows_of(model_of(prices(0), batch)) == [120] * 3
    batch.loc[:5, "y"] = 9_999_999
    refused(model_of(prices(0)), batch, "would wreck")


@FEW
@given(SEEDS, st.integers(10, 150), st.sampled_from(["skewed", "counts", "classes"]), st.booleans())
def test_heavy_tails_and_a_sorted_table_lose_no_row(seed, rows, kind, is_sorted):
    frame, random = customers(seed, 5 * rows, kind != "classes"), np.random.default_rng(seed)
    if kind == "skewed":
        frame["y"] = np.exp(frame.y + random.normal(size=len(frame)))
    elif kind == "counts":
        frame["y"] = random.poisson(np.exp(frame.y)).astype(float)
    frame = frame.sort_values("y") if is_sorted else frame
    assert rows_of(model_of(*(frame[at * rows :][:rows] for at in range(5)))) == [rows] * 5


@FEW
@given(
    st.integers(40, 400),
    st.sampled_from([int, float, str]),
    st.integers(-30, 2000),
    st.integers(25, 60),
)
def test_many_numbers_are_asked_about(rows, dtype, least, count):
    frame = customers(0, rows).assign(y=(least + np.arange(rows) % count).astype(dtype))
    with pytest.raises(vcl.InputError, match=r"add --regression.*add --categorical y"):
        vcl.Model().learn(frame)
    assert vcl.Model(regression=True).learn(frame).summary()["kind"] == "regression"
    model = vcl.Model(categorical="y").learn(pd.concat([frame, frame]))
    assert len(model.summary()["tasks"]["default"]["classes"]) == count


def test_a_few_numbers_are_classes_unless_they_look_like_a_count_or_prices(random):
    for labels in (np.arange(200) % 10, np.arange(200) % 20, np.arange(200) % 3 * 100):
        assert model_of(customers(0, 200).assign(y=labels)).summary()["kind"] == "classification"
    for labels in (random.poisson(6, 200), [120, 95, 310, 88]):
        with pytest.raises(vcl.InputError, match="--regression"):
            vcl.Model().learn(customers(0, len(labels)).assign(y=labels))
