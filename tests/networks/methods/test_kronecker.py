"""The Kronecker guide and its prior, against closed forms and brute force."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import as_dense
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

import pyro_vcl as vcl
from pyro_vcl.networks.methods import kronecker

HEAD = "heads.0.0.weight"


def test_linear_regression_comes_near_the_closed_form_over_three_tasks(monkeypatch, doubles):
    monkeypatch.setattr(kronecker, "PROBES", 500)
    guide = partial(vcl.AutoKronecker, curvature_weight=1.0)
    learner = vcl.VCL(vcl.mlp(4), guide=guide, prior="normal", likelihood=vcl.Gaussian(0.5))
    weights, precision, shift = 0.5 * torch.randn(4), torch.eye(5), torch.zeros(5)
    for _ in range(3):  # each task has correlations of its own
        x = torch.randn(32, 2) @ torch.randn(2, 4) + 0.1 * torch.randn(32, 4)
        y = x @ weights + 0.5 * torch.randn(32)
        a = F.pad(x, (0, 1), value=1.0)
        precision, shift = precision + a.T @ a / 0.25, shift + a.T @ y / 0.25
        learner.observe(x, y)
    exact = MultivariateNormal(precision.inverse() @ shift, precision_matrix=precision)
    assert kl_divergence(as_dense(learner.posterior, HEAD), exact) < 0.1


class Mixed(nn.Module):
    """An embedding, a bare parameter, a norm, and a layer that runs at three positions."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(5, 3), nn.Parameter(torch.randn(3, 3))
        self.norm, self.layer = nn.LayerNorm(3), nn.Linear(3, 2)

    def forward(self, ids):
        return self.layer(self.norm(self.words(ids) + self.positions)).tanh().mean(1)


def test_every_parameter_gains_the_curvature_of_each_rows_own_gradient(monkeypatch, doubles):
    monkeypatch.setattr(kronecker, "PROBES", 1500)
    ids, y = torch.randint(4, (8, 3)), torch.arange(8) % 2
    guide = partial(vcl.AutoKronecker, curvature_weight=7.0)
    learner = vcl.VCL(Mixed(), guide=guide, prior="normal", schedule=vcl.Schedule(epochs=3))
    q = learner.observe(ids, y).posterior
    means = {site: q.mean(site).requires_grad_() for site in q}
    w = {site.removeprefix("trunk."): mean for site, mean in means.items()}
    tokens = F.layer_norm(w["words.weight"][ids] + w["positions"], [3])
    tokens = F.pad(tokens * w["norm.weight"] + w["norm.bias"], (0, 1), value=1.0)
    features = (tokens @ w["layer.weight"]).tanh().mean(1)
    margins = (F.pad(features, (0, 1), value=1.0) @ w[HEAD]).diff()[:, 0]
    bounds = ((margins / 2).tanh() / (2 * margins)).detach()
    for site, mean in means.items():
        rows = (torch.autograd.grad(margin, mean, retain_graph=True)[0] for margin in margins)
        turned = map(q.bases_of(site).turn, rows)
        expected = sum(bound * row**2 for bound, row in zip(bounds, turned, strict=True))
        if site == "trunk.layer.weight":
            expected = expected + 0.3 * expected.mean(1, keepdim=True)
        torch.testing.assert_close(q[site].scale ** -2 - 1, 7 * expected, rtol=0.15, atol=1e-9)
    assert (q.stddev("trunk.words.weight")[4] == 1).all()  # no row has that word


def test_the_bound_for_classes_has_the_expected_covariance_and_skips_absent_ones():
    logits = torch.tensor([2.0, 0.0, -1.0, -torch.inf]).expand(40_000, 4)
    roots = vcl.Categorical().curvature_root(logits, None, torch.zeros(40_000, dtype=torch.long))
    expected = torch.zeros(4, 4)
    for other, margin in ((1, torch.tensor(2.0)), (2, torch.tensor(3.0))):
        direction = torch.eye(4)[0] - torch.eye(4)[other]
        bound, p = (margin.sigmoid() - 0.5) / margin / 2, logits[0].softmax(0)[other]
        expected += max(bound, p * (1 - p)) * direction.outer(direction)  # each wins once
    torch.testing.assert_close(roots.T @ roots / 40_000, expected, atol=0.003, rtol=0)


