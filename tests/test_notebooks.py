"""Each notebook runs with shorter fits, and what its text claims must still hold."""

import json
import os
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pytest
import torch

import pyro_vcl as vcl

FOLDER = Path(__file__).parents[1] / "notebooks"


def run(name, smaller):
    """The notebook's variables after its cells have run, with each text in `smaller` replaced."""
    cells = json.loads((FOLDER / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    source = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    for large, small in smaller.items():
        assert large in source
        source = source.replace(large, small)
    names = {"__name__": "notebook"}
    with plt.rc_context({"backend": "agg"}), pyro.get_param_store().scope():
        exec(compile(source, name, "exec"), names)
        for number in plt.get_fignums():
            plt.figure(number).canvas.draw()
        plt.close("all")
    return names


def test_each_notebook_has_a_test():
    assert len(list(FOLDER.glob("*.ipynb"))) == sum(
        n.startswith("test_notebook") for n in globals()
    )


def test_notebook_1_keeps_the_first_task_and_a_coreset_saves_one_head(monkeypatch):
    monkeypatch.setitem(vcl.core.schedule.AUTOMATIC_STEPS, "natural", 200)
    names = run("1-vcl-in-ten-lines", {})
    assert (names["prediction"].labels == names["y"]).float().mean() > 0.9
    without, with_rows = (each["average_accuracy"] for each in names["results"].values())
    assert without < 0.5 < with_rows


def test_notebook_2_follows_the_true_posterior_with_the_eigenbasis_guide():
    smaller = {"epochs=400": "epochs=30", "epochs=1500": "epochs=400", ',2/7,5/9"': '"'}
    names = run("2-swapping-guides-and-priors", smaller)
    truth, found = names["exact"] @ names["shift"], names["posterior"].mean(names["site"])[:, 0]
    torch.testing.assert_close(found, truth, atol=0.1, rtol=0)
    assert min(each["average_accuracy"] for each in names["guides"].values()) > 0.7
    assert (names["correlations"] - torch.eye(16)).abs().max() > 0.05


def test_notebook_3_is_unsure_of_unseen_digits_and_fits_the_curve(monkeypatch):
    monkeypatch.setitem(vcl.core.schedule.AUTOMATIC_STEPS, "natural", 300)
    names = run("3-inside-the-posterior", {"epochs=1000": "epochs=300"})
    assert min(names["aurocs"]) > 0.6
    truth = torch.sin(2 * names["grid"])
    assert ((names["low"] < truth) & (truth < names["high"])).float().mean() > 0.85


def test_notebook_4_finds_the_slope_that_nuts_does():
    smaller = {"num_samples=600, warmup_steps=200": "num_samples=60, warmup_steps=60", "600": "60"}
    names = run("4-any-pyro-model", smaller | {"jit_compile=True": "jit_compile=False"})
    ours = names["results"]["full covariance"][-1]["slope"]
    assert abs(ours.mean() - names["nuts"]["slope"].mean()) < 0.15


def test_notebook_5_tells_the_intents_apart(real_data, monkeypatch):
    if not os.environ.get("PYRO_VCL_TEST_ENCODERS"):
        pytest.skip("set PYRO_VCL_TEST_ENCODERS to download real encoders")
    monkeypatch.setenv("PYRO_VCL_DATA", str(real_data))
    smaller = {"epochs=15": "epochs=4", "intents, 16)": "intents, 4)", "draws=30": "draws=2"}
    names = run("5-a-pretrained-transformer", smaller | {"intents, 20)": "intents, 5)"})
    assert names["results"]["average_accuracy"] > 0.6  # a guess gets a quarter


def test_notebook_7_follows_the_drift_and_explores_less_as_it_learns():
    names = run("7-a-stream", {"500, 3": "150, 3"})
    after_the_change = slice(100, 130)
    kept, forgotten = (sum(errors[after_the_change]) for errors in names["errors"].values())
    assert forgotten < 0.85 * kept
    regret = names["totals"]["Thompson sampling"]
    assert regret[-1] - regret[-51] < regret[49] / 2


def test_notebook_6_forgets_less_than_fine_tuning(real_data, monkeypatch):
    monkeypatch.setenv("PYRO_VCL_DATA", str(real_data))
    smaller = {"10, 8, 128, 500": "2, 8, 128, 150", "draws=30": "draws=2"}
    scores = run("6-a-vae-one-digit-at-a-time", smaller)["scores"]
    lost = {name: matrix[0, 0] - matrix[1, 0] for name, matrix in scores.items()}
    assert lost["VCL"] < lost["fine-tuning"] / 2
