"""`as_module`, on our own networks. Users' networks are in test_any_network.py."""

import pytest
import torch
from helpers import quick_learner

import pyro_vcl as vcl

X, Y = torch.linspace(0, 99, 24 * 64).sin().view(24, 64), torch.arange(24) % 3
NETWORKS = {
    "mlp": lambda: (vcl.mlp(64, 5, head=[4]), "eigen"),
    "cnn": lambda: (vcl.cnn((1, 8, 8), 2, 4), "kronecker"),
    "random features": lambda: (vcl.random_features(64, 9), "exact"),
    "patches": lambda: (vcl.patches(X, 3, shape=(1, 8, 8), flips=True), "exact"),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_module_is_the_mean_network_and_holds_only_torchs_classes(name):
    network, guide = NETWORKS[name]()
    learner = quick_learner(network, guide=guide).observe(X, Y, "a").observe(-X, Y % 2, "b")
    for head in learner.heads:
        module = learner.as_module(head)
        expected = learner.predict(X, head, draws=0, keep_outputs=True).outputs[0]
        torch.testing.assert_close(module(X), expected)
        assert all(type(part).__module__.startswith("torch.") for part in module.modules())


def test_seeded_modules_have_the_spread_of_the_predictions_draws():
    schedule = vcl.Schedule(epochs=30)
    learner = vcl.VCL(vcl.mlp(64), guide="eigen", schedule=schedule).observe(X, Y)
    drawn = torch.stack([learner.as_module(seed=seed)(X) for seed in range(200)])
    expected = learner.predict(X, draws=2000, keep_outputs=True).outputs
    torch.testing.assert_close(drawn.std(0), expected.std(0), rtol=0.2, atol=0)
    assert learner.as_module(seed=0)(X).equal(drawn[0])
