"""Files written by a release keep opening. Never regenerate a fixture: add the next format's."""

import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import quick_learner, snapshot, teach
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.config import documents, recipes
from pyro_vcl.config.run import RunConfig

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_a_format_1_sweep_reports_and_its_run_evaluates_resumes_and_repeats(cli):
    shutil.copytree(FIXTURES / "sweep", "sweep")
    [run] = Path("sweep/runs").iterdir()
    stored = json.loads((run / "results.json").read_text())
    for command in (
        ["evaluate", run],
        ["train --resume --out", run],
        ["train --config", run / "config.toml"],
    ):
        results = json.loads(cli(*command, "--json --device cpu").stdout)
        assert results["config"].items() >= stored["config"].items()
        assert results["nll"] == pytest.approx(stored["nll"], rel=0.05)
    assert "not checked for convergence" in cli("evaluate", run).stdout
    assert (
        "1 runs, of which 1 have finished"
        in cli("sweep", FIXTURES / "study.toml", "--out sweep").stderr
    )


def test_a_format_1_model_of_own_data_predicts_and_learns(cli):
    shutil.copy(FIXTURES / "trees.safetensors", "model.safetensors")
    data = FIXTURES / "trees.csv"
    rows = cli("predict model.safetensors", data).stdout.splitlines()[1:]
    assert [row.split(",")[0] for row in rows] == ["ash", "elm"] * 3
    cli("learn model.safetensors", data, fails="same rows as update 1")
    assert "update 2" in cli("learn model.safetensors", data, "--force --epochs 2").stdout


def test_format_2_opens(cli):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 1.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    folder = FIXTURES.with_name("format-2")
    learner = vcl.Continual.load(folder / "continual.safetensors", model)
    moments = [value.item() for pair in snapshot(learner.posterior).values() for value in pair]
    assert moments == pytest.approx([1.9729, 0.2281, -0.3035, 0.2506], abs=1e-4)
    with pyro.get_param_store().scope():
        learner.as_pyro()[0](torch.ones(1))
        assert pyro.param("centre").item() == pytest.approx(1.9716, abs=1e-4)
    assert learner.observe(torch.full((9,), 2.0)).posterior.stddev("mean") < 0.2

    output = cli("predict", folder / "counts.safetensors", folder / "counts.csv").stdout
    expected = pd.read_csv(folder / "counts.expected.csv")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(output)), expected, rtol=1e-3)
    results = json.loads(cli("train --json --config", folder / "config.toml").stdout)
    assert "KL weight 0.5" in results["departures"]


def test_format_3_opens(cli):
    folder = FIXTURES.with_name("format-3")
    shutil.copytree(folder / "run", "run")
    stored = json.loads(Path("run/results.json").read_text())
    for command in ("evaluate run", "train --config run/config.toml"):
        results = json.loads(cli(command, "--json --device cpu").stdout)
        assert results["config"].items() >= stored["config"].items()
        assert results["nll"] == pytest.approx(stored["nll"], rel=0.05)
        assert results["history"][1]["kl"] == pytest.approx(stored["history"][1]["kl"], rel=0.05)
        assert results["stopped_early"] == ["0/1"] and "forward_transfer" in results
    rows = cli("predict", folder / "trees.safetensors", FIXTURES / "trees.csv").stdout
    assert [row.split(",")[0] for row in rows.splitlines()[1:]] == ["ash", "elm"] * 3


@pytest.mark.filterwarnings("ignore:Your settings tune a network")
def test_hand_written_configs_of_formats_1_to_3_resolve_as_they_did():
    resolved = json.loads((FIXTURES.with_name("format-3") / "resolved.json").read_text())
    for text, expected in resolved.items():
        Path("mine.toml").write_text(text)
        config = recipes.explain([documents.read("mine.toml")], RunConfig).config
        newer = {"outputs_by_task": False, "precision": "auto", "coreset_use": "refine"}
        newer |= {"strength": 1.0}
        assert config.model_dump(exclude_none=True) == expected | newer, text


