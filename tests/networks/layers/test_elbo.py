"""The objective that SVI optimises, against hand-written mathematics."""

from functools import partial
from operator import attrgetter

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from helpers import architecture, quick_learner, teach
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.core.bases import IDENTITY
from pyro_vcl.core.guides import start_at
from pyro_vcl.core.objective import WeighTerms
from pyro_vcl.core.optimizer import FusedAdam
from pyro_vcl.core.projection import Inference
from pyro_vcl.networks.layers.affine import Dense, as_bayesian, preactivation
from pyro_vcl.networks.layers.draws import NoisyAffine
from pyro_vcl.networks.layers.kl import MeanAndKL, NormalPrior, VarianceAndKL, Variances
from pyro_vcl.networks.layers.reparam import LocalReparameterization
from pyro_vcl.networks.methods.projection import NetworkProjection
from pyro_vcl.networks.model.multi_head import MultiHead
from pyro_vcl.networks.rows.batches import count_rows, shuffled_batches

pytestmark = pytest.mark.usefixtures("doubles")


def random_posterior(network, scale=0.3):
    sites = network.sites(network.heads).items()
    return vcl.Posterior(
        [
            vcl.Diagonal(n, torch.randn(s.shape), scale * (0.5 + torch.rand(s.shape)))
            for n, s in sites
        ]
    )


class Problem:
    """A 3-4-5 trunk with heads of 2 and 3 classes, at a random prior and a random guide."""

    def __init__(self, guide=vcl.AutoMeanField, first_prior=None, scale=0.3):
        network = architecture(vcl.mlp(3, 4, 5), 3, {"a": 2, "b": 3}, first_prior or "normal")
        self.data = {
            "a": (torch.randn(7, 3), torch.randint(2, (7,))),
            "b": (torch.randn(4, 3), torch.randint(3, (4,))),
        }
        self.prior = vcl.Posterior() if first_prior else random_posterior(network)
        self.q = random_posterior(network, scale)
        self.model = MultiHead(network, self.prior, self.data)
        self.guide = guide(self.model)
        self.guide(self.data, 11)
        start_at(self.guide, self.q)

    def pyro_loss(self, batch, total, **schedule):
        weights = vcl.Schedule(**schedule).weights
        with WeighTerms(*weights), LocalReparameterization(self.model.priors):
            return Trace_ELBO().differentiable_loss(self.model, self.guide, batch, total)

    def moments(self, site):
        return attrgetter(site)(self.guide.locs), attrgetter(site)(self.guide.scales)

    def layer(self, site, x):
        loc, scale = self.moments(site)
        x = F.pad(x, (0, 1), value=1.0)
        mean = x @ loc
        return mean + (x**2 @ scale**2).sqrt() * torch.randn(mean.shape)

    def hand_likelihood(self, total):
        x = torch.cat([x for x, _ in self.data.values()])
        hidden = self.layer("trunk.2.weight", self.layer("trunk.0.weight", x).relu()).relu()
        parts = zip(hidden.split([7, 4]), self.data.values(), strict=True)
        return (
            -total
            / 11
            * sum(
                F.cross_entropy(self.layer(f"heads.{k}.0.weight", h), y, reduction="sum")
                for k, (h, (_, y)) in enumerate(parts)
            )
        )

    def hand_kl(self):
        total = 0
        for site in self.prior:
            (m, s), m0, s0 = self.moments(site), self.prior[site].loc, self.prior[site].scale
            total += ((s0 / s).log() + (s**2 + (m - m0) ** 2) / (2 * s0**2) - 0.5).sum()
        return total

    def with_gradients(self, loss):
        parameters = list(self.guide.parameters())
        return loss.detach(), torch.autograd.grad(loss, parameters, materialize_grads=True)


@pytest.fixture(autouse=True)
def own_store():
    with pyro.get_param_store().scope():
        yield


@pytest.mark.parametrize("guide", [vcl.AutoMeanField, AutoNormal])
@pytest.mark.parametrize(
    ("schedule", "likelihood_weight", "kl_weight"),
    [
        ({}, 1, 1),
        ({"kl_weight": 0.1}, 1, 0.1),
        ({"objective": "likelihood"}, 1, 0),
        ({"objective": "kl"}, 0, 1),
    ],
)
def test_loss_and_gradients_equal_a_hand_written_elbo(
    guide, schedule, likelihood_weight, kl_weight
):
    problem = Problem(guide)
    torch.manual_seed(1)
    ours = problem.with_gradients(problem.pyro_loss(problem.data, 50, **schedule))
    torch.manual_seed(1)
    by_hand = kl_weight * problem.hand_kl() - likelihood_weight * problem.hand_likelihood(50)
    torch.testing.assert_close(ours, problem.with_gradients(by_hand))


