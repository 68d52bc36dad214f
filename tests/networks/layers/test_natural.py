"""Natural-gradient steps on the variances, against hand-written updates and closed forms."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from helpers import architecture, assert_same, snapshot
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.config.build import build_learner
from pyro_vcl.config.documents import read
from pyro_vcl.config.recipes import resolve
from pyro_vcl.config.run import RunConfig
from pyro_vcl.core.projection import Inference, fitting
from pyro_vcl.networks.methods.projection import NetworkProjection
from pyro_vcl.networks.model.multi_head import MultiHead

TRUNK, HEAD = "trunk.0.weight", "heads.0.0.weight"


def random_posterior(network):
    sites = network.sites(network.heads).items()
    scales = {name: 0.2 + 0.3 * torch.rand(site.shape) for name, site in sites}
    return vcl.Posterior([vcl.Diagonal(n, torch.randn_like(s), s) for n, s in scales.items()])


@pytest.mark.usefixtures("doubles")
@pytest.mark.parametrize("guide", [vcl.AutoMeanField, AutoNormal])
@pytest.mark.parametrize(("kl_weight", "particles"), [(1, 1), (0.25, 1), (1, 3)])
def test_one_step_is_vogns_update(guide, kl_weight, particles):
    """P ← (1 − ρ) P + ρ (P₀ + (N / batch) (a²)ᵀ g² / β), with g from plain autograd."""
    network = architecture(vcl.mlp(3, 4), 3, {"a": 3})
    prior, q = random_posterior(network), random_posterior(network)
    x, y = torch.randn(20, 3), torch.randint(3, (20,))
    schedule = vcl.Schedule(
        batch_size=5, kl_weight=kl_weight, start="posterior", variances="natural"
    )
    inference = Inference(guide, 0.02, loss=Trace_ELBO(num_particles=particles))
    with pyro.get_param_store().scope(), fitting():
        model = MultiHead(network, prior, ["a"])
        projection = NetworkProjection(model, prior, {"a": (x, y)}, inference, schedule, q)
        projection.svi.optim.follow(schedule, 50, 100)
        torch.manual_seed(1)
        projection.step({"a": (x[:5], y[:5])})
        after = projection.posterior()

    torch.manual_seed(1)
    curvature = {TRUNK: 0, HEAD: 0}
    for _ in range(particles):
        hidden, layers = x[:5].clone().requires_grad_(), {}
        for site in curvature:
            a = F.pad(hidden, (0, 1), value=1.0)
            mean = a @ q.mean(site)
            z = mean + (a**2 @ q.stddev(site) ** 2).sqrt() * torch.randn_like(mean)
            z.retain_grad()
            hidden, layers[site] = z.relu(), (a.detach(), z)
        F.cross_entropy(z, y[:5], reduction="sum").backward()
        for site, (a, z) in layers.items():
            curvature[site] += 20 / 5 * (a**2).T @ z.grad**2 / kl_weight / particles
    for site, data in curvature.items():
        expected = 0.9 * q.stddev(site) ** -2 + 0.1 * (prior.stddev(site) ** -2 + data)
        torch.testing.assert_close(after.stddev(site) ** -2, expected)


@pytest.mark.usefixtures("doubles")
def test_the_means_gradients_are_the_elbos_own_in_every_kind_of_step():
    network = architecture(vcl.mlp(3, 4, 4), 3, {"a": 2})
    prior, data = random_posterior(network), {"a": (torch.randn(9, 3), torch.arange(9) % 2)}
    gradients = []
    for variances, step in (("adam", 0), ("natural", 0), ("natural", 1)):
        schedule = vcl.Schedule(start="posterior", variances=variances)
        with pyro.get_param_store().scope(), fitting():
            model, inference = MultiHead(network, prior, data), Inference(vcl.AutoMeanField, 0.02)
            projection = NetworkProjection(model, prior, data, inference, schedule)
            projection.svi.optim.follow(schedule, step, 1000)
            for number, loc in enumerate(projection.guide.locs.parameters()):
                loc.register_hook(lambda g, n=number: gradients[-1].update({n: g.clone()}))
            torch.manual_seed(1)
            gradients.append({})
            gradients[-1]["loss"] = projection.step(data)
    assert len(gradients[0]) == 4
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)


@pytest.mark.parametrize(("true_noise", "rows"), [(0.5, 600), (1.5, 600), (0.1, 40)])
def test_linear_regression_reaches_the_mean_field_closed_form(true_noise, rows):
    """Also where the assumed noise is wrong, and through a second batch."""
    schedule = vcl.Schedule(epochs=600 * 256 // max(rows, 256), lr=0.02)
    learner = vcl.VCL(vcl.mlp(4), likelihood=vcl.Gaussian(0.5), schedule=schedule)
    mixing, weights = torch.eye(4) + 0.3 * torch.randn(4, 4), 0.5 * torch.randn(4)
    mean, precision = torch.zeros(5), torch.ones(5)
    for _ in range(2 if rows < 100 else 1):
        x = torch.randn(rows, 4) @ mixing
        y = x @ weights + true_noise * torch.randn(rows)
        a = F.pad(x, (0, 1), value=1.0)
        full = precision.diag() + a.T @ a / 0.25
        mean, precision = torch.linalg.solve(full, precision * mean + a.T @ y / 0.25), full.diag()
        learner.observe(x, y)
    assert learner.posterior.stddev(HEAD)[:, 0] == pytest.approx(precision**-0.5, rel=0.03)
    errors = (learner.posterior.mean(HEAD)[:, 0] - mean) * precision.sqrt()
    assert errors.abs().max() < 0.3
    assert all(fit.converged for fit in learner.history)


@pytest.mark.parametrize("loss", [Trace_ELBO, pyro.infer.TraceGraph_ELBO])
def test_each_particle_has_its_own_curvature(loss):
    x = torch.randn(40, 2)
    parts = {"likelihood": vcl.Gaussian(0.5), "schedule": vcl.Schedule(epochs=150)}
    learner = vcl.VCL(vcl.mlp(2), loss=loss(num_particles=2), **parts).observe(x, x[:, 0])
    expected = (1 + x.square().sum(0) / 0.25) ** -0.5
    assert learner.posterior.stddev(HEAD)[:2, 0] == pytest.approx(expected, rel=0.01)


def test_heads_that_share_a_batch_each_get_their_own_curvature():
    """A budget evicts rows of the first head, which are learned beside the second's."""
    x = torch.randn(2, 40, 2)
    schedule = vcl.Schedule(epochs=300, lr=0.03)
    coreset = vcl.Coreset("random", budget=20)
    parts = {"likelihood": vcl.Gaussian(0.5), "schedule": schedule, "coreset": coreset}
    learner = vcl.VCL(vcl.mlp(2), **parts).observe(x[0], x[0, :, 0], "a")
    learner.observe(x[1], x[1, :, 1], "b")
    for number, head in enumerate("ab"):
        learned = x[number].square().sum(0) - learner.memory[head][0].square().sum(0)
        stddev = learner.posterior.stddev(f"heads.{number}.0.weight")[:2, 0]
        assert stddev == pytest.approx((1 + learned / 0.25) ** -0.5, rel=0.01)


