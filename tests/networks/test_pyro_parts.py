"""`VCL` with Pyro's own losses, optimizers and tools, and with Pyro code where it cannot go."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, quick_learner, snapshot, teach
from pyro.infer import SVI, Predictive, RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyro_vcl as vcl

X, Y = torch.linspace(-1, 1, 40).view(20, 2), torch.arange(20) // 10


@pytest.fixture(autouse=True)
def own_store():
    with pyro.get_param_store().scope():
        yield


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker", "low-rank", "exact"])
def test_predictive_on_the_pyro_pair_agrees_with_predict(guide):
    network = vcl.random_features(2, 4) if guide == "exact" else vcl.mlp(2, 3)
    schedule = vcl.Schedule(epochs=5, start_log_variance=-2)
    learner = quick_learner(
        network, guide=guide, schedule=schedule, coreset=vcl.Coreset("random", 4)
    )
    model, pyro_guide = learner.observe(X, Y, "a").observe(-X, Y, "b").as_pyro("a")
    draws = Predictive(model, guide=pyro_guide, num_samples=400)(X.numpy())
    expected = learner.predict(X, "a", draws=2000).probs[:, 1]
    torch.testing.assert_close(draws["y"].float().mean(0), expected, atol=0.1, rtol=0)
    at_the_mean = pyro.condition(model, pyro_guide.median())
    outputs = pyro.poutine.trace(at_the_mean).get_trace(X).nodes["outputs"]["value"]
    assert torch.equal(outputs.argmax(1), learner.predict(X, "a", draws=0).labels)
    kl = Trace_ELBO().loss(pyro.poutine.block(model, hide=["y"]), pyro_guide, X, Y)
    assert kl == pytest.approx(0, abs=1e-2)


def test_the_pyro_pair_trains_and_renders_and_the_learner_stays_as_it_is():
    learner = quick_learner(vcl.mlp(2, 3), likelihood=vcl.Gaussian()).observe(X, X[:, 0])
    before, (model, guide) = snapshot(learner.posterior), learner.as_pyro()
    relations = pyro.infer.inspect.get_model_relations(model, (X,))
    assert set(relations["sample_sample"]["y"]) == set(learner.sites("default"))
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    losses = [svi.step(X, X[:, 0] + 20) for _ in range(10)]
    assert losses[-1] < losses[0]
    assert_same(snapshot(learner.posterior), before)
    with pytest.raises(vcl.InputError, match="parallel=True"):
        Predictive(model, guide=guide, num_samples=2, parallel=True)(X)


def first_losses(learner, count=60):
    """Of a fit that does not move, on a second task."""
    losses = []
    learner.schedule = vcl.Schedule(epochs=count, lr=1e-12, variances="adam")
    learner.observe(X, Y, progress=lambda *step: losses.append(step[-1] * len(X)))
    return torch.tensor(losses)


def taught(**arguments):
    schedule = vcl.Schedule(epochs=1, start_log_variance=-1)
    learner = vcl.VCL(vcl.mlp(2, 3), schedule=schedule).observe(X, Y)
    for name, value in arguments.items():
        setattr(learner, name, value)
    return learner


def test_more_particles_estimate_the_same_loss_with_less_noise():
    one, nine = (first_losses(taught(loss=Trace_ELBO(num_particles=n))) for n in (1, 9))
    assert abs(one.mean() - nine.mean()) < 4 * one.std() / 60**0.5
    assert 2 < one.std() / nine.std() < 4.5


@pytest.mark.parametrize("guide", [vcl.AutoMeanField, AutoNormal])
def test_other_losses(guide):
    plain = first_losses(taught(guide=guide))
    torch.testing.assert_close(first_losses(taught(guide=guide, loss=TraceMeanField_ELBO())), plain)
    # An importance-weighted bound needs drawn weights, and is tighter.
    assert (
        first_losses(taught(guide=guide, loss=RenyiELBO(num_particles=5)), 20).mean() < plain.mean()
    )
    with pytest.raises(vcl.InputError, match="vectorize_particles"):
        taught(loss=Trace_ELBO(num_particles=2, vectorize_particles=True))


def test_the_users_optimizer_takes_every_step(digits):
    schedule = vcl.Schedule(epochs=3, lr=0.03, lr_decay=False, variances="adam")
    ours = teach(quick_learner(schedule=schedule), digits[:2])
    optim = pyro.optim.Adam({"lr": 0.03})
    theirs = teach(quick_learner(schedule=vcl.Schedule(epochs=3), optim=optim), digits[:2])
    torch.testing.assert_close(
        snapshot(theirs.posterior), snapshot(ours.posterior), atol=1e-3, rtol=0
    )
    assert not optim.optim_objs


def test_a_guide_whose_second_weight_depends_on_its_first_gets_the_true_elbo():
    """With the first weight set to its mean, the second's KL would lack its whole spread."""
    first, second = "trunk.0.weight", "heads.0.0.weight"

    class Chained(AutoNormal):
        def forward(self, *_):
            loc = pyro.param("loc", torch.zeros(3, 1))
            drawn = pyro.sample(first, dist.Normal(loc, 1.0).to_event(2))
            pyro.sample(second, dist.Normal(3 * drawn[0, 0].expand(2, 2), 1.0).to_event(2))

        def start_at(self, posterior):
            pass

        def to_posterior(self, fit):
            ones = {name: torch.ones(site.shape) for name, site in fit.model.active.items()}
            return vcl.Posterior([vcl.Diagonal(name, t, t) for name, t in ones.items()])

    losses, schedule = [], vcl.Schedule(epochs=500, lr=1e-12, objective="kl")
    learner = vcl.VCL(vcl.mlp(2, 1), guide=Chained, schedule=schedule, init_epochs=0)
    learner.observe(X, Y, progress=lambda *step: losses.append(step[-1] * len(X)))
    assert sum(losses) / 500 == pytest.approx(4 * 9 / 2, rel=0.2)


