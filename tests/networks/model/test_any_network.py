"""Every trainable parameter of a user's network gets a posterior, or the network is refused."""

import copy
import json
import math

import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, quick_learner
from networks import FLOATS, IDS, NETWORKS, Of, Y
from pyro.infer.autoguide import AutoDelta
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.networks.methods import svi


def outputs(learner, x, **options):
    return learner.predict(x, draws=0, keep_outputs=True, **options).outputs[0]


@pytest.mark.filterwarnings("ignore:The batch norms")
@pytest.mark.parametrize("name", NETWORKS)
def test_every_parameter_is_learned_saved_and_exported(name):
    build, x = NETWORKS[name]
    trunk = build()
    before = {key: value.clone() for key, value in trunk.state_dict().items()}
    learner = quick_learner(trunk, 2, guide="eigen", coreset=vcl.Coreset("kcenter", 4))
    learner.observe(x, Y)
    sizes = [learner.posterior.mean(site).numel() for site in learner.sites()]
    assert sum(sizes) == sum(p.numel() for p in trunk.parameters()) and learner.fixed() == []
    assert_same(dict(trunk.state_dict()), before)
    assert all(parameter.grad is None for parameter in trunk.parameters())

    learner.save("model")
    loaded = vcl.VCL.load("model", network=build())
    assert_same(loaded.predict(x, draws=2).probs, learner.predict(x, draws=2).probs)

    # The user's own class, with the posterior's means written into it, is the oracle.
    module = loaded.as_module()
    found = module(**x) if name == "dict" else module(*x) if name == "tuple" else module(x)
    torch.testing.assert_close(found, outputs(learner, x))
    exported = module.get_submodule("trunk").named_parameters()
    assert not [key for key, value in exported if value.equal(before[key])]


@pytest.mark.parametrize("guide", ["normal", "kronecker", "low-rank", "delta"])
@pytest.mark.parametrize("name", ["gru", "embedding", "bare"])
def test_other_guides_carry_them_to_a_second_task(guide, name):
    build, x = NETWORKS[name]
    learner = quick_learner(build(), 1, guide=guide, init_epochs=0)
    learner.observe(x, Y, "a").observe(x[1:], 1 - Y[1:], "b")
    torch.testing.assert_close(learner.as_module("a")(x), outputs(learner, x, head="a"))


def test_a_bare_parameter_reaches_its_closed_form_posterior_over_two_tasks():
    """The head is pinned to the identity, so the parameter is the mean of a Normal."""
    trunk = Of(lambda self, x: x + self.mean, mean=nn.Parameter(torch.zeros(1)))
    prior = {"trunk": "normal", "*": dist.Normal(torch.tensor([[1.0], [0.0]]), 1e-3)}
    schedule = vcl.Schedule(epochs=400, lr=0.05)
    learner = vcl.VCL(trunk, prior=prior, likelihood=vcl.Gaussian(1.0), schedule=schedule)
    y = 2 + torch.randn(20)
    for part in y.split(10):
        learner.observe(torch.zeros(10, 1), part)
    deviation = 1 / math.sqrt(21)
    mean, stddev = map(float, learner.posterior["trunk.mean"].marginal("trunk.mean"))
    assert mean == pytest.approx(float(y.sum()) / 21, abs=deviation / 2)
    assert stddev == pytest.approx(deviation, rel=0.3)


def test_what_is_frozen_or_needs_no_gradient_stays_fixed():
    trunk = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4))
    trunk[2].weight.requires_grad_(False)
    trunk[3].weight = trunk[0].weight
    learner = quick_learner(vcl.Network(trunk, frozen=["0"])).observe(FLOATS, Y)
    assert learner.sites() == ["trunk.1.weight", "trunk.1.bias", "trunk.2.bias", "trunk.3.bias"]
    assert learner.fixed() == ["0.weight", "0.bias", "2.weight"]
    assert_same(learner.as_module().trunk[3].weight, trunk[0].weight.detach())


def test_the_exact_guide_asks_for_a_frozen_trunk():
    with pytest.raises(vcl.InputError, match="needs a frozen trunk"):
        vcl.VCL(nn.Embedding(8, 4), guide="exact").observe(IDS, Y)
    learner = vcl.VCL(vcl.Network(nn.Embedding(8, 4), frozen=[""]), guide="exact")
    assert learner.observe(IDS, Y).predict(IDS).labels.equal(Y)


def test_a_saved_model_keeps_fixed_what_it_had_fixed():
    def build():
        return nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4), nn.LayerNorm(4))

    saved = quick_learner(vcl.Network(build(), frozen=["0", "2"])).observe(IDS, Y)
    saved.save("model")
    loaded = vcl.VCL.load("model", network=build())
    assert loaded.sites() == ["trunk.1.weight"]
    assert_same(outputs(loaded, IDS), outputs(saved, IDS))


