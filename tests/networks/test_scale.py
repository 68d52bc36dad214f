"""Data on an unusual scale gives the right answer, or a message with the remedy."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, quick_learner
from torch import nn

import pyro_vcl as vcl

Y = torch.arange(40) % 2
PIXELS = torch.arange(40 * 4).view(40, 4) % 100 + 120 * Y[:, None]
X = torch.linspace(0, 50, 80).sin().view(40, 2)


def test_integers_are_what_the_first_tasks_were_whatever_their_type():
    quick_learner(vcl.mlp(4, 3)).observe(PIXELS.byte(), Y).save("model")
    pixels = vcl.VCL.load("model")
    for same in (PIXELS, PIXELS.short().numpy(), PIXELS / 255):
        assert_same(pixels.predict(same, seed=0).probs, pixels.predict(PIXELS.byte(), seed=0).probs)
    for wrong in (PIXELS.float(), PIXELS + 100, -PIXELS):
        with pytest.raises(vcl.InputError, match="taught uint8 pixels"):
            pixels.predict(wrong, seed=0)
    counts = quick_learner(vcl.mlp(4, 3)).observe(PIXELS % 5, Y)
    assert_same(
        counts.predict(PIXELS.byte() % 5, seed=0).probs, counts.predict(PIXELS % 5.0, seed=0).probs
    )


@pytest.mark.parametrize("network", [vcl.mlp(2, 3), nn.Sequential(nn.Linear(2, 3), nn.Tanh())])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X + torch.tensor([0, 1500]), X[:, 0], "x has values around 1,50"),
        (X / 1000, X[:, 0], "x varies by only 0.001"),
        (X, X[:, 0] + 3e5, "y has values around 300,00"),
        (X, X[:, 0] / 1000, "y varies by only 0.0007"),
    ],
)
def test_natural_units_are_refused_with_the_remedy(network, x, y, message):
    learner = quick_learner(network, likelihood=vcl.Gaussian())
    with pytest.raises(vcl.InputError, match=f"{message}.* Standardise it"):
        learner.observe(x, y)
    assert not learner.heads


def test_pixels_that_are_not_bytes_are_refused_with_the_remedy():
    with pytest.raises(vcl.InputError, match="Pixels may come as uint8"):
        quick_learner(vcl.mlp(4, 3)).observe(PIXELS, Y)


def test_a_scale_that_something_sees_to_is_taken():
    class Scaled(nn.Module):
        def forward(self, x):
            return x / 255

    outlier = X.index_fill(0, torch.tensor([3]), 200)
    normed = vcl.Network(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)), task_norms=True)
    for learner, x in [
        (quick_learner(nn.Sequential(Scaled(), nn.Linear(4, 3)), 30), PIXELS),
        (quick_learner(normed, 30), PIXELS),
        (vcl.VCL(vcl.random_features(4, 20), guide="exact"), PIXELS),
    ]:
        assert learner.observe(x, Y).predict(x).score(Y)["accuracy"] > 0.8
    assert quick_learner(vcl.mlp(2, 3)).observe(outlier, Y).heads


def test_a_prior_in_the_targets_units_gives_the_closed_form():
    y, likelihood = 3e5 + 1e4 * X[:, 0], vcl.Gaussian(1e3)
    with pytest.raises(vcl.InputError, match="Or pass a prior"):
        vcl.VCL(vcl.mlp(2), guide="exact", likelihood=likelihood).observe(X, y)
    learner = vcl.VCL(vcl.mlp(2), guide="exact", likelihood=likelihood, prior=dist.Normal(0, 1e6))
    found = learner.observe(X, y).predict(X, draws=0).mean[:, 0]
    torch.testing.assert_close(found, y, rtol=1e-3, atol=0)


def test_a_table_model_is_never_refused_for_the_scale_that_it_chose():
    pandas = pytest.importorskip("pandas")
    # Dates are scaled by a day at least, so these hardly vary.
    times = pandas.date_range("2024-01-01", periods=40, freq="s")
    table = pandas.DataFrame({"time": times, "price": 3e5 + 1e4 * np.arange(40.0)})
    model = vcl.Model("price", regression=True, config={"width": 4, "epochs": 2}).learn(table)
    assert len(model.predict(table)) == 40


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker"])
def test_a_huge_width_is_named(guide):
    with pytest.raises(vcl.InputError, match="width of 500,000"):
        vcl.VCL(vcl.mlp(2, 500_000, 500_000), guide=guide)
    with pytest.raises(vcl.InputError, match="width of 500,000"):
        network = vcl.random_features(2, 500_000) if guide == "normal" else vcl.mlp(2, 500_000)
        vcl.VCL(network, guide=guide.replace("normal", "exact")).observe(X[:2], Y[:2])


def test_a_huge_label_and_huge_draws_are_named():
    learner = quick_learner(vcl.mlp(2, 3))
    with pytest.raises(vcl.InputError, match="class label 20240131"):
        learner.observe(X, Y * 20240131)
    with pytest.raises(vcl.InputError, match="1,000,000,000 times"):
        learner.observe(X, Y).predict(X, draws=10**9)
