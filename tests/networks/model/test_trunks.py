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


def test_trunks_that_would_go_wrong_quietly_are_refused():
    for trunk, message in [
        (nn.LazyLinear(3), "no shape yet"),
        (nn.BatchNorm1d(4, track_running_stats=False), "normalises by its batch"),
        (torch.compile(nn.Linear(4, 3), backend="eager"), "Pass the plain module"),
    ]:
        with pytest.raises(vcl.InputError, match=message):
            quick_learner(trunk)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_token_ids_reach_an_embedding_unchanged(is_frozen):
    seen, ids = [], torch.tensor([[2**24 + 1, 3], [5, 255]] * 10)  # no float32 holds the first

    def embed(layer, x):
        seen.extend(x.flatten().tolist())
        return layer(x % 7).flatten(1)

    words = Custom(embed, nn.Embedding(7, 2).requires_grad_(False))
    trunk = nn.Sequential(words, nn.Linear(4, 3).requires_grad_(not is_frozen))
    learner = quick_learner(trunk, 20, coreset=vcl.Coreset("kcenter", 2)).observe(ids.numpy(), Y)
    learner.save("model")
    assert vcl.VCL.load("model", network=trunk).predict(ids.int()).probs.shape == (20, 2)
    assert set(seen) == {0, 3, 5, 255, 2**24 + 1}  # the probe also tries zeros
    with pytest.raises(vcl.InputError, match=r"x\.long"):
        learner.predict(ids.float())


def test_a_layer_may_pass_on_a_tuple():
    lstm = nn.LSTM(2, 2, batch_first=True)
    last = Custom(lambda layer, both: layer(both[0][:, -1]))
    learner = quick_learner(vcl.Network(nn.Sequential(lstm, last), frozen=["0"]))
    x = X.view(20, 2, 2)
    found = learner.observe(x, Y).predict(x, draws=0, keep_outputs=True).outputs[0]
    expected = lstm(x)[0][:, -1].detach()
    for site in learner.sites("default"):
        expected = expected @ learner.posterior.mean(site)[:-1] + learner.posterior.mean(site)[-1]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker"])
def test_a_network_that_squeezes_away_a_batch_of_one_row_still_works(guide):
    trunk = Custom(lambda layer, x: layer(x)[:, None].squeeze(), nn.Linear(4, 3))
    schedule = vcl.Schedule(epochs=2, batch_size=19)
    learner = quick_learner(trunk, guide=guide, schedule=schedule).observe(X, Y)
    torch.testing.assert_close(
        learner.predict(X[:1], seed=0).probs, learner.predict(X, seed=0).probs[:1]
    )


class OwnDropout(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, self.training)


@pytest.mark.parametrize("dropout", [nn.Dropout(0.5), OwnDropout(), nn.Dropout(0.5).eval()])
def test_dropout_acts_in_steps_and_never_in_predictions(dropout):
    zeros = []

    def watched(layer, x):
        zeros.append(float((x == 0).float().mean()))
        return layer(x)

    trunk = nn.Sequential(dropout, Custom(watched, nn.Linear(4, 3)))
    in_steps = []
    learner = quick_learner(trunk, 10).observe(X, Y, progress=lambda *_: in_steps.append(zeros[-1]))
    assert sum(in_steps) / len(in_steps) == pytest.approx(0.5 * dropout.training, abs=0.1)
    learner.predict(X, draws=2)
    assert zeros[-2:] == [0, 0]


def test_a_network_that_gives_no_features_in_training_mode_stays_out_of_it():
    class OwnLoss(nn.Sequential):
        def forward(self, x):
            x = nn.functional.dropout(super().forward(x), 0.5, self.training)
            return x.sum() if self.training else x

    with pytest.warns(UserWarning, match="dropout in 'the trunk' stays off"):
        learner = quick_learner(OwnLoss(nn.Linear(4, 3), nn.Dropout())).observe(X, Y)
    assert learner._state.architecture.traits.training_modules == ["1"]


def test_a_torchvision_resnet_trains_from_scratch(digits):
    from torchvision.models.resnet import BasicBlock, ResNet

    resnet = ResNet(BasicBlock, [1, 1, 1, 1])
    resnet.conv1 = nn.Conv2d(1, 64, 3, padding=1, bias=False)
    resnet.layer3 = resnet.layer4 = resnet.fc = nn.Identity()
    schedule = vcl.Schedule(
        epochs=3, batch_size=32, start="capped", variances="adam", start_log_variance=-12
    )
    learner = vcl.VCL(vcl.Network(resnet, task_norms=True), schedule=schedule, init_epochs=0)
    [task] = vcl.benchmark("split-digits", order="3/8/9", images=True)
    assert vcl.run_tasks(learner, [task], draws=2)["average_accuracy"] > 0.85
    assert sum("norm" in name for name in learner.posterior.statistics) == 6


def test_a_network_may_refuse_a_row_that_is_all_padding():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.rnn = nn.Embedding(5, 4), nn.GRU(4, 4)

        def forward(self, x):
            lengths = (x != 0).sum(1)
            packed = nn.utils.rnn.pack_padded_sequence(self.embedding(x), lengths, True, False)
            return self.rnn(packed)[1][0]

    x = torch.tensor([[1, 2, 0], [3, 4, 4]] * 20)
    learner = quick_learner(Packed(), epochs=150).observe(x, [0, 1] * 20)
    assert learner.predict(x[:2]).labels.tolist() == [0, 1]
