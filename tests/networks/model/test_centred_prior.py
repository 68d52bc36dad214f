"""The prior that is wide where nothing learned feeds a layer, and narrow elsewhere."""

import pytest
import torch
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.networks.model.multi_head import MultiHead

ONE_STEP = vcl.Schedule(epochs=1)


class TwoBranches(nn.Module):
    """The layers are declared in another order than they run."""

    def __init__(self):
        super().__init__()
        self.last, self.after_words = nn.Linear(6, 4), nn.Linear(2, 3)
        self.words, self.fixed = nn.Embedding(5, 2), nn.Linear(400, 400).requires_grad_(False)
        self.numbers, self.gru = nn.Linear(400, 3), nn.GRU(200, 4, batch_first=True)

    def forward(self, ids, x):
        both = [self.after_words(self.words(ids).mean(1)), self.numbers(self.fixed(x))]
        return self.last(torch.cat(both, 1)) + self.gru(x.view(-1, 2, 200))[1][0]


def first_priors(learner):
    architecture = learner._state.architecture
    return MultiHead(architecture, vcl.Posterior(), architecture.heads).priors


def test_the_rule_follows_what_feeds_each_layer_of_any_module():
    trunk, x = TwoBranches(), {"ids": torch.randint(5, (6, 2)), "x": torch.randn(6, 400)}
    learner = vcl.VCL(trunk, prior=vcl.NamedPrior("centred", 0.5), schedule=ONE_STEP)
    priors = first_priors(learner.observe(x, [0, 1] * 3))

    def matrix(weight, bias):
        return torch.cat([weight.T, bias[None]]).detach()

    gru = trunk.gru
    for site, start, share in (
        ("words", trunk.words.weight.detach(), 10),
        ("numbers", matrix(*trunk.numbers.parameters()), 10),
        ("gru.ih_l0", matrix(gru.weight_ih_l0, gru.bias_ih_l0), 10),
        ("gru.hh_l0", matrix(gru.weight_hh_l0, gru.bias_hh_l0), 0.2),
        ("after_words", matrix(*trunk.after_words.parameters()), 0.2),
        ("last", matrix(*trunk.last.parameters()), 0.2),
    ):
        prior, size = priors[f"trunk.{site}.weight"], float(start.square().mean().sqrt())
        torch.testing.assert_close(prior.mean, start)
        assert prior.stddev.unique() == pytest.approx(0.5 * min(share * size, 1))
    assert priors["heads.0.0.weight"].stddev.unique() == 1


def test_our_later_square_layers_start_as_the_identity_unless_another_prior_is_named():
    x, y = torch.randn(4, 5), [0, 1, 0, 1]
    centred, usual = (
        first_priors(vcl.VCL(vcl.mlp(5, 5, 5, 3), prior=prior, schedule=ONE_STEP).observe(x, y))
        for prior in (None, "normal")
    )
    is_identity = [centred[f"trunk.{n}.weight"].mean.equal(torch.eye(6, 5)) for n in (0, 2, 4)]
    assert is_identity == [False, True, False]
    assert all((p.mean == 0).all() and (p.stddev == 1).all() for p in usual.values())
