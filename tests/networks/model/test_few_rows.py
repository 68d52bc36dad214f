"""The quick paths of predictions and steps, against the plain ones and against closed forms."""

import gc
import weakref
from copy import deepcopy
from dataclasses import replace
from itertools import product

import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.networks.layers import recurrent
from pyro_vcl.networks.layers.embedding import DrawnRows
from pyro_vcl.networks.model import architecture, linearised, sampling

BRIEF = vcl.Schedule(epochs=2)


class Reader(nn.Module):
    passes = 0

    def __init__(self, layer, is_batchable=True):
        super().__init__()
        self.layer, self.is_batchable = layer, is_batchable

    def forward(self, x):
        Reader.passes += 1
        output = self.layer(x)
        output = output[0] if isinstance(output, tuple) else output
        if not self.is_batchable and output.isnan().any():
            raise FloatingPointError
        return output.mean(1)


def sequences(rows):
    return torch.randn(rows, 3, 4)


KINDS = {
    "dense": (lambda: vcl.mlp(12, 5, 5), lambda rows: torch.randn(rows, 12)),
    "wide": (lambda: vcl.mlp(12, 400, 400), lambda rows: torch.randn(rows, 12)),
    "cnn": (lambda: vcl.cnn((2, 8, 8), 2, 4), lambda rows: torch.rand(rows, 2, 8, 8)),
    "GRU": (lambda: Reader(nn.GRU(4, 5, batch_first=True)), sequences),
    "LSTM": (lambda: Reader(nn.LSTM(4, 5, batch_first=True)), sequences),
    "attention": (lambda: Reader(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)), sequences),
    "table": (lambda: Reader(nn.Embedding(20_000, 4)), lambda rows: torch.randint(9, (rows, 3))),
}


@pytest.mark.parametrize(("guide", "outputs"), [("normal", 2), ("kronecker", 2), ("kronecker", 40)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_row_alone_is_predicted_as_it_is_among_many(kind, guide, outputs, doubles):
    network, rows = KINDS[kind]
    learner = vcl.VCL(network(), guide=guide, likelihood=vcl.Gaussian(), schedule=BRIEF)
    x = rows(100)
    learner.observe(x, torch.randn(100, outputs))
    alone, among = (learner.predict(each, draws=12, seed=0) for each in (x[:1], x))
    assert (among.epistemic_stddev > 0).all()
    for field, value in vars(alone).items():
        torch.testing.assert_close(value, getattr(among, field)[:1])


@pytest.mark.parametrize("is_linearised", [False, True])
def test_draws_share_a_pass_unless_the_network_branches_on_them(is_linearised, monkeypatch):
    monkeypatch.setattr(linearised, "JACOBIAN_FOR_A_DRAW", 0)
    x, found, passes = sequences(20), [], []
    for is_batchable in (True, False):
        torch.manual_seed(0)
        learner = vcl.VCL(Reader(nn.GRU(4, 5, batch_first=True), is_batchable), schedule=BRIEF)
        learner.observe(x, x[:, 0, 0] > 0)
        Reader.passes = 0
        found.append(learner.predict(x[:1], draws=30, linearised=is_linearised).probs)
        passes.append(Reader.passes)
    torch.testing.assert_close(*found)
    assert passes[0] == 2
    # A tangent runs the mean network, so a branch on its values is the same for every draw.
    assert passes[1] == 2 if is_linearised else passes[1] > 30


@pytest.mark.parametrize("outputs", [2, 40])
@pytest.mark.parametrize("kind", KINDS)
def test_tangents_in_a_group_equal_those_in_a_loop(kind, outputs, monkeypatch, doubles):
    monkeypatch.setattr(linearised, "JACOBIAN_FOR_A_DRAW", 0)
    network, rows = KINDS[kind]
    learner, x = vcl.VCL(network(), guide="kronecker", schedule=BRIEF), rows(40)
    learner.observe(x, torch.arange(40) % outputs)
    together = learner.predict(x[:3], draws=6, seed=0).probs
    monkeypatch.setattr(linearised, "GROUP_FLOATS", 0)
    torch.testing.assert_close(learner.predict(x[:3], draws=6, seed=0).probs, together)


@pytest.mark.parametrize("large", [0, 10**6])
def test_later_layers_have_the_moments_of_drawn_weights(large, monkeypatch):
    monkeypatch.setattr(sampling, "LARGE_LAYER", large)
    layers = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(3)))
    learner = vcl.VCL(
        vcl.Network(layers, own_head=True), likelihood=vcl.Gaussian(1.0), schedule=BRIEF
    )
    x = torch.randn(2, 3)
    sites = learner.observe(x, x).posterior
    q = vcl.Posterior(
        [vcl.Diagonal(s, torch.randn(3, 3), 0.2 + torch.rand(3, 3) / 2) for s in sites]
    )
    learner._state = replace(learner._state, posterior=q)
    mean, second = x, x[:, :, None] * x[:, None]
    for site in sorted(q):
        m, noise = q.mean(site), second.diagonal(0, 1, 2) @ q.stddev(site).square()
        mean, second = mean @ m, m.T @ second @ m + noise.diag_embed()
    deviations = (second.diagonal(0, 1, 2) - mean.square()).sqrt()
    found = learner.predict(x, draws=6000)
    torch.testing.assert_close(found.epistemic_stddev, deviations, rtol=0.08, atol=0)
    assert ((found.mean - mean).abs() < 0.06 * deviations).all()


