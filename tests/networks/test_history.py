"""A fit's history, its warnings and its callbacks, and the scores that are asked for."""

import json
import warnings
from copy import deepcopy
from pathlib import Path

import pyro
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, assert_same, quick_learner, snapshot, teach
from pyro.infer.autoguide import AutoNormal
from sklearn.metrics import roc_auc_score
from torch.distributions import Normal, kl_divergence

import pyro_vcl as vcl
from pyro_vcl import metrics, plots

HEAD = "heads.0.0.weight"


def normal(posterior, site):
    return Normal(posterior.mean(site), posterior.stddev(site))


@pytest.mark.parametrize(
    ("parts", "schedule"),
    [
        ({}, {}),
        ({"guide": AutoNormal}, {"kl_weight": 0.1}),
        ({"loss": pyro.infer.Trace_ELBO(num_particles=3)}, {"objective": "likelihood"}),
    ],
)
def test_the_history_holds_the_elbos_own_terms(parts, schedule):
    """The fit barely moves, so each record is of a posterior whose terms have closed forms."""
    x = torch.randn(300, 3)
    schedule = vcl.Schedule(epochs=60, batch_size=128, lr=1e-9, variances="adam", **schedule)
    learner = vcl.VCL(vcl.mlp(3), likelihood=vcl.Gaussian(0.5), schedule=schedule, **parts)
    [history], q = learner.observe(x, x[:, 0]).history, normal(learner.posterior, HEAD)
    a = F.pad(x, (0, 1), value=1.0)
    expected = Normal(a @ q.mean, 0.5).log_prob(x[:, :1]).sum() - (a**2 @ q.variance).sum() / 0.5
    kl = float(kl_divergence(q, Normal(0, 1)).sum())
    assert len(history.epochs) == 50 and history.epochs[-1] == 60
    assert history.log_likelihood == pytest.approx([float(expected)] * 50, rel=0.02)
    assert history.kl_by_layer == {HEAD: pytest.approx([kl] * 50, rel=1e-4)}
    assert history.elbo[-1] == history.log_likelihood[-1] - history.kl[-1]


def test_each_layers_kl_is_to_the_last_posterior_and_survives_saving(digits):
    learner = teach(quick_learner(), digits[:1])
    before, learner.schedule = learner.posterior, vcl.Schedule(epochs=40, batch_size=None)
    after = teach(learner, digits[1:2]).posterior
    for site, kl in learner.history[1].kl_by_layer.items():
        prior = normal(before, site) if site in before else Normal(0, 1)
        assert kl[-1] == pytest.approx(
            float(kl_divergence(normal(after, site), prior).sum()), rel=0.1
        )
    assert list(learner.history[1].kl_by_layer) == learner.sites("2/3")
    learner.save("model.safetensors")
    assert vcl.VCL.load("model.safetensors").history == learner.history


def test_a_joint_guide_has_one_kl():
    x = torch.randn(30, 2)
    schedule = vcl.Schedule(epochs=50, lr=1e-9)
    learner = vcl.VCL(vcl.mlp(2), guide="full", likelihood=vcl.Gaussian(1), schedule=schedule)
    [history] = learner.observe(x, x[:, 0]).history
    exact = kl_divergence(normal(learner.posterior, HEAD), Normal(0, 1)).sum()
    assert list(history.kl_by_layer) == ["other"]
    assert torch.tensor(history.kl).mean() == pytest.approx(float(exact), abs=0.6)


