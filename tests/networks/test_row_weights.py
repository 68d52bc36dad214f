"""A row's weight is the number of times that it counts."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, quick_learner, snapshot
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import pyro_vcl as vcl
from pyro_vcl.networks.rows.batches import draw_by_weight

SITE, NOISE = "heads.0.0.weight", 0.5
FIT = {"prior": "normal", "likelihood": vcl.Gaussian(NOISE)}


def two_slopes(rows):
    """The weights say which of two lines to believe."""
    x, is_heavy = torch.randn(rows, 2), torch.arange(rows) % 4 == 0
    y = torch.where(is_heavy, x[:, 0], -x[:, 0]) * 0.3 + NOISE * torch.randn(rows)
    return x, y, torch.where(is_heavy, 9.0, 0.5) * (torch.arange(rows) % 7 > 0)


def assert_is_closed_form(q, x, y, weights, deviations=0.6, widths=0.15):
    a = F.pad(x, (0, 1), value=1.0)
    covariance = (torch.eye(3) + (a.T * weights) @ a / NOISE**2).inverse()
    mean, stddev = covariance @ (a.T * weights) @ y / NOISE**2, covariance.diag().sqrt()
    assert ((q.mean(SITE)[:, 0] - mean) / stddev).abs().max() < deviations
    torch.testing.assert_close(q.stddev(SITE)[:, 0], stddev, rtol=widths, atol=0)


@pytest.mark.parametrize("guide", ["exact", "normal", "eigen", "kronecker", "full"])
@pytest.mark.parametrize("sizes", [[300], [300, 40]])
def test_a_line_has_the_posterior_of_weighted_least_squares(guide, sizes):
    x, y, weights = two_slopes(sum(sizes))
    factory = partial(vcl.AutoKronecker, curvature_weight=1.0) if guide == "kronecker" else guide
    learner = vcl.VCL(vcl.mlp(2), guide=factory, **FIT)
    for *batch, own in zip(x.split(sizes), y.split(sizes), weights.split(sizes), strict=True):
        learner.observe(*batch, weights=own)
    limits = {"exact": (1e-3, 1e-4), "full": (1.5, 0.3)}.get(guide, ())
    assert_is_closed_form(learner.posterior, x, y, weights, *limits)


def test_held_out_rows_keep_their_weights_through_a_file_and_a_loader():
    x, y, weights = two_slopes(60)
    learner = vcl.VCL(vcl.mlp(2), guide="exact", coreset=vcl.Coreset("random", budget=20), **FIT)
    learner.observe(TensorDataset(x[:30], y[:30]), weights=weights[:30].numpy()).save("model")
    learner = vcl.VCL.load("model").observe(x[30:], y[30:])
    weights[30:] = 1
    assert_is_closed_form(learner.refine(), x, y, weights, 1e-3, 1e-4)


def test_ewc_counts_a_weight_in_its_curvature():
    x, y, weights = two_slopes(50)
    learner = vcl.baseline("ewc", vcl.mlp(2), curvature_weight=1.0, **FIT)
    precision = learner.observe(x, y, weights=weights).posterior.stddev(SITE)[:, 0] ** -2
    expected = 1 + weights @ F.pad(x, (0, 1), value=1.0).square() / NOISE**2
    torch.testing.assert_close(precision, expected, rtol=1e-3, atol=0)


def test_a_calibrated_head_answers_as_if_rows_were_repeated():
    x, counts = torch.randn(200, 3), 1 + 3 * (torch.arange(200) % 2)
    y = (x[:, 0] + torch.randn(200) + counts > 3).long()

    def probs(*rows, **weights):
        learner = vcl.VCL(vcl.mlp(3), guide="exact", likelihood=vcl.CalibratedOneHot())
        return learner.observe(*rows, **weights).predict(x, draws=0).probs

    repeated = probs(x.repeat_interleave(counts, 0), y.repeat_interleave(counts))
    torch.testing.assert_close(probs(x, y, weights=counts), repeated, atol=0.06, rtol=0)
    assert (probs(x, y) - repeated).abs().max() > 0.15


@pytest.mark.parametrize("guide", ["normal", "kronecker"])
def test_weights_raise_the_recall_of_a_rare_class_in_a_rehearsed_stream(guide):
    y = (torch.arange(900) % 20 == 0).long()
    x = torch.randn(900, 2) + 1.2 * y[:, None]

    def recall(weights):
        learner = vcl.VCL(vcl.mlp(2, 8), guide=guide, coreset=vcl.Coreset("random", budget=40))
        for rows in torch.arange(900).split([500, 200, 200]):
            learner.observe(x[rows], y[rows], weights=weights[y[rows]])
        return learner.predict(x[y == 1]).labels.float().mean()

    assert recall(torch.tensor([0.5, 10])) > 0.65 and recall(torch.ones(2)) < 0.4


@pytest.mark.parametrize("seed", range(5))
def test_a_pass_draws_each_row_as_often_as_its_share(seed):
    torch.manual_seed(seed)
    weights = {"a": torch.rand(30) ** 4, "b": torch.zeros(3), "c": 3 * torch.rand(7)}
    expected = torch.cat([*weights.values()])
    expected *= 40 / expected.sum()
    passes = [draw_by_weight(weights) for _ in range(300)]
    counts = torch.stack(
        [torch.cat([p[h].bincount(minlength=len(w)) for h, w in weights.items()]) for p in passes]
    )
    assert (counts.sum(1) == 40).all() and (counts - expected).abs().max() < 1
    torch.testing.assert_close(counts.float().mean(0), expected, atol=0.12, rtol=0)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 9], r"each of the 4 rows.*class_weights\[y\]"),
        ([1, -1, 1, 1], "negative"),
        ([0, 0, 0, 0], "above zero"),
        ([1, float("nan"), 1, 1], "Row 1 of weights"),
    ],
)
def test_bad_weights_leave_the_learner_as_it_was(weights, message):
    x, y = torch.randn(4, 2), [0, 1, 0, 1]
    learner = quick_learner(vcl.mlp(2, 3)).observe(x, y)
    before = snapshot(learner.posterior)
    with pytest.raises(vcl.InputError, match=message):
        learner.observe(x, y, weights=weights)
    assert_same(snapshot(learner.posterior), before)


def test_a_weighted_sampler_is_told_of_weights():
    rows = TensorDataset(torch.randn(4, 2), torch.arange(4) % 2)
    loader = DataLoader(rows, 2, sampler=WeightedRandomSampler([1, 2, 3, 4], 2, replacement=False))
    with pytest.raises(vcl.InputError, match="weights=sampler"):
        quick_learner(vcl.mlp(2, 3)).observe(loader)
