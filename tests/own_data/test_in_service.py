"""A model from Python, its report, and the rows that it asks to have labelled."""

import io
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from tables import customers, model_of

import pyro_vcl as vcl
from pyro_vcl.own_data import suggestions

pytestmark = pytest.mark.usefixtures("few_units")
QUICK = {"epochs": 20, "width": 4, "draws": 10}
LEARNERS = pytest.mark.parametrize("config", [None, QUICK], ids=["exact head", "network"])


@LEARNERS
def test_python_the_command_and_a_pickle_predict_alike(cli, config):
    model, test = model_of(customers(0), config=config), customers(1).set_axis(range(500, 620))
    model.save("model")
    test.to_csv("test.csv", index=False)
    expected = model.predict(test)
    assert expected.index.equals(test.index) and bytes(model) in pickle.dumps(model)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).predict(test), expected)
    written = pd.read_csv(io.StringIO(cli("predict model test.csv --device cpu").stdout))
    for other in (written, model.predict(Path("test.csv"))):
        pd.testing.assert_frame_equal(
            other.set_axis(test.index), expected, check_dtype=False, rtol=1e-4
        )


def test_saving_keeps_the_version_that_it_replaces(cli):
    model = model_of(customers(0))
    model.save("model")
    model.learn(customers(1)).save("model")
    assert "at update 1" in cli("restore model").stdout


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        (np.eye(3), "DataFrame(data)"),
        (scipy.sparse.eye(3), "toarray()"),
        (pd.Series([1]), "to_frame()"),
    ],
)
def test_a_model_says_how_to_convert_what_it_cannot_take(data, remedy):
    with pytest.raises(vcl.InputError, match=re.escape(remedy)):
        vcl.Model().learn(data)


def test_a_learner_matches_columns_by_name_also_after_loading():
    frame = customers(0).assign(flag=True, z=lambda f: f.z.astype("Float64"))
    x, y = frame[["x", "z", "flag"]], frame.y == "stay"
    learner, twin = (vcl.VCL(vcl.mlp(3, 4), schedule=vcl.Schedule(epochs=3)) for _ in range(2))
    learner.observe(x, y).save("learner")
    learner = vcl.VCL.load("learner").observe(x[["z", "flag", "x"]], y)
    twin.observe(x.to_numpy(float), y).observe(x.to_numpy(float), y)
    expected = twin.predict(x, seed=0).probs
    assert learner.predict(frame.iloc[:, ::-1], seed=0).probs.equal(expected)
    with pytest.warns(UserWarning, match="taken by place"):
        assert learner.predict(x.rename(columns={"z": "zed"}), seed=0).probs.equal(expected)
    with pytest.raises(vcl.InputError, match="lacks the columns 'z'"):
        learner.predict(frame[["shop", "x", "flag"]])


@pytest.mark.parametrize(
    ("x", "remedy"),
    [
        (scipy.sparse.eye(3).tocsr(), "x.toarray()"),
        (torch.eye(3).to_sparse(), "x.to_dense()"),
        (customers(0, 3).iloc[:, :3], "pyro_vcl.Model"),
        (pd.DataFrame(np.eye(3)).astype("Float64").replace(0, pd.NA), "not finite"),
    ],
)
def test_a_learner_says_how_to_convert_what_it_cannot_take(x, remedy):
    with pytest.raises(vcl.InputError, match=re.escape(remedy)):
        vcl.VCL(vcl.mlp(3, 4)).observe(x, [0, 1, 0])


@pytest.mark.filterwarnings("ignore:This batch surprises", "ignore:That was the model")
@pytest.mark.parametrize("regression", [False, True])
def test_the_report_tells_a_models_life_and_keeps_text_as_text(cli, regression):
    frames = [customers(n, regression=regression, flipped=n == 2) for n in range(4)]
    frames[3]["<b>$x^$"] = np.arange(120) % 4
    model = model_of(*frames[:2]).learn(frames[2], keep_outliers=True)
    model.learn(frames[3], add_columns=True).unlearn(frames[0])
    model.save("model.safetensors")
    cli("report model.safetensors")
    page = Path("model.html").read_text(encoding="utf-8")
    rows = re.findall(r"<tr>.*", page)[:0:-1]
    assert "Far worse than expected" in rows[2] and "Far worse" not in rows[1]
    assert "Unlearned on" in rows[0]
    assert "New columns: &#x27;&lt;b&gt;$x^$" in rows[3] and "<b>" not in page
    scores = model.summary()["updates"][1]["score_before"]
    assert (f"{scores['rmse']:.4g}" if regression else f"{scores['accuracy']:.1%}") in rows[1]
    assert page.count("data:image/png") == 2
    cli("report model.safetensors --out model.safetensors", fails="ending in .html")


