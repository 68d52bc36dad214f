"""Whole fits, against posteriors that are known in closed form."""

from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from pyro.infer.autoguide import (
    AutoDiagonalNormal,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
)
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

import pyro_vcl as vcl
from pyro_vcl.networks.layers.affine import affine
from pyro_vcl.networks.methods.baselines.ewc import AutoEWC

pytestmark = pytest.mark.usefixtures("doubles")
SITE, NOISE = "heads.0.0.weight", 0.5


@pytest.fixture
def batches(doubles):
    """Three tasks of linear regression, whose two inputs are strongly correlated."""
    tasks = []
    for slope in (0.9, -0.5, 1.5):
        first = torch.randn(12, 1)
        x = torch.cat([first, slope * first + 0.2 * torch.randn(12, 1)], 1)
        tasks.append((x, x @ torch.tensor([1.0, -2.0]) + 0.5 + NOISE * torch.randn(12)))
    return tasks


def update(mean, precision, x, y):
    x = F.pad(x, (0, 1), value=1.0)
    new = precision + x.T @ x / NOISE**2
    return torch.linalg.solve(new, precision @ mean + x.T @ y / NOISE**2), new


def batch_posterior(batches):
    x, y = map(torch.cat, zip(*batches, strict=True))
    mean, precision = update(torch.zeros(3), torch.eye(3), x, y)
    return MultivariateNormal(mean, precision_matrix=precision)


def fit(batches, guide, epochs=1200, **arguments):
    schedule = vcl.Schedule(epochs=epochs, batch_size=None, lr=0.02, start_log_variance=-4)
    likelihood = vcl.Gaussian(NOISE)
    learner = vcl.VCL(
        vcl.mlp(2), guide=guide, likelihood=likelihood, schedule=schedule, **arguments
    )
    for x, y in batches:
        learner.observe(x, y)
    return learner


def gaussian(posterior):
    factor = posterior[SITE]
    if isinstance(factor, vcl.Joint):
        return MultivariateNormal(factor.loc, factor.distribution().covariance_matrix)
    root = posterior.bases.get(SITE, torch.eye(3)) * factor.scale[:, 0]
    return MultivariateNormal(posterior.mean(SITE)[:, 0], root @ root.T)


@pytest.mark.parametrize(
    ("guide", "nats"),
    [(AutoMultivariateNormal, 0.1), (partial(AutoLowRankMultivariateNormal, rank=2), 0.2)],
)
def test_a_correlated_guide_ends_at_the_batch_posterior(batches, guide, nats):
    assert kl_divergence(gaussian(fit(batches, guide).posterior), batch_posterior(batches)) < nats


@pytest.mark.parametrize("guide", [vcl.AutoMeanField, AutoDiagonalNormal])
def test_mean_field_follows_its_own_recursion(batches, guide):
    mean, precision = torch.zeros(3), torch.eye(3)
    for x, y in batches:
        # The nearest diagonal Gaussian keeps the mean, and the precision's diagonal.
        mean, precision = update(mean, precision, x, y)
        precision = precision.diag().diag()
    expected = MultivariateNormal(mean, precision_matrix=precision)
    assert kl_divergence(expected, batch_posterior(batches)) > 2  # so the two tests differ
    assert kl_divergence(gaussian(fit(batches, guide).posterior), expected) < 0.1


def test_the_tempered_guide_at_one_is_exact_for_one_linear_output(batches):
    guide = partial(vcl.AutoTempered, curvature_weight=1.0, temperature=1.0)
    ours, exact = gaussian(fit(batches, guide).posterior), batch_posterior(batches)
    torch.testing.assert_close(ours.covariance_matrix, exact.covariance_matrix)
    assert kl_divergence(ours, exact) < 0.05


def test_the_exact_guide_and_its_refinement_give_the_batch_posterior(batches):
    learner, exact = (
        fit(batches, "exact", coreset=vcl.Coreset("random", budget=6)),
        batch_posterior(batches),
    )
    assert kl_divergence(gaussian(learner.refine()), exact) < 1e-12  # so each row counted once
    assert kl_divergence(gaussian(learner.posterior), exact) > 0.01
    torch.testing.assert_close(learner.refine().stddev(SITE)[:, 0], exact.stddev)


def test_the_exact_guide_obeys_the_objective(batches):
    [(x, y), *_] = batches

    def exact(**schedule):
        parts = {"likelihood": vcl.Gaussian(NOISE), "schedule": vcl.Schedule(**schedule)}
        return gaussian(vcl.VCL(vcl.mlp(2), guide="exact", **parts).observe(x, y).posterior)

    assert kl_divergence(exact(kl_weight=0.25), batch_posterior([(x, y)] * 4)) < 1e-12
    prior = MultivariateNormal(torch.zeros(3), torch.eye(3))
    assert kl_divergence(exact(objective="kl"), prior) < 1e-12
    with pytest.raises(vcl.InputError, match="likelihood alone has no posterior"):
        exact(objective="likelihood")
    with pytest.raises(vcl.InputError, match="no loss or optim"):
        vcl.VCL(vcl.mlp(2), guide="exact", optim=pyro.optim.Adam({}))


