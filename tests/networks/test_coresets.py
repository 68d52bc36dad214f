import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_vcl as vcl
from pyro_vcl.networks.coresets import balanced, kcenter

points = st.lists(st.tuples(st.integers(0, 255), st.integers(0, 3)), min_size=1, max_size=25)


def brute_force(rows, count):
    def distance(a, b):
        return sum((p - q) ** 2 for p, q in zip(rows[a], rows[b], strict=True))

    chosen = [0]
    while len(chosen) < count:
        left = [row for row in range(len(rows)) if row not in chosen]
        chosen.append(max(left, key=lambda row: min(distance(row, c) for c in chosen)))
    return chosen


@given(points)
def test_kcenter_equals_brute_force_on_bytes_with_ties(rows):
    x = torch.tensor(rows, dtype=torch.uint8)
    assert kcenter(x, None, len(rows)).tolist() == brute_force(rows, len(rows))


@pytest.mark.parametrize("offset", [0, 1e4])
def test_kcenter_equals_brute_force_on_floats_far_from_the_origin(offset):
    x = torch.randn(80, 5) + offset
    assert kcenter(x, None, 25).tolist() == brute_force(x.tolist(), 25)


def test_kcenter_picks_no_point_twice_among_duplicates():
    x = torch.randn(3, 4).repeat(5, 1)
    chosen = kcenter(x, None, 12)
    assert len(chosen.unique()) == 12
    assert len(x[chosen[:3]].unique(dim=0)) == 3


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30))
def test_every_prefix_of_a_balanced_coreset_is_balanced(labels):
    y = torch.tensor(labels)
    chosen, available = balanced(y, y, len(y)), y.bincount(minlength=4)
    assert sorted(chosen.tolist()) == list(range(len(y)))
    for count in range(1, len(y)):
        taken = y[chosen[:count]].bincount(minlength=4)
        assert (taken[taken < available] >= taken.max() - 1).all()


@given(st.integers(1, 500), st.integers(1, 40))
def test_a_budget_is_shared_whole_and_no_share_ever_grows(budget, tasks):
    now, later = (vcl.Coreset("random", budget=budget).shares(n) for n in (tasks, tasks + 1))
    assert sum(now) == budget and max(now) - min(now) <= 1
    assert all(after <= before for before, after in zip(now, later, strict=False))
