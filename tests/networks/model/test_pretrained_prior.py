"""The `pretrained` prior: a Normal around a network's present weights."""

import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, quick_learner, snapshot
from networks import FLOATS, Y
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.networks.model.priors import centred_deviation, layer_prior


def matrix(linear):
    return torch.cat([linear.weight.T, linear.bias[None]]).detach()


def test_two_tasks_reach_the_closed_form_posterior():
    """The head is pinned to the identity, so the trunk is a linear regression."""
    trunk, x = nn.Linear(3, 1), torch.randn(200, 3)
    y = 0.1 * torch.randn(200) + x[:, 0]
    prior = {"trunk": "pretrained", "*": dist.Normal(torch.tensor([[1.0], [0.0]]), 1e-4)}
    schedule = vcl.Schedule(epochs=300, lr=0.02)
    learner = vcl.VCL(
        trunk, prior=prior, guide="eigen", likelihood=vcl.Gaussian(0.3), schedule=schedule
    )
    learner.observe(x[:100], y[:100]).observe(x[100:], y[100:])

    present, a = matrix(trunk)[:, 0], torch.cat([x, torch.ones(200, 1)], 1)
    prior_precision = 1 / (0.01 * present.square().mean())
    covariance = (prior_precision * torch.eye(4) + a.T @ a / 0.3**2).inverse()
    mean = covariance @ (prior_precision * present + a.T @ y / 0.3**2)
    deviation, [site] = covariance.diag().sqrt(), learner.sites()
    assert ((learner.posterior.mean(site)[:, 0] - mean).abs() < deviation / 2).all()
    torch.testing.assert_close(learner.posterior.stddev(site)[:, 0], deviation, rtol=0.1, atol=0)


def test_zeros_take_the_size_of_a_random_start_and_heads_the_standard_normal():
    prior = vcl.NamedPrior("pretrained", 2.0)
    adapter = centred_deviation(prior, "trunk.lora_B.weight", torch.zeros(4, 9), is_wide=False)
    assert adapter == pytest.approx(2 * 0.1 / 4**0.5)
    assert layer_prior(prior, "heads.0.0.weight", (4, 9), "cpu").stddev.unique() == 1


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker", "delta"])
def test_small_weights_stay_within_their_prior_from_the_first_steps(guide):
    trunk = nn.Linear(4, 8)
    nn.init.normal_(trunk.weight, std=1e-3)
    nn.init.zeros_(trunk.bias)
    learner = quick_learner(trunk, prior="pretrained", guide=guide, point_scale=1e-4)
    posterior, [site] = learner.observe(FLOATS, Y).posterior, learner.sites()
    assert (posterior.mean(site) - matrix(trunk)).abs().max() < 1e-4
    assert posterior.stddev(site).max() < 1.5e-4


def test_an_embeddings_unused_rows_keep_their_pretrained_values():
    trunk, ids = nn.Embedding(50, 2), Y[:, None]
    learner = quick_learner(trunk, prior="pretrained").observe(ids, Y)
    assert_same(learner.posterior.mean("trunk.weight")[2:], trunk.weight.detach()[2:])


def test_a_loaded_learner_goes_on_alike_whatever_weights_its_network_comes_with():
    learner, other = quick_learner(nn.Linear(4, 2), prior="pretrained"), nn.Linear(4, 2)
    learner.observe(FLOATS, Y).save("model")
    loaded = vcl.VCL.load("model", network=other)
    assert_same(*(snapshot(each.observe(-FLOATS, Y).posterior) for each in (loaded, learner)))


def test_a_network_with_no_weights_yet_is_refused():
    with pytest.raises(vcl.InputError, match=r"trunk\.0\.weight has none yet"):
        quick_learner(vcl.mlp(12, 3), prior="pretrained").observe(FLOATS, Y)