@pytest.mark.parametrize("kind", ["classes", "quantity"])
def test_a_format_4_exact_head_predicts_as_it_did_and_learns_on(kind):
    folder = FIXTURES.with_name("format-4")
    model, new = vcl.Model.load(folder / f"{kind}.safetensors"), pd.read_csv(folder / "new.csv")
    expected = pd.read_csv(folder / f"{kind}.expected.csv")
    pd.testing.assert_frame_equal(model.predict(new), expected, rtol=1e-4, check_dtype=False)
    after = model.learn(new.assign(y=expected.prediction)).predict(new)
    assert (after.iloc[:, -1] < expected.iloc[:, -1]).all()  # less uncertain
    assert (
        model.unlearn(new.assign(y=expected.prediction))
        .predict(new)
        .iloc[:, -1]
        .gt(after.iloc[:, -1])
        .all()
    )


@pytest.mark.parametrize("kind", ["classes", "quantity"])
def test_a_format_5_model_predicts_as_it_did_and_can_unlearn(kind):
    """One has text and forgets by itself. The other has weights, and a batch unlearned."""
    folder = FIXTURES.with_name("format-5")
    model, second = vcl.Model.load(folder / f"{kind}.safetensors"), folder / "second.csv"
    expected = pd.read_csv(folder / f"{kind}.expected.csv")
    pd.testing.assert_frame_equal(model.predict(second), expected, rtol=1e-4, check_dtype=False)
    with pytest.raises(vcl.InputError, match="same rows as update 2"):
        model.learn(second)
    assert "unlearned" in model.unlearn(second).summary()["updates"][1]


def test_a_format_5_learner_knows_its_columns():
    learner = vcl.VCL.load(FIXTURES.with_name("format-5") / "learner.safetensors")
    frame = pd.DataFrame({"b": [0.0], "a": [2.0]})
    assert learner.predict(frame, seed=0).probs.equal(learner.predict([[2.0, 0.0]], seed=0).probs)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("cnn", [0.9861525, 0.1334310, 0.9900940]), ("patches", [0.9998593, 1.661619e-05, 0.9999676])],
)
def test_a_format_5_learner_of_images_predicts_as_it_did_and_learns_on(kind, expected, digits):
    """One has task norms and augments. The other has flipped patches, and a fitted sharpness."""
    learner = vcl.VCL.load(FIXTURES.with_name("format-5") / f"{kind}.safetensors")
    found = learner.predict(digits[0].test[0][:3], "0/1", draws=0).probs[:, 0]
    assert found.tolist() == pytest.approx(expected, rel=1e-3)
    assert list(teach(learner, digits[2:3]).heads) == ["0/1", "2/3", "4/5"]


def test_a_format_6_run_with_a_format_4_config_evaluates_and_repeats(cli):
    """Its head has outputs for each task, a link and records."""
    shutil.copytree(FIXTURES.with_name("format-6") / "run", "run")
    stored = json.loads(Path("run/results.json").read_text())
    for command, tolerance in (("evaluate run", 1e-3), ("train --config run/config.toml", 0.05)):
        results = json.loads(cli(command, "--json --device cpu").stdout)
        assert results["config"].items() >= stored["config"].items()
        assert results["nll"] == pytest.approx(stored["nll"], rel=tolerance)


def test_a_format_6_model_keeps_letter_cases_apart_and_can_unlearn():
    folder = FIXTURES.with_name("format-6")
    model, second = vcl.Model.load(folder / "cases.safetensors"), folder / "second.csv"
    expected = pd.read_csv(folder / "cases.expected.csv")
    pd.testing.assert_frame_equal(model.predict(second), expected, rtol=1e-4, check_dtype=False)
    assert "unlearned" in model.unlearn(second).summary()["updates"][1]


