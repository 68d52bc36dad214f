"""`unlearn` and `merge`, against brute force and against models that learned in turn."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import customers, model_of

import pyro_vcl as vcl
from pyro_vcl.exact import head as exact_head
from pyro_vcl.files import locked
from pyro_vcl.own_data.encoders.batches import Reading
from pyro_vcl.own_data.readers.frames import from_frame

pytestmark = [
    pytest.mark.usefixtures("few_units"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
KINDS = pytest.mark.parametrize("regression", [False, True])


def head_of(model):
    return model._model.learner.heads["default"]


def assert_holds(model, frames, shares=None, tolerance=1e-9):
    """Its sums are those of these rows, through its own final features."""
    head, gram, cross = head_of(model), 0, 0
    for frame, share in zip(frames, shares or [1] * len(frames), strict=True):
        _, batch = model._model.later_batch(from_frame(frame), Reading(allow_missing=True))
        phi = head.basis(head.basis.aligned(batch.x, batch.schema.inputs)[:].double())
        if batch.schema.regression:
            targets = torch.tensor(frame.y.to_numpy())[:, None] - head.origin
        else:
            targets = torch.tensor(frame.y.to_numpy()[:, None] == [*batch.target.classes]).double()
        weighted = share * phi.T * torch.tensor(batch.weights)
        gram, cross = gram + weighted @ phi, cross + weighted @ targets
    close = {"rtol": 0, "atol": tolerance * float(gram.max())}
    torch.testing.assert_close(head.sums.gram, gram, **close)
    torch.testing.assert_close(head.sums.cross[:, : cross.shape[1]], cross, **close)


def assert_same_posterior(model, other, regression):
    """Equal under one prior. Each chose its own prior to within the search's tolerance."""
    ours, theirs, test = head_of(model), head_of(other), customers(99, 300, regression)
    assert ours.basis.inputs == theirs.basis.inputs and len(ours.basis) == len(theirs.basis)
    units = ours.basis.units.count
    order = [*range(units), *(units + ours.basis.terms.index(t) for t in theirs.basis.terms)]
    ours, theirs = replace(ours, scales=theirs.scales).solution, theirs.solution
    torch.testing.assert_close(
        (ours.weights[order], ours.determined[order][:, order], ours.scale[order]),
        (theirs.weights, theirs.determined, theirs.scale),
    )
    gaps = model.predict(test).select_dtypes("number") - other.predict(test).select_dtypes("number")
    assert gaps["prediction" if regression else "probability_stay"].abs().mean() < 0.05
    key = "coverage" if regression else "nll"  # the calibration is close, but not exact
    assert model.evaluate(test)[key] == pytest.approx(other.evaluate(test)[key], abs=0.05)


def widest(regression):
    """A first batch whose ranges hold every later row, so that no feature is added."""
    frame = customers(0, regression=regression)
    frame.loc[:1, ["x", "z"]] = [[-1, -1], [1, 1]]
    return frame


@KINDS
def test_unlearning_a_middle_batch_gives_the_posterior_of_never_having_learned_it(regression):
    first, last = widest(regression), customers(2, regression=regression)
    bad = customers(1, regression=regression, flipped=True)
    model = model_of(first).learn(bad, keep_outliers=True).learn(last, keep_outliers=True)
    model.unlearn(bad.sample(frac=1, random_state=0))
    assert_same_posterior(model, model_of(first, last), regression)
    assert_holds(model.learn(bad, keep_outliers=True), [first, bad, last])


@KINDS
def test_a_merge_gives_the_posterior_of_learning_every_batch_in_turn(regression):
    first = widest(regression)
    batches = [
        customers(n, regression=regression, shops=s) for n, s in enumerate(["ad", "e", "de"], 1)
    ]
    if not regression:
        batches[0].loc[:9, "y"], batches[1].loc[:9, "y"] = "pause", "away"
    base = model_of(first)
    merged = vcl.Model.merge([deepcopy(base).learn(batch) for batch in batches], base=base)
    assert_same_posterior(merged, model_of(first, *batches), regression)
    assert merged.summary()["columns"][0]["categories"] == list("abcde")
    assert_holds(merged.unlearn(batches[1]), [first, batches[0], batches[2]])


def odd_batch(random, regression, number):
    frame = customers(
        random.integers(10**6),
        random.choice([3, 40]),
        regression,
        shift=random.choice([0, 0, 3, -5]) * random.random(),
    )
    frame["shop"] = random.choice([*"abcdefg", None], 3)[random.integers(3, size=len(frame))]
    if random.random() < 0.3:
        frame.loc[0, "z"] = np.nan
    if random.random() < 0.4:
        frame[f"late {number}"] = random.normal(size=len(frame))
    if not regression and random.random() < 0.4:
        frame.loc[0, "y"] = f"rare {random.integers(2)}"
    return frame