def test_a_released_model_has_a_report(cli):
    cli(
        "report",
        Path(__file__).parents[1] / "fixtures/format-1/trees.safetensors",
        "--out old.html",
    )
    assert "It is a Bayesian network" in Path("old.html").read_text(encoding="utf-8")


def test_the_greedy_choice_is_that_of_a_plain_loop():
    doubt, places, chosen = torch.rand(40).double(), torch.randn(40, 3).double(), []

    def gain(row):
        a, others = places[row], places[chosen]
        gaps = (a - others).square().sum(1) / (a @ a + others.square().sum(1))
        return float(doubt[row] * min([1, *gaps]))

    for _ in range(10):
        chosen.append(max(range(40), key=gain))
    assert suggestions.greedy_choice(doubt, places, 10)[0].tolist() == chosen


@LEARNERS
def test_suggestions_are_doubtful_unlabelled_and_no_twins(cli, config, monkeypatch):
    monkeypatch.setattr(suggestions, "POOL_ROWS", 64)
    model, pool = model_of(customers(0), config=config), customers(1, 150)
    pool["y"] = pool.y.where(pool.index < 50)
    pool = pd.concat([pool, pool.assign(x=pool.x + 1e-3)], ignore_index=True).add_prefix(
        "=", axis=0
    )
    chosen = model.suggest(pool, 10)
    assert chosen.index.equals(pool.index[chosen.row]) and chosen.gain.is_monotonic_decreasing
    assert (chosen.row % 150).is_unique and (chosen.row % 150 >= 50).all()
    entropy = model.predict(pool).entropy
    assert entropy[chosen.index].mean() > entropy.quantile(0.7)

    model.save("model")
    pool.to_csv("pool.csv", index_label="id")
    listed = pd.read_csv(
        io.StringIO(cli("suggest model pool.csv --count 10 --id id --device cpu").stdout)
    )
    assert listed.row.tolist() == (chosen.row + 2).tolist()
    assert listed.id.tolist() == [f"'{name}" for name in chosen.index]


def test_a_regression_asks_about_what_it_has_not_seen():
    pool = pd.concat([customers(1, 100, True), customers(2, 5, True, shift=3)], ignore_index=True)
    assert model_of(customers(0, 200, True)).suggest(pool.drop(columns="y"), 1).row.item() >= 100


def test_too_few_rows_to_suggest_are_reported():
    model, pool = model_of(customers(0)), customers(1, 3)
    with pytest.warns(UserWarning, match="Only 3 unlabelled rows differ"):
        assert len(model.suggest(pd.concat([pool] * 4).drop(columns="y"), 10)) == 3
    for count, message in [(5, "has a label"), (0, "--count"), (10**6, "at most 5,000")]:
        with pytest.raises(vcl.InputError, match=message):
            model.suggest(pool, count)


def test_saving_does_not_lose_another_writers_batch():
    model_of(customers(0)).save("model")
    first, second = (vcl.Model.load("model").learn(customers(n)) for n in (1, 2))
    first.save("model")
    first.learn(customers(3)).save("model")
    with pytest.raises(vcl.InputError, match="has changed since"):
        second.save("model")
    assert len(vcl.Model.load("model").summary()["updates"]) == 3


def test_a_network_is_as_it_was_after_a_dry_run_or_an_interrupted_refinement():
    def interrupt(phase, *_):
        if phase == "refine":
            raise KeyboardInterrupt

    coreset = {"size": 5, "coreset_use": "refine", "refine_epochs": 2}
    model_of(customers(0), config=QUICK | coreset).save("model")
    model = vcl.Model.load("model", progress=interrupt, config={"lr": 0.5})
    before = bytes(model)
    with pytest.raises(KeyboardInterrupt):
        model.learn(customers(1), dry_run=True).learn(customers(1))
    assert bytes(model) == before


@pytest.mark.parametrize("rows", [1, 40])
def test_a_network_learns_a_first_batch_that_its_coreset_holds_whole(rows):
    model = model_of(customers(0, rows, regression=True), config=QUICK | {"size": 40})
    assert model.summary()["stored_rows"] == rows
    model.save("model")
    model = vcl.Model.load("model").learn(customers(1, regression=True))
    assert model.summary()["stored_rows"] == rows + 40
    assert model._model.learner.vcl.coreset.use is None
    test = customers(2, regression=True)
    pd.testing.assert_frame_equal(model.predict(test), model.predict(test), check_exact=True)


def test_a_duration_is_a_number_of_seconds():
    frame = pd.DataFrame({"wait": pd.to_timedelta([1, 3, None], "min"), "y": list("aba")})
    assert model_of(frame).summary()["columns"][0]["offset"] == 120
