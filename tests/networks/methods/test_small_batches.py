"""Streams: the quick update, against closed forms and against one fit to all the rows."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, snapshot
from pyro.infer import SVI, Trace_ELBO

import pyro_vcl as vcl
from pyro_vcl.core.factors import Diagonal
from pyro_vcl.networks.methods.noise import carried_noise
from pyro_vcl.networks.methods.quasi_newton import QuasiNewton

SITE = "heads.0.0.weight"
GUIDES = ["normal", "eigen", "kronecker"]


def streamed(learner, x, y, size):
    for batch in zip(x.split(size), y.split(size), strict=True):
        learner.observe(*batch)
    return learner


def line(rows, noise=0.5):
    x = 2 + torch.randn(rows, 3)
    return x, x @ torch.tensor([1.5, -1.0, 0.5]) + 1 + noise * torch.randn(rows)


def test_quasi_newton_solves_an_ill_conditioned_quadratic():
    root = torch.randn(6, 6, dtype=torch.float64) + 3
    matrix, target = root @ root.T, torch.randn(6, dtype=torch.float64)
    mean = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    optimizer = QuasiNewton({mean: matrix.diag().rsqrt()})
    for _ in range(100):
        loss = (mean - target) @ matrix @ (mean - target) / 2
        loss.backward()
        optimizer([mean])
        optimizer.advance(loss.item(), torch.inf)
        if optimizer.expected < 1e-14:
            break
        optimizer.move()
    torch.testing.assert_close(optimizer.best, target, atol=1e-4, rtol=0)


def test_a_linear_model_reaches_the_closed_forms_mean_though_its_inputs_are_correlated():
    x, y = line(200)
    a = F.pad(x, (0, 1), value=1.0)
    covariance = (torch.eye(4) + a.T @ a / 0.25).inverse()
    learner = vcl.VCL(vcl.mlp(3), likelihood=vcl.Gaussian(0.5)).observe(x, y)
    error = learner.posterior.mean(SITE)[:, 0] - covariance @ a.T @ y / 0.25
    assert (error / covariance.diag().sqrt()).abs().max() < 0.4


@pytest.mark.parametrize("rate", [1.0, 0.5])
def test_a_later_batch_of_a_linear_model_gives_the_mean_field_optimum(rate):
    learner = vcl.VCL(vcl.mlp(3), likelihood=vcl.Gaussian(0.5), forget=rate).observe(*line(50))
    q, (x, y) = learner.posterior, line(40)
    carried, a = rate * q.stddev(SITE)[:, 0] ** -2, F.pad(x, (0, 1), value=1.0)
    precision = (carried + 1 - rate).diag() + a.T @ a / 0.25
    mean = torch.linalg.solve(precision, carried * q.mean(SITE)[:, 0] + a.T @ y / 0.25)
    q = learner.observe(x, y).posterior
    torch.testing.assert_close(q.stddev(SITE)[:, 0] ** -2, precision.diag(), rtol=1e-3, atol=0)
    assert ((q.mean(SITE)[:, 0] - mean) / q.stddev(SITE)[:, 0]).abs().max() < 0.4
    assert learner.history[-1].epochs[-1] < 30


def test_running_bases_bring_a_stream_near_the_full_posterior():
    x, y = line(150)
    a = F.pad(x, (0, 1), value=1.0)
    covariance = (torch.eye(4) + a.T @ a / 0.25).inverse()
    parts = {"guide": "eigen", "prior": "normal", "likelihood": vcl.Gaussian(0.5)}
    q = streamed(vcl.VCL(vcl.mlp(3), **parts).observe(x[:20], y[:20]), x[20:], y[20:], 2).posterior
    deviations = covariance.diag().sqrt()
    torch.testing.assert_close(q.stddev(SITE)[:, 0], deviations, rtol=0.15, atol=0)
    assert ((q.mean(SITE)[:, 0] - covariance @ a.T @ y / 0.25) / deviations).abs().max() < 1


@pytest.mark.parametrize("guide", GUIDES)
def test_single_rows_are_learned_by_a_few_steps_of_svi(guide, monkeypatch):
    [task] = vcl.benchmark("split-digits", order="0-9")
    learner = vcl.VCL(vcl.mlp(64, 30), guide=guide).observe(*(part[:1] for part in task.train))
    steps, step = [], SVI.step
    monkeypatch.setattr(SVI, "step", lambda svi, *a: steps.append(svi.loss) or step(svi, *a))
    streamed(learner, *(part[1:400] for part in task.train), 1)
    assert 400 < len(steps) < 2400 and type(steps[0].__self__) is Trace_ELBO
    assert learner.predict(task.test[0]).score(task.test[1])["accuracy"] > 0.65


@pytest.mark.parametrize("guide", GUIDES)
def test_learned_noise_does_not_collapse_on_batches_of_a_few_rows(guide):
    x = torch.randn(1400, 2)
    y = x[:, 0].sin() + 0.5 * x[:, 1] + 0.3 * torch.randn(1400)
    learner = vcl.VCL(vcl.mlp(2, 32), guide=guide, likelihood=vcl.Gaussian())
    score = streamed(learner, x[:400], y[:400], 3).predict(x[400:]).score(y[400:])
    assert 0.22 < learner.posterior.mean("heads.0.log_noise").exp() < 0.5
    assert score["rmse"] < 0.45 and 0.83 < score["coverage"] < 0.97


def test_the_noise_follows_the_slope_of_the_evidence():
    log_noise = torch.tensor([[-0.2]], requires_grad=True)
    before, own = torch.tensor([[1.7]]), 0.4  # an error, and the variance of the prediction
    variance = (2 * log_noise).exp()
    torch.distributions.Normal(0, (variance + own).sqrt()).log_prob(before).backward()
    left = (variance / (variance + own)).detach()
    prior = Diagonal("noise", log_noise, torch.tensor([[0.05]]))
    new = carried_noise(prior, before, before * left, len(before), earlier=1e9)
    torch.testing.assert_close(new.scale**-2, 400 + 2 * left**2)
    torch.testing.assert_close(
        new.loc - prior.loc, log_noise.grad * new.scale**2, rtol=0.01, atol=0
    )


@pytest.mark.parametrize("guide", ["normal", "kronecker"])
def test_a_streams_file_stops_growing_and_goes_on_as_the_learner_does(guide, tmp_path):
    x = torch.randn(262, 2)
    y, sizes = x[:, 0] > 0, []
    learner = vcl.VCL(vcl.mlp(2, 4), guide=guide, coreset=vcl.Coreset("random", budget=20))
    for rows in (slice(130), slice(130, 260)):
        streamed(learner, x[rows], y[rows], 1).save(tmp_path / "learner")
        sizes.append((tmp_path / "learner").stat().st_size)
    assert sizes[1] - sizes[0] < 130 * 40
    both = learner, vcl.VCL.load(tmp_path / "learner")
    assert_same(*(snapshot(each.observe(x[260:], y[260:]).posterior) for each in both))


def test_each_prediction_has_fresh_draws_unless_it_has_a_seed_and_none_changes_training():
    x, y = line(20)
    learner = vcl.VCL(vcl.mlp(3), likelihood=vcl.Gaussian(0.5), schedule=vcl.Schedule(epochs=50))
    twin, silent = (copy.deepcopy(learner.observe(x, y) if not n else learner) for n in range(2))
    draws = [[v.predict(x[:1], draws=1).mean.item() for _ in range(4)] for v in (learner, twin)]
    assert draws[0] == draws[1] and len(set(draws[0])) == 4
    assert_same(learner.predict(x, seed=3).mean, silent.predict(x, seed=3).mean)
    assert_same(*(snapshot(each.observe(x, y).posterior) for each in (learner, silent)))