def test_inspect_shows_what_is_learned_and_what_is_fixed(cli):
    trunk = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 5), nn.LayerNorm(5))
    learner = quick_learner(vcl.Network(trunk, frozen=["0"]), coreset=vcl.Coreset("random", 3))
    learner.save("blank")
    learner.observe(IDS, Y, "[red]a").save("model")
    summary = json.loads(cli("inspect model --json").stdout)
    assert list(summary["learned"]) == learner.sites("[red]a")
    assert summary["fixed"] == {"0.weight": [8, 4]} and summary["stored_rows"] == 3
    shown = cli("inspect model").stdout
    assert "[red]a" in shown and "Learned: 67 values" in shown and "Fixed: 32 values" in shown
    assert "Learned" not in cli("inspect blank").stdout


OUTSIDER = nn.Linear(4, 4)


def test_a_weight_that_would_not_be_the_posteriors_is_refused():
    trunk = Of(lambda self, x: self.layer(OUTSIDER(x)), layer=nn.Linear(4, 4))
    with pytest.raises(vcl.InputError, match="not one of its own"):
        quick_learner(trunk).observe(FLOATS, Y)


def test_a_layer_whose_weights_are_read_has_them_as_sites():
    trunk = Of(lambda self, x: self.layer(x @ self.layer.weight), layer=nn.Linear(4, 4))
    learner = quick_learner(trunk, 1, guide="eigen").observe(FLOATS, Y)
    assert learner.sites() == ["trunk.layer.weight", "trunk.layer.bias"]


def test_an_embeddings_unused_rows_keep_their_prior_and_cost_nothing(monkeypatch):
    shapes, project = [], svi.SVIMethod.projection

    def watched(self, problem):
        shapes.append(problem.architecture.trunk.sites["trunk.weight"].shape)
        return project(self, problem)

    monkeypatch.setattr(svi.SVIMethod, "projection", watched)
    learner = quick_learner(nn.Embedding(1000, 2), prior="normal", init_epochs=0)
    learner.observe(IDS, Y, "a")
    first = learner.posterior["trunk.weight"]
    second = learner.observe(IDS + 5, Y, "b").posterior["trunk.weight"]
    assert shapes == [(6, 2), (6, 2)]
    assert (first.loc[6:] == 0).all() and (first.scale[6:] == 1).all()
    moved = ((second.loc != first.loc) | (second.scale != first.scale)).any(1)
    assert moved.nonzero().flatten().tolist() == [5, 6, 7, 8, 9, 10]


def test_fitting_the_used_rows_equals_fitting_the_whole_table():
    schedule, found = vcl.Schedule(epochs=5, variances="adam", lr=0.1), []
    first = vcl.VCL(nn.Embedding(20, 2), guide=AutoDelta, schedule=schedule, point_scale=0.5)
    first.observe(IDS, Y)
    for guide in (AutoDelta, lambda model: AutoDelta(model)):  # a function gets the whole table
        learner = copy.deepcopy(first)
        learner.guide = guide
        found.append(learner.observe(2 * IDS, Y).posterior.mean("trunk.weight"))
    assert not found[0].equal(first.posterior.mean("trunk.weight"))
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def test_a_table_that_is_also_read_whole_is_fitted_whole():
    trunk = Of(lambda self, x: self.words(x) @ self.words.weight.T, words=nn.Embedding(8, 2))
    assert quick_learner(trunk, 1).observe(IDS, Y).predict(IDS, draws=2).probs.shape == (24, 2)


def test_the_frozen_parts_of_any_module_run_once_for_all_draws():
    def forward(self, x):
        left = self.layer(self.before(x).relu_())
        return self.after(left) + self.beside(x).add_(left)

    calls, fixed = [], {}
    for name in ("before", "beside", "after"):
        count = lambda self, x, name=name: calls.append(name) or self.layer(x)  # noqa: E731
        fixed[name] = Of(count, layer=nn.Linear(4, 4)).requires_grad_(False)
    learner = quick_learner(Of(forward, layer=nn.Linear(4, 4), **fixed)).observe(FLOATS, Y)
    alone = learner.predict(FLOATS, draws=1, keep_outputs=True, seed=0).outputs[0]
    calls.clear()
    found = learner.predict(FLOATS, draws=5, keep_outputs=True, seed=0).outputs
    assert sorted(calls) == ["after"] * 5 + ["before", "beside"]
    assert_same(found[0], alone)
    vars(learner._state.architecture.trunk)["frozen_parts"] = []
    assert_same(found, learner.predict(FLOATS, draws=5, keep_outputs=True, seed=0).outputs)
