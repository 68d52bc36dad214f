"""The exact guide's calibration. tests/exact checks what it shares with the exact head."""

import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, teach
from pyro import poutine
from torch.utils.data import TensorDataset

import pyro_vcl as vcl


def exact(network, likelihood, **arguments):
    return vcl.VCL(network, guide="exact", likelihood=likelihood, **arguments)


@pytest.mark.parametrize("prior", ["normal", dist.Normal(0.3, 1.0), dist.Normal(-0.3, 1.0)])
def test_the_probabilities_that_drew_the_labels_are_found(prior):
    x = torch.randn(6000, 4)
    true = (x @ torch.randn(4, 3)).softmax(1)
    y = torch.multinomial(true, 1)[:, 0]
    learner = exact(vcl.mlp(4), vcl.CalibratedOneHot(), prior=prior)
    for rows in torch.arange(6000).chunk(3):
        learner.observe(x[rows], y[rows], classes=5)
    probs = learner.predict(x).probs
    assert (probs[:, :3] - true).abs().mean() < 0.03
    assert probs[:, 3:].max() < 1e-3  # no row had these classes


@pytest.mark.parametrize(("classes", "spread"), [(2, 1.5), (60, 0.7)])
def test_classes_that_arrive_apart_are_calibrated_where_a_fixed_scale_is_not(classes, spread):
    centres = torch.randn(classes, 8)
    y = torch.arange(6000) % classes
    x = centres[y] + spread * torch.randn(6000, 8)
    errors, means = [], []
    for likelihood in (vcl.OneHot(), vcl.CalibratedOneHot()):
        learner = exact(vcl.random_features(8, 60), likelihood)
        for group in torch.arange(classes).split(10):
            rows = torch.isin(y, group) & (torch.arange(6000) < 3000)
            learner.observe(x[rows], y[rows])
        errors.append(learner.predict(x[3000:]).score(y[3000:])["calibration_error"])
        means.append(learner.posterior.mean("heads.0.0.weight"))
    assert errors[1] < 0.06 < 0.1 < errors[0]
    assert_same(*means)


def test_a_few_wrong_labels_do_not_outweigh_many_right_ones():
    [task] = vcl.benchmark(order="0-9")
    learner = exact(vcl.random_features(64, 300), vcl.CalibratedOneHot()).observe(*task.train)
    before = learner.predict(task.test[0]).score(task.test[1])["nll"]
    learner.observe(task.train[0][:50], torch.randint(10, (50,)))
    # A model that expects a small share of wrong labels pays about that share, in nats.
    wrong_share = 50 / len(task)
    assert learner.predict(task.test[0]).score(task.test[1])["nll"] < before + 2 * wrong_share


@pytest.mark.parametrize("rate", [1e-9, 0.01, 0.3])
def test_a_class_that_arrives_alone_is_predicted_after_the_others_are_forgotten(rate):
    y = torch.arange(120) // 40
    x = 3 * torch.eye(3)[y] + torch.randn(120, 3) / 2
    learner = exact(vcl.random_features(3, 50), vcl.CalibratedOneHot()).observe(x[:80], y[:80])
    learner.forget = rate
    learner.observe(x[80:], y[80:])
    assert learner.predict(x[80:]).score(y[80:])["nll"] < 0.2


def test_a_dataset_with_random_transforms_is_calibrated_on_the_rows_that_were_learned():
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + 0.1 * torch.randn_like(x), y

    [task] = vcl.benchmark(order="0-9")
    learner = exact(vcl.random_features(64, 1000), vcl.CalibratedOneHot())
    learner.observe(Noisy(*(part[::4] for part in task.train)))
    assert learner.predict(task.test[0]).score(task.test[1])["nll"] < 0.3


def test_each_head_keeps_its_calibration_in_its_file_and_as_a_pyro_model(digits):
    learner = exact(vcl.random_features(64, 30), vcl.CalibratedOneHot())
    x, _ = digits[0].test
    before = teach(learner, digits[:1]).predict(x, "0/1", seed=0).probs
    teach(learner, digits[1:2]).save("model")
    assert_same(vcl.VCL.load("model").predict(x, "0/1", seed=0).probs, before)

    site = "heads.0.0.weight"
    at_mean = poutine.condition(learner.as_pyro("0/1")[0], {site: learner.posterior[site].loc})
    logits = poutine.trace(at_mean).get_trace(x).nodes["y"]["fn"].base_dist.logits
    torch.testing.assert_close(logits.softmax(1), learner.predict(x, "0/1", draws=0).probs)


def test_outputs_for_each_task_give_the_class_scenarios_answers_summed():
    order = "0/1,2/3,4/5,6/7"
    by_class = exact(vcl.random_features(64, 60), vcl.CalibratedOneHot())
    for task in vcl.benchmark(order=order, scenario="class"):
        by_class.observe(*task.train)
    tasks = vcl.benchmark(order=order, scenario="domain")
    by_task = exact(vcl.random_features(64, 60), vcl.CalibratedOneHot(classes_per_task=2))
    teach(by_task, tasks[:2]).save("model")
    by_task = teach(vcl.VCL.load("model"), tasks[2:])
    shared = teach(exact(vcl.random_features(64, 60), vcl.CalibratedOneHot()), tasks)

    x, y = map(torch.cat, zip(*(task.test for task in tasks), strict=True))
    summed = by_class.predict(x, draws=0).probs.view(-1, 4, 2).sum(1)
    torch.testing.assert_close(by_task.predict(x, draws=0).probs, summed, atol=0.02, rtol=0)
    assert by_task.predict(x).score(y)["accuracy"] > shared.predict(x).score(y)["accuracy"]
    assert by_task.history[1].learned  # though its labels are numbered after the first task's


def test_a_task_with_too_many_classes_is_refused():
    learner = exact(vcl.mlp(2), vcl.CalibratedOneHot(classes_per_task=2))
    with pytest.raises(vcl.InputError, match="3 classes, but classes_per_task is 2"):
        learner.observe(torch.randn(3, 2), [0, 1, 2])