@pytest.mark.parametrize("guide", [vcl.AutoMeanField, AutoNormal])
def test_a_prior_with_no_closed_form_keeps_a_draw_for_the_kl(guide):
    problem = Problem(guide, first_prior=dist.Laplace(0.0, 0.5))
    torch.manual_seed(1)
    ours = problem.with_gradients(problem.pyro_loss(problem.data, 50))
    torch.manual_seed(1)
    kl = 0
    for site in problem.model.active:
        q = dist.Normal(*problem.moments(site))
        weight = q.rsample()
        kl += (q.log_prob(weight) + 2 * weight.abs()).sum()  # Laplace(0, ½) has density e^(−2|w|)
    torch.testing.assert_close(ours, problem.with_gradients(kl - problem.hand_likelihood(50)))


def test_the_fast_guide_equals_autonormal_when_weights_are_drawn():
    class Stock(AutoNormal):
        scale_constraint = dist.constraints.positive

    results = []
    for guide in (vcl.AutoMeanField, Stock):
        torch.manual_seed(1)
        problem = Problem(guide)
        torch.manual_seed(2)
        loss = Trace_ELBO().differentiable_loss(problem.model, problem.guide, problem.data, 11)
        results.append(problem.with_gradients(loss))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("batch_size", [1, 4, 10])
def test_minibatches_weighted_by_size_average_to_the_full_batch(batch_size):
    problem = Problem(scale=1e-9)  # so that the noise, which differs between passes, vanishes
    batches = list(shuffled_batches(problem.data, batch_size))
    assert [count_rows(b) for b in batches] == [len(c) for c in torch.arange(11).split(batch_size)]
    average = sum(count_rows(b) / 11 * problem.pyro_loss(b, 11) for b in batches)
    full = problem.pyro_loss(problem.data, 11)
    actual, expected = problem.with_gradients(average), problem.with_gradients(full)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


def test_a_short_batch_moves_the_fit_in_proportion_to_its_size(monkeypatch):
    problem, gradients = Problem(), []

    def record(optimizer, parameters):
        gradients.append(sum(parameter.grad.abs().sum() for parameter in parameters))

    monkeypatch.setattr(FusedAdam, "__call__", record)
    losses = []
    for batch_size in (11, 44):
        with pyro.get_param_store().scope():
            torch.manual_seed(1)
            schedule = vcl.Schedule(batch_size=batch_size, variances="adam")
            data = {head: (x.repeat(9, 1), y.repeat(9)) for head, (x, y) in problem.data.items()}
            inference = Inference(AutoNormal, 0.02)
            projection = NetworkProjection(problem.model, problem.prior, data, inference, schedule)
            losses.append(projection.step(problem.data))
    assert losses[0] == pytest.approx(losses[1])
    torch.testing.assert_close(gradients[0], 4 * gradients[1])


def test_default_training_is_svi_steps_with_trace_elbo_and_autonormal(digits, monkeypatch):
    seen, step = [], SVI.step

    def spy(svi, *arguments):
        seen.append((type(svi.loss_and_grads.__self__), isinstance(svi.guide, AutoNormal)))
        return step(svi, *arguments)

    monkeypatch.setattr(SVI, "step", spy)
    teach(quick_learner(epochs=4, init_epochs=2), digits[:2])
    start, fits = (
        [(Trace_ELBO, False)] * 2 * 3,
        [(Trace_ELBO, True)] * 2 * 4 * 3,
    )  # 3 batches a pass
    assert seen == start + fits

    monkeypatch.setattr(SVI, "step", lambda *_: 0.0)
    short, long = (teach(quick_learner(epochs=n), digits[:1]).posterior for n in (1, 9))
    assert torch.equal(
        short.mean("trunk.0.weight"), long.mean("trunk.0.weight")
    )  # nothing else trains