@settings(max_examples=8, suppress_health_check=["function_scoped_fixture"])
@given(st.integers(0, 10**6), st.booleans())
def test_however_copies_grow_the_sums_are_those_of_the_batches_left(seed, regression):
    random = np.random.default_rng(seed)
    frames = [
        customers(seed, 30, regression),
        *(odd_batch(random, regression, n) for n in range(4)),
    ]
    base = model_of(frames[0])
    copies = [deepcopy(base), deepcopy(base)]
    for number, frame in enumerate(frames[1:]):
        copies[number % 2].learn(frame, add_columns=True, allow_missing=True)
    model = vcl.Model.merge(copies, base=base)
    assert_holds(model, frames)
    for _ in range(2):
        assert_holds(model.unlearn(frames.pop(random.integers(len(frames)))), frames)
    predicted = deepcopy(model).predict(frames[0], allow_missing=True)
    assert np.isfinite(predicted.select_dtypes("number")).all(axis=None)


def test_a_long_batch_leaves_only_single_precisions_rounding(monkeypatch):
    monkeypatch.setattr(exact_head, "MAX_DOUBLE_ROWS", 200)
    first, long = customers(0), customers(1, 3000, shift=2, flipped=True)
    model = model_of(first, long).unlearn(long[::-1])
    assert_holds(model, [first], tolerance=1e-4)
    assert model.evaluate(customers(2))["nll"] < 1.1 * model_of(first).evaluate(customers(2))["nll"]


def test_a_batch_is_taken_back_as_it_was_learned():
    """With its weights, what forgetting has left of it, and without a column that was ignored."""
    frames = [
        customers(n).assign(w=np.arange(120) % 3 + 1.0, note=np.arange(120) % 5) for n in range(3)
    ]
    model = model_of(frames[0].drop(columns="note"), frames[1], weight="w", forget=0.5)
    model.learn(frames[2], add_columns=True)
    with pytest.raises(vcl.InputError, match="but other weights in 'w'"):
        model.unlearn(frames[1].assign(w=frames[1].w[::-1].to_numpy()))
    assert_holds(model.unlearn(frames[1]), [frames[0].drop(columns="note"), frames[2]], [0.25, 1])


def test_a_late_hashed_column_is_zero_in_earlier_rows(monkeypatch):
    monkeypatch.setattr("pyro_vcl.own_data.encoders.features.MAX_NAMED_CATEGORIES", 2)
    first, later = customers(0, shops="a"), customers(1, shops="a").assign(town=list("pqrs") * 30)
    assert_holds(model_of(first).learn(later, add_columns=True), [first, later])


@KINDS
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_model_that_forgets_by_itself_can_unlearn_any_batch(regression, place):
    frames = [customers(n, regression=regression, flipped=n == place) for n in range(3)]
    model = model_of(*frames, forget="auto").unlearn(frames[place])
    scores = model.learn(customers(8, regression=regression)).evaluate(
        customers(9, 300, regression)
    )
    assert scores["rmse"] < 0.3 if regression else scores["accuracy"] > 0.9


def test_a_class_or_a_task_goes_with_its_only_batch():
    typo, other = customers(1).replace({"stay": "stya"}), customers(2)
    model = model_of(customers(0), typo).learn(other, task="other")
    model.unlearn(other, task="other").unlearn(typo)
    assert list(model.summary()["tasks"]) == ["default"]
    assert model.summary()["tasks"]["default"]["classes"] == ["leave", "stay"]
    assert model.evaluate(customers(3))["nll"] < 0.25


def test_labels_in_the_wrong_unit_leave_honest_intervals_behind():
    def scores(seed):
        frames = [customers(seed + n, 200, True) for n in range(3)]
        frames[1]["y"] *= 1000
        model = model_of(frames[0]).learn(frames[1], keep_outliers=True).learn(frames[2])
        return model.unlearn(frames[1]).evaluate(customers(9, 1000, True))

    found = pd.DataFrame(map(scores, range(0, 50, 10)))  # one draw's coverage varies by 4 points
    assert found.rmse.max() < 0.24 and 0.85 < found.coverage.mean() < 0.96


@pytest.fixture
def sites():
    for number, name in enumerate(["first", "north", "south", "other"]):
        customers(number).to_csv(f"{name}.csv", index=False)
    base = vcl.Model().learn("first.csv")
    base.save("base")
    deepcopy(base).learn("north.csv").save("a")
    deepcopy(base).learn("south.csv").save("b")
    return base


def test_the_commands_say_what_they_did_and_can_be_undone(cli, sites):
    before = Path("a").read_bytes()
    assert "360 rows" in cli("merge a b --base base --out a").stdout
    merged = Path("a").read_bytes()
    assert Path("a.previous").read_bytes() == before
    said = cli("unlearn a north.csv").stdout
    assert all(words in said for words in ("update 2 (north.csv)", "--erase", "a.previous"))
    assert "(unlearned)" in cli("inspect a").stdout
    cli("unlearn a north.csv", fails="unlearned already")
    cli("restore a")
    assert Path("a").read_bytes() == merged
    assert len(json.loads(cli("inspect a --json").stdout)["updates"]) == 3


