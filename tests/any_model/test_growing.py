"""Global sites whose entries arrive over time."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, snapshot

import pyro_vcl as vcl

GROUP = torch.arange(9).repeat_interleave(3)
Y = 3 + torch.linspace(0, 20, 9).sin()[GROUP] + 0.5 * torch.linspace(0, 90, 27).sin()
# Each batch brings new groups, and more rows of an old one.
BATCHES = [torch.tensor(rows) for rows in ([*range(7)], [*range(7, 16)], [*range(16, 27)])]


def hierarchy(group, y, groups):
    mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
    with pyro.plate("groups", groups):
        effect = pyro.sample("effect", dist.Normal(mean, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(effect[group], 0.5), obs=y)


def closed_form(rows, groups):
    """The means and deviations of the mean and the effects, and the log-evidence."""
    prior = 25 + torch.diag(torch.tensor([0.0] + [1.0] * groups))
    design = torch.eye(groups + 1)[GROUP[rows] + 1]
    marginal = design @ prior @ design.T + 0.25 * torch.eye(len(rows))
    gain = prior @ design.T @ marginal.inverse()
    evidence = dist.MultivariateNormal(torch.zeros(len(rows)), marginal).log_prob(Y[rows])
    return gain @ Y[rows], (prior - gain @ design @ prior).diag().sqrt(), float(evidence)


@pytest.mark.parametrize("declared", [(3, 6, 9), (5, 10, 10)], ids=["growing", "declared early"])
def test_a_gaussian_hierarchy_matches_its_closed_form_after_each_batch(declared):
    learner = vcl.Continual(hierarchy, guide="full", steps=100)
    for number, (rows, groups) in enumerate(zip(BATCHES, declared, strict=True), 1):
        q = learner.observe(GROUP[rows], Y[rows], groups).posterior
        means, deviations, evidence = closed_form(torch.cat(BATCHES[:number]), groups)
        found = torch.cat([q.mean("mean")[None], q.mean("effect")])
        assert ((found - means).abs() < 0.3 * deviations).all()
        found = torch.cat([q.stddev("mean")[None], q.stddev("effect")])
        torch.testing.assert_close(found, deviations, rtol=0.15, atol=0)
        assert sum(fit.elbo[-1] for fit in learner.history) == pytest.approx(evidence, abs=0.1)


def spread_out(group, y, groups):
    spread = pyro.sample("spread", dist.HalfNormal(2.0))
    with pyro.plate("groups", groups):
        effect = pyro.sample("effect", dist.Normal(3.0, spread))
    pyro.sample("y", dist.Normal(effect[group], 0.5).to_event(1), obs=y)


def test_groups_that_no_data_reaches_do_not_sway_the_spread():
    exact, early = (
        vcl.Continual(spread_out, guide="full", steps=300).observe(GROUP, Y, groups).posterior
        for groups in (9, 30)
    )
    assert early.mean("spread") == pytest.approx(float(exact.mean("spread")), abs=0.08)
    assert early.stddev("spread") == pytest.approx(float(exact.stddev("spread")), rel=0.2)


def nested(store, y, regions, stores):
    """Store s lies in region s // 2, and its rate is positive."""
    with pyro.plate("regions", regions):
        level = pyro.sample("level", dist.Normal(pyro.sample("shift", dist.Normal(0.0, 1.0)), 1.0))
    with pyro.plate("stores", stores), pyro.plate("days", 2):
        rate = pyro.sample("rate", dist.LogNormal(level[torch.arange(stores) // 2], 0.3))
    pyro.sample("y", dist.Poisson(rate[:, store]).to_event(2), obs=y)


@pytest.mark.parametrize("guide", ["normal", "low-rank"])
def test_nested_and_positive_sites_grow_alike_after_a_load(guide, monkeypatch):
    monkeypatch.setattr("pyro_vcl.any_model.update.FINAL_DRAWS", 30)
    monkeypatch.setattr("pyro_vcl.any_model.warm_start.SEARCH_ROUNDS", 2)
    learner = vcl.Continual(nested, guide=guide, steps=20)
    learner.observe([0], torch.full((2, 1), 30.0), 2, 3).save("model")
    assert learner._state.unreached["level"].tolist() == [False, True]
    before, loaded = learner.posterior, vcl.Continual.load("model", nested)
    for each in (learner, loaded):
        each.observe([4], torch.zeros(2, 1), 3, 6)
    assert_same(snapshot(loaded.posterior), snapshot(learner.posterior))
    rate = learner.posterior.mean("rate")
    torch.testing.assert_close(rate[:, 0], before.mean("rate")[:, 0], atol=0.2, rtol=0)
    assert (rate[:, 4] < 1).all() and (rate[:, 1] > math.log(10)).all()  # 1 is beside 0


def test_groups_with_no_plate_get_a_warning_and_a_site_may_not_shrink():
    def joined(y):
        spread = pyro.sample("spread", dist.HalfNormal(2.0))
        effect = pyro.sample("effect", dist.Normal(0.0, spread).expand([3]).to_event(1))
        pyro.sample("y", dist.Normal(effect[0], 1.0), obs=y)

    with pytest.warns(UserWarning, match=r"some values of 'effect'.*pyro\.plate"):
        vcl.Continual(joined, steps=1).observe(Y[0])
    learner = vcl.Continual(hierarchy, steps=1).observe(GROUP[:6], Y[:6], 2)
    with pytest.raises(vcl.InputError, match="may only grow"):
        learner.observe(GROUP[:3], Y[:3], 1)
    with pytest.raises(vcl.InputError, match=r"'effect' has the shape \(4,\).*observe"):
        learner.as_pyro()[0](GROUP[:3], Y[:3], 4)


def test_a_likelihood_that_is_flat_near_zero_still_reaches_its_groups(recwarn):
    def thresholds(x, y):
        mean = pyro.sample("mean", dist.Normal(500.0, 5.0))
        with pyro.plate("groups", 3):
            at = pyro.sample("at", dist.Normal(mean, 5.0))
        pyro.sample("y", dist.Normal((x - at[:2]).sigmoid(), 0.05).to_event(2), obs=y)

    x, truth = torch.linspace(490, 510, 30)[:, None], torch.tensor([496.0, 504.0])
    learner = vcl.Continual(thresholds, steps=5).observe(x, (x - truth).sigmoid())
    torch.testing.assert_close(learner.posterior.mean("at")[:2], truth, atol=0.2, rtol=0)
    assert learner._state.unreached["at"].tolist() == [False, False, True] and not recwarn


@pytest.mark.parametrize("way", ["one-hot", "subsample"])
def test_entries_in_doubt_are_fitted_with_a_warning(way):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        with pyro.plate("groups", 12):
            effect = pyro.sample("effect", dist.Normal(mean, 1.0))
        expected = torch.eye(12)[GROUP] @ effect if way == "one-hot" else effect[GROUP]
        with pyro.plate("rows", len(y), 20 if way == "subsample" else None) as rows:
            pyro.sample("y", dist.Normal(expected[rows], 0.5), obs=y[rows])

    with pytest.warns(
        UserWarning, match="no data for some entries of 'effect'.*let the plate grow"
    ):
        assert not vcl.Continual(model, steps=1).observe(Y)._state.unreached