def test_a_format_6_regression_has_its_histograms_misses_and_novelties():
    folder = FIXTURES.with_name("format-6")
    model, rows = vcl.Model.load(folder / "trend.safetensors"), pd.read_csv(folder / "trend.csv")
    with pytest.warns(UserWarning, match="far outside"):
        found = model.predict(rows, explain=2, reject_share=0.1)
    expected = pd.read_csv(folder / "trend.expected.csv")
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        ("format-1/models/prices", "format-1/models/table"),
        ("format-4/quantity", "format-4/new"),
        ("format-5/quantity", "format-5/second"),
    ],
)
def test_a_model_with_no_histograms_can_still_explain_itself(model, rows):
    model = vcl.Model.load(FIXTURES.parent / f"{model}.safetensors")
    found = model.predict(FIXTURES.parent / f"{rows}.csv", explain=99)
    [typical] = model.summary(importance=True)["typical_row"].values()
    expected = found.prediction - model.predict(typical).prediction[0]
    assert found.filter(like="effect").sum(axis=1).tolist() == pytest.approx(expected, abs=1e-3)
    model.report("report.html")
    assert "What moves the predictions" in Path("report.html").read_text(encoding="utf-8")


def test_a_format_5_schedule_of_one_term_says_that_adam_ran(digits):
    learner = quick_learner(schedule=vcl.Schedule(epochs=1, objective="likelihood"))
    teach(learner, digits[:1]).save("new")
    with safe_open("new", "pt") as file:
        document = json.loads(file.metadata()["pyro_vcl"]) | {"format": 5, "tasks": []}
    del document["sha256"]
    save_file(load_file("new"), "old", {"pyro_vcl": json.dumps(document)})
    assert [vcl.VCL.load(name).schedule.variances for name in ("old", "new")] == ["adam", "natural"]


def test_a_weight_in_a_hand_written_format_1_config_applies_to_the_exact_guide():
    Path("mine.toml").write_text('format = 1\nguide = "exact"\nkl_weight = 0.5')
    assert documents.read("mine.toml")["kl_weight"] == 0.5
    assert documents.read(FIXTURES / "models/exact-run/config.toml")["kl_weight"] == 1


@pytest.fixture
def saved(digits):
    teach(quick_learner(), digits[:1]).save("model.safetensors")
    return Path("model.safetensors")


@pytest.mark.parametrize("length", [0, 5, 200, -1])
def test_a_truncated_model_is_refused(saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    with pytest.raises(vcl.InputError, match="cut off"):
        vcl.VCL.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "Upgrade pyro-vcl"),
        ({"format": "one"}, "no valid format version"),
        ({"posterior": {}}, "damaged"),
        ({"heads": [["0/1", 3]]}, "differs from the saved one"),
    ],
)
def test_a_newer_or_inconsistent_model_is_refused(saved, change, message):
    with safe_open(saved, "pt") as file:
        document = json.loads(file.metadata()["pyro_vcl"]) | change
    del document["sha256"]
    save_file(load_file(saved), "changed.safetensors", {"pyro_vcl": json.dumps(document)})
    with pytest.raises(vcl.InputError, match=message):
        vcl.VCL.load("changed.safetensors")


def test_a_format_5_model_keeps_fixed_the_kinds_of_layer_that_its_release_did_not_learn():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.e, self.g = nn.Embedding(9, 4, padding_idx=0), nn.GRU(4, 4, batch_first=True)
            self.a, self.n = nn.MultiheadAttention(4, 2, batch_first=True), nn.LayerNorm(4)
            self.l, self.p = nn.Linear(4, 4), nn.Parameter(torch.randn(4))
            self.l.bias.requires_grad_(False)  # which that release learned all the same

        def forward(self, x):
            h = self.g(self.e(x))[0]
            return self.l(self.n(self.a(h, h, h)[0] + self.p)).mean(1)

    path, x = FIXTURES.with_name("format-5") / "own-network.safetensors", torch.arange(6).view(2, 3)
    learner = vcl.VCL.load(path, network=Reader())
    assert learner.sites() == ["trunk.l.weight"]
    released = torch.tensor([0.50658816, 0.48670429])
    torch.testing.assert_close(learner.predict(x, draws=0).probs[:, 0], released)