def test_local_reparameterization_has_the_moments_of_weight_sampling():
    layer, x = Dense(3, 2), torch.randn(1, 3)
    loc, scale = torch.randn(layer.shape), torch.rand(layer.shape) + 0.2
    local = NoisyAffine.apply(x.expand(20_000, 3), loc, scale**2)
    weights = loc + scale * torch.randn(20_000, *layer.shape)
    sampled = torch.vmap(lambda weight: layer.linear_map(x, weight))(weights)[:, 0]
    torch.testing.assert_close(local.mean(0), sampled.mean(0), atol=0.08, rtol=0)
    torch.testing.assert_close(local.std(0), sampled.std(0), atol=0, rtol=0.03)


def test_a_convolutions_positions_share_one_draw_of_its_weights():
    """Or the ELBO would not be the true one. Here every position has the same inputs."""
    layer = as_bayesian(nn.Conv1d(1, 2, 2))
    layer._pyro_name, handler = "layer", LocalReparameterization({"layer.weight": None})
    with handler:
        pyro.sample(layer.site, dist.Normal(torch.zeros(layer.shape), 1.0).to_event())
        outputs = preactivation(layer, torch.ones(1, 1, 5), torch.zeros(layer.shape))
    assert outputs.abs().min() > 0
    torch.testing.assert_close(outputs, outputs[..., :1].expand(1, 2, 4))


def test_in_training_equal_rows_get_different_noise():
    problem = Problem()
    batch = {"a": (torch.ones(6, 3), torch.zeros(6, dtype=torch.long))}
    with pyro.poutine.trace() as tracer:
        pyro.poutine.block(hide_fn=lambda msg: msg["name"] != "y.0")(problem.pyro_loss)(batch, 6)
    assert len(tracer.trace.nodes["y.0"]["fn"].base_dist.logits.unique(dim=0)) == 6


def fused_draw(x, moments):
    return NoisyAffine.apply(x, *moments)


def plain_draw(layer, x, moments):
    stddev = layer.linear_map(x * x, moments[1]).clamp_min(1e-16).sqrt()
    noise = torch.empty_like(stddev)
    noise.as_strided((noise.numel(),), (1,)).normal_()
    return layer.linear_map(x, moments[0]) + stddev * noise


@pytest.mark.parametrize("bias", [True, False])
def test_the_fused_layer_equals_autograd(bias):
    layer, x = Dense(4, 3, bias), torch.randn(6, 4)
    x[-1] = 0  # with no bias, that row has no variance
    inputs = [t.requires_grad_() for t in (x, torch.rand(2, *layer.shape))]
    results = []
    for function in (fused_draw, partial(plain_draw, layer)):
        torch.manual_seed(1)
        output = function(*inputs)
        results.append((output, torch.autograd.grad(output.sin().sum(), inputs)))
    torch.testing.assert_close(*results)


def test_the_fused_kl_equals_torchs_and_its_gradient_equals_finite_differences():
    loc, log_scale = (torch.randn(3, 2, requires_grad=True) for _ in range(2))
    prior = dist.Normal(torch.randn(3, 2), torch.rand(3, 2) + 0.1)
    terms = NormalPrior(prior.loc, prior.scale)
    expected = torch.distributions.kl_divergence(dist.Normal(loc, log_scale.exp()), prior).sum()

    def fused(loc, log_scale):
        variances = Variances(log_scale, terms, IDENTITY, loc.dtype)
        variance, of_variances = VarianceAndKL.apply(log_scale, variances)
        mean, minus_kl = MeanAndKL.apply(loc, of_variances, terms, loc.dtype)
        return mean, variance, -minus_kl

    torch.testing.assert_close(fused(loc, log_scale), (loc, (2 * log_scale).exp(), expected))
    assert torch.autograd.gradcheck(fused, (loc, log_scale))


def test_fused_adam_equals_pyros():
    ends = []
    for optimizer in (FusedAdam(0.1), pyro.optim.Adam({"lr": 0.1})):
        parameters = [torch.linspace(-1, 2, n).requires_grad_() for n in (3, 5)]
        for _ in range(20):
            for parameter in parameters:
                parameter.grad = parameter.detach().cos()
            optimizer(parameters)
        ends.append(parameters)
    torch.testing.assert_close(*ends)


def test_the_rate_is_flat_then_falls_linearly():
    assert [vcl.Schedule(lr=1.0).lr_at(step, 8) for step in range(8)] == [1] * 5 + [0.75, 0.5, 0.25]
    assert vcl.Schedule(lr=1.0, lr_decay=False).lr_at(7, 8) == 1
