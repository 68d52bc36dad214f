"""Normalisation layers that belong to a task."""

import copy

import pytest
import torch
from helpers import assert_same, quick_learner, snapshot, teach
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Predictive
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.networks.rows.batches import as_float, shuffled_batches

NORMS = {
    "batch": lambda: nn.BatchNorm1d(6),
    "bare batch": lambda: nn.BatchNorm1d(6, affine=False, track_running_stats=False),
    "group": lambda: nn.GroupNorm(2, 6),
    "layer": lambda: nn.LayerNorm(6),
}


def network(norm="batch", **options):
    trunk = nn.Sequential(nn.Linear(64, 6), NORMS[norm](), nn.ReLU())
    return vcl.Network(trunk, task_norms=True, **options)


def own_norm(learner):
    first = learner.posterior.covering(["heads.0.norm_0"])
    return copy.deepcopy((snapshot(first), dict(first.statistics)))


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker", "ewc", "delta"])
def test_a_tasks_norm_trains_and_is_then_the_same_bit_for_bit(guide, digits):
    learner = teach(quick_learner(network(), guide=guide), digits[:1])
    before = own_norm(learner)
    assert learner.posterior.mean("heads.0.norm_0").abs().min() > 0
    teach(learner, digits[1:3])
    assert_same(own_norm(learner), before)
    assert not torch.equal(*(learner.posterior.statistics[f"heads.{n}.norm_0"] for n in (0, 1)))


def test_with_the_rest_frozen_an_old_task_predicts_the_same(digits):
    learner = quick_learner(network(frozen=["0"]), coreset=vcl.Coreset("random", 10))
    x, _ = digits[0].test
    before = teach(learner, digits[:1]).predict(x, "0/1", refine=False, seed=0).probs
    assert_same(teach(learner, digits[1:3]).predict(x, "0/1", refine=False, seed=0).probs, before)


def test_the_statistics_are_those_of_the_tasks_rows(digits):
    built, (x, y) = network(frozen=["0"]), digits[0].train
    learner = quick_learner(built, schedule=vcl.Schedule(epochs=2, batch_size=None)).observe(x, y)
    inputs = built.trunk[0](x).detach()
    expected = torch.stack([inputs.mean(0), inputs.var(0)])
    torch.testing.assert_close(learner.posterior.statistics["heads.0.norm_0"], expected)


@pytest.mark.parametrize("norm", NORMS)
def test_the_mean_network_is_torchs_own_with_the_tasks_values(norm, digits):
    built, (x, _) = network(norm, frozen=["0"]), digits[1].test
    learner = teach(quick_learner(built), digits[:2])
    learner.save("model")
    posterior, plain = learner.posterior, NORMS[norm.removeprefix("bare ")]().eval()
    plain.weight.data += posterior.mean("heads.1.norm_0")[0]
    plain.bias.data += posterior.mean("heads.1.norm_0")[1]
    if "batch" in norm:
        plain.running_mean, plain.running_var = posterior.statistics["heads.1.norm_0"]
    head = posterior.mean("heads.1.0.weight")
    expected = plain(built.trunk[0](x)).relu() @ head[:-1] + head[-1]
    found = vcl.VCL.load("model", network=built).predict(x, "2/3", draws=0, keep_outputs=True)
    torch.testing.assert_close(found.outputs[0], expected.detach())


def test_rows_that_a_budget_evicts_pass_through_their_own_norm_and_leave_its_statistics(digits):
    learner = teach(quick_learner(network(), coreset=vcl.Coreset("random", budget=40)), digits[:1])
    offsets, statistics = own_norm(learner)
    moved, same = own_norm(teach(learner, digits[1:2]))
    assert_same(same, statistics)
    assert not torch.equal(moved["heads.0.norm_0"][0], offsets["heads.0.norm_0"][0])


