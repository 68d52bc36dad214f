"""Any Pyro model, learned in batches, against closed forms and NUTS on all the rows."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.reparam import LocScaleReparam
from torch.distributions import MultivariateNormal, biject_to, kl_divergence

import pyro_vcl as vcl

pytestmark = pytest.mark.filterwarnings("error:.*(converged|local=)")


def learned(model, batches, **arguments):
    learner = vcl.Continual(model, **arguments)
    for batch in batches:
        learner.observe(*batch if isinstance(batch, tuple) else [batch])
    return learner


def assert_near(posterior, site, mean, stddev, deviations=0.1, share=0.05):
    assert ((posterior.mean(site) - mean).abs() < deviations * stddev).all()
    assert ((posterior.stddev(site) / stddev - 1).abs() < share).all()


@pytest.mark.parametrize(("mean", "noise", "scale"), [(3e5, 5e4, 1e6), (0.05, 1e-3, 1.0)])
def test_a_real_site_at_any_scale(mean, noise, scale):
    def model(y):
        centre = pyro.sample("centre", dist.Normal(0.0, scale))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(centre, noise), obs=y)

    y = mean + noise * torch.randn(4, 50)
    precision = scale**-2 + 200 * noise**-2
    exact = y.sum() * noise**-2 / precision, precision**-0.5
    assert_near(learned(model, y).posterior, "centre", *exact, deviations=0.02, share=0.01)


def test_a_positive_site_in_a_plate():
    def model(counts):
        with pyro.plate("shops", 2):
            rate = pyro.sample("rate", dist.Gamma(2.0, 0.5))
            with pyro.plate("days", len(counts)):
                pyro.sample("count", dist.Poisson(rate), obs=counts)

    counts = torch.poisson(torch.tensor([3.0, 400.0]).expand(4, 40, 2))
    shape, rate = 2 + counts.sum((0, 1)), torch.tensor(0.5 + 160)
    log_moments = shape.digamma() - rate.log(), shape.polygamma(1).sqrt()
    assert_near(learned(model, counts).posterior, "rate", *log_moments)


def test_a_simplex_site():
    def model(votes):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("rows", len(votes)):
            pyro.sample("vote", dist.Categorical(shares), obs=votes)

    votes = dist.Categorical(torch.tensor([0.5, 0.3, 0.2])).sample((4, 200))
    exact = dist.Dirichlet(1.0 + votes.flatten().bincount())
    model_now, _ = learned(model, votes).as_pyro()
    draws = pyro.infer.Predictive(model_now, num_samples=20_000, parallel=True)(votes[0, :1])
    draws = draws["shares"].view(-1, 3)
    assert ((draws.mean(0) - exact.mean).abs() < 0.1 * exact.stddev).all()
    torch.testing.assert_close(draws.std(0), exact.stddev, atol=0, rtol=0.05)


def test_the_jacobian_of_a_carried_site_is_counted_once():
    """The log of a log-normal is Normal. With so few rows, a wrong Jacobian shifts it far."""

    def model(y):
        size = pyro.sample("size", dist.LogNormal(0.0, 2.0))
        pyro.sample("y", dist.Normal(size.log(), 2.0), obs=y)

    for guide in ("normal", "full"):
        q = learned(model, torch.tensor([1.0, 5.0]), guide=guide, steps=100).posterior
        assert_near(q, "size", 2.0, (4 / 3) ** 0.5)


def test_a_full_guide_carries_correlations_through_a_narrow_valley():
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 100.0))
        offset = pyro.sample("offset", dist.Normal(0.0, 100.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(offset + slope * x, 1.0), obs=y)

    x = 20 + torch.randn(4, 30)
    y = 3 * x - 40 + torch.randn(4, 30)
    inputs = torch.stack([x.flatten(), torch.ones(120)], 1).double()
    precision = inputs.T @ inputs + torch.eye(2) / 1e4
    mean = torch.linalg.solve(precision, inputs.T @ y.flatten().double())
    [joint] = learned(model, zip(x, y, strict=True), guide="full").posterior.factors
    ours = MultivariateNormal(joint.loc.double(), scale_tril=joint.factor.double())
    assert kl_divergence(ours, MultivariateNormal(mean, precision_matrix=precision)) < 0.01


def test_a_site_that_arrives_later_informs_one_that_its_batch_never_reaches():
    """a ~ N(0, 1), b ~ N(a, 1), c ~ N(b, 1), and one observation of b and then of c."""

    def model(last, y):
        value = 0.0
        for name in "ab" if last == "b" else "bc":
            value = pyro.sample(name, dist.Normal(value, 1.0))
        pyro.sample("y", dist.Normal(value, 1.0), obs=y)

    batches = [("b", torch.tensor(1.0)), ("c", torch.tensor(6.0))]
    q = learned(model, batches, guide="full", steps=100).posterior
    precision = torch.tensor([[2.0, -1, 0], [-1, 3, -1], [0, -1, 2]])
    means, variances = precision.inverse() @ torch.tensor([0.0, 1, 6]), precision.inverse().diag()
    for site, mean, variance in zip("abc", means, variances, strict=True):
        assert_near(q, site, mean, variance.sqrt())


def test_local_sites_are_marginalised_and_may_change_in_number():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mean, 1.0)), 1.0), obs=y)

    y = 2 + torch.randn(12)
    q = learned(model, y.split([7, 5]), guide="full", local=["z"], steps=150).posterior
    assert list(q) == ["mean"]
    assert_near(q, "mean", y.sum() / 2 / 6.01, 6.01**-0.5)


@pytest.mark.parametrize("guide", ["normal", "full"])
def test_the_models_scale_and_mask_do_not_erode_what_is_carried(guide):
    def model(y, is_seen):
        with pyro.plate("pair", 2), pyro.poutine.mask(mask=is_seen), pyro.poutine.scale(scale=0.25):
            pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 0.5), obs=y)

    batches = [
        (torch.tensor(y), torch.tensor(seen))
        for y, seen in [
            ([2.0, 9], [True, False]),
            ([0.0, 3], [False, True]),
            ([4.0, 0], [True, True]),
        ]
    ]
    q = learned(model, batches, guide=guide, local=[], steps=20).posterior
    assert_near(q, "mean", torch.tensor([6.0, 3.0]) / 2.25, 2.25**-0.5)  # ¼ + 1 + 1


def test_missing_observations_are_no_evidence():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y, obs_mask=y > 0)

    y = torch.tensor([[1.0, 2, -9], [-9, 3, 4]])
    q = learned(model, y, guide="full", local=["y_unobserved"], steps=20).posterior
    assert_near(q, "mean", 10 / 5, 5**-0.5)


def test_a_reparameterized_site_is_carried_in_its_new_form():
    @pyro.poutine.reparam(config={"mean": LocScaleReparam(centered=0.0)})
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(10.0, 2.0)), 2.0), obs=y)

    q = learned(model, torch.tensor([12.0, 14.0]), steps=20).posterior
    assert_near(q, "mean_decentered", 1.0, 3**-0.5)


def test_a_discrete_local_site_is_summed_out():
    def model(y):
        shift = pyro.sample("shift", dist.Normal(3.0, 2.0))
        with pyro.plate("rows", len(y)):
            is_shifted = pyro.sample("is_shifted", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(is_shifted * shift, 1.0), obs=y)

    y = torch.randn(200) + 3 * (torch.arange(200) % 2)
    grid = torch.linspace(2, 4, 2000)
    each = torch.logaddexp(-(y**2) / 2, -((y - grid[:, None]) ** 2) / 2)
    weights = (each.sum(1) - (grid - 3) ** 2 / 8).softmax(0)
    mean = weights @ grid
    q = learned(model, y.split(100), local="is_*", steps=150).posterior
    assert_near(q, "shift", mean, (weights @ (grid - mean) ** 2).sqrt())


def test_a_subsampled_plate_of_global_sites():
    def model(y):
        with pyro.plate("groups", 4, subsample_size=2) as chosen:
            mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[chosen])

    y = torch.tensor([[1.0, -1, 2, 0], [2, -2, 0, 1]])
    q = learned(model, y, local=[]).posterior
    assert_near(q, "mean", y.sum(0) / 3, 3**-0.5, deviations=0.2, share=0.15)


def test_a_hierarchical_regression_ends_close_to_nuts_on_all_the_rows():
    def model(group, x, y):
        centre = pyro.sample("centre", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfNormal(2.0))
        slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
        noise = pyro.sample("noise", dist.HalfNormal(2.0))
        with pyro.plate("groups", 8):
            level = pyro.sample("level", dist.Normal(centre, spread))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(level[group] + slope * x, noise), obs=y)

    group, x = torch.arange(320) % 8, 0.5 + torch.randn(320)
    y = (3 + 1.5 * torch.randn(8))[group] + 2 * x + 0.7 * torch.randn(320)
    batches = zip(*(t.split(80) for t in (group, x, y)), strict=True)
    q = learned(model, batches, guide="full").posterior
    kernel = NUTS(model, jit_compile=True, ignore_jit_warnings=True, max_tree_depth=4)
    mcmc = MCMC(kernel, 300, 100, disable_progbar=True)
    mcmc.run(group, x, y)
    for site, draws in mcmc.get_samples().items():
        support = (
            dist.constraints.positive if site in ("spread", "noise") else dist.constraints.real
        )
        free = biject_to(support).inv(draws)
        assert_near(q, site, free.mean(0), free.std(0), deviations=0.5, share=0.25)