class Sum(nn.Module):
    """It looks its table up twice."""

    def __init__(self, ids):
        super().__init__()
        self.table = nn.Embedding(ids, 2)

    def forward(self, ids):
        return self.table(ids[:, 0]) + self.table(ids[:, 1:]).sum(1)


@pytest.mark.parametrize("is_linearised", [False, True])
def test_a_large_table_predicts_with_the_covariance_of_its_rows(is_linearised):
    network = vcl.Network(Sum(40_000), own_head=True)
    learner = vcl.VCL(network, likelihood=vcl.Gaussian(1.0), schedule=BRIEF)
    ids = torch.tensor([[7, 7, 8], [0, 1, 2], [39_999, 8, 5]])
    learner.observe(ids, torch.randn(3, 2))
    [site] = learner._state.architecture.large_tables
    q = vcl.Posterior([vcl.Diagonal(site, torch.randn(40_000, 2), 0.5 + torch.rand(40_000, 2))])
    learner._state = replace(learner._state, posterior=q)
    found = learner.predict(ids, draws=4000, linearised=is_linearised, keep_outputs=True).outputs
    counts = nn.functional.one_hot(ids).sum(1).float()
    expected = torch.block_diag(*(counts * each @ counts.T for each in q.stddev(site).square().T))
    deviations = expected.diag().sqrt()
    errors = (found.mT.flatten(1).T.cov() - expected) / deviations.outer(deviations)
    assert errors.abs().max() < 0.08
    torch.testing.assert_close(found.mean(0), counts @ q.mean(site), atol=0.2, rtol=0)


def test_a_step_gives_each_row_of_a_table_one_draw():
    mean, variance = torch.randn(3000, 2), 0.5 + torch.rand(3000, 2)
    rows, ids = DrawnRows(mean, variance), torch.arange(3000)
    first, second = rows.look_up(ids[::2].repeat(2, 1), False), rows.look_up(ids.flip(0), False)
    assert first[0].equal(first[1])
    assert first[0].equal(second.flip(0)[::2])
    noise = (second.flip(0) - mean) / variance.sqrt()
    torch.testing.assert_close(noise.view(1500, 4).T.cov(), torch.eye(4), atol=0.12, rtol=0)


