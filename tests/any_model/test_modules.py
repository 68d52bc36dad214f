"""Torch modules inside a model or its guide: encoders, buffers, shared names and frozen parts."""

import copy

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, snapshot
from pyro import poutine
from pyro.infer.autoguide import AutoGuideList, AutoNormal
from pyro.nn import PyroModule, PyroParam
from torch import nn

import pyro_vcl as vcl

pytestmark = pytest.mark.filterwarnings("ignore:The parameters")
X = torch.linspace(0, 70, 40).sin()


def noisy_mean(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean + pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


class Encoder(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 2))

    def guide(self, y):
        pyro.module("encoder", self)
        loc, log_scale = self(y[:, None]).unbind(1)
        with pyro.plate("rows", len(y)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()))


def with_encoder(encoder, place):
    def guide_list(model):
        guide = AutoGuideList(model)
        guide.append(AutoNormal(poutine.block(model, hide=["z"])))
        guide.append(encoder.guide)
        return guide

    return {"local_guide": encoder.guide} if place == "local_guide" else {"guide": guide_list}


@pytest.mark.parametrize("place", ["local_guide", "guide"])
def test_an_encoder_nears_the_mean_field_optimum_and_is_carried_and_saved(place):
    encoder, y = Encoder(), 1 + 2 * X
    untouched = copy.deepcopy(encoder.state_dict())
    learner = vcl.Continual(noisy_mean, local=["z"], steps=600, **with_encoder(encoder, place))
    learner.observe(y)
    assert_same(encoder.state_dict(), untouched)
    assert list(learner.posterior) == ["mean"]
    evidence = dist.MultivariateNormal(torch.zeros(40), 1 + 2 * torch.eye(40)).log_prob(y)
    assert learner.history[0].elbo[-1] == pytest.approx(float(evidence), abs=2)
    assert learner.posterior.stddev("mean") == pytest.approx(41**-0.5, rel=0.2)

    learner.save("model")
    with pytest.raises(vcl.InputError, match=f"{place}=..."):
        vcl.Continual.load("model", noisy_mean)
    loaded = vcl.Continual.load("model", noisy_mean, steps=5, **with_encoder(Encoder(), place))
    again = vcl.Continual.load("model", noisy_mean, steps=5, **with_encoder(Encoder(), place))
    assert_same(*(snapshot(each.observe(y[:30]).posterior) for each in (loaded, again)))
    assert max(value.abs().max() for value in loaded._state.params.values()) < 3
    if place == "local_guide":
        q = poutine.trace(learner.local_guide).get_trace(y).nodes["z"]["fn"]
        torch.testing.assert_close(
            q.mean, (y - learner.posterior.mean("mean")) / 2, atol=0.15, rtol=0
        )
        torch.testing.assert_close(q.stddev, torch.full((40,), 0.5**0.5), atol=0.1, rtol=0)


def test_an_encoders_site_must_be_local():
    with pytest.raises(vcl.InputError, match="Your own guide draws 'z'"):
        vcl.Continual(noisy_mean, local_guide=Encoder().guide).observe(X)


def regression(network):
    def model(x, y=None):
        if not isinstance(network, PyroModule):
            pyro.module("network", network)
        mean, noise = network(x[:, None])[:, 0], pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean, noise).to_event(1), obs=y)
        return mean

    return model


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.BatchNorm1d(1, affine=False), nn.Linear(1, 1)
        self.register_buffer("gain", 1 + torch.rand(()))

    def forward(self, x):
        return self.layer(self.gain * self.norm(x))


class Scaled(PyroModule):
    def __init__(self):
        super().__init__()
        self.inner, self.factor = (
            Normalised(),
            PyroParam(torch.tensor(1.0), dist.constraints.positive),
        )

    def forward(self, x):
        return self.factor * self.inner(x)


@pytest.mark.parametrize("kind", [Normalised, Scaled])
def test_each_learner_has_its_own_parameters_and_buffers_in_memory_and_in_its_file(kind):
    learners = []
    for shift in (5, -5):
        network = kind()
        untouched = copy.deepcopy(network.state_dict())
        learner = vcl.Continual(regression(network), steps=60).observe(
            X + shift, X + shift + X.flip(0) / 9
        )
        assert_same(network.state_dict(), untouched)
        learner.save("model")
        learners += [
            (learner, shift),
            (vcl.Continual.load("model", regression(kind().eval())), shift),
        ]
        network.eval()
    models = [(learner.as_pyro()[0], shift) for learner, shift in learners]
    for model, shift in [*models, *models]:
        torch.testing.assert_close(model(X + shift), X + shift, atol=0.2, rtol=0)


