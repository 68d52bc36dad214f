import math

import pytest
import torch
from sklearn.metrics import log_loss

from pyro_vcl import metrics


def test_forgetting_is_from_the_best_and_transfer_from_the_first():
    matrix = [[0.8], [0.9, 0.7], [0.6, 0.75, 1.0]]
    assert metrics.forgetting(matrix) == pytest.approx((0.3 - 0.05) / 2)
    assert metrics.backward_transfer(matrix) == pytest.approx((-0.2 + 0.05) / 2)
    assert metrics.forgetting([[0.5]]) == metrics.backward_transfer([[0.5]]) == 0


def test_nll_equals_scikit_learns_and_stays_finite():
    probs, y = torch.randn(50, 4).double().softmax(1), torch.arange(50) % 4
    assert metrics.nll(probs, y) == pytest.approx(log_loss(y, probs))
    assert math.isfinite(metrics.nll(torch.tensor([[1.0, 0.0]]), torch.tensor([1])))


def test_accuracy_and_calibration_by_hand():
    probs = torch.tensor([[0.9, 0.1], [0.1, 0.9], [0.55, 0.45], [0.0, 1.0]])
    y = torch.tensor([0, 0, 0, 1])
    assert metrics.accuracy(probs, y) == 0.75
    error = metrics.calibration_error(metrics.reliability(probs, y))
    assert error == pytest.approx((2 * 0.4 + 0.45 + 0) / 4)
