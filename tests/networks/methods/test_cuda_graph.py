"""A replayed fit against an ordinary one. These need a CUDA GPU."""

import pytest
import torch
from helpers import snapshot
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.networks.methods.cuda_graph import StepGraphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

CASES = {
    **{guide: {"guide": guide} for guide in ("normal", "eigen", "kronecker", "diagonal", "ewc")},
    "coreset": {"guide": "eigen", "coreset": vcl.Coreset("kcenter", 20)},
    "laplace": {"prior": "laplace"},
    "regression": {"likelihood": vcl.Gaussian()},
}


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], StepGraphs._record

    def counted(*arguments):
        made.append(True)
        return record(*arguments)

    monkeypatch.setattr(StepGraphs, "_record", counted)
    return made


def taught(digits, cuda_graph, network=None, **parts):
    schedule = vcl.Schedule(epochs=40, batch_size=128, cuda_graph=cuda_graph)
    learner = vcl.VCL(network or vcl.mlp(64, 8), schedule=schedule, device="cuda", **parts)
    for task in digits[:2]:
        learner.observe(*task.train, task.head)
    return learner


@pytest.mark.parametrize("case", CASES)
def test_a_replayed_fit_equals_an_ordinary_one(digits, case, recordings):
    def outcome(cuda_graph):
        learner = taught(digits, cuda_graph, **CASES[case])
        return snapshot(learner.refine("0/1")), learner.history[-1].elbo

    ordinary = outcome(False)
    assert not recordings
    torch.testing.assert_close(outcome(None), ordinary)
    assert recordings


class Waiting(nn.Module):
    def forward(self, x):
        return x / max(x.max().item(), 1)


def test_a_users_own_network_is_recorded_only_on_request(digits, recordings):
    trunk = nn.Sequential(nn.Linear(64, 8), nn.Tanh(), nn.Dropout(0.1))
    ordinary = taught(digits, None, trunk)
    assert not recordings
    replayed = taught(digits, True, trunk)
    assert recordings
    torch.testing.assert_close(snapshot(replayed.posterior), snapshot(ordinary.posterior))
    with pytest.raises(vcl.InputError, match=r"waits for the GPU at .*test_cuda_graph.py"):
        taught(digits, True, trunk.append(Waiting()))