@pytest.mark.parametrize("prior_mean", [0.0, 3.0])
def test_classes_that_arrive_apart_give_the_exact_guide_the_batch_posterior(prior_mean):
    x, y = torch.randn(60, 4), torch.arange(60) // 15
    prior = dist.Normal(prior_mean, torch.linspace(0.1, 2.0, 11)[:, None])
    apart, together = (
        vcl.VCL(vcl.random_features(4, 10), guide="exact", prior=prior) for _ in "ab"
    )
    for rows in torch.arange(60).split(30):
        apart.observe(x[rows], y[rows])
    together.observe(x, y)
    for moment in (vcl.Posterior.mean, vcl.Posterior.stddev):
        torch.testing.assert_close(moment(apart.posterior, SITE), moment(together.posterior, SITE))


@pytest.mark.parametrize("is_rotated", [False, True])
def test_a_new_class_has_the_initial_priors_mean_and_variance(is_rotated):
    """Under the KL alone, the optimum is the prior."""
    x, y = torch.randn(30, 2), torch.arange(30) % 2
    loc, scale = torch.tensor([[1.0], [-0.5], [0.0]]), torch.tensor([[0.2], [0.5], [1.5]])
    guide = "tempered" if is_rotated else "normal"
    schedule = vcl.Schedule(epochs=5)
    learner = vcl.VCL(vcl.mlp(2), guide=guide, prior=dist.Normal(loc, scale), schedule=schedule)
    basis = learner.observe(x, y).posterior.bases.get(SITE, torch.eye(3))
    learner.guide, learner.schedule = "normal", vcl.Schedule(epochs=400, lr=0.1, objective="kl")
    q = learner.observe(x, 2 * y).posterior
    torch.testing.assert_close(q.mean(SITE)[:, 2:], loc, atol=1e-3, rtol=0)
    variance = (basis.T @ scale[:, 0].square().diag() @ basis).diag()
    torch.testing.assert_close(q[SITE].scale[:, 2].square(), variance, atol=0, rtol=1e-2)


@pytest.mark.parametrize("guide", ["exact", AutoMultivariateNormal, vcl.AutoMeanField])
def test_predictions_have_the_moments_of_their_posterior(batches, guide):
    learner, x = fit(batches[:1], guide, epochs=200), torch.randn(5, 2)
    q, inputs = gaussian(learner.posterior), F.pad(x, (0, 1), value=1.0)
    variance = ((inputs @ q.covariance_matrix) * inputs).sum(1, keepdim=True)
    prediction = learner.predict(x, draws=3000)
    assert ((prediction.mean - inputs @ q.loc[:, None]).abs() < 0.1 * variance.sqrt()).all()
    close = partial(torch.testing.assert_close, rtol=0.06, atol=0)
    close(prediction.epistemic_stddev, variance.sqrt())
    close(prediction.stddev, (variance + NOISE**2).sqrt())
    close(prediction.interval(0.9)[1] - prediction.mean, 1.6449 * prediction.stddev)


def test_the_noise_is_inferred():
    x = torch.randn(600, 1)
    learner = vcl.VCL(
        vcl.mlp(1), likelihood=vcl.Gaussian(), schedule=vcl.Schedule(epochs=200, lr=0.02)
    )
    for rows in x.split(300):
        learner.observe(rows, rows[:, 0] + 0.3 * torch.randn(300))
    assert learner.posterior.mean("heads.0.log_noise").exp().item() == pytest.approx(0.3, rel=0.1)


def fisher_by_brute_force(x, first, second, temperature):
    """Σₙ Σ_c p(c) ∇∇ᵀ for each unit of the first layer, one row and one class at a time."""
    blocks = torch.zeros(first.shape[1], len(first), len(first))
    for row in F.pad(x, (0, 1), value=1.0):
        weight = first.clone().requires_grad_()
        logits = F.pad((row @ weight).relu(), (0, 1), value=1.0) @ second
        probs = (logits / temperature).softmax(0).detach()
        for label, p in enumerate(probs):
            direction = probs - F.one_hot(torch.tensor(label), len(probs))
            [gradient] = torch.autograd.grad(logits, weight, direction, retain_graph=True)
            blocks += p * torch.einsum("ij,kj->jik", gradient, gradient)
    return blocks