@pytest.mark.parametrize("guide", ["normal", AutoNormal])
def test_a_large_table_reaches_the_mean_field_optimum_of_its_linear_model(guide, monkeypatch):
    monkeypatch.setattr(architecture, "LARGE_TABLE", 0)
    ids, network = torch.randint(6, (200, 3)), vcl.Network(Sum(6), own_head=True)
    counts = nn.functional.one_hot(ids).sum(1).float()
    y = counts @ torch.randn(6, 2) + torch.randn(200, 2)
    schedule = vcl.Schedule(epochs=600, lr=0.05)
    parts = {"prior": "normal", "guide": guide, "likelihood": vcl.Gaussian(1.0)}
    learner = vcl.VCL(network, schedule=schedule, **parts)
    [site] = q = learner.observe(ids, y).posterior
    precision = torch.eye(6) + counts.T @ counts
    torch.testing.assert_close(q.mean(site), precision.inverse() @ counts.T @ y, atol=0.06, rtol=0)
    ratios = q.stddev(site) * precision.diag().sqrt()[:, None]
    assert 0.85 < ratios.mean() < 1.15


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker"])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "num_layers": 2, "bias": False}])
def test_the_fused_lstm_fits_as_the_loop_does(guide, options, monkeypatch, doubles):
    x, network = sequences(20), Reader(nn.LSTM(4, 3, batch_first=True, **options))
    fused, kernel, found = [], recurrent._fused_lstm, []
    monkeypatch.setattr(recurrent, "_fused_lstm", lambda *given: fused.append(1) or kernel(*given))
    for _ in range(2):
        learner = vcl.VCL(network, guide=guide, schedule=vcl.Schedule(epochs=3))
        for head in (0, 1):
            learner.observe(x, x[:, 0, head] > 0, str(head))
        found.append(learner.predict(x, "0", draws=0).probs)
        monkeypatch.setattr(recurrent, "whole_matrix", lambda layer: None)
    assert fused
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_tensor_is_on_the_learners_device(kind, guide, device):
    """With meta as the default, a tensor made without naming its device breaks the run."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    network, rows = KINDS[kind]
    learner = vcl.VCL(network(), guide=guide, schedule=BRIEF, device=device)
    x, y = rows(20), torch.arange(20) % 2
    learner.observe(x, y, "first")
    with torch.device("meta"):
        learner.observe(x, y * linearised.MOST_OUTPUTS, "many classes")
        found = [learner.predict(x[:1], head, draws=9).probs for head in learner.heads]
    for probs in found:
        assert probs.device.type == device
        assert float(probs.sum()) == pytest.approx(1)


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker"])
@pytest.mark.parametrize("kind", ["dense", "cnn"])
def test_a_prediction_does_not_depend_on_those_before_it(kind, guide):
    network, rows = KINDS[kind]
    learner, x = vcl.VCL(network(), guide=guide, schedule=BRIEF), rows(20)
    for head, classes in (("a", 2), ("b", 3), ("a", 2)):
        learner.observe(x, torch.arange(20) % classes, head)
        for asked, count, draws in product(learner.heads, (1, 20), (9, 0)):
            given = {"x": x[:count], "head": asked, "draws": draws, "seed": 0}
            assert learner.predict(**given).probs.equal(deepcopy(learner).predict(**given).probs)


def test_a_network_that_remembers_its_rows_starts_each_prediction_afresh():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.calls = nn.Linear(2, 2), 0

        def forward(self, x):
            self.calls += 1
            return self.layer(x) + (self.calls > 50)

    x = torch.randn(20, 2)
    learner = vcl.VCL(Remembering(), schedule=BRIEF).observe(x, x[:, 0] > 0)
    first, *later = (learner.predict(x, draws=0).probs for _ in range(60))
    assert all(map(first.equal, later))


def test_a_prediction_keeps_no_old_posterior_alive():
    x = torch.randn(20, 2)
    learner = vcl.VCL(vcl.mlp(2, 3), schedule=BRIEF).observe(x, x[:, 0] > 0)
    learner.predict(x)
    old = weakref.ref(learner.posterior["trunk.0.weight"])
    learner.observe(x, x[:, 0] > 0)
    gc.collect()
    assert old() is None
