"""The baselines that add a term to fine-tuning."""

import pytest
import torch
from helpers import assert_same, snapshot, teach

import pyro_vcl as vcl

SCHEDULE = vcl.Schedule(epochs=60, lr=0.01)


def learner_of(name, **parts):
    if name in ("er", "der++"):
        parts.setdefault("coreset", vcl.Coreset("random", 30))
    return vcl.baseline(name, vcl.mlp(64, 16), schedule=SCHEDULE, **parts)


@pytest.mark.parametrize("name", ["er", "der++"])
def test_replay_keeps_old_classes(name):
    results = vcl.run_tasks(learner_of(name), vcl.benchmark(order="0/1,2/3", heads="single"))
    assert min(results["task_accuracy"]) > 0.8
    assert results["departures"] == [f"the {name} baseline"]


@pytest.mark.parametrize("name", ["si", "lwf"])
def test_a_stronger_term_keeps_an_old_heads_probabilities_closer(name, digits):
    drifts, x = [], digits[name == "lwf"].train[0]  # each is held on the rows that it knows
    for strength in (1e-6, 30):
        learner = teach(learner_of(name, strength=strength), digits[:1])
        before = learner.predict(x, "0/1").probs
        drifts.append((teach(learner, digits[1:2]).predict(x, "0/1").probs - before).abs().mean())
    assert drifts[1] < drifts[0] / 3


def test_synaptic_intelligences_gains_add_up_to_the_fall_in_the_loss(digits):
    (x, y), losses = digits[0].train, []

    def progress(_phase, _done, _steps, loss):
        losses.append(loss)

    start = []

    def first_weights(step):
        start.append(step.weights("heads.0.0.weight").detach().clone())
        return torch.zeros(())

    schedule = vcl.Schedule(epochs=300, batch_size=None, lr=1e-3)
    learner = vcl.baseline("si", vcl.mlp(64), schedule=schedule, terms=[first_weights])
    q = learner.observe(x, y, progress=progress).posterior
    moved = q.mean("heads.0.0.weight") - start[0]
    gains = q.statistics["heads.0.0.weight/importance"] * (moved.square() + 0.1)
    assert gains.sum().item() == pytest.approx(losses[0] - losses[-1], rel=0.05)


def test_der_keeps_the_logits_that_a_row_had_when_it_was_learned(digits):
    learner = learner_of("der++", coreset=vcl.Coreset("random", budget=40))
    first = learner.observe(*digits[0].train).as_module()
    x, y = digits[1].train
    [kept] = learner.observe(x, y + 2)._state.memory
    is_old = kept.y < 2
    torch.testing.assert_close(kept.outputs[is_old, :2], first(kept.x[is_old]))
    assert kept.outputs[is_old, 2:].isnan().all()
    torch.testing.assert_close(kept.outputs[~is_old], learner.as_module()(kept.x[~is_old]))


@pytest.mark.parametrize("name", ["er", "der++", "si", "lwf"])
def test_a_baseline_goes_on_from_its_file_as_it_would_have(name, digits):
    learner = teach(learner_of(name, strength=2.0), digits[:1])
    learner.save("learner")
    both = learner, vcl.VCL.load("learner")
    assert_same(*(snapshot(teach(each, digits[1:2]).posterior) for each in both))


def test_a_baseline_of_classes_refuses_numbers():
    with pytest.raises(vcl.InputError, match="for classes"):
        learner_of("lwf", likelihood=vcl.Gaussian()).observe(torch.randn(9, 64), torch.randn(9))
