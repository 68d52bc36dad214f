"""Files written by a release keep opening. Never regenerate a fixture: add the next format's."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import quick_learner, teach
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import pyro_vcl as vcl

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"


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
    assert "update 2" in cli("learn model.safetensors", data, "--force").stdout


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
        ({"format": 3}, "Upgrade pyro-vcl"),
        ({"format": "one"}, "no valid format version"),
        ({"posterior": {}}, "damaged"),
        ({"heads": [["0/1", 3]]}, "differs from the saved one"),
    ],
)
def test_a_newer_or_inconsistent_model_is_refused(saved, change, message):
    with safe_open(saved, "pt") as file:
        document = json.loads(file.metadata()["pyro_vcl"]) | change
    save_file(load_file(saved), "changed.safetensors", {"pyro_vcl": json.dumps(document)})
    with pytest.raises(vcl.InputError, match=message):
        vcl.VCL.load("changed.safetensors")
