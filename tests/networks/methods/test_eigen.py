"""The eigenbasis guide, against dense Gaussians, closed forms and brute force."""

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from helpers import architecture, as_dense, dense_gaussian, random_bases, random_posterior, snapshot
from pyro.infer import Trace_ELBO
from torch import nn
from torch.distributions import kl_divergence

import pyro_vcl as vcl
from pyro_vcl.core.bases import IDENTITY
from pyro_vcl.core.guides import start_at
from pyro_vcl.core.objective import WeighTerms
from pyro_vcl.core.projection import fitting
from pyro_vcl.networks.layers.affine import Dense, as_bayesian
from pyro_vcl.networks.layers.draws import NoisyAffine
from pyro_vcl.networks.layers.reparam import LocalReparameterization
from pyro_vcl.networks.layers.rotated import RotatedNormal
from pyro_vcl.networks.methods.base import Problem
from pyro_vcl.networks.methods.eigen import EigenProjection
from pyro_vcl.networks.methods.projection import network_fit
from pyro_vcl.networks.methods.svi import SVIMethod
from pyro_vcl.networks.model.multi_head import MultiHead

HEAD = "heads.0.0.weight"


def test_the_kl_its_gradients_and_the_next_prior_are_those_of_dense_gaussians(doubles):
    network = architecture(vcl.mlp(3, 4), 3, {"a": 2})
    prior, data = random_posterior(network), {"a": (torch.randn(5, 3), torch.arange(5) % 2)}
    with pyro.get_param_store().scope(), fitting():
        model = MultiHead(network, prior, data)
        guide = vcl.AutoEigen(model)
        guide(data, 5)
        start_at(guide, random_posterior(network))
        guide.rotate({site: random_bases(prior[site].loc.shape) for site in prior})
        with WeighTerms(0, 1), LocalReparameterization(model.priors):
            kl = Trace_ELBO().differentiable_loss(model, guide, data, 5)
        frozen = guide.to_posterior(
            network_fit(model, data, prior, SVIMethod(vcl.AutoEigen, point_scale=1).inference)
        )

    expected = 0
    for site, (loc, log_scale) in guide._site_parameters.items():
        (a, g), (u, v) = prior.bases_of(site), guide.rotations[site]
        q = dense_gaussian(a @ loc @ g.T, log_scale.exp(), (a @ u, g @ v))
        expected += kl_divergence(q, as_dense(prior, site)).sum()
        assert kl_divergence(q, as_dense(frozen, site)).abs().max() < 1e-10
    parameters = list(guide.parameters())
    torch.testing.assert_close(kl, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, parameters) for each in (kl, expected)))


def test_a_rotated_normal_has_the_density_and_the_draws_of_a_dense_one(doubles):
    loc, scale, rotation = torch.randn(3, 2), torch.rand(3, 2) + 0.1, random_bases((3, 2))
    ours, dense = RotatedNormal(loc, scale.log(), rotation), dense_gaussian(loc, scale, rotation)
    draws = ours.rsample((40_000,))
    torch.testing.assert_close(ours.log_prob(draws), dense.log_prob(draws.flatten(1)))
    torch.testing.assert_close(draws.flatten(1).T.cov(), dense.covariance_matrix, atol=0.02, rtol=0)


@pytest.mark.parametrize("bias", [True, False])
def test_outputs_have_the_moments_and_gradients_of_the_dense_gaussian(bias, doubles):
    (u, v), x = random_bases((4, 2)), torch.randn(6, 3 if bias else 4, requires_grad=True)
    mean, variance = (torch.rand(4, 2, requires_grad=True) for _ in range(2))
    a = F.pad(x, (0, 1), value=1.0) if bias else x
    torch.manual_seed(1)
    ours = NoisyAffine.apply(x, mean, variance, None, a @ u, v)
    covariance = dense_gaussian(mean, variance.sqrt(), (u, v)).covariance_matrix.view(4, 2, 4, 2)
    of_outputs = v.T @ torch.einsum("ni,ijkl,nk->njl", a, covariance, a) @ v
    deviations = of_outputs.diagonal(0, 1, 2).sqrt()
    torch.testing.assert_close(of_outputs, deviations.square().diag_embed())
    torch.manual_seed(1)
    expected = a @ mean + deviations * torch.randn(6, 2) @ v.T
    found, wanted = (
        (output, torch.autograd.grad(output.sin().sum(), (x, mean, variance), retain_graph=True))
        for output in (ours, expected)
    )
    torch.testing.assert_close(found, wanted)


def test_linear_regression_with_correlated_inputs_reaches_the_closed_form_over_three_tasks():
    schedule = vcl.Schedule(epochs=300, lr=0.03)
    learners = {
        guide: vcl.VCL(vcl.mlp(4), guide=guide, likelihood=vcl.Gaussian(0.5), schedule=schedule)
        for guide in ("eigen", "normal")
    }
    weights, precision, shift = 0.5 * torch.randn(4), torch.eye(5), torch.zeros(5)
    for _ in range(3):  # each task has correlations of its own
        x = torch.randn(60, 2) @ torch.randn(2, 4) + 0.1 * torch.randn(60, 4)
        y = x @ weights + 0.5 * torch.randn(60)
        a = F.pad(x, (0, 1), value=1.0)
        precision, shift = precision + a.T @ a / 0.25, shift + a.T @ y / 0.25
        for learner in learners.values():
            learner.observe(x, y)
    found = as_dense(learners["eigen"].posterior, HEAD)
    exact = dist.MultivariateNormal(precision.inverse() @ shift, precision_matrix=precision)
    torch.testing.assert_close(found.precision_matrix, precision, rtol=1e-3, atol=0.5)
    assert kl_divergence(found, exact) < 0.05
    posterior = learners["normal"].posterior
    mean_field = dense_gaussian(posterior.mean(HEAD), posterior.stddev(HEAD), IDENTITY)
    assert kl_divergence(mean_field, exact) > 0.5