def test_joint_training_measures_old_statistics_again_as_the_trunk_moves(digits):
    schedule = vcl.Schedule(epochs=12, batch_size=64, lr=0.05, objective="likelihood")
    learner = teach(quick_learner(network(), guide="replay", schedule=schedule), digits[:3])
    weights = learner.posterior.mean("trunk.0.weight")
    for number, task in enumerate(digits[:3]):
        inputs = as_float(task.train[0]) @ weights[:-1] + weights[-1]
        mean, variance = learner.posterior.statistics[f"heads.{number}.norm_0"]
        assert ((mean - inputs.mean(0)) / inputs.std(0)).abs().max() < 0.25
        torch.testing.assert_close(variance, inputs.var(0), rtol=0.3, atol=0)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(1, 12))
def test_batches_by_head_hold_each_row_once_and_mix_only_where_a_head_ends(sizes, batch_size):
    rows = torch.arange(sum(sizes)).split(sizes)
    data = {str(head): (y[:, None].float(), y) for head, y in enumerate(rows)}
    batches = list(shuffled_batches(data, batch_size, by_head=True))
    assert len(batches) == -(-sum(sizes) // batch_size)
    assert sum(len(batch) - 1 for batch in batches) < len(sizes)
    for head, (_, y) in data.items():
        xs, ys = map(torch.cat, zip(*(b[head] for b in batches if head in b), strict=True))
        assert xs[:, 0].tolist() == ys.tolist()
        assert sorted(ys.tolist()) == y.tolist()


def test_a_last_batch_of_one_row_and_a_single_prediction_work(digits):
    x, y = digits[0].train
    learner = quick_learner(network()).observe(x[:129], y[:129])
    torch.testing.assert_close(
        learner.predict(x[:1], seed=0).probs, learner.predict(x[:9], seed=0).probs[:1]
    )


def test_statistics_that_one_row_could_not_give_are_measured_by_the_next_fit(digits):
    built, (x, y) = network(frozen=["0"]), digits[0].train
    learner = quick_learner(built, schedule=vcl.Schedule(epochs=1, batch_size=None))
    assert "heads.0.norm_0" not in learner.observe(x[:1], y[:1]).posterior.statistics
    mean, _ = learner.observe(x, y).posterior.statistics["heads.0.norm_0"]
    torch.testing.assert_close(mean, built.trunk[0](x).detach().mean(0))


def test_a_row_that_is_doubled_for_a_squeeze_is_not_measured_as_a_batch(digits):
    class Squeezing(nn.Sequential):
        def forward(self, x):
            return super().forward(x).squeeze()

    plain, (x, y) = network(), digits[0].train
    found = []
    for trunk in (plain.trunk, Squeezing(*plain.trunk)):
        learner = quick_learner(vcl.Network(trunk, frozen=["0"], task_norms=True))
        found.append(learner.observe(x[:129], y[:129]).posterior.statistics["heads.0.norm_0"])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("guide", ["normal", "eigen", "tempered"])
def test_a_norm_before_the_first_layer_is_drawn_anew_for_each_network(guide, digits):
    trunk = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 6), nn.ReLU())
    schedule = vcl.Schedule(epochs=3, lr=1e-2, start_log_variance=-2, variances="adam")
    learner = quick_learner(vcl.Network(trunk, task_norms=True), guide=guide, schedule=schedule)
    x = digits[0].test[0][:5]
    model, drawn = teach(learner, digits[:1]).as_pyro()
    outputs = Predictive(model, guide=drawn, num_samples=400)(x)["outputs"]
    found = learner.predict(x, draws=400, keep_outputs=True).outputs
    torch.testing.assert_close(found.std(0), outputs.std(0).squeeze(), rtol=0.25, atol=0)
    expected = outputs.softmax(-1).mean(0).squeeze()
    torch.testing.assert_close(learner.predict(x, draws=400).probs, expected, rtol=0, atol=0.08)


def test_a_shared_batch_norm_that_was_never_measured_gets_a_warning_with_the_remedy():
    with pytest.warns(UserWarning, match=r"'1' have no statistics.*task_norms=True"):
        assert "trunk.1.bias" in quick_learner(network().trunk).sites()