def test_a_declared_class_keeps_its_prior_until_it_arrives(tmp_path):
    x, y = torch.randn(60, 3), torch.arange(60) % 2
    learner = vcl.VCL(vcl.mlp(3, 4), guide="kronecker", schedule=vcl.Schedule(epochs=20))
    first = 10 / 5**0.5
    deviations = learner.observe(x, y, classes=3).posterior.stddev(HEAD)
    torch.testing.assert_close(deviations[:, 2], torch.full((5,), first), rtol=1e-3, atol=0)
    learner.save(tmp_path / "model")
    learner = vcl.VCL.load(tmp_path / "model")
    learner.observe(x, torch.full((60,), 2), classes=4, allow_forgetting=True)
    deviations = learner.posterior.stddev(HEAD)
    assert deviations[-1, 2] < 0.99 * first
    torch.testing.assert_close(deviations[:, 3], torch.full((5,), first), rtol=1e-3, atol=0)


def test_adams_first_step_is_in_proportion_to_the_relative_priors_deviation():
    trunk = nn.Sequential(nn.Linear(6, 4, bias=False), nn.LayerNorm(4))
    x, schedule = torch.randn(50, 6), vcl.Schedule(epochs=1, lr=0.001)
    q = vcl.VCL(trunk, guide="kronecker", schedule=schedule).observe(x, x[:, 0] > 0).posterior
    matrix = trunk[0].weight.detach().T
    for site, start, deviation in (
        ("trunk.0.weight", matrix, 4 * matrix.square().mean().sqrt()),
        ("trunk.1.weight", torch.ones(4), 0.1),
    ):
        moves = (q.mean(site) - start).abs()
        torch.testing.assert_close(moves, 0 * moves + 0.01 * deviation, rtol=0.01, atol=0)


def test_the_relative_prior_of_our_own_layers_follows_the_seed_alone():
    def prior_mean(seed):
        schedule = vcl.Schedule(epochs=1, lr=1e-9)
        learner = vcl.VCL(vcl.mlp(49, 50), prior="relative", schedule=schedule, seed=seed)
        return learner.observe(torch.randn(4, 49), [0, 1, 0, 1]).posterior.mean("trunk.0.weight")

    torch.testing.assert_close(prior_mean(1), prior_mean(1))
    assert (prior_mean(1) - prior_mean(2)).std() == pytest.approx(0.2 * 2**0.5, rel=0.05)


def test_a_small_noise_is_learned():
    x = torch.randn(300, 3)
    learner = vcl.VCL(vcl.mlp(3), guide="kronecker", likelihood=vcl.Gaussian())
    learner.observe(x, x.mean(1) + 0.04 * torch.randn(300))
    assert 0.035 < learner.posterior.mean("heads.0.log_noise").exp() < 0.08


def test_intervals_cover_though_the_network_could_fit_every_row():
    x = torch.randn(600, 6)
    y = (2 * x[:, :1]).sin() + 0.5 * x[:, 1:2] * x[:, 2:3] + 0.2 * torch.randn(600, 1)
    learner = vcl.VCL(vcl.mlp(6, 100), guide="kronecker", likelihood=vcl.Gaussian())
    low, high = learner.observe(x[:100], y[:100]).predict(x[100:], draws=30).interval(0.9)
    assert ((low < y[100:]) & (y[100:] < high)).float().mean() > 0.85


def test_a_function_that_hides_the_guides_defaults_is_refused():
    learner = vcl.VCL(vcl.mlp(2), guide=lambda model: vcl.AutoKronecker(model, curvature_weight=3))
    with pytest.raises(vcl.InputError, match=r"functools\.partial"):
        learner.observe(torch.eye(2), [0, 1])


@pytest.mark.parametrize(("noise", "stops"), [(1.0, True), (0.0, False)])
def test_a_fit_stops_before_it_learns_noisy_labels_by_heart(noise, stops):
    x = torch.randn(3000, 20)
    y = x[:, 0] + noise * torch.randn(3000) > 0
    numbers, learner = [], vcl.VCL(vcl.mlp(20, 64), guide="kronecker")
    learner.observe(x[:1000], y[:1000], callback=lambda epoch: numbers.append(epoch.number))
    assert numbers == sorted(set(numbers)) == list(learner.history[0].epochs)
    assert (numbers[-1] < 125) == stops
    best = F.binary_cross_entropy(torch.special.ndtr(x[1000:, 0] / noise), y[1000:].float())
    assert learner.predict(x[1000:]).score(y[1000:])["nll"] < best + 0.1


def test_an_early_overshoot_does_not_stop_a_fit():
    """On this seed, the hidden rows' loss rises in the first passes of both tasks."""
    tasks = vcl.benchmark("split-digits", order="0/1,2/3")
    results = vcl.run_tasks(vcl.VCL(vcl.mlp(64, 100), guide="kronecker", seed=1), tasks)
    assert min(results["task_accuracy"]) > 0.97
