"""The exact guide's fitted sharpness."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, teach
from pyro import poutine
from torch.utils.data import TensorDataset

import pyro_vcl as vcl
from pyro_vcl.networks.methods.sharpness import fitted_sharpness, left_out


def exact(network, likelihood, **arguments):
    return vcl.VCL(network, guide="exact", likelihood=likelihood, **arguments)


def test_left_out_moments_are_those_of_a_fit_without_the_row(doubles):
    x, y, weight = torch.randn(12, 5), torch.arange(12) % 3, 4.0

    def moments(rows):
        covariance = (torch.eye(5) + weight * x[rows].T @ x[rows]).inverse()
        mean = weight * covariance @ x[rows].T @ F.one_hot(y[rows], 3).double()
        return x @ mean, (x @ covariance * x).sum(1, keepdim=True)

    found = left_out(*moments(slice(None)), y, weight)
    for row in range(12):
        expected = moments(torch.arange(12) != row)
        torch.testing.assert_close([each[row] for each in found], [each[row] for each in expected])


@pytest.mark.parametrize("true", [3.0, 40.0])
def test_the_sharpness_that_drew_the_labels_is_found(true):
    outputs = 2 * torch.randn(4000, 5) / true
    y = torch.multinomial((true * outputs).softmax(1), 1)[:, 0]
    assert fitted_sharpness(outputs, torch.zeros(4000, 1), y, 12.0) == pytest.approx(true, rel=0.1)


def test_one_easy_row_moves_the_sharpness_little():
    found = fitted_sharpness(torch.tensor([[0.6, 0.4]]), torch.zeros(1, 1), torch.tensor([0]), 12.0)
    assert 12 < found < 13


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
    learner.observe(task.train[0][:50], torch.randint(10, (50,)))
    assert learner.predict(task.test[0]).score(task.test[1])["nll"] < 0.1


def test_a_dataset_with_random_transforms_is_calibrated_on_the_rows_that_were_learned():
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + 0.1 * torch.randn_like(x), y

    [task] = vcl.benchmark(order="0-9")
    learner = exact(vcl.random_features(64, 1000), vcl.CalibratedOneHot())
    learner.observe(Noisy(*(part[::4] for part in task.train)))
    assert learner.predict(task.test[0]).score(task.test[1])["nll"] < 0.3


def test_each_head_keeps_its_sharpness_in_its_file_and_as_a_pyro_model(digits):
    learner = exact(vcl.random_features(64, 30), vcl.CalibratedOneHot())
    x, _ = digits[0].test
    before = teach(learner, digits[:1]).predict(x, "0/1").probs
    teach(learner, digits[1:2]).save("model")
    assert_same(vcl.VCL.load("model").predict(x, "0/1").probs, before)
    sharpness, rows = learner.posterior.statistics["heads.0.0.weight"]
    assert sharpness != 12 and rows == len(digits[0])
    nodes = poutine.trace(learner.as_pyro("0/1")[0]).get_trace(x).nodes
    torch.testing.assert_close(
        nodes["y"]["fn"].base_dist.logits, sharpness * nodes["outputs"]["value"]
    )