def said(learner, x, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learner.observe(x, y)
    assert all(issubclass(w.category, vcl.FitWarning) and w.filename == __file__ for w in caught)
    return " ".join(str(warning.message) for warning in caught)


def test_warnings_name_an_early_stop_and_an_unlearned_task_and_nothing_else(digits):
    def learner(**schedule):
        schedule = vcl.Schedule(**{"epochs": 300, "batch_size": None, "lr": 0.01} | schedule)
        return vcl.VCL(vcl.mlp(64, 20), schedule=schedule)

    x, y = digits[0].train
    assert not said(learner(), x, y)
    words = said(early := learner(epochs=100, start="capped", variances="adam"), x, y)
    assert "stopped early" in words and "not been learned" not in words
    assert (early.history[0].converged, early.history[0].learned) == (False, True)
    words = said(learner(), x, y[torch.randperm(len(y))])
    assert "not been learned" in words and "stopped early" not in words


@pytest.mark.parametrize("guide", ["normal", "delta"])
def test_means_that_are_still_on_their_way_have_not_converged(guide):
    x = torch.randn(50, 1)
    schedule = vcl.Schedule(epochs=250, lr=0.02)
    parts = {"likelihood": vcl.Gaussian(0.1), "schedule": schedule, "init_epochs": 0}
    learner = vcl.VCL(vcl.mlp(1), guide=guide, **parts)
    assert "stopped early" in said(deepcopy(learner), x, 6 * x)
    assert not said(learner, x, x)


def test_a_point_estimate_is_judged_by_its_mean_and_a_cauchy_not_at_all(digits):
    point = quick_learner(epochs=20, guide="delta", point_scale=30.0).observe(*digits[0].train)
    x = torch.randn(20, 1)
    cauchy = quick_learner(
        vcl.mlp(1), likelihood=lambda outputs: pyro.distributions.Cauchy(outputs, 1)
    )
    assert point.history[0].learned and cauchy.observe(x, x).history[0].learned is None


def test_a_warning_that_is_an_error_leaves_the_learner_as_it_was(digits):
    learner = quick_learner()
    with warnings.catch_warnings(action="error"), pytest.raises(vcl.FitWarning):
        learner.observe(*digits[0].train)
    assert not learner.heads and not learner.history


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker"])
def test_a_callback_sees_each_epoch_and_predicts_without_changing_the_fit(digits, guide):
    seen, (x, _) = [], digits[1].test

    def callback(epoch):
        torch.rand(3)
        seen.append((epoch, epoch.learner.predict(x, epoch.head, draws=0).probs))

    watched, plain = quick_learner(guide=guide), teach(quick_learner(guide=guide), digits[:2])
    results = vcl.run_tasks(watched, digits[:2], callback=callback)
    assert_same(snapshot(watched.posterior), snapshot(plain.posterior))
    assert [(e.task, e.number) for e, _ in seen] == [(t, n) for t in (1, 2) for n in (1, 2, 3)]
    assert [epoch.elbo for epoch, _ in seen[3:]] == results["history"][1]["elbo"]
    torch.testing.assert_close(seen[-1][1], plain.predict(x, "2/3", draws=0).probs)
    assert not torch.allclose(seen[-2][1], seen[-1][1])


def test_a_callback_stops_a_fit_and_the_learner_keeps_that_state(digits):
    seen = []

    def callback(epoch):
        seen.append(epoch)
        if epoch.number == 2:
            assert epoch.learner.heads
            epoch.stop()

    learner = quick_learner(epochs=40).observe(*digits[0].train, callback=callback)
    assert learner.history[0].epochs == (1, 2) and learner.history[0].converged is False
    assert_same(snapshot(learner.posterior), snapshot(seen[-1].learner.posterior))
    with pytest.raises(vcl.InputError, match="inside the callback"):
        _ = seen[0].learner


def test_kept_outputs_come_from_whole_networks(monkeypatch):
    """Their covariance between rows is a linear model's, also from one chunk to the next."""
    monkeypatch.setattr("pyro_vcl.networks.model.architecture.CHUNK_FLOATS", 1)
    x = torch.randn(20, 2)
    learner = vcl.VCL(vcl.mlp(2), likelihood=vcl.Gaussian(1), schedule=vcl.Schedule(epochs=60))
    prediction = learner.observe(x, x[:, 0]).predict(x, draws=2000, keep_outputs=True)
    assert prediction.outputs.shape == (2000, 20, 1) and learner.predict(x).outputs is None
    torch.testing.assert_close(prediction.outputs.mean(0), prediction.mean)
    root = F.pad(x, (0, 1), value=1.0) * learner.posterior.stddev(HEAD)[:, 0]
    covariance = root @ root.T
    assert (prediction.outputs[..., 0].T.cov() - covariance).norm() < 0.1 * covariance.norm()


def test_auroc_equals_scikit_learns_with_ties():
    lower, higher = torch.randint(6, (40,)).float(), torch.randint(1, 8, (25,)).float()
    expected = roc_auc_score([0] * 40 + [1] * 25, torch.cat([lower, higher]))
    assert metrics.auroc(lower, higher) == pytest.approx(expected)


def test_forward_transfer_and_every_heads_auroc(digits):
    learner, unseen = quick_learner(), digits[4].test[0]
    results = vcl.run_tasks(learner, digits[:3], unseen=unseen, forward_transfer=True)
    alone = [vcl.run_tasks(quick_learner(), [task])["average_accuracy"] for task in digits[1:3]]
    gains = [results["accuracy"][k][k] - score for k, score in enumerate(alone, 1)]
    assert any(gains) and results["task_forward_transfer"] == gains
    assert results["forward_transfer"] == pytest.approx(sum(gains) / 2)
    for measure in ("entropy", "mutual_information"):
        for task, auroc in zip(digits[:3], results["unseen_auroc"][measure], strict=True):
            doubts = [
                getattr(learner.predict(x, task.head, seed=0), measure)
                for x in (task.test[0], unseen)
            ]
            is_unseen = [0] * len(doubts[0]) + [1] * len(unseen)
            assert auroc == pytest.approx(roc_auc_score(is_unseen, torch.cat(doubts)))
    fresh = quick_learner()
    with pytest.raises(vcl.InputError, match="rows of shape"):
        vcl.run_tasks(fresh, digits, unseen=torch.zeros(3, 5))
    assert not fresh.heads


def test_a_run_folder_and_its_report_show_the_fit(cli):
    flags = "--config early-stop --order 0/1,2/3 --forward-transfer --out run"
    output = cli("train", TINY, flags).stdout
    assert "stopped early" in output and "Forward transfer" in output
    results = json.loads(Path("run/results.json").read_text())
    assert results["stopped_early"] and [len(fit["elbo"]) for fit in results["history"]] == [3, 3]
    report = cli("report run").stdout
    assert "† A fit stopped early" in report and "forward transfer" in report
    assert Path("run/figures/run-learning.png").is_file()
    panels = plots.learning_curves(results).axes
    assert list(panels[1].lines[0].get_ydata()) == [-nats for nats in results["history"][1]["elbo"]]

    again = json.loads(cli("evaluate run --unseen split-digits --device cpu --json").stdout)
    assert len(again.pop("unseen_auroc")["entropy"]) == 2
    assert again | {"config": None} == results | {"config": None}
    cli("evaluate run --unseen fashion", fails="benchmark for --unseen")
    with warnings.catch_warnings(action="always"):
        assert "Warning: Task 1 ('0/1') stopped early" in cli("train --order 0/1", TINY).stderr


@pytest.fixture(scope="module")
def threes_and_eights():
    """With 16 pixels and 4 units, so that a full covariance is quick to fit."""
    x, y = vcl.benchmark(order="3/8")[0].train
    x = x[:, 18:50:2]
    return x, y, vcl.VCL(vcl.mlp(16, 4)).observe(x, y).history[0].elbo[-1]


@pytest.mark.parametrize("guide", ["diagonal", "low-rank", "full"])
def test_every_gaussian_guide_converges_by_default_and_not_by_a_few_of_adams_steps(
    guide, threes_and_eights
):
    x, y, mean_field = threes_and_eights
    [fit] = vcl.VCL(vcl.mlp(16, 4), guide=guide).observe(x, y).history
    assert fit.converged and -fit.elbo[-1] < 1.5 * -mean_field
    schedule = vcl.Schedule(variances="adam", epochs=50)
    with pytest.warns(vcl.FitWarning, match="stopped early"):
        [fit] = vcl.VCL(vcl.mlp(16, 4), guide=guide, schedule=schedule).observe(x, y).history
    assert not fit.converged and -fit.elbo[-1] > 1.5 * -mean_field
