"""A posterior's draws, densities, covariances and divergences, against dense Gaussians."""

import math

import pytest
import torch
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, kl_divergence

import pyro_vcl as vcl

SHAPES = {"scalar": (), "first": (3, 2), "vector": (2,), "second": (2, 2)}
SIZES = [math.prod(shape) for shape in SHAPES.values()]
ROWS = dict(zip(SHAPES, torch.arange(sum(SIZES)).split(SIZES), strict=True))
seeds = st.integers(0, 10**6)
subsets = st.lists(st.sampled_from(list(SHAPES)), min_size=1, unique=True)


def random_posterior(seed):
    """Factors of random kinds over random groups of sites, in random bases; and a dense twin."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def choice(count):
        return int(torch.randint(count, (), generator=generator))

    groups = {}
    for site in sorted(SHAPES, key=lambda _: choice(100)):
        groups.setdefault(choice(4), []).append(site)
    mean, covariance, factors = normal(sum(SIZES)), torch.zeros(13, 13).double(), []
    for kind, sites in groups.items():
        rows, shapes = torch.cat([ROWS[s] for s in sites]), {s: SHAPES[s] for s in sites}
        scale, wide = (normal(len(rows)) / 2).exp(), normal(len(rows), 2)
        block = scale.square().diag() + (kind > 1) * wide @ wide.T
        covariance[rows[:, None], rows] = block
        if kind == 3:
            factors.append(vcl.Joint(shapes, mean[rows], torch.linalg.cholesky(block)))
        elif kind == 2:
            factors.append(vcl.Joint(shapes, mean[rows], wide, scale))
        else:
            for s, shape in shapes.items():
                moments = mean[ROWS[s]], covariance.diag()[ROWS[s]].sqrt()
                factors.append(vcl.Diagonal(s, *(each.view(shape) for each in moments)))
    bases, rotation = ({}, {}), torch.eye(13).double()
    for site in ("first", "second"):
        pair = [torch.eye(size).double() for size in SHAPES[site]]
        for side, size in enumerate(SHAPES[site]):
            if choice(3):
                pair[side] = bases[side][site] = torch.linalg.qr(normal(size, size)).Q.contiguous()
        rotation[ROWS[site][:, None], ROWS[site]] = torch.kron(*pair)
    dense = MultivariateNormal(rotation @ mean, rotation @ covariance @ rotation.T)
    return vcl.Posterior(factors, bases[0], output_bases=bases[1]), dense


def marginal(dense, sites):
    rows = torch.cat([ROWS[site] for site in sites])
    return MultivariateNormal(dense.mean[rows], dense.covariance_matrix[rows][:, rows])


@given(seeds)
def test_each_sites_moments(seed):
    q, dense = random_posterior(seed)
    for site in SHAPES:
        expected = marginal(dense, [site])
        torch.testing.assert_close(q.covariance(site), expected.covariance_matrix)
        torch.testing.assert_close(q.stddev(site).flatten(), expected.stddev)
        torch.testing.assert_close(q.mean(site).flatten(), expected.mean)


@given(seeds, subsets, st.sampled_from([(), (3,), (2, 1)]))
def test_the_density_of_any_sites_for_any_axes_of_draws(seed, sites, draws):
    q, dense = random_posterior(seed)
    values = {site: torch.randn((*draws, *SHAPES[site])).double() for site in sites}
    flat = torch.cat([value.view(*draws, -1) for value in values.values()], -1)
    torch.testing.assert_close(q.log_prob(values), marginal(dense, sites).log_prob(flat))


@given(seeds, seeds, subsets)
def test_the_kl_over_shared_sites_whatever_the_factors_and_the_bases(seed, other, sites):
    (q, dense_q), (p, dense_p) = random_posterior(seed), random_posterior(other)
    assert q.kl(p) == pytest.approx(float(kl_divergence(dense_q, dense_p)), abs=1e-8)
    expected = kl_divergence(marginal(dense_q, sites), marginal(dense_p, sites))
    assert q.kl(p.without(set(SHAPES) - set(sites))) == pytest.approx(float(expected), abs=1e-8)


@settings(max_examples=12)
@given(seeds)
def test_draws_have_the_dense_mean_and_covariance(seed):
    q, dense = random_posterior(seed)
    draws = q.sample(10_000, seed=seed)
    flat = torch.cat([draws[site].reshape(10_000, -1) for site in SHAPES], 1)
    white = torch.linalg.solve(dense.scale_tril, (flat - dense.mean).T)
    assert white.mean(1).abs().max() < 0.05 and (white.cov() - torch.eye(13)).abs().max() < 0.06


def test_draws_are_fresh_unless_they_have_a_seed():
    q, _ = random_posterior(0)
    assert {site: value.shape for site, value in q.sample().items()} == SHAPES
    assert q.sample()["scalar"] != q.sample()["scalar"]
    state = torch.get_rng_state()
    assert_same(q.sample(seed=3), q.sample(seed=3))
    assert q.sample(seed=3)["scalar"] != q.sample(seed=4)["scalar"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_large_layers_kl_needs_no_dense_matrix():
    loc, turn = torch.zeros(1000, 1000), torch.eye(1000).flip(0)
    scale = torch.linspace(1, 2, 1000)[:, None].expand(1000, 1000)
    q = vcl.Posterior([vcl.Diagonal("w", loc, scale)])
    p = vcl.Posterior([vcl.Diagonal("w", loc + 0.01, scale.flip(0))], {"w": turn})
    assert q.kl(p) == pytest.approx(float((0.01 / scale).square().sum() / 2), rel=1e-4)
    with pytest.raises(vcl.InputError, match=r"1,000,000 entries of 'w' needs.*stddev"):
        q.covariance("w")


def one_site(name, size):
    return vcl.Posterior([vcl.Diagonal(name, torch.ones(size), torch.ones(size))])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda q: q.covariance("slop"), "Did you mean 'slope'"),
        (lambda q: q.log_prob({"slope": torch.ones(3)}), r"shape, \(2,\)"),
        (lambda q: q.log_prob(torch.ones(2)), "by name"),
        (lambda q: q.sample(0), "draws must be"),
        (lambda q: q.kl(one_site("slope", 3)), "Leave it out"),
        (lambda q: q.kl(one_site("other", 2)), "share no site"),
        (lambda q: q.kl(None), "another Posterior"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(vcl.InputError, match=message):
        use(one_site("slope", 2))
