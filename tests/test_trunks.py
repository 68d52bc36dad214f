"""Users' modules that do more than call each layer once."""

import pytest
import torch
from helpers import assert_same, quick_learner, snapshot
from torch import nn

import pyro_vcl as vcl

X = torch.linspace(-1, 1, 40).view(20, 2).repeat(1, 2)  # two equal halves
Y = torch.arange(20) % 2


class Custom(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer or nn.Linear(2, 3)

    def forward(self, x):
        return self.function(self.layer, x)


@pytest.mark.parametrize(
    "difference",
    [
        lambda layer, x: layer(x[:, :2]) - layer(x[:, 2:]),
        lambda layer, x: layer(x.view(-1, 2, 2)).diff(dim=1),
        lambda layer, x: layer(x.reshape(-1, layer.in_features)).view(-1, 2, 3).diff(dim=1),
    ],
    ids=["two calls", "a sequence", "folded into the batch"],
)
def test_a_layer_used_twice_has_the_same_weights_both_times(difference):
    largest = []

    def watched(layer, x):
        features = difference(layer, x)
        largest.append(float(features.detach().abs().max()))
        return features

    schedule = vcl.Schedule(epochs=3, start_log_variance=0)
    quick_learner(Custom(watched), schedule=schedule).observe(X, Y).predict(X, draws=3)
    assert len(largest) > 6 and max(largest) < 1e-5


def test_work_in_place_reaches_neither_the_users_data_nor_the_next_draw():
    results, x = [], X.clone()
    for halve in (torch.Tensor.div_, torch.div):
        torch.manual_seed(0)
        trunk = Custom(lambda layer, x, halve=halve: layer(halve(x, 2)), nn.Linear(4, 3))
        learner = quick_learner(trunk, coreset=vcl.Coreset("random", 4)).observe(x, Y)
        results.append(learner.predict(x, draws=3).probs)
    assert_same(*results)
    assert_same(x, X)


def test_a_sequential_can_be_sliced():
    results = []
    for function in (lambda net, x: net[1:](net[:1](x)), lambda net, x: net(x)):
        torch.manual_seed(0)
        trunk = Custom(function, nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)))
        results.append(snapshot(quick_learner(trunk).observe(X, Y).posterior))
    assert_same(*results)


def test_layers_with_hooks_or_no_gradients_stay_as_they_are():
    trunk = nn.Sequential(nn.Linear(4, 3).requires_grad_(False), nn.Linear(3, 3), nn.Linear(3, 2))
    trunk[1].register_forward_hook(lambda module, inputs, output: output.tanh())
    with pytest.warns(UserWarning, match="so '1' will stay fixed"):
        assert quick_learner(trunk).sites() == ["trunk.2.weight"]


def test_trunks_that_would_go_wrong_quietly_are_refused():
    tied = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    for trunk, message in [
        (tied, "shares a parameter with '0'"),
        (nn.LazyLinear(3), "no shape yet"),
        (nn.BatchNorm1d(4, track_running_stats=False), "normalises by its batch"),
        (nn.TransformerEncoderLayer(4, 1), "weights directly"),
    ]:
        with pytest.raises(vcl.InputError, match=message):
            quick_learner(trunk)