@pytest.mark.parametrize(
    ("guide", "temperature"),
    [(partial(vcl.AutoTempered, temperature=2.0), 2.0), (AutoEWC, 1.0)],
)
def test_curvature_equals_the_fisher_information_by_brute_force(guide, temperature):
    x, y = torch.randn(20, 3), torch.arange(20) % 2
    schedule = vcl.Schedule(epochs=2, start_log_variance=-40)  # so that a draw is the mean
    learner = vcl.VCL(vcl.mlp(3, 4), guide=partial(guide, curvature_weight=7.0), schedule=schedule)
    q, site = learner.observe(x, y).posterior, "trunk.0.weight"
    blocks = fisher_by_brute_force(x, q.mean(site), q.mean(SITE), temperature)
    basis = q.bases.get(site, torch.eye(4))
    rotated = basis.T @ blocks @ basis
    torch.testing.assert_close(
        q[site].scale ** -2, 1 + 7 * rotated.diagonal(0, 1, 2).T, rtol=1e-5, atol=0
    )
    if site in q.bases:
        total = rotated.sum(0)
        torch.testing.assert_close(total, total.diag().diag(), atol=1e-5, rtol=0)


def test_tempered_curvature_is_taken_at_a_draw_and_not_at_the_mean():
    x, y = torch.ones(20_000, 1), torch.arange(20_000) % 2
    schedule = vcl.Schedule(
        variances="adam", epochs=1, batch_size=None, lr=1e-12, start_log_variance=3
    )
    guide = partial(vcl.AutoTempered, curvature_weight=1.0, temperature=1.0)
    q = vcl.VCL(vcl.mlp(1), guide=guide, schedule=schedule).observe(x, y).posterior
    logits = q.mean(SITE).sum(0)  # of the inputs (1, 1), so each has the variance 2e³
    drawn = logits + (2 * torch.e**3) ** 0.5 * torch.randn(200_000, 2)
    at_a_draw, at_the_mean = drawn.softmax(1).prod(1).mean(), logits.softmax(0).prod()
    assert at_the_mean > 1.5 * at_a_draw
    gained = (q[SITE].scale[:, 0] ** -2 - 1).sum()  # the trace of Σ g² a aᵀ
    torch.testing.assert_close(gained, 2 * 20_000 * at_a_draw, atol=0, rtol=0.03)


def test_a_drawn_fisher_root_has_the_softmax_covariance():
    logits = torch.tensor([1.0, 0.0, -1.0])
    roots = vcl.Categorical().fisher_root(logits.expand(50_000, 3), None, 2.0)
    p = (logits / 2).softmax(0)
    torch.testing.assert_close(roots.T @ roots / 50_000, p.diag() - p.outer(p), atol=0.01, rtol=0)


@pytest.mark.parametrize("guide", ["normal", "tempered", "low-rank"])
def test_fast_predictions_equal_drawing_every_weight(guide):
    x, y = torch.randn(30, 3), torch.arange(30) % 3
    guide = partial(vcl.AutoTempered, curvature_weight=1.0) if guide == "tempered" else guide
    schedule = vcl.Schedule(epochs=5, start_log_variance=-1, variances="adam")
    learner = vcl.VCL(vcl.mlp(3, 4, 4), guide=guide, schedule=schedule).observe(x, y)
    q, draws = learner.posterior, []
    for _ in range(3000):
        weights = {site: w for factor in q.factors for site, w in factor.draw().items()}
        hidden = x[:4]
        for site in q:
            weight = q.bases[site] @ weights[site] if site in q.bases else weights[site]
            logits = F.pad(hidden, (0, 1), value=1.0) @ weight
            hidden = logits.relu()
        draws.append(logits.softmax(1))
    draws = torch.stack(draws)
    entropy = -(draws.mean(0) * draws.mean(0).log()).sum(1)
    information = entropy + torch.xlogy(draws, draws).sum(2).mean(0)
    ours = learner.predict(x[:4], draws=3000)
    assert information.min() > 0.1
    expected = draws.mean(0), entropy, information
    actual = ours.probs, ours.entropy, ours.mutual_information
    torch.testing.assert_close(actual, expected, atol=0.04, rtol=0)


@pytest.mark.parametrize("guide", ["normal", "tempered"])
def test_computing_the_stem_once_changes_no_result(guide, monkeypatch):
    network = vcl.Network(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4)), frozen=["0"])
    x, y = torch.randn(20, 3), torch.arange(20) % 2

    def means():
        learner = vcl.VCL(network, guide=guide, schedule=vcl.Schedule(epochs=3, batch_size=8))
        return learner.observe(x, y).observe(-x, y).posterior.mean("trunk.2.weight")

    once = means()
    monkeypatch.setattr("pyro_vcl.networks.model.stem.total_memory", lambda device: 0)
    torch.testing.assert_close(once, means())


def test_a_first_layers_rotation_is_computed_once_for_all_draws(batches, monkeypatch):
    learner, calls = fit(batches, "exact"), []
    basis = learner.posterior.bases[SITE]

    def counting(x, matrix, *out):
        calls.append(matrix is basis)
        return affine(x, matrix, *out)

    for module in ("layers.affine", "model.sampling"):
        monkeypatch.setattr(f"pyro_vcl.networks.{module}.affine", counting)
    learner.predict(torch.randn(3, 2), draws=9)
    assert sum(calls) == 1
