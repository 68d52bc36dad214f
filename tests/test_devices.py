"""Placement, checked on any machine, and real runs where there is a CUDA GPU."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import architecture, assert_same, quick_learner, snapshot, teach
from pyro.infer import SVI, Trace_ELBO
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.catalogue import GUIDES
from pyro_vcl.core.elbo import DeviceELBO
from pyro_vcl.core.projection import Projection, fitting
from pyro_vcl.networks.coresets import SELECTORS
from pyro_vcl.networks.methods import basis
from pyro_vcl.networks.methods.base import Method, Problem
from pyro_vcl.networks.methods.svi import SVIMethod
from pyro_vcl.networks.model.priors import FAMILIES, layer_prior

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
META = torch.device("meta")


@pytest.mark.parametrize("guide", [n for n in GUIDES if not issubclass(GUIDES[n].load(), Method)])
@pytest.mark.parametrize("kind", ["dense", "convolution", "regression"])
def test_a_step_stays_on_its_device_and_never_reads_a_value(guide, kind, monkeypatch):
    """Meta tensors hold no values, so any wait for the host would raise."""
    x, y = torch.empty(9, 16, dtype=torch.uint8, device=META), torch.empty(9, device=META).long()
    trunk = nn.Sequential(nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 2, 3))
    network = vcl.Network(trunk) if kind == "convolution" else vcl.mlp(16, 4, 4)
    monkeypatch.setattr(basis, "moments", lambda *_: None)  # a check before the first step
    with pyro.get_param_store().scope(), fitting():
        network = architecture(network, 16, {"a": 2, "b": 2}, device=META)
        if kind == "regression":
            network, y = replace(network, likelihood=vcl.Gaussian()), torch.empty(9, 2, device=META)
        sites = network.sites("ab").items()
        ones = {name: torch.ones(site.shape, device=META) for name, site in sites}
        prior = vcl.Posterior([vcl.Diagonal(name, one, one) for name, one in ones.items()])
        method, schedule = (
            SVIMethod(GUIDES[guide].load(), point_scale=1),
            vcl.Schedule(batch_size=8),
        )
        projection = method.projection(
            Problem(network, prior, dict.fromkeys("ab", (x, y)), schedule)
        )
        projection.before_epoch(0, passes=1)
        projection.tally.reads_kl = True
        for step, batch in enumerate(projection.batches()):  # the first moves the variances
            projection.svi.optim.follow(schedule, step, 1200)
            assert projection.step(batch).is_meta
    assert step == 2 and len(projection.svi.optim._state) > 0


@pytest.mark.parametrize("is_reparameterized", [True, False])
def test_the_loss_that_stays_on_the_device_is_pyros(is_reparameterized):
    def model():
        pyro.sample(
            "y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=torch.ones(())
        )

    def guide():
        normal = dist.Normal(pyro.param("loc", torch.zeros(())), 0.5)
        pyro.sample("z", normal.has_rsample_(is_reparameterized))

    def steps(loss):
        with pyro.get_param_store().scope():
            torch.manual_seed(1)
            svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.1}), loss)
            return [float(svi.step()) for _ in range(3)], pyro.param("loc").item()

    torch.testing.assert_close(steps(DeviceELBO()), steps(Trace_ELBO()), rtol=1e-6, atol=1e-6)


def test_off_the_cpu_the_loss_is_read_seldom_and_divergence_is_caught_in_its_epoch():
    class Scripted(Projection):
        def __init__(self):
            self.fit = SimpleNamespace(model=SimpleNamespace(device=META))
            self.svi = SimpleNamespace(optim=None)

        def step(self, batch):
            return torch.tensor(batch)

    losses, shown = [float(step) for step in range(1, 241)], []
    losses[114] = math.nan
    with pytest.raises(vcl.DivergenceError, match="step 115 of 240"):
        epochs = losses[:120], losses[120:]
        Scripted().optimise(epochs, 240, vcl.Schedule(), lambda *step: shown.append(step[-1]))
    assert len(shown) == 120 and sorted(set(shown)) == [1, 51, 101]


@pytest.mark.parametrize("name", FAMILIES)
def test_priors_move_to_the_device(name):
    with pyro.validation_enabled(False):
        assert (
            layer_prior(name, "site", (3, 2), META).log_prob(torch.empty(3, 2, device=META)).is_meta
        )


@pytest.mark.parametrize("name", ["random", "balanced"])
def test_selectors_stay_on_the_device_and_never_read_a_value(name):
    x, y = torch.empty(20, 3, device=META), torch.empty(20, dtype=torch.long, device=META)
    assert SELECTORS[name](x, y, 5).device == META


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker", "diagonal", "delta", "exact"])
def test_nothing_lands_on_the_default_device(digits, guide):
    """With meta as the default, a tensor made without naming its device breaks a CPU run."""
    network = vcl.random_features(64, 8) if guide == "exact" else vcl.mlp(64, 3)

    def run():
        learner = quick_learner(network, 1, guide=guide, coreset=vcl.Coreset("kcenter", budget=9))
        teach(learner, digits[:2]).observe(digits[2].train[0], digits[2].train[1] + 2, "0/1")
        return learner.predict(digits[0].test[0], "0/1", draws=2).probs

    expected = run()
    with META:
        actual = run()
    assert_same(actual, expected)


@needs_cuda
@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker", "low-rank", "delta"])
def test_a_model_learns_on_cuda_and_moves_between_devices(digits, guide):
    coreset, schedule = vcl.Coreset("kcenter", budget=40), vcl.Schedule(epochs=50, kl_weight=0.01)
    learner = quick_learner(
        vcl.mlp(64, 50), guide=guide, coreset=coreset, schedule=schedule, device="cuda"
    )
    x, y = digits[1].test
    prediction = teach(learner, digits[:2]).predict(x, "2/3")
    assert prediction.probs.is_cuda and learner.memory["0/1"][0].is_cuda
    assert (prediction.labels.cpu() == y).float().mean() > 0.85
    learner.save("gpu.safetensors")
    on_cpu = vcl.VCL.load("gpu.safetensors")
    on_cpu.save("cpu.safetensors")
    back = vcl.VCL.load("cpu.safetensors", device="cuda")
    assert_same(snapshot(back.posterior), snapshot(learner.posterior))
    means = [model.predict(x, "2/3", draws=0).probs.cpu() for model in (on_cpu, learner)]
    torch.testing.assert_close(*means, atol=1e-3, rtol=0)


@needs_cuda
def test_the_command_trains_on_cuda(cli):
    assert (
        '"complete": true' in cli("train --device cuda --coreset kcenter --size 20 --json").stdout
    )


@needs_cuda
def test_a_selector_may_use_numpy_on_cuda(digits):
    coreset = vcl.Coreset(lambda x, y, count: x.numpy().sum(1).argsort()[:count], 5)
    x, _ = teach(quick_learner(coreset=coreset, device="cuda"), digits[:1]).memory["0/1"]
    assert x.is_cuda and len(x) == 5