def test_frozen_parameters_stay_frozen():
    network = Scaled()
    pyro.nn.module.to_pyro_module_(network.inner)
    frozen = [network.factor_unconstrained, network.inner.layer.weight]
    for parameter in frozen:
        parameter.requires_grad_(False)
    learner = vcl.Continual(regression(network), steps=5).observe(X, X + 1)
    assert list(learner._state.params) == ["inner.layer.bias"]
    assert not any(parameter.requires_grad for parameter in frozen)


def test_a_model_that_keeps_its_guide_in_parameters_is_refused():
    parts = gp.kernels.RBF(1), torch.tensor([-1.0, 0.0, 1.0]), gp.likelihoods.Gaussian()
    with pytest.raises(vcl.InputError, match="'u_loc', and not on the site 'u'"):
        vcl.Continual(gp.models.VariationalSparseGP(X, X, *parts).model).observe()


def test_a_nan_is_named_wherever_it_hides():
    def masked(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)), poutine.mask(mask=~y.isnan()):
            pyro.sample("y", dist.Normal(mean, 1.0, validate_args=False), obs=y)

    spoilt = X.index_fill(0, torch.tensor(3), torch.nan)
    with pytest.raises(vcl.InputError, match=r"site 'y' has a NaN at \[3\]"):
        vcl.Continual(masked).observe(spoilt)
    with pytest.raises(vcl.InputError, match=r"Argument 1 has a NaN at \[3\]"):
        vcl.Continual(regression(nn.Linear(1, 1))).observe(spoilt, X)


def test_a_callback_that_predicts_changes_nothing_and_can_stop_the_fit():
    def fitted(**watching):
        torch.manual_seed(0)
        learner = vcl.Continual(regression(Normalised()), steps=210, **watching)
        return learner.observe(X, X + X.flip(0))

    steps, seen = [], []

    def predict(epoch):
        seen.append((epoch.task, epoch.number, epoch.elbo))
        epoch.learner.as_pyro()[0](3 * X)

    plain, watched = (
        fitted(progress=True),
        fitted(callback=predict, progress=lambda *a: steps.append(a)),
    )
    assert_same(snapshot(watched.posterior), snapshot(plain.posterior))
    assert_same(watched._state.buffers, plain._state.buffers)
    [history] = plain.history
    assert seen == [(1, 200, history.elbo[0]), (1, 210, history.elbo[1])]
    assert steps[-1][:3] == ("fit", 210, 210) and history.kl[-1] > 0
    plain.save("model")
    assert vcl.Continual.load("model", regression(Normalised())).history == plain.history
    assert fitted(callback=lambda epoch: epoch.stop()).history[0].epochs == (200,)


@pytest.mark.filterwarnings("ignore:.*requires_grad=False")
def test_a_module_that_is_frozen_later_keeps_what_it_learned():
    network = nn.Linear(1, 1)
    learner = vcl.Continual(regression(network), steps=1).observe(X, 5 * X + X.flip(0) / 9)
    network.requires_grad_(False)
    learner.observe(X, 5 * X + X.flip(0) / 9)
    assert learner.posterior.mean("noise").exp() < 0.2
    torch.testing.assert_close(learner.as_pyro()[0](X), 5 * X, atol=0.2, rtol=0)


def test_buffers_of_a_models_owner_are_saved_and_a_nameless_modules_get_a_warning():
    outsider = nn.BatchNorm1d(1, affine=False)

    class Owner(nn.Module):
        def __init__(self, offset):
            super().__init__()
            self.register_buffer("offset", torch.tensor(offset))
            self.register_buffer("graph", torch.eye(2).to_sparse())

        def model(self, y):
            outsider(y[:, None])
            noisy_mean(y)
            return self.offset

    with pytest.warns(UserWarning, match="buffers of 'BatchNorm1d', which has no name"):
        vcl.Continual(Owner(7.0).model, local=["z"], steps=1).observe(X).save("model")
    assert vcl.Continual.load("model", Owner(0.0).model).as_pyro()[0](X) == 7


def test_an_encoder_may_share_its_plate_with_an_autoguide():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            z, u = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "zu")
            pyro.sample("y", dist.Normal(mean + z + u, 1.0), obs=y)

    learner = vcl.Continual(model, local=["z", "u"], local_guide=Encoder().guide, steps=2)
    assert list(learner.observe(X).observe(X[:9]).posterior) == ["mean"]
