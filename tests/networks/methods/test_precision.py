"""Matrix products in bfloat16: when a fit uses them, and what they change."""

import json

import pytest
import torch
from helpers import assert_same, random_bases, snapshot

import pyro_vcl as vcl
from pyro_vcl.core.bases import IDENTITY
from pyro_vcl.networks.layers.draws import NoisyAffine
from pyro_vcl.networks.layers.kl import MeanAndKL, NormalPrior, VarianceAndKL, Variances
from pyro_vcl.networks.methods import precision

PIXELS = torch.randint(256, (20, 128), dtype=torch.uint8, generator=torch.Generator())
LABELS = torch.arange(20) % 2


def fitted(x=PIXELS, width=128, likelihood=None, **schedule):
    schedule = vcl.Schedule(epochs=2, **schedule)
    learner = vcl.VCL(vcl.mlp(128, width), likelihood=likelihood, schedule=schedule)
    return learner.observe(x, LABELS)


@pytest.mark.parametrize(
    ("is_native", "case", "expected"),
    [
        (True, {}, "bfloat16"),
        (False, {}, "full"),
        (True, {"precision": "full"}, "full"),
        (True, {"x": PIXELS / 255}, "full"),
        (True, {"likelihood": vcl.Gaussian()}, "full"),
        (True, {"variances": "adam"}, "full"),
        (True, {"width": 8}, "full"),
        (False, {"precision": "bfloat16", "width": 8, "x": PIXELS / 255}, "bfloat16"),
    ],
)
def test_a_fit_records_the_precision_that_it_had(is_native, case, expected, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda: is_native)
    learner = fitted(**case)
    learner.save("model.safetensors")
    assert vcl.VCL.load("model.safetensors").history[0].precision == expected
    ours, full = (
        snapshot(learner.posterior),
        snapshot(fitted(**case | {"precision": "full"}).posterior),
    )
    if expected == "full":
        assert_same(ours, full)
    else:
        assert not torch.equal(ours["trunk.0.weight"][0], full["trunk.0.weight"][0])


def test_a_run_records_it_too(cli):
    results = json.loads(cli("train --order 0/1 --epochs 1 --precision bfloat16 --json").stdout)
    assert results["config"]["precision"] == results["history"][0]["precision"] == "bfloat16"


@pytest.mark.parametrize("is_rotated", [False, True])
def test_the_kl_is_unchanged_and_the_rest_is_right_to_two_digits(is_rotated):
    x, loc, log_scale = torch.rand(30, 40), torch.randn(41, 20) / 6, -3 - torch.rand(41, 20)
    inputs = [tensor.requires_grad_() for tensor in (x, loc, log_scale)]
    prior = NormalPrior(torch.randn(41, 20), torch.rand(41, 20) + 0.5)
    rotation = random_bases((41, 20)) if is_rotated else IDENTITY
    u, v = rotation

    def results(dtype):
        torch.manual_seed(1)
        variances = Variances(log_scale, prior, rotation, dtype)
        variance, of_variances = VarianceAndKL.apply(log_scale, variances)
        mean, minus_kl = MeanAndKL.apply(loc, of_variances, prior, dtype)
        rotated = (x @ u[:-1] + u[-1]).to(dtype) if is_rotated else None
        output = NoisyAffine.apply(
            x, mean, variance, None, rotated, v.to(dtype) if is_rotated else None
        )
        return minus_kl, output, *torch.autograd.grad(output.sin().sum(), inputs)

    (kl, *low), (full_kl, *full) = results(torch.bfloat16), results(torch.float32)
    assert kl == full_kl
    for found, expected in zip(low, full, strict=True):
        assert 0 < (found - expected).norm() < 0.01 * expected.norm()
