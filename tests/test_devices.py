"""Placement, checked on any machine, and real runs where there is a CUDA GPU."""

import pyro
import pytest
import torch
from helpers import architecture, assert_same, quick_learner, snapshot, teach
from pyro import poutine

import pyro_vcl as vcl
from pyro_vcl.networks.coresets import SELECTORS
from pyro_vcl.networks.layers.reparam import LocalReparameterization
from pyro_vcl.networks.model.multi_head import MultiHead
from pyro_vcl.networks.model.priors import FAMILIES, layer_prior
from pyro_vcl.networks.rows.batches import shuffled_batches

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
META = torch.device("meta")


def test_a_step_stays_on_its_device_and_never_reads_a_value():
    """Meta tensors hold no values, so any wait for the host would raise."""
    x, y = torch.empty(9, 5, dtype=torch.uint8, device=META), torch.empty(9, device=META).long()
    with pyro.get_param_store().scope(), pyro.validation_enabled(False):
        network = architecture(vcl.mlp(5, 4, 4), 5, {"a": 2, "b": 2}, device=META)
        model = MultiHead(network, vcl.Posterior(), "ab")
        batch = next(shuffled_batches({"a": (x, y), "b": (x, y)}, 8))
        guide = vcl.AutoMeanField(model)
        guide(batch, 18)
        with LocalReparameterization(model.priors):
            guide_trace = poutine.trace(guide).get_trace(batch, 18)
            trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(batch, 18)
        trace = poutine.util.prune_subsample_sites(trace)
        trace.compute_log_prob()
        terms = [site["log_prob_sum"] for site in trace.nodes.values() if site["type"] == "sample"]
        sum(terms).backward()
    assert {term.device for term in terms} == {META}
    assert {parameter.grad.device for parameter in guide.parameters()} == {META}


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


@pytest.mark.parametrize("guide", ["normal", "kronecker", "diagonal", "delta", "exact"])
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
@pytest.mark.parametrize("guide", ["normal", "kronecker", "low-rank", "delta"])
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