@pytest.mark.parametrize(
    ("before", "command", "message"),
    [
        ([], "unlearn a south.csv", "not a batch that the model has learned"),
        ([], "unlearn base first.csv", "only batch"),
        ([], "unlearn absent first.csv", "no model file"),
        (["learn n first.csv --epochs 1"], "unlearn n first.csv", "A network cannot"),
        (["learn n first.csv --epochs 1"], "merge n n --base n --out m", "A network cannot"),
        ([], "merge a --base base --out m", "at least two"),
        ([], "merge a a --base base --out m", "would count twice"),
        (["learn b north.csv"], "merge a b --base base --out m", "update 3 (north.csv) in b"),
        (["learn n first.csv"], "merge a n --base base --out m", "n does not descend"),
        ([], "merge a b --base a --out m", "b does not descend"),
        (["unlearn a first.csv"], "merge a b --base base --out m", "only one has unlearned"),
        (["learn b other.csv --forget .5"], "merge a b --base base --out m", "with --forget"),
        (
            [f"learn {m} other.csv --task t --force" for m in "ab"],
            "merge a b --base base --out m",
            "twice",
        ),
        (
            ["learn a other.csv --task t", "learn b first.csv --task t --force"],
            "merge a b --base base --out m",
            "each started",
        ),
        (["learn m other.csv"], "merge a b --base base --out m", "would be lost"),
        ([], "merge a b --base base --out other.csv", "not a model to replace"),
        (
            ["merge a b --base base --out m", "unlearn m north.csv"],
            "merge a b --base base --out m",
            "would bring back",
        ),
    ],
)
def test_what_cannot_be_exact_is_refused_and_changes_nothing(cli, sites, before, command, message):
    def contents():
        return {path: path.read_bytes() for path in Path().iterdir() if path.suffix != ".lock"}

    for step in before:
        cli(step)
    kept = contents()
    cli(command, fails=message)
    assert contents() == kept


def test_both_commands_wait_for_no_other_writer(cli, sites):
    with locked(Path("a")):
        cli("unlearn a north.csv", fails="Another process")
        cli("merge a b --base base --out a", fails="Another process")


def test_copies_that_scaled_a_new_column_apart_merge_only_approximately(sites):
    frames = [customers(n).assign(age=np.arange(120.0) + n) for n in (5, 6)]
    copies = [deepcopy(sites).learn(frame, add_columns=True) for frame in frames]
    with pytest.raises(vcl.InputError, match="scale or hash 'age' differently"):
        vcl.Model.merge(copies, base=sites)
    merged = vcl.Model.merge(copies, base=sites, approximate=True)
    assert merged.evaluate(customers(7, 1000).assign(age=50.0))["accuracy"] > 0.9
    with pytest.raises(vcl.InputError, match="an approximate merge"):
        merged.unlearn(frames[1])
    copies[1] = deepcopy(sites).learn(
        customers(6).assign(age=["old", "young"] * 60), add_columns=True
    )
    with pytest.raises(vcl.InputError, match="different kinds"):
        vcl.Model.merge(copies, base=sites, approximate=True)


def test_a_site_goes_on_from_its_own_copy_and_is_merged_again(sites):
    a, b = vcl.Model.load("a"), vcl.Model.load("b")
    merged = vcl.Model.merge([a, b], base=sites)
    again = vcl.Model.merge([merged, deepcopy(b).learn("other.csv")], base=b)
    assert_holds(again, [pd.read_csv(f"{n}.csv") for n in ("first", "north", "south", "other")])


@pytest.mark.parametrize("as_dates", [False, True])
def test_sites_that_go_beyond_the_bases_range_keep_their_detail(as_dates):
    def wave(seed, end):
        x, noise = (
            (random := np.random.default_rng(seed)).uniform(0, end, 200),
            random.normal(0, 0.1, 200),
        )
        days = pd.Timestamp("2020-01-01") + pd.to_timedelta((100 * x).round(), "D")
        return pd.DataFrame({"x": days if as_dates else x, "y": np.sin(x) + noise})

    base, batches, test = model_of(wave(0, 3)), [wave(1, 20), wave(2, 19)], wave(3, 19)
    merged = vcl.Model.merge([deepcopy(base).learn(batch) for batch in batches], base=base)
    in_turn = model_of(wave(0, 3), *batches)
    assert merged.evaluate(test)["rmse"] < 1.25 * in_turn.evaluate(test)["rmse"]
    assert_holds(merged, [wave(0, 3), *batches])


@KINDS
def test_unlearning_the_newest_batch_brings_back_what_was_forgotten_for_it(regression):
    frames = [customers(n, regression=regression) for n in range(3)]
    assert_holds(model_of(*frames, forget=0.1).unlearn(frames[2]), frames[:2], [0.1, 1])


def test_a_batch_that_has_drowned_the_others_is_refused():
    frames = [customers(n).assign(w=weight) for n, weight in enumerate([1.0, 1e9])]
    with pytest.raises(vcl.InputError, match="rounding has erased"):
        model_of(*frames, weight="w").unlearn(frames[1])