@pytest.mark.parametrize(
    ("prior", "optimum"), [(dist.Normal(0.0, 0.7), 0.7), (dist.Laplace(0.0, 0.5), 0.627)]
)
def test_a_blank_pixel_keeps_the_prior_and_others_narrow(digits, prior, optimum):
    """The Normal that is nearest to Laplace(0, b) has the deviation b √(π/2)."""
    x, y = digits[0].train
    schedule = vcl.Schedule(epochs=500, batch_size=None, lr=0.01)
    learner = vcl.VCL(vcl.mlp(64, 30), prior=prior, schedule=schedule).observe(x, y)
    stddev = learner.posterior.stddev(TRUNK)[:-1]
    assert stddev[(x == 0).all(0)].mean() == pytest.approx(optimum, rel=0.1)
    assert stddev.min() < optimum / 2


@pytest.mark.parametrize(
    "parts",
    [
        {"guide": "delta"},
        {"optim": pyro.optim.Adam({"lr": 0.01})},
        {"loss": pyro.infer.RenyiELBO(num_particles=2)},
    ],
    ids=["point", "optim", "loss"],
)
def test_where_natural_steps_cannot_apply_the_fit_is_adams(digits, parts):
    def posterior(**schedule):
        learner = vcl.VCL(
            vcl.mlp(64, 4), schedule=vcl.Schedule(epochs=2, lr=0.01, **schedule), **parts
        )
        return snapshot(learner.observe(*digits[0].train).observe(*digits[1].train).posterior)

    assert_same(posterior(), posterior(start="posterior"))


def test_a_convolution_keeps_adam_beside_natural_dense_layers(digits):
    trunk = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 2, 5))
    schedule = vcl.Schedule(epochs=100, batch_size=None)
    posterior = vcl.VCL(trunk, schedule=schedule).observe(*digits[0].train).posterior
    reach = math.exp(-4 + 100 * 2 * 5e-3)
    assert posterior.stddev("trunk.1.weight").max() < reach < posterior.stddev(HEAD).min()


@given(st.integers(1, 3000))
def test_a_fit_of_150_steps_or_more_forgets_its_start(steps):
    rates = [vcl.Schedule().natural_rate_at(step, steps) for step in range(steps)]
    assert max(rates) <= 0.1 + 1e-9
    assert steps < 150 or math.exp(8) * math.prod(1 - rate for rate in rates) < 0.01


