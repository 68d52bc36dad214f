"""Predictions through the network's tangent, against an explicit Jacobian."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import as_dense, random_posterior
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.networks.model import architecture, linearised


def with_one(x):
    return F.pad(x, (0, 1), value=1.0)


class AtEachPosition(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)

    def forward(self, x):
        return self.layer(x.view(-1, 2, 2)).tanh().flatten(1)


@pytest.mark.parametrize("route", ["closed form", "tangents", "many outputs", "whole networks"])
@pytest.mark.parametrize("positions", [1, 2])
def test_outputs_have_the_covariance_of_the_jacobian(positions, route, doubles, monkeypatch):
    whole_networks = route == "whole networks"
    if route == "tangents":
        monkeypatch.setattr(linearised, "JACOBIAN_FOR_A_DRAW", 0)
    if route == "many outputs":
        monkeypatch.setattr(linearised, "MOST_OUTPUTS", 1)
    trunk = AtEachPosition() if positions == 2 else nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    learner = vcl.VCL(trunk, likelihood=vcl.Gaussian(0.5), schedule=vcl.Schedule(epochs=1))
    x = torch.randn(3, 4)
    learner.observe(x, torch.randn(3, 2))
    q = random_posterior(learner._state.architecture)
    learner._state = replace(learner._state, posterior=q)

    def network(first, head):
        features = (with_one(x.view(3, positions, -1)) @ first).tanh().flatten(1)
        return (with_one(features) @ head).flatten()

    means = tuple(map(q.mean, q))
    jacobians = [each.flatten(1) for each in torch.autograd.functional.jacobian(network, means)]
    covariance = sum(
        j @ as_dense(q, site).covariance_matrix @ j.T for j, site in zip(jacobians, q, strict=True)
    )
    found = learner.predict(x, draws=2000, linearised=True, keep_outputs=whole_networks)
    deviations = covariance.diag().sqrt()
    torch.testing.assert_close(found.epistemic_stddev.flatten(), deviations, rtol=0.06, atol=0)
    assert ((found.mean.flatten() - network(*means)).abs() < 0.08 * deviations).all()
    if whole_networks:  # which keep the correlations between rows
        correlations = covariance / deviations.outer(deviations)
        torch.testing.assert_close(
            found.outputs.flatten(1).T.corrcoef(), correlations, atol=0.08, rtol=0
        )
    sampled = learner.predict(x, draws=2000).mean.flatten()
    assert ((sampled - network(*means)).abs() > 0.08 * deviations).any()


class Tokens(nn.Module):
    """One table is looked up twice, and all rows look up the same places of the other."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(5, 2), nn.Embedding(4, 2)

    def forward(self, ids):
        tokens = self.words(ids) + self.places(torch.arange(4))
        return tokens.tanh().sum(1) * self.words(ids[:, 0])


@pytest.mark.filterwarnings("error::UserWarning:torch", "error::UserWarning:pyro_vcl")
def test_large_tables_add_their_covariance_in_closed_form(doubles, monkeypatch):
    monkeypatch.setattr(architecture, "LARGE_TABLE", 0)
    network, schedule = vcl.Network(Tokens(), own_head=True), vcl.Schedule(epochs=1)
    learner = vcl.VCL(network, likelihood=vcl.Gaussian(0.5), schedule=schedule)
    ids = torch.tensor([[0, 1, 2, 3], [4, 4, 1, 4], [2, 0, 0, 2]])
    sites = sorted(learner.observe(ids, torch.randn(3, 2)).posterior)
    assert sorted(learner._state.architecture.large_tables) == sites
    q = vcl.Posterior(
        [
            vcl.Diagonal(s, torch.randn(n, 2), torch.rand(n, 2))
            for s, n in zip(sites, (4, 5), strict=True)
        ]
    )
    learner._state = replace(learner._state, posterior=q)
    covariances, root = [], linearised._root
    monkeypatch.setattr(linearised, "_root", lambda each: covariances.append(each) or root(each))
    monkeypatch.delattr(linearised.Tangent, "along")
    learner.predict(ids, linearised=True)

    def plain(places, words):
        return (words[ids] + places).tanh().sum(1) * words[ids[:, 0]]

    jacobians = torch.autograd.functional.jacobian(plain, tuple(map(q.mean, sites)))
    roots = [(j * q.stddev(site)).flatten(2) for j, site in zip(jacobians, sites, strict=True)]
    torch.testing.assert_close(covariances, [sum(each @ each.mT for each in roots)])


def test_a_layer_with_no_forward_mode_has_the_tangent_of_its_plain_twin():
    class Plain(nn.Embedding):
        def forward(self, ids):
            return self.weight[ids].mean(1)

    ids, found = torch.randint(6, (12, 3)), []
    for kind in (nn.EmbeddingBag, Plain):
        torch.manual_seed(0)
        trunk = nn.Sequential(kind(6, 4), nn.Tanh())
        learner = vcl.VCL(trunk, guide="kronecker", schedule=vcl.Schedule(epochs=2))
        found.append(learner.observe(ids, ids[:, 0] > 2).predict(ids, draws=5).probs)
    torch.testing.assert_close(*found, atol=0.01, rtol=0)


@pytest.mark.parametrize(("guide", "default"), [("kronecker", True), ("eigen", False)])
def test_only_a_posterior_from_a_curvature_is_linearised_by_default(guide, default):
    x = torch.randn(20, 3)
    learner = vcl.VCL(vcl.mlp(3, 4), guide=guide, schedule=vcl.Schedule(epochs=2))
    usual = learner.observe(x, x[:, 0] > 0).predict(x, seed=0).probs
    assert usual.equal(learner.predict(x, linearised=default, seed=0).probs)
    assert not usual.equal(learner.predict(x, linearised=not default, seed=0).probs)


class Attending(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.layer = how, nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        if self.how == "by hand":
            x = self.layer(x, x[:, :1], x[:, :1])[0] + x
            heads = x.unflatten(2, (2, 2)).transpose(1, 2)
            return ((heads @ heads.mT).softmax(-1) @ heads).mean(2).flatten(1)
        return self.layer(x, x, x, need_weights=self.how == "with weights")[0].mean(1)


@pytest.mark.parametrize("how", ["fused", "with weights", "by hand"])
def test_long_rows_share_a_pass_with_fewer_draws(how, monkeypatch):
    """Their scores outgrow every activation, and the first task's rows may have been short."""
    monkeypatch.setattr(linearised, "JACOBIAN_FOR_A_DRAW", 0)
    monkeypatch.setattr(linearised, "GROUP_FLOATS", 2**17)
    sizes, in_groups = [], linearised.in_groups
    monkeypatch.setattr(linearised, "in_groups", lambda *a: sizes.append(a[2]) or in_groups(*a))
    learner = vcl.VCL(Attending(how), guide="kronecker", schedule=vcl.Schedule(epochs=1))
    learner.observe(torch.randn(8, 3, 4), torch.arange(8) % 2)
    rows, heads, length = 4, 2, 32
    learner.predict(torch.randn(rows, length, 4), draws=4)
    assert sizes[-1] == 2**17 // (rows * heads * length**2)
