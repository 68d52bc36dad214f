"""Priors that grow along an event, or whose declared support misleads."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.distributions.transforms import AffineTransform, ExpTransform, SigmoidTransform
from torch.distributions import biject_to

import pyro_vcl as vcl

Y = torch.linspace(0, 40, 9).sin().cumsum(0)


def walk_covariance(length):
    times = torch.arange(1.0, length + 1)
    return torch.minimum(times[:, None], times)


WALKS = {  # a prior for each length, and what turns its value into levels
    "steps": (lambda n: dist.Normal(0.0, 1.0).expand([n]).to_event(1), lambda x: x.cumsum(-1)),
    "ratios": (
        lambda n: dist.LogNormal(torch.zeros(n, 1), 1.0).to_event(2),
        lambda x: x.log().cumsum(0)[:, 0],
    ),
    "levels": (lambda n: dist.MultivariateNormal(torch.zeros(n), walk_covariance(n)), lambda x: x),
}


@pytest.mark.parametrize(("kind", "forget"), [*((kind, 1) for kind in WALKS), ("levels", 0.5)])
def test_a_random_walk_that_grows_along_its_event_ends_at_the_smoothed_levels(kind, forget):
    prior, to_levels = WALKS[kind]

    def model(y, length):
        levels = to_levels(pyro.sample("walk", prior(length)))
        with pyro.plate("rows", 3):
            pyro.sample("y", dist.Normal(levels[-3:], 0.5), obs=y)

    learner = vcl.Continual(model, forget=forget)
    for length in (3, 6, 9):
        learner.observe(Y[length - 3 : length], length)
    weights = 4 * forget ** torch.tensor([2.0, 1, 0]).repeat_interleave(3)
    covariance = (walk_covariance(9).inverse() + weights.diag()).inverse()
    sums = torch.eye(9) if kind == "levels" else torch.ones(9, 9).tril()
    q = learner.posterior
    found = sums @ q.mean("walk").flatten(), sums @ q.covariance("walk") @ sums.T
    torch.testing.assert_close(found, (covariance @ (weights * Y), covariance), atol=2e-3, rtol=0)
    with pytest.raises(vcl.InputError, match=r"'walk' has the shape.*declare them"):
        learner.predict(None, 12)


def test_an_event_that_cannot_grow_or_that_follows_the_rows_is_refused():
    def model(prior, y):
        pyro.sample("y", dist.Normal(pyro.sample("z", prior(len(y))), 1.0).to_event(1), obs=y)

    for prior, local in ((lambda n: dist.Dirichlet(torch.ones(n)), []), (WALKS["steps"][0], None)):
        learner = vcl.Continual(model, local=local).observe(prior, Y[:3])
        with pytest.raises(vcl.InputError, match=r"'z' had shape.*local="):
            learner.observe(prior, Y[:4])


def mixture(components):
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), components)


def shifted(base, *transforms):
    return dist.TransformedDistribution(base, list(transforms))


def measured(prior):
    def model(y=None):
        with pyro.plate("pair", 2):
            pyro.sample("y", dist.Normal(pyro.sample("x", prior), 0.3), obs=y)

    return model


TWO = torch.tensor([1.0, 4.0])


@pytest.mark.parametrize(
    ("prior", "support", "y"),
    [
        (mixture(dist.Normal(0.0, TWO / 2)), constraints.real, 1.0),
        (mixture(dist.Gamma(4 * TWO, 4.0)), constraints.positive, 1.0),
        (mixture(dist.Pareto(torch.ones(2), TWO)), constraints.greater_than(1.0), 2.0),
        (
            shifted(dist.Gamma(4.0, 4.0), AffineTransform(5.0, -1.0)),
            constraints.less_than(5.0),
            4.5,
        ),
        (shifted(dist.Beta(4.0, 4.0), AffineTransform(2.0, 2.0)), constraints.interval(2, 4), 3.5),
        (
            shifted(dist.Normal(0.0, 0.5), ExpTransform(), AffineTransform(3.0, 1.0)),
            constraints.greater_than(3.0),
            3.2,
        ),
    ],
)
def test_a_mixture_or_a_shifted_prior_matches_a_grid_on_its_true_support(prior, support, y):
    y, transform = torch.full((2,), y), biject_to(support)
    learner = vcl.Continual(measured(prior), local=[]).observe(y).observe(y)
    grid = torch.linspace(-6, 6, 4000)
    x = transform(grid)
    density = prior.log_prob(x) + transform.log_abs_det_jacobian(grid, x) - (x - y[0]) ** 2 / 0.09
    weights = density.softmax(0)
    mean, deviation = weights @ grid, (weights @ (grid - weights @ grid) ** 2).sqrt()
    assert ((learner.posterior.mean("x") - mean).abs() < 0.2 * deviation).all()
    assert ((learner.posterior.stddev("x") / deviation - 1).abs() < 0.2).all()
    model, guide = learner.as_pyro()
    draws = pyro.infer.Predictive(model, guide=guide, num_samples=5)()["x"]
    assert support.check(draws).all() and support.check(learner.predict(draws=5)["x"]).all()


def test_a_shifted_site_that_has_a_posterior_over_the_real_line_keeps_its_meaning():
    y = torch.full((2,), 9.0)
    vcl.Continual(measured(dist.Normal(9.0, 2.0)), local=[]).observe(y).save("model")
    model = measured(shifted(dist.Gamma(4.0, 1.0), AffineTransform(5.0, 1.0)))
    learner = vcl.Continual.load("model", model).observe(y)
    assert learner.predict()["x"].mean() == pytest.approx(9, abs=0.1)


class Undeclared(dist.HalfNormal):
    support = constraints.real

    def expand(self, shape, _instance=None):
        return Undeclared(self.scale.expand(shape))


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (Undeclared(1.0), "'x' has no density on part"),
        (shifted(dist.Exponential(1.0), SigmoidTransform()), "'x' has no density on part"),
        (mixture(dist.Uniform(0.0, TWO)), "'x' have different supports"),
    ],
)
def test_a_density_that_does_not_fill_its_support_is_refused(prior, message):
    with pytest.raises(vcl.InputError, match=message):
        vcl.Continual(measured(prior), local=[], steps=5).observe(torch.full((2,), 0.5))


@pytest.mark.parametrize("guide", [None, "normal"])
@pytest.mark.parametrize("prior", [dist.VonMises(0.0, 0.3), dist.Normal(0.0, 1.0).mask(False)])
def test_a_variance_that_runs_away_is_an_error(prior, guide):
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0), obs=y)
        pyro.sample("free", prior)

    with pytest.raises(vcl.DivergenceError, match="variance of 'free' grows without limit"):
        vcl.Continual(model, guide=guide).observe(Y[0])


def test_a_flat_ridge_across_two_sites_is_an_error():
    def model(y):
        a, b = (pyro.sample(name, dist.Normal(0.0, 1.0).mask(False)) for name in "ab")
        pyro.sample("y", dist.Normal(a + b, 1.0), obs=y)

    with pytest.raises(vcl.DivergenceError, match="variance of 'a', 'b' grows without limit"):
        vcl.Continual(model).observe(torch.tensor(1.0))


def test_a_wide_posterior_that_the_data_confines_is_no_runaway():
    def model(y):
        mean = pyro.sample("mean", dist.ImproperUniform(constraints.real, (), ()))
        pyro.sample("y", dist.Normal(mean, 1e4), obs=y)

    q = vcl.Continual(model).observe(torch.tensor(1e4)).observe(torch.tensor(3e4)).posterior
    assert [q.mean("mean"), q.stddev("mean")] == pytest.approx([2e4, 1e4 / 2**0.5], rel=0.01)