@pytest.mark.parametrize("tasks", ["split-mnist", "split-digits", "split-notmnist"])
def test_python_and_the_command_line_share_a_default(tasks):
    configured = build_learner(resolve([{"tasks": tasks}], RunConfig), 5, "cpu")
    plain = vcl.VCL(vcl.mlp(5))
    for part in ("schedule", "refinement", "init_epochs", "guide", "centre_prior"):
        assert getattr(configured, part) in (getattr(plain, part), "normal")
    assert plain.schedule.variances == "natural" and plain.schedule.weights == (1, 1)


def test_early_stop_and_older_configs_keep_the_first_releases_schedule(tmp_path):
    (tmp_path / "old.toml").write_text("format = 1")
    flags = {"tasks": "split-mnist"}
    config = resolve([read("early-stop"), flags], RunConfig)
    old = resolve([read(tmp_path / "old.toml"), flags], RunConfig)
    assert config == old.model_copy(update={"temperature": None})
    assert (config.shared_layers, config.width, config.init_epochs) == (2, 256, 3)
    learner = build_learner(config, 5, "cpu")
    assert learner.schedule == vcl.Schedule(
        epochs=10, lr=1e-2, start="capped", start_log_variance=-11, variances="adam"
    )
    assert (learner.refinement.epochs, learner.refinement.lr) == (100, 2e-3)


@pytest.mark.parametrize(
    "parts",
    [
        {"guide": "low-rank", "schedule": vcl.Schedule(variances="adam")},
        {"optim": pyro.optim.Adam({})},
    ],
)
def test_adam_and_other_optimizers_keep_the_first_releases_defaults(parts):
    learner = vcl.VCL(vcl.mlp(5), **parts)
    assert (learner.schedule.lr, learner.schedule.passes(1), learner.init_epochs) == (2e-3, 500, 3)
    assert (learner.refinement.lr, learner.refinement.epochs) == (1e-3, 100)


def test_a_guide_brings_its_own_optimiser_where_a_schedule_is_silent():
    learner = vcl.VCL(vcl.mlp(5), guide="tempered", schedule=vcl.Schedule(epochs=3))
    assert learner.schedule == vcl.Schedule(epochs=3, lr=4e-3, start="capped", variances="adam")
    learner.schedule = vcl.Schedule(lr=5e-3, variances="natural")
    assert (learner.schedule.lr, learner.schedule.variances) == (5e-3, "natural")


def test_natural_steps_on_the_kl_alone_return_to_the_prior():
    schedule = vcl.Schedule(objective="kl", epochs=300)
    learner = vcl.VCL(vcl.mlp(2), prior=dist.Normal(0.0, 0.5), schedule=schedule)
    stddev = learner.observe(torch.eye(2), [0, 1]).posterior.stddev("heads.0.0.weight")
    assert learner.history[0].variances == "natural"
    torch.testing.assert_close(stddev, torch.full_like(stddev, 0.5), rtol=1e-3, atol=0)


def test_natural_steps_are_refused_for_a_guide_that_cannot_take_them(cli):
    cli("train --guide low-rank --variances natural", fails="Use --variances separate")
    cli("train --method ewc --variances natural", fails="Use --variances adam")


@pytest.mark.parametrize(("heads", "steps"), [("ab", 20), ("aa", 300)])
def test_a_shared_head_gets_a_longer_refinement(digits, heads, steps):
    learner = vcl.VCL(vcl.mlp(64, 3), coreset=vcl.Coreset("random", 5, use="refine"))
    learner.schedule, seen = vcl.Schedule(epochs=1), set()
    for task, head in zip(digits, heads, strict=False):
        learner.observe(*task.train, head)
    learner.refine("a", progress=lambda phase, done, steps, loss: seen.add(steps))
    assert seen == {steps}


def test_a_refinement_never_restarts_the_variances(digits):
    parts = {"schedule": vcl.Schedule(epochs=100), "refinement": vcl.Schedule(epochs=1)}
    learner = vcl.VCL(vcl.mlp(64, 3), coreset=vcl.Coreset("random", 5), **parts)
    before = learner.observe(*digits[0].train).posterior.stddev(TRUNK)
    assert before.max() > 0.9 and learner.refine().stddev(TRUNK).max() > 0.9


def test_a_centred_prior_still_gets_its_maximum_likelihood_start():
    configured = build_learner(resolve([{"centre_prior": True}], RunConfig), 5, "cpu")
    learners = configured, vcl.VCL(vcl.mlp(5), guide="delta"), vcl.VCL(vcl.mlp(5))
    assert [learner.init_epochs for learner in learners] == [3, 3, 0]
