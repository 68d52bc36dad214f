"""Forgetting on purpose, and noticing a batch that does not fit."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tables import customers, model_of

import pyro_vcl as vcl
from pyro_vcl.core.tempering import tempered
from pyro_vcl.exact.evidence import DESCENT_STEP, Prior
from pyro_vcl.exact.sums import Sums

pytestmark = pytest.mark.usefixtures("few_units")
NETWORK = {"epochs": 20, "width": 8, "lr": 0.1, "draws": 20}
quiet = pytest.mark.filterwarnings("ignore:This batch surprises")


def covariance_of(factor):
    if isinstance(factor, vcl.Diagonal):
        return factor.scale.square().diag()
    return factor.distribution().covariance_matrix


@pytest.mark.parametrize("kind", ["diagonal", "low rank", "full"])
def test_tempering_mixes_the_natural_parameters(doubles, kind):
    loc, scale, root = torch.randn(5), torch.rand(5) + 0.1, torch.randn(5, 5)
    factor = {
        "diagonal": vcl.Diagonal("w", loc, scale),
        "low rank": vcl.Joint({"w": (5,)}, loc, root[:, :2], scale),
        "full": vcl.Joint({"w": (5,)}, loc, root.tril(-1) + scale.diag()),
    }[kind]
    other, mean, variance = vcl.Diagonal("other", loc, scale), torch.randn(5), torch.rand(5) + 1
    after = tempered(vcl.Posterior([factor, other]), {"w": (mean, variance)}, 0.3)
    old = covariance_of(factor).inverse()
    covariance = (0.3 * old + 0.7 * (1 / variance).diag()).inverse()
    torch.testing.assert_close(covariance_of(after["w"]), covariance)
    torch.testing.assert_close(
        after.mean("w"), covariance @ (0.3 * old @ loc + 0.7 * mean / variance)
    )
    assert after["other"] is other


def test_a_rate_raises_old_likelihoods_to_its_power_and_is_remembered():
    frames = [customers(n, regression=True) for n in range(3)]
    model_of(*frames[:2], forget=0.5).save("model")
    sums = vcl.Model.load("model").learn(frames[2])._model.learner.heads["default"].sums
    shares = np.repeat([0.25, 0.5, 1], 120)
    assert sums.centred(slice(1, None), slice(1)).rows == pytest.approx(shares.sum())
    y = pd.concat(frames).y - frames[0].y.sort_values().iloc[59]
    assert [sums.cross[0, 0], sums.squares[0]] == pytest.approx([shares @ y, shares @ y**2])


def test_a_step_on_the_prior_goes_down_the_next_batchs_error(doubles):
    phi, y = torch.randn(60, 6), torch.randn(60, 1)
    chunk = torch.cat([torch.ones(30, 1), phi[:30]], 1), y[:30], torch.ones(30)
    data = Sums.empty().padded(7, 1).plus_rows([chunk]).centred(slice(1, None), slice(None))
    prior = Prior([["all", f"any:{n // 2}"] for n in range(6)], torch.full((6,), 0.1))

    def errors(scales):
        return y[30:] - prior.solve(data, scales).mean(phi[30:])

    pull = (phi[30:] - data.feature_mean).T @ errors({})
    scales, sizes = prior.descend(prior.solve(data, {}), {}, {}, pull, slice(None))
    for name, step in scales.items():
        rise = (errors({name: 1e-6}).square().sum() - errors({}).square().sum()).item() / 2e-6
        assert sizes[name] == pytest.approx(rise**2, rel=1e-3)
        assert step == pytest.approx(-DESCENT_STEP * np.sign(rise))


@quiet
@pytest.mark.parametrize("config", [None, NETWORK], ids=["exact head", "network"])
@pytest.mark.parametrize("regression", [False, True])
def test_forgetting_follows_a_change_and_the_default_does_not(config, regression):
    frames = [customers(n, 200, regression, flipped=n > 2) for n in range(5)]

    def loss(forget):
        model = model_of(*frames[:3], forget=forget, config=config)
        for frame in frames[3:]:
            model.learn(frame, keep_outliers=not forget)
        scores = model.evaluate(customers(9, 300, regression, flipped=True))
        return scores["rmse" if regression else "nll"]

    assert max(loss("auto"), loss(0.1)) < 0.75 * loss(None)


@pytest.mark.parametrize("regression", [False, True])
def test_a_steady_stream_raises_no_alarm_and_auto_keeps_its_evidence(regression):
    frames, test = [customers(n, 80, regression) for n in range(6)], customers(9, 2000, regression)
    with warnings.catch_warnings(action="error"):
        plain, auto = (model_of(*frames, forget=rate).evaluate(test) for rate in (1, "auto"))
    key = "rmse" if regression else "nll"
    assert auto[key] < 1.05 * plain[key]


@quiet
def test_a_blend_survives_its_file_and_a_change_of_rate():
    model = model_of(*(customers(n, flipped=n > 1) for n in range(4)), forget="auto")
    model.save("model")
    test = customers(9, flipped=True)
    pd.testing.assert_frame_equal(vcl.Model.load("model").predict(test), model.predict(test))
    sums = vcl.Model.load("model", forget=1).learn(test)._model.learner.heads["default"].sums
    assert sums.gram[0, 0] == pytest.approx(600)  # nothing was lost for good


def test_a_mixture_counts_its_heads_disagreement_as_uncertainty():
    models, test = [model_of(customers(0, flipped=f))._model for f in (False, True)], customers(1)
    blend = replace(models[0].learner.blends["default"], regrets=[1.0, 2.0])
    blend = replace(blend, heads=[model.learner.heads["default"] for model in models])
    mixed = vcl.Model()
    mixed._model = replace(models[0], learner=replace(models[0].learner, blends={"default": blend}))
    parts = [model_of(customers(0, flipped=f)).predict(test).iloc[:, 1:] for f in (False, True)]
    mean, ours = 0.8 * parts[0] + 0.2 * parts[1], mixed.predict(test)
    np.testing.assert_allclose(ours.probability_stay, mean.probability_stay)
    np.testing.assert_allclose(
        ours.mutual_information, ours.entropy - mean.entropy + mean.mutual_information
    )


@pytest.mark.parametrize("regression", [False, True])
def test_a_flipped_batch_is_refused_or_else_warned_of(cli, regression):
    model_of(customers(0, 200, regression)).save("model")
    customers(1, 200, regression, flipped=True).to_csv("bad.csv", index=False)
    customers(2, 200, regression).to_csv("good.csv", index=False)
    before = Path("model").read_bytes()
    assert "Before learning" in cli("learn model bad.csv", fails="would wreck the model").stdout
    result = cli("learn model bad.csv --dry-run --json --keep-outliers")
    assert "surprises the model" in result.stderr and "--forget auto" in result.stderr
    assert json.loads(result.stdout)["score_before"]["rows"] == 200
    cli("learn model bad.csv --min-score 0.7", fails="below --min-score 0.7")
    assert Path("model").read_bytes() == before and not Path("model.previous").exists()
    result = cli("learn model good.csv --min-score 0.7 --forget auto")
    assert "surprises" not in result.stderr and "as recent scores chose" in result.stdout
    cli("learn new good.csv --dry-run", *["--regression"] * regression)
    assert not [path for path in Path().iterdir() if "new" in path.name]


def test_labels_that_are_spelled_anew_get_a_warning():
    with pytest.warns(UserWarning, match="No row of this batch has a class"):
        model_of(customers(0), customers(1), customers(2).replace({"stay": "1", "leave": "0"}))


def test_new_classes_and_a_few_unlucky_rows_are_no_surprise():
    model = model_of(customers(0, 300))
    with warnings.catch_warnings(action="error"):
        model.learn(customers(2).assign(y="pause")).learn(customers(1, 3, flipped=True))
    assert len(model.summary()["updates"]) == 3


@pytest.mark.parametrize(
    "flags",
    [
        "--forget 0",
        "--forget 80",
        "--forget nan",
        "--forget some",
        "--min-score 80",
        "--min-score nan",
    ],
)
def test_an_impossible_rate_or_score_is_refused(cli, flags):
    customers(0).to_csv("data.csv", index=False)
    cli("learn model data.csv", flags, fails=flags.split()[0])
    assert not Path("model").exists()
