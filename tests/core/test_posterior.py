"""Arithmetic on posteriors, against their dense covariance matrices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_vcl as vcl

SHAPES = {"scalar": (), "vector": (3,), "cube": (2, 1, 2)}
PLACES = {"scalar": [0], "vector": [1, 2, 3], "cube": [4, 5, 6, 7]}


def random_joint(seed, is_full):
    generator = torch.Generator().manual_seed(seed)
    loc, *rows = torch.randn(9, 8, generator=generator, dtype=torch.float64)
    factor = torch.stack(rows)
    if is_full:
        return vcl.Joint(SHAPES, loc, torch.linalg.cholesky(factor @ factor.T + torch.eye(8)))
    return vcl.Joint(SHAPES, loc, factor[:, :2], factor[:, 2].exp())


def covariance(joint):
    return joint.distribution().covariance_matrix


@given(st.integers(0, 99), st.booleans(), st.sets(st.sampled_from(list(SHAPES)), max_size=2))
def test_updating_part_of_a_joint_factor_keeps_the_marginal_of_the_rest(seed, is_full, replaced):
    joint = random_joint(seed, is_full)
    ones = {site: torch.ones(SHAPES[site]) for site in replaced}
    q = vcl.Posterior([joint]).updated(
        vcl.Posterior([vcl.Diagonal(s, t, t) for s, t in ones.items()])
    )
    assert set(q) == set(SHAPES)
    torch.testing.assert_close({site: q.mean(site) for site in replaced}, ones)
    kept = [site for site in SHAPES if site not in replaced]
    rows, rest = [row for site in kept for row in PLACES[site]], q[kept[0]]
    torch.testing.assert_close(rest.loc, joint.loc[rows])
    torch.testing.assert_close(covariance(rest), covariance(joint)[rows][:, rows])


@given(st.integers(0, 99), st.booleans(), st.floats(0.1, 5))
def test_capping_a_joint_factor_keeps_its_correlations(seed, is_full, cap):
    joint = random_joint(seed, is_full)
    [capped] = vcl.Posterior([joint]).capped(cap).factors
    old, new = (covariance(each).diag().sqrt() for each in (joint, capped))
    torch.testing.assert_close(new, old.clamp_max(cap))
    torch.testing.assert_close(
        covariance(capped) / new.outer(new), covariance(joint) / old.outer(old)
    )


def test_a_factor_refuses_mismatched_shapes():
    with pytest.raises(vcl.InputError, match="same shape"):
        vcl.Diagonal("a", torch.ones(2), torch.ones(3))
