"""The shipped likelihoods, and a user's own as a function or a class."""

import io
import json

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import pyro_vcl as vcl
from pyro_vcl.predictions import CountPrediction

SITE = "heads.0.0.weight"
SCHEDULE = vcl.Schedule(epochs=250, batch_size=None, lr=0.05)


def in_two_batches(likelihood, x, y, **arguments):
    learner = vcl.VCL(vcl.mlp(x.shape[1]), likelihood=likelihood, schedule=SCHEDULE, **arguments)
    return learner.observe(x[::2], y[::2]).observe(x[1::2], y[1::2])


@pytest.mark.parametrize("likelihood", [vcl.Poisson(), lambda out: dist.Poisson(out[:, 0].exp())])
def test_a_linear_poisson_head_is_poisson_regression(likelihood):
    x = torch.randn(1000, 2)
    y = torch.poisson((1 + x @ torch.tensor([0.5, -0.3])).exp())
    learner, peer = in_two_batches(likelihood, x, y), PoissonRegressor(alpha=0).fit(x, y)
    weights = learner.posterior.mean(SITE)[:, 0].tolist()
    assert weights == pytest.approx([*peer.coef_, peer.intercept_], abs=0.02)
    prediction = learner.predict(x[:20])
    np.testing.assert_allclose(prediction.mean[:, 0], peer.predict(x[:20]), rtol=0.05)
    torch.testing.assert_close(prediction.stddev**2, prediction.mean, rtol=0.02, atol=0)


def test_a_counts_interval_is_that_of_a_gamma_mixture_of_poissons():
    mean, spread = torch.tensor([[0.3], [40.0]]), torch.tensor([[0.0], [10.0]])
    low, high = CountPrediction(mean, (mean + spread**2).sqrt(), spread).interval(0.9)
    assert [low[0], high[0]] == list(stats.poisson.interval(0.9, 0.3))
    draws = torch.poisson(dist.Gamma(16.0, 0.4).sample((100_000,)))
    assert [low[1].item(), high[1].item()] == pytest.approx(np.quantile(draws, [0.05, 0.95]), abs=1)


@pytest.mark.parametrize("likelihood", [vcl.MultiLabel(), lambda out: dist.Bernoulli(logits=out)])
def test_each_label_is_a_logistic_regression(likelihood):
    x = torch.randn(1000, 2)
    y = torch.bernoulli((x @ torch.tensor([[1.0, 0, -1], [0, 1.0, 1]])).sigmoid())
    prediction = in_two_batches(likelihood, x, y).predict(x)
    for label in range(3):
        peer = LogisticRegression().fit(x, y[:, label]).predict_proba(x)[:, 1]
        np.testing.assert_allclose(prediction.probs[:, label], peer, atol=0.04)
    assert prediction.score(y)["accuracy"] == pytest.approx((prediction.labels == y).float().mean())
    torch.testing.assert_close(prediction.entropy, dist.Bernoulli(prediction.probs).entropy())


def own_noise(outputs):
    return dist.Normal(outputs[:, 0], torch.nn.functional.softplus(outputs[:, 1]))


@pytest.mark.parametrize("likelihood", [vcl.Heteroscedastic(), vcl.Likelihood.of(own_noise, 2)])
def test_noise_that_follows_the_input(likelihood):
    x = torch.rand(2000, 1) * 4 - 2
    noise = torch.nn.functional.softplus(x - 1)
    prediction = in_two_batches(likelihood, x, x + noise * torch.randn(2000, 1)).predict(x)
    torch.testing.assert_close(prediction.stddev, noise, rtol=0.12, atol=0)


def test_a_function_that_returns_a_categorical_gains_classes():
    x = 3 * torch.eye(3).repeat(10, 1)
    y, function = x.argmax(1), lambda outputs: dist.Categorical(logits=outputs)
    learner = vcl.VCL(vcl.mlp(3), likelihood=function, schedule=SCHEDULE)
    learner.observe(x[y < 2], y[y < 2]).observe(x, y).save("model.safetensors")
    with pytest.raises(vcl.InputError, match=r"likelihood=\.\.\."):
        vcl.VCL.load("model.safetensors")
    loaded = vcl.VCL.load("model.safetensors", likelihood=function)
    assert torch.equal(loaded.predict(x).labels, y)