class AtEachPosition(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)

    def forward(self, x):
        return self.layer(x.view(len(x), 2, 2)).relu_().flatten(1)


@pytest.mark.parametrize("kind", ["positions", "convolution"])
def test_a_natural_step_counts_each_position_as_a_row(kind, doubles):
    """P ← (1 − ρ) P + ρ (U²ᵀ P₀ V² + ((a A U)²)ᵀ (g G V)²), with the patches cut out by hand."""
    convolution = nn.Sequential(
        nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 2, stride=2), nn.ReLU(True)
    )
    trunk = convolution if kind == "convolution" else AtEachPosition()
    network = architecture(vcl.Network(trunk), 4, {"a": 2})
    [site], prior = network.trunk.sites, random_posterior(network)
    x, y, gradients = torch.randn(7, 4), torch.arange(7) % 2, []
    schedule = vcl.Schedule(start="posterior", variances="natural")

    def watch(module, inputs, output):
        output.register_hook(gradients.append)

    with pyro.get_param_store().scope(), fitting():
        method = SVIMethod(vcl.AutoEigen, point_scale=0.02)
        projection = method.projection(Problem(network, prior, {"a": (x, y)}, schedule))
        projection.before_epoch(0, 1)
        before, (u, v) = projection.posterior(), projection.guide.rotations[site]
        projection.fit.model.get_submodule(site.removesuffix(".weight")).register_forward_hook(
            watch
        )
        projection.svi.optim.follow(schedule, 0, 100)
        projection.step(next(projection.batches()))
        after = projection.posterior()

    a = F.pad(x.view(14, 2), (0, 1), value=1.0) @ after.bases[site]
    g = (gradients[0].mT if kind == "convolution" else gradients[0]).reshape(14, 3)
    target = (
        u.T**2 @ prior[site].scale ** -2 @ v**2 + (a**2).T @ (g @ after.output_bases[site]) ** 2
    )
    assert (u.abs() > 0.1).sum() > 3 and (v.abs() > 0.1).sum() > 3
    torch.testing.assert_close(
        after[site].scale ** -2, 0.9 * before[site].scale ** -2 + 0.1 * target
    )


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (Dense(3, 4), (5, 6, 3)),
        (as_bayesian(nn.Conv2d(4, 4, 2, padding=1, groups=2)), (3, 4, 2, 3)),
    ],
)
def test_a_sample_of_the_positions_has_the_sums_of_them_all(layer, shape):
    x = torch.randn(shape)
    curvature = torch.rand_like(layer.linear_map(x, torch.zeros(layer.shape))) ** 2

    def sums(rows):
        return sum(a.square().T @ g.square() for a, g in rows)

    expected = sums(layer.as_rows(x, curvature))
    assert len(next(layer.as_rows(x, curvature, 12))[0]) == 12
    found = sum(sums(layer.as_rows(x, curvature, 12)) for _ in range(500)) / 500
    torch.testing.assert_close(found, expected, rtol=0.1, atol=0.02)


def test_rotating_the_inputs_once_equals_rotating_each_batch(digits, monkeypatch, doubles):
    """A budget puts two heads' rows in one batch."""

    def posterior():
        schedule, coreset = vcl.Schedule(epochs=3, batch_size=100), vcl.Coreset("random", budget=40)
        learner = vcl.VCL(vcl.mlp(64, 5), guide="eigen", schedule=schedule, coreset=coreset)
        for task in digits[:2]:
            learner.observe(*task.train, task.head)
        return snapshot(learner.posterior)

    rotate, heads = EigenProjection._rotate_inputs, []

    def watched(projection):
        rotated = rotate(projection)
        heads.append(len(rotated))
        return rotated

    monkeypatch.setattr(EigenProjection, "_rotate_inputs", watched)
    once = posterior()
    assert heads == [1, 1, 2, 2]
    monkeypatch.setattr(EigenProjection, "_rotate_inputs", lambda _: {})
    torch.testing.assert_close(once, posterior(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("gain", "factor"), [(0.1, 1), (7, 1 / 8), (70, 1 / 64)])
def test_a_layer_whose_inputs_have_grown_takes_smaller_steps(gain, factor):
    """Adam's first step moves every weight by its rate."""
    x = 5 * torch.randn(256, 3).sign()
    trunk = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 2, bias=False))
    trunk[0].weight.data = gain * torch.eye(3)
    schedule = vcl.Schedule(epochs=1, lr=0.01)
    learner = vcl.VCL(trunk, guide="eigen", prior="normal", schedule=schedule)
    learner.observe(x, x[:, 0] > 0)
    for site, layer, rate in zip(learner.sites(), trunk, [0.01, 0.01 * factor], strict=True):
        moves = (learner.posterior.mean(site) - layer.weight.detach().T).abs()
        torch.testing.assert_close(moves, torch.full_like(moves, rate), rtol=0.01, atol=0)
