"""Priors and likelihoods that have latent variables of their own."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import architecture, assert_same, quick_learner
from pyro.infer import Predictive, Trace_ELBO
from torch import nn
from torch.distributions import kl_divergence

import pyro_vcl as vcl
from pyro_vcl.core.bases import Bases
from pyro_vcl.core.objective import WeighTerms
from pyro_vcl.networks.layers.reparam import LocalReparameterization
from pyro_vcl.networks.layers.rotated import RotatedNormal
from pyro_vcl.networks.model.multi_head import MultiHead

X = torch.linspace(0, 50, 120).sin().view(40, 3)
Y = (X[:, 0] > 0).long()
HEAD = "heads.0.0.weight"


def shared_scale(site, shape):
    return dist.Normal(0.0, pyro.sample("scale", dist.LogNormal(0.0, 2.0)))


def test_the_kl_and_its_gradients_are_exact_given_the_drawn_scales():
    model = MultiHead(architecture(vcl.mlp(3), 3, {"a": 2}, "ard"), vcl.Posterior(), ["a"])
    loc, log_scale, log_prior = (torch.randn(s).requires_grad_() for s in [(4, 2), (4, 2), (4,)])
    rotation = torch.linalg.qr(torch.randn(4, 4)).Q

    def guide(*_):
        pyro.sample("heads.shared.0.weight_scale", dist.Delta(log_prior, event_dim=1))
        pyro.sample(HEAD, RotatedNormal(loc, log_scale, Bases(rotation)))

    handler = LocalReparameterization({HEAD: model.priors[HEAD]}, model.hierarchical)
    with WeighTerms(likelihood=0.0, kl=1.0), handler:
        found = Trace_ELBO().differentiable_loss(model, guide, {"a": (X, Y)}, len(X))

    q = dist.MultivariateNormal(loc.T, rotation * (2 * log_scale.T[:, None]).exp() @ rotation.T)
    p = dist.MultivariateNormal(torch.zeros(4), (2 * log_prior).exp().diag())
    hyperprior = dist.HalfNormal(1.0).log_prob(log_prior.exp()) + log_prior
    expected = kl_divergence(q, p).sum() - hyperprior.sum()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    gradients = (
        torch.autograd.grad(loss, [loc, log_scale, log_prior]) for loss in (found, expected)
    )
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_shared_scale_is_learned_and_a_new_head_starts_from_it():
    """The weights are all but observed, so a grid over the scale gives its true posterior."""
    weights, x = 0.1 * torch.randn(2, 30), torch.randn(2, 300, 30)
    schedule = vcl.Schedule(epochs=300, batch_size=None, lr=0.02)
    learner = vcl.VCL(
        vcl.mlp(30), prior=shared_scale, likelihood=vcl.Gaussian(0.1), schedule=schedule
    )
    grid = torch.linspace(-4, 0, 400)
    log_density = dist.Normal(0.0, 2.0).log_prob(grid)
    for head in range(2):
        learner.observe(x[head], x[head] @ weights[head], head)
        with_bias = torch.cat([weights[head], torch.zeros(1)])
        log_density += dist.Normal(0.0, grid.exp()[:, None]).log_prob(with_bias).sum(1)
        mean = log_density.softmax(0) @ grid
        deviation = (log_density.softmax(0) @ (grid - mean).square()).sqrt()
        assert abs(learner.posterior.mean("scale") - mean) < deviation / 2
        assert learner.posterior.stddev("scale") == pytest.approx(float(deviation), rel=0.25)
    # Rows of zeros say nothing about the weights, which keep the prior that they were given.
    learner.observe(torch.zeros(5, 30), torch.zeros(5), "new")
    new = learner.posterior.stddev("heads.2.0.weight")[:-1]
    assert new.mean() == pytest.approx(float(mean.exp()), rel=0.15)


def test_ard_finds_two_useful_inputs_among_forty_and_predicts_better():
    x = torch.randn(1200, 40)
    y = x[:, 3].sin() + 0.5 * x[:, 17].square() + 0.1 * torch.randn(1200)
    nll = {}
    for prior in ("normal", "ard"):
        schedule = vcl.Schedule(epochs=700, lr=0.01)
        learner = vcl.VCL(
            vcl.mlp(40, 16), prior=prior, likelihood=vcl.Gaussian(), schedule=schedule
        )
        learner.observe(x[:100], y[:100]).observe(x[100:200], y[100:200])
        guess = learner.predict(x[200:])
        nll[prior] = -dist.Normal(guess.mean, guess.stddev).log_prob(y[200:, None]).mean()
    scales = learner.posterior.mean("trunk.0.weight_scale")[:-1].exp().sort(descending=True)
    assert set(scales.indices[:2].tolist()) == {3, 17} and scales.values[1] > 3 * scales.values[2]
    assert nll["ard"] < nll["normal"] - 0.2


@pytest.mark.parametrize("prior", ["ard", "horseshoe"])
def test_new_scales_wait_until_the_weights_have_learned_a_product(prior):
    x = torch.randn(1400, 40)
    y = x[:, 3] * x[:, 17] > 0
    learner = vcl.VCL(vcl.mlp(40, 32), prior=prior).observe(x[:400], y[:400])
    assert (learner.predict(x[400:], draws=20).labels == y[400:]).float().mean() > 0.8


def noisy(outputs):
    return dist.Normal(outputs, pyro.sample("noise", dist.HalfNormal(2.0)))


def test_a_likelihoods_noise_counts_each_row_once_and_reaches_predictions():
    x = torch.randn(400, 1)
    y = 2 * x[:, 0] + 0.3 * torch.randn(400)
    schedule = vcl.Schedule(epochs=150, batch_size=50, lr=0.02)
    learner = vcl.VCL(vcl.mlp(1), likelihood=noisy, schedule=schedule)
    learner.observe(x[:200], y[:200], "a").observe(x[200:], y[200:], "b")
    residual = float((y - 2 * x[:, 0]).std())
    assert learner.posterior.mean("noise").exp() == pytest.approx(residual, rel=0.05)
    assert learner.posterior.stddev("noise") == pytest.approx(1 / math.sqrt(2 * 400), rel=0.25)
    for draws in (0, 50):
        assert learner.predict(x, "a", draws=draws).stddev.mean() == pytest.approx(
            residual, rel=0.1
        )


def tempered(outputs):
    return dist.Categorical(logits=outputs * pyro.sample("sharpness", dist.Gamma(4.0, 4.0)))


def in_plates(site, shape):
    with pyro.plate("inputs", shape[0], dim=-len(shape)):
        precision = pyro.sample(f"{site}.precision", dist.Gamma(2.0, 2.0))
    return dist.Laplace(0.0, pyro.deterministic("scale", precision.rsqrt()))


@pytest.mark.parametrize(
    ("guide", "prior"),
    [
        *((guide, "ard") for guide in ("normal", "eigen", "kronecker", "full", "delta")),
        *(("normal", prior) for prior in ("horseshoe", in_plates)),
        (pyro.infer.autoguide.AutoNormal, "horseshoe"),
    ],
)
def test_new_heads_and_classes_a_refinement_a_load_and_pyros_tools(guide, prior):
    def network():
        return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))

    parts = {"prior": prior, "likelihood": tempered}
    learner = quick_learner(network(), guide=guide, coreset=vcl.Coreset("random", 4), **parts)
    learner.observe(X, Y, "a").observe(X, 1 - Y, "b").observe(X, 2 * Y, "a").save("model")
    loaded = vcl.VCL.load("model", network=network(), **parts)
    assert_same(loaded.predict(X, "b", draws=3).probs, learner.predict(X, "b", draws=3).probs)
    model, fitted = loaded.as_pyro("a")
    assert Predictive(model, guide=fitted, num_samples=2)(X)["sharpness"].std() > 0
    assert any(site.startswith("trunk.0.weight_") for site in loaded.posterior)


def sampling(name, distribution):
    return lambda site, shape: dist.Normal(0.0, 1 + pyro.sample(name, distribution(shape)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prior": sampling("on", lambda _: dist.Bernoulli(0.5))}, "a discrete site, 'on'"),
        ({"prior": sampling("y", lambda _: dist.HalfNormal(1.0))}, "has a 'y' already"),
        ({"prior": sampling("s", lambda shape: dist.HalfNormal(torch.ones(shape)))}, "One name is"),
        ({"prior": "ard", "guide": "exact", "network": vcl.mlp(3)}, "with a fixed scale"),
        (
            {"likelihood": lambda out: dist.Normal(pyro.sample("z", dist.Normal(out, 1.0)), 1.0)},
            "For a variable in each row, use Continual",
        ),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(vcl.InputError, match=message):
        vcl.VCL(**{"network": vcl.mlp(3, 4)} | arguments).observe(X, Y)