@pytest.mark.parametrize(
    ("likelihood", "fisher"),
    [
        (vcl.Poisson(), lambda out: out.exp()),
        (vcl.MultiLabel(), lambda out: out.sigmoid() * (-out).sigmoid()),
        (vcl.Likelihood.of(lambda out: dist.Normal(out, 0.5)), lambda out: 4 + 0 * out),
    ],
)
def test_fisher_roots_have_the_fisher_information(likelihood, fisher):
    outputs = torch.tensor([1.0, -0.5])
    roots = likelihood.fisher_root(outputs.expand(100_000, 2), None, 1.0)
    torch.testing.assert_close(roots.T @ roots / 1e5, fisher(outputs).diag(), atol=0.06, rtol=0)


@pytest.mark.parametrize("likelihood", [vcl.Poisson(), vcl.MultiLabel(), vcl.Heteroscedastic()])
@pytest.mark.parametrize("guide", ["eigen", "kronecker"])
def test_the_shipped_ones_save_and_work_with_a_rotated_guide(likelihood, guide):
    x, schedule = torch.randn(20, 2), vcl.Schedule(epochs=2)
    learner = vcl.VCL(vcl.mlp(2, 3), likelihood=likelihood, guide=guide, schedule=schedule)
    learner.observe(x, x > 0).save("model.safetensors")
    torch.testing.assert_close(
        *(vars(m.predict(x)) for m in (learner, vcl.VCL.load("model.safetensors")))
    )


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (vcl.Poisson(), [1, -1], "Row 1 of y lies outside"),
        (vcl.Poisson(), [0.5, 1], "Row 0 of y lies outside"),
        (vcl.MultiLabel(), [[0, 1], [2, 0]], "Row 1 of y lies outside"),
        (own_noise, [0.0, 1], "outputs_per_target"),
        (lambda out: dist.Normal(out.sum(), 1), [0.0, 1], "does not fit these targets"),
        (lambda out: torch.distributions.Normal(out, 1), [0.0, 1], "pyro.distributions"),
        (
            lambda out: dist.Normal(out, pyro.param("s", torch.ones(()))),
            [0.0, 1],
            "parameter of its own",
        ),
        (vcl.Poisson, [0, 1], "must be an object"),
    ],
)
def test_refusals(likelihood, y, message):
    with pytest.raises(vcl.InputError, match=message):
        vcl.VCL(vcl.mlp(1), likelihood=likelihood).observe(torch.ones(2, 1), y)
    assert "s" not in pyro.get_param_store()


def test_the_command_line_learns_counts(cli):
    x = np.linspace(0, 1, 300)
    table = pd.DataFrame({"x": x, "y": np.random.default_rng(0).poisson(0.2 + 50 * x**3)})
    table.to_csv("counts.csv", index=False)
    cli("learn model.safetensors counts.csv --likelihood poisson --width 16")
    predictions = pd.read_csv(io.StringIO(cli("predict model.safetensors counts.csv").stdout))
    assert predictions.lower.min() == 0 and 38 < predictions.prediction.iloc[-1] < 62
    assert json.loads(cli("evaluate model.safetensors counts.csv --json").stdout)["coverage"] > 0.88
    table.assign(y=table.y - 0.5).to_csv("halves.csv", index=False)
    cli("learn model.safetensors halves.csv", fails="a count must be a whole number")
    cli("learn model.safetensors counts.csv --likelihood gaussian", fails="fixed by its first")
    cli("learn other.safetensors counts.csv --regression --likelihood one-hot", fails="for classes")
    cli("train --likelihood poisson", fails="A run scores classes")
    cli("train --likelihood poison", fails="Did you mean 'poisson'")
