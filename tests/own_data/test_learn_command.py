"""The options, warnings and files of `learn` and `evaluate`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score, confusion_matrix, roc_auc_score
from streams import noisy_classes, parts, taught

import pyro_vcl as vcl


@pytest.mark.parametrize("config", [None, {"epochs": 30, "width": 8, "lr": 0.05}])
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
    Path("a.csv").write_text("x,y\n1,a\n2,\n3,b\n4,NaN\n")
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
    assert list(scores["precision"].values()) == pytest.approx(
        confusions.diagonal() / confusions.sum(0)
    )
    assert scores["average_precision"] == pytest.approx(average_precision_score(test.y, probs))
    expected = {"accuracy": shares.max(), "nll": -(shares * np.log(shares)).sum()}
    assert scores["baseline"] == pytest.approx(expected)
    for command in ("evaluate", "learn"):
        assert f"majority class: accuracy {shares.max():.1%}" in cli(command, "m b.csv").stdout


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
@pytest.mark.usefixtures("few_units")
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
    lead, rest = cli("learn --help").stdout.split("Options:")[1].split("Columns of your data:")
    flags = [word for word in lead.split() if word.startswith("--")]
    assert flags[:3] == ["--label", "--regression", "--ignore"] and len(flags) < 10
    assert rest.index("--add-columns") < rest.index("Network") < rest.index("--epochs")


@pytest.mark.filterwarnings("ignore:New classes arrive")
def test_a_network_with_a_coreset_keeps_digits_that_arrive_two_at_a_time():
    accuracies = []
    for split in (3, 4, 5):  # accuracy varies by two points with the 200 rows that are kept
        digits = load_digits(as_frame=True).frame.sample(frac=1, random_state=split)
        test, train = digits[:450], digits[450:]
        model = vcl.Model("target", config={"size": 40})
        for _, batch in train.groupby(train.target // 2):
            model.learn(batch)
        accuracies.append(model.evaluate(test)["accuracy"])
    assert sum(accuracies) / len(accuracies) > 0.9 and min(accuracies) > 0.87
