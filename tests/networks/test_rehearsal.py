"""One head: rehearsal, a budget for a stream, and the refusal to forget in silence."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, quick_learner, snapshot
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_vcl as vcl
from pyro_vcl.networks.coresets import TaskRows
from pyro_vcl.networks.methods.rehearsal import _margin_cost
from pyro_vcl.networks.methods.svi import SVIMethod
from pyro_vcl.networks.model.past import absent_classes
from pyro_vcl.networks.rows.memory import keep_copies

SHORT = vcl.Schedule(epochs=150)


def blobs(classes, rows=150):
    y = torch.tensor(classes).repeat(rows)
    centres = 3 * torch.stack([y.float().cos(), y.float().sin()], 1)
    return centres + 0.3 * torch.randn(len(y), 2), y


def accuracy(learner, classes, **options):
    x, y = blobs(classes)
    return learner.predict(x, **options).score(y)["accuracy"]


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker", "low-rank", "delta"])
def test_rehearsal_keeps_old_classes_in_the_recursion_itself(guide):
    scores = {}
    for use in ("refine", None):
        coreset = vcl.Coreset("random", 10, use=use)
        learner = vcl.VCL(vcl.mlp(2, 20), guide=guide, coreset=coreset, schedule=SHORT)
        learner.observe(*blobs([0, 1])).observe(*blobs([2, 3]))
        scores[use] = accuracy(learner, [0, 1, 2, 3], refine=False, draws=20)
    assert scores[None] > 0.93 and scores[None] >= scores["refine"] - 0.01
    assert learner.refine() is learner.posterior


def test_the_cost_of_margins_is_the_bound_and_keeps_a_new_class_as_far_as_the_others():
    before, now = torch.tensor([[4.0, 1.0, -1.0, 9.0]]), torch.tensor([[3.0, 1.5, 0.0, 2.0]])
    cost = _margin_cost(before, torch.tensor([0]), torch.tensor([True, True, True, False]))
    pairs = [(3, 1.5), (5, 3), (4, 1)]  # the last class is new, so 4 is the mean of 3 and 5
    parts = [math.tanh(old / 2) / (2 * old) * (new - old) ** 2 / 2 for old, new in pairs]
    assert cost(now).item() == pytest.approx(sum(parts) / 3)
    assert cost(now + 7).item() == pytest.approx(cost(now).item())


def test_rehearsing_a_quantity_moves_only_the_means_and_holds_the_old_answers():
    x, y = torch.randn(2, 300, 1), torch.tensor([1.0, -1.0])
    parts = {"likelihood": vcl.Gaussian(1.0), "schedule": vcl.Schedule(epochs=400, lr=0.02)}
    slopes = []
    for coreset in (None, vcl.Coreset("random", 50)):
        learner = vcl.VCL(vcl.mlp(1), coreset=coreset, **parts)
        for rows, sign in zip(x, y, strict=True):
            learner.observe(rows, sign * rows)
        precision = learner.posterior.stddev("heads.0.0.weight")[:, 0] ** -2
        expected = torch.tensor([1 + x.square().sum(), 601.0])
        torch.testing.assert_close(precision, expected, rtol=0.1, atol=0)
        slopes.append(learner.posterior.mean("heads.0.0.weight")[0].item())
    first, second = x.square().sum((1, 2)).tolist()
    assert slopes[0] == pytest.approx((first - second) / (1 + first + second), abs=0.03)
    assert 0.2 < slopes[1] - slopes[0] < 0.55


@pytest.mark.parametrize("amount", [{"size": 5}, {"budget": 13}, {"budget": 50}])
@pytest.mark.parametrize("heads", ["aaa", "aba", "abb"])
def test_no_row_is_learned_twice_and_every_row_is_learned_or_held_out(amount, heads, monkeypatch):
    learned, update = [], SVIMethod.update

    def spy(method, problem, *arguments, **options):
        learned.extend(int(n) for x, _ in problem.data.values() for n in x[:, 0])
        return update(method, problem, *arguments, **options)

    monkeypatch.setattr(SVIMethod, "update", spy)
    coreset = vcl.Coreset("kcenter", **amount)
    learner = quick_learner(vcl.mlp(1, 2), epochs=1, init_epochs=0, coreset=coreset)
    for task, head in enumerate(heads, 1):
        numbers = torch.arange(20 * task - 20, 20 * task)
        learner.observe(numbers[:, None], numbers % 2, head)
        memory = learner._state.memory
        held_out = [int(n) for part in memory if not part.is_learned for n in part.x[:, 0]]
        assert sorted(learned + held_out) == list(range(20 * task))
        assert sum(len(part.y) for part in memory) <= amount.get("budget", 5 * task)


def stream_into(budget, batches):
    memory, counts, done = [], torch.zeros(4), 0
    for y in map(torch.tensor, batches):
        counts, x = counts + y.bincount(minlength=4), torch.arange(done, done + len(y))[:, None]
        coreset, done = vcl.Coreset("random", budget=budget), done + len(y)
        memory = keep_copies(coreset, memory, TaskRows("a", x, y), counts).kept
    return memory[0], counts


@settings(deadline=None, max_examples=50)
@given(st.integers(4, 30), st.lists(st.lists(st.integers(0, 3), min_size=1), min_size=1))
def test_a_budget_fills_from_any_batches_and_its_classes_share_it_equally(budget, batches):
    kept, counts = stream_into(budget, batches)
    taken, labels = kept.y.bincount(minlength=4), torch.tensor(sum(batches, []))  # noqa: RUF017
    assert len(kept.x.unique()) == len(kept.y) == min(budget, len(labels))
    assert kept.y.equal(labels[kept.x[:, 0]])
    assert (taken[taken < counts] >= taken.max() - 1).all()


def test_a_budget_is_a_fair_sample_of_early_and_late_rows():
    batches = [[0] * size for size in (1, 30, 2, 1, 1, 15, 10)]
    kept = torch.cat([stream_into(10, batches)[0].x[:, 0] for _ in range(150)])
    chances = kept.bincount(minlength=60).view(6, 10).sum(1) / 1500
    torch.testing.assert_close(chances, torch.full((6,), 1 / 6), atol=0.03, rtol=0)


def test_a_rehearsing_learner_goes_on_from_its_file_as_it_would_have():
    learner = quick_learner(vcl.mlp(2, 5), coreset=vcl.Coreset("random", budget=30))
    learner.observe(*blobs([0, 1])).observe(*blobs([2, 3])).save("learner")
    last = blobs([4, 5])
    assert_same(*(snapshot(v.observe(*last).posterior) for v in (learner, vcl.VCL.load("learner"))))
    assert learner.memory["default"][1].bincount().tolist() == [5] * 6


def test_results_name_rehearsal_only_where_it_happened():
    for heads, departures in (("multi", []), ("single", ["rehearsal of the coreset"])):
        learner = quick_learner(coreset=vcl.Coreset("random", 5))
        results = vcl.run_tasks(learner, vcl.benchmark(order="0/1,2/3", heads=heads), draws=2)
        assert results["departures"] == departures


def test_new_classes_without_the_old_ones_are_refused_unless_there_is_a_remedy():
    def first(**parts):
        return quick_learner(vcl.mlp(2, 3), **parts).observe(*blobs([0, 1]))

    learner, late = first(), blobs([2, 3])
    with pytest.raises(vcl.InputError, match=r"no rows of 0, 1.*coreset.*head.*allow_forgetting"):
        learner.observe(*late)
    assert learner.heads == {"default": 2}
    went_on = [
        learner.observe(*late, allow_forgetting=True),
        first(forget=0.9).observe(*late),
        first(coreset=vcl.Coreset("random", 3)).observe(*late),
        first().observe(*blobs([0, 1, 2, 3])),
        vcl.VCL(vcl.random_features(2, 9), guide="exact").observe(*blobs([0, 1])).observe(*late),
        vcl.baseline("finetune", vcl.mlp(2), schedule=SHORT).observe(*blobs([0, 1])).observe(*late),
    ]
    assert all(each.heads == {"default": 4} for each in went_on)


@pytest.mark.parametrize("classes", [2, 10, 1000])
@pytest.mark.parametrize("size", [1, 7, 300])
def test_no_class_of_a_shuffled_stream_counts_as_absent(classes, size):
    shares = torch.arange(1.0, classes + 1) ** -1.5  # so that most are rare
    labels = torch.multinomial(shares, 150 * size, True).view(150, size)
    batches = F.one_hot(labels, classes).sum(1).float()
    pairs = zip(batches.cumsum(0), batches[1:], strict=False)
    assert not any(absent_classes(before, batch) for before, batch in pairs)
