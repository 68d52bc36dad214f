"""A stream of batches under the defaults: the guide, the cost, forgetting and predictions."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, snapshot
from pyro.infer.autoguide import AutoNormal
from torch.distributions import MultivariateNormal

import pyro_vcl as vcl
from pyro_vcl.any_model import default_guide, fixed_draws, warm_start

pytestmark = pytest.mark.filterwarnings("error:.*converged")
X = torch.linspace(5, 7, 60)
Y = 2 + X + torch.linspace(0, 200, 60).sin()


def line(x, y=None):
    offset = pyro.sample("offset", dist.Normal(0.0, 10.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", offset + slope * x), 1.0), obs=y)


def learned(model, *columns, rows, **arguments):
    learner = vcl.Continual(model, **arguments)
    for batch in zip(*(column.split(rows) for column in columns), strict=True):
        learner.observe(*batch)
    return learner


def regression(shapes, prior_covariance, design, y, weights):
    """The closed form, where each row has the precision in `weights`."""
    design, weights = design.double(), torch.as_tensor(weights).double()
    covariance = (prior_covariance.double().inverse() + design.T * weights @ design).inverse()
    mean = covariance @ design.T @ (weights * y.double())
    return vcl.Posterior([vcl.Joint(shapes, mean, torch.linalg.cholesky(covariance))])


def exact_line(weights=1.0):
    design = torch.stack([torch.ones(60), X], 1)
    return regression({"offset": (), "slope": ()}, 100 * torch.eye(2), design, Y, weights)


def steps(learner):
    return [fit.epochs[-1] for fit in learner.history]


def test_single_rows_add_up_to_the_closed_form_and_its_evidence_in_two_steps_each():
    learner = learned(line, X, Y, rows=1)
    assert learner.posterior.kl(exact_line()) < 1e-4 and max(steps(learner)[1:]) <= 2
    evidence = MultivariateNormal(torch.zeros(60), 100 + 100 * X.outer(X) + torch.eye(60))
    total = sum(fit.elbo[-1] for fit in learner.history)
    assert total == pytest.approx(float(evidence.log_prob(Y)), abs=0.05)


def test_a_batchs_record_has_its_kl_and_old_curves_are_dropped(monkeypatch):
    monkeypatch.setattr("pyro_vcl.core.history.CURVES_KEPT", 1)
    monkeypatch.setattr("pyro_vcl.any_model.stages.STEPS_BETWEEN_RECORDS", 2)
    learner = learned(line, X[:40], Y[:40], rows=20, steps=4)
    assert [fit.epochs for fit in learner.history] == [(4,), (2, 4)]
    learner = learned(line, X[:30], Y[:30], rows=30)
    before = learner.posterior
    kl = learner.observe(X[30:], Y[30:]).posterior.kl(before)
    assert learner.history[-1].kl[-1] == pytest.approx(kl, abs=1e-3)


def test_a_mean_field_guide_takes_a_few_steps_to_its_own_optimum():
    learner = vcl.Continual(line, guide="normal").observe(X[:30], Y[:30])
    moments = snapshot(learner.posterior).values()
    mean, scale = (torch.stack(each).double() for each in zip(*moments, strict=True))
    design = torch.stack([torch.ones(30), X[30:]], 1).double()
    precision = (scale**-2).diag() + design.T @ design
    mean = torch.linalg.solve(precision, mean / scale**2 + design.T @ Y[30:].double())
    optimum = map(vcl.Diagonal, ("offset", "slope"), mean, precision.diag().rsqrt())
    assert learner.observe(X[30:], Y[30:]).posterior.kl(vcl.Posterior(list(optimum))) < 1e-4
    assert steps(learner)[1] <= 3


def counts(x, y):
    rate = pyro.sample("rate", dist.Gamma(2.0, 0.01))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson(rate * x), obs=y)


def branching(x, y):
    """vmap cannot follow a test of a latent value."""
    rate = pyro.sample("rate", dist.Gamma(2.0, 0.01))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson(rate * x if rate > 0 else x), obs=y)


@pytest.mark.parametrize(("model", "pass_size"), [(counts, 2**22), (counts, 999), (branching, 999)])
def test_a_batch_far_from_its_prior_ends_where_a_grid_does(model, pass_size, monkeypatch):
    monkeypatch.setattr(fixed_draws, "NUMBERS_IN_A_PASS", pass_size)
    x = torch.ones(10)
    learner = vcl.Continual(model).observe(x, 3 * x)
    prior = dist.Normal(*snapshot(learner.posterior)["rate"])
    q = learner.observe(x, 300 * x).posterior
    grid = torch.linspace(5, 6, 2000).double()
    weights = (prior.log_prob(grid) + 3000 * grid - 10 * grid.exp()).softmax(0)
    deviation = (weights @ (grid - weights @ grid) ** 2).sqrt()
    assert q.kl(vcl.Posterior([vcl.Diagonal("rate", weights @ grid, deviation)])) < 1e-3
    assert steps(learner)[1] < 20


def test_subsampled_rows_are_not_frozen_at_one_subsample(monkeypatch):
    monkeypatch.setattr("pyro_vcl.any_model.stages.STAGES", (100, 200))

    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(y), subsample_size=6) as rows:
            pyro.sample("y", dist.Normal(mean, 3.0), obs=y[rows])

    learner = vcl.Continual(model).observe(Y)
    assert steps(learner)[0] >= 100
    assert learner.posterior.mean("mean") == pytest.approx(float(Y.mean()), abs=0.15)


def groups(group, y, count):
    offset = pyro.sample("offset", dist.Normal(0.0, 5.0))
    with pyro.plate("groups", count):
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(offset + effect[group], 0.2).to_event(1), obs=y)


def test_the_guide_follows_the_size_and_a_model_that_grows_keeps_its_correlations(monkeypatch):
    for name, value in {"MAX_FULL_SIZE": 5, "MAX_GROWN_SIZE": 9, "RANK": 2}.items():
        monkeypatch.setattr(default_guide, name, value)
    monkeypatch.setattr(warm_start, "MAX_HESSIAN_SIZE", 5)
    group, y, learner, kinds = torch.arange(10), Y[:10] - 5, vcl.Continual(groups), []
    for start, end in ((0, 4), (4, 8), (8, 9), (9, 10)):
        learner.observe(group[start:end], y[start:end], end).save("model")
        learner = vcl.Continual.load("model", groups, steps=50 if end > 4 else None)
        kinds.append(tuple(learner.posterior["offset"].factor.shape))
    assert kinds == [(5, 5), (9, 9), (10, 2), (11, 2)]
    design = torch.cat([torch.ones(10, 1), torch.eye(10)], 1)
    prior = torch.tensor([25.0] + [1.0] * 10).diag()
    exact = regression({"offset": (), "effect": (10,)}, prior, design, y, 25.0)
    assert learner.posterior.without(["effect"]).kl(exact) < 0.05
    large = vcl.Continual(groups).observe(group[:5], y[:5], 5).posterior
    assert all(isinstance(factor, vcl.Diagonal) for factor in large.factors)


def test_many_local_values_leave_the_global_ones_joint(monkeypatch):
    monkeypatch.setattr(default_guide, "MAX_FULL_SIZE", 5)

    def model(x, y):
        line(x, y)
        with pyro.plate("others", len(x)):
            pyro.sample("w", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    assert learned(model, X, Y, rows=20, local=["z"]).posterior.kl(exact_line()) < 1e-3


def test_a_site_may_be_subsampled_once_a_batch_is_large_enough():
    def model(y, size):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("groups", 4, subsample_size=size) as chosen:
            pyro.sample(
                "y", dist.Normal(pyro.sample("z", dist.Normal(mean, 1.0)), 1), obs=y[chosen]
            )

    learner = vcl.Continual(model, local=[], steps=20, forget=0.9).observe(Y[:4], None)
    before = learner.posterior.stddev("z")
    assert (learner.observe(Y[:4], 2).posterior.stddev("z") < before).all()
    with pytest.raises(vcl.InputError, match="joint guide cannot subsample 'z'"):
        vcl.Continual(model, guide="full", local=[], steps=1).observe(Y[:4], 4).observe(Y[:4], 2)


def test_a_stored_model_keeps_its_guide():
    vcl.Continual(line, guide=AutoNormal).observe(X, Y).save("model")
    q = vcl.Continual.load("model", line).observe(X, Y).posterior
    assert all(isinstance(factor, vcl.Diagonal) for factor in q.factors)


def discounts(rate, batches, rows):
    return (rate ** torch.arange(batches - 1, -1, -1)).repeat_interleave(rows)


def test_forgetting_discounts_each_batch_by_its_age_and_is_saved():
    learned(line, X[:20], Y[:20], rows=10, forget=0.6).save("model")
    learner = vcl.Continual.load("model", line)
    for x, y in zip(X[20:].split(10), Y[20:].split(10), strict=True):
        learner.observe(x, y)
    assert learner.posterior.kl(exact_line(discounts(0.6, 6, 10))) < 1e-4


def test_forgetting_keeps_a_growing_hierarchys_own_prior():
    def model(group, y):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        with pyro.plate("groups", int(group.max()) + 1):
            effect = pyro.sample("effect", dist.Normal(mean, 0.5))
        pyro.sample("y", dist.Normal(effect[group], 1.0).to_event(1), obs=y)

    group = torch.tensor([0, 1, 1, 2, 2, 2, 3, 3, 3, 3])
    q = learned(model, group, Y[:10], rows=2, forget=0.5).posterior
    prior, design = 25 + torch.tensor([0.0] + [0.25] * 4).diag(), torch.eye(5)[group + 1]
    exact = regression({"mean": (), "effect": (4,)}, prior, design, Y[:10], discounts(0.5, 5, 2))
    assert q.kl(exact) < 1e-3


def test_forgetting_a_positive_site():
    y = torch.poisson(torch.full((60,), 20.0))
    q = learned(counts, torch.ones(60), y, rows=10, forget=0.5).posterior
    shape, rate = 2 + discounts(0.5, 6, 10) @ y, 0.01 + discounts(0.5, 6, 10).sum()
    assert abs(q.mean("rate") - shape.digamma() + rate.log()) < 0.01
    assert q.stddev("rate") == pytest.approx(float(shape.polygamma(1).sqrt()), rel=0.1)


def test_forgetting_spares_a_site_that_the_batch_does_not_reach():
    def model(names, y):
        for name in names:
            pyro.sample(f"y_{name}", dist.Normal(pyro.sample(name, dist.Normal(0, 1.0)), 1), obs=y)

    y = torch.tensor(2.0)
    q = vcl.Continual(model, forget=0.5).observe("ab", y).observe("a", y).posterior
    expected = {"a": (3 / 2.5, 2.5**-0.5), "b": (1.0, 0.5**0.5)}
    for name, moments in snapshot(q).items():
        assert [float(each) for each in moments] == pytest.approx(expected[name], abs=1e-3)


@pytest.mark.parametrize("forget", [0, 1.5, "auto", True, float("nan")])
def test_a_bad_share_to_keep_is_refused(forget):
    with pytest.raises(vcl.InputError, match="forget must be the share"):
        vcl.Continual(line, forget=forget)


def test_predictions_are_fresh_repeat_with_a_seed_and_never_change_training():
    def draws(learner, **seed):
        return [learner.predict(X[:1], draws=1, **seed)["y"].item() for _ in range(3)]

    used, twin, unused = (vcl.Continual(line).observe(X[:30], Y[:30]) for _ in range(3))
    state, first = torch.get_rng_state(), draws(used)
    assert len(set(draws(twin, seed=5))) == 1 and draws(twin, seed=5) != draws(twin, seed=6)
    assert len(set(first)) == 3 and draws(twin) == first
    assert draws(vcl.Continual(line, seed=1).observe(X[:30], Y[:30])) != first
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(*(snapshot(each.observe(X[30:], Y[30:]).posterior) for each in (used, unused)))

    found, exact = used.predict(X[-2:], draws=300), exact_line()["slope"].distribution()
    assert set(found) == {"offset", "slope", "mean", "y"} and found["y"].shape == (300, 2)
    row = torch.tensor([1.0, 7.0]).double()
    assert found["mean"][:, 1].mean() == pytest.approx(float(row @ exact.mean), abs=0.05)
    deviation = (row @ exact.covariance_matrix @ row).sqrt()
    assert found["mean"][:, 1].std() == pytest.approx(float(deviation), rel=0.15)


@pytest.mark.filterwarnings("ignore:The parameters")
def test_a_prediction_uses_learned_parameters_and_leaves_the_module_alone():
    layer = torch.nn.Linear(1, 1)

    def model(x, y=None):
        pyro.module("layer", layer)
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        pyro.sample("y", dist.Normal(layer(x[:, None])[:, 0], noise).to_event(1), obs=y)

    weight = layer.weight.item()
    found = vcl.Continual(model, steps=1).observe(X, Y).predict(torch.tensor([6.0]))
    assert found["y"].mean() == pytest.approx(8, abs=0.3)
    assert layer.weight.item() == weight and not list(pyro.get_param_store())
