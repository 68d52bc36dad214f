"""Each kind of model that a release wrote, against what that release computed from it."""

import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pyro_vcl as vcl

MODELS = Path(__file__).parents[1] / "fixtures" / "format-1" / "models"
KINDS = ["kronecker", "exact", "full", "low-rank", "coreset", "regression", "own-network"]


def load(path):
    if path.stem != "own-network":
        return vcl.VCL.load(path)
    trunk = nn.Sequential(
        *(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 2), nn.BatchNorm1d(2), nn.Conv1d(2, 2, 2)),
        *(nn.Flatten(), nn.Linear(4, 3, bias=False), nn.Tanh()),
    )
    return vcl.VCL.load(path, network=vcl.Network(trunk, frozen=["1", "2"], head=[3]))


def computed(learner, x):
    values = {"x": x}
    posteriors = {"posterior": learner.posterior} | {h: learner.refine(h) for h in "ab"}
    if learner.guide == "exact":
        branch = load(MODELS / "exact.safetensors")
        posteriors["next"] = branch.observe(-x, torch.arange(6) % 3, "a").posterior
    for label, q in posteriors.items():
        for site in q:
            values[f"{label}/mean/{site}"] = q.mean(site)
            values[f"{label}/stddev/{site}"] = q.stddev(site)
    for head in "ab":
        for draws in (0, 20):
            for key, value in vars(
                learner.predict(x, head, draws=draws, seed=learner.seed)
            ).items():
                values[f"{head}/{draws}/{key}"] = value
    return values


@pytest.mark.parametrize("kind", KINDS)
def test_a_released_model_has_its_means_deviations_and_predictions(kind):
    expected = load_file(MODELS / f"{kind}.expected.safetensors")
    learner, again = load(MODELS / f"{kind}.safetensors"), Path(f"{kind}.safetensors")
    learner.save(again)
    for model in (learner, load(again)):
        torch.testing.assert_close(computed(model, expected["x"]), expected, atol=1e-4, rtol=1e-3)
    before = learner.posterior.mean("heads.0.0.weight")
    learner.observe(expected["x"], torch.ones(6, 2) if kind == "regression" else [1] * 6, "a")
    assert not torch.equal(learner.posterior.mean("heads.0.0.weight"), before)


def assert_predicts(cli, data, expected):
    actual = pd.read_csv(io.StringIO(cli("predict model.safetensors", data).stdout))
    pd.testing.assert_frame_equal(actual, pd.read_csv(MODELS / expected), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["images", "prices", "new-classes", "best"])
def test_a_released_model_of_own_data_predicts_as_it_did_and_learns_on(cli, kind):
    shutil.copy(MODELS / f"{kind}.safetensors", "model.safetensors")
    data = MODELS / ("photos" if kind == "images" else "table.csv")
    assert_predicts(cli, data, f"{kind}.expected.csv")
    assert "update 2" in cli("learn model.safetensors", data, "--force").stdout
    if kind == "new-classes":
        assert_predicts(cli, data, "new-classes.next.csv")


@pytest.mark.parametrize("run", ["replay-run", "exact-run"])
def test_a_released_run_scores_and_repeats_as_it_did(cli, run):
    shutil.copytree(MODELS / run, "run")
    stored = json.loads(cli("train --resume --out run --json").stdout)
    for command in ("evaluate run", "train --config run/config.toml"):
        results = json.loads(cli(command, "--json --device cpu").stdout)
        assert results["nll"] == pytest.approx(stored["nll"], rel=0.02)