class Sampling(nn.Module):
    def __init__(self, statement):
        super().__init__()
        self.statement = statement

    def forward(self, x):
        return x * self.statement()


def with_pyro_sample():
    module = PyroModule[nn.Linear](2, 2)
    module.bias = PyroSample(dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    return vcl.Network(nn.Sequential(nn.Linear(2, 2), module), frozen=["1"])


STATEMENTS = {
    "site": lambda: pyro.sample("width", dist.LogNormal(0.0, 1.0)),
    "parameter": lambda: pyro.param("width", torch.ones(())),
}


@pytest.mark.parametrize(
    ("place", "kind"),
    [
        *((place, kind) for place in ("stem", "trunk") for kind in STATEMENTS),
        *((place, "parameter") for place in ("prior", "prior by layer", "likelihood", "softmax")),
    ],
)
def test_pyro_statements_that_would_never_be_inferred_are_refused(place, kind):
    statement = STATEMENTS[kind]

    class Tempered(vcl.Categorical):
        def __call__(self, outputs, log_noise=None):
            return super().__call__(outputs * statement())

    arguments = {
        "prior": {"prior": lambda site, shape: dist.Normal(0.0, statement())},
        "prior by layer": {
            "prior": {"trunk": "normal", "*": lambda *_: dist.Normal(0, statement())}
        },
        "stem": {"network": nn.Sequential(Sampling(statement), nn.Linear(2, 2))},
        "trunk": {"network": nn.Sequential(nn.Linear(2, 2), Sampling(statement))},
        "likelihood": {"likelihood": lambda outputs: dist.Normal(outputs, statement())},
        "softmax": {"likelihood": Tempered()},
    }[place]
    learner = quick_learner(**{"network": vcl.mlp(2, 2)} | arguments)
    with pytest.raises(vcl.InputError, match=f"Pyro {kind} of its own, 'width'.*Continual"):
        learner.observe(X, Y, progress=lambda *_: pytest.fail("ran"))


def test_a_pyro_sample_attribute_in_a_trunk_is_refused():
    with pytest.raises(vcl.InputError, match=r"Pyro site of its own, 'trunk\.1\.bias'"):
        quick_learner(with_pyro_sample()).observe(X, Y)
