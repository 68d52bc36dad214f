"""Terms of the objective beside the ELBO."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, quick_learner, snapshot, teach

import pyro_vcl as vcl

SITE = "heads.0.0.weight"


@pytest.mark.parametrize("guide", ["normal", "eigen", "delta"])
@pytest.mark.parametrize("batch_size", [None, 48])  # with 48, the last batch is short
def test_a_quadratic_penalty_gives_the_closed_forms_mean(guide, batch_size):
    x, centre = torch.randn(64, 2), torch.tensor([[2.0], [-1.0], [0.5]])
    y, a = x[:, :1] + 0.1 * torch.randn(64, 1), F.pad(x, (0, 1), value=1.0)

    def penalty(step):
        return 20 * (step.weights(SITE) - centre).square().sum()

    schedule = vcl.Schedule(epochs=400, batch_size=batch_size, lr=0.03)
    parts = {"likelihood": vcl.Gaussian(1.0), "schedule": schedule, "guide": guide}
    learner = vcl.VCL(vcl.mlp(2), terms=[penalty], **parts).observe(x, y)
    expected = torch.linalg.solve(a.T @ a + 41 * torch.eye(3), a.T @ y + 40 * centre)
    torch.testing.assert_close(learner.posterior.mean(SITE), expected, atol=0.03, rtol=0)
    if guide == "normal":  # the variances follow the ELBO alone
        precision = (a.square().sum(0) + 1)[:, None]
        torch.testing.assert_close(
            learner.posterior.stddev(SITE) ** -2, precision, atol=0, rtol=0.2
        )


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker"])
def test_a_term_sees_the_mean_network_of_any_head(digits, guide):
    learner, x = teach(quick_learner(guide=guide), digits[:1]), digits[0].test[0]
    seen, site = [], "trunk.0.weight"

    def watch(step):
        seen.append((step.outputs(x, "0/1").detach(), step.weights(site).detach().clone()))
        return torch.zeros(())

    expected = learner.as_module()(x), learner.posterior.mean(site)
    learner.terms = [watch]
    teach(learner, digits[1:2])
    torch.testing.assert_close(seen[0], expected, atol=1e-4, rtol=1e-4)


def test_a_rehearsal_keeps_old_classes_under_fine_tuning_and_is_named_as_a_departure():
    first, _ = tasks = vcl.benchmark(order="0/1,2/3", heads="single")
    x, y = (part[:60] for part in first.train)

    def rehearse(step):
        return step.rows * F.cross_entropy(step.outputs(x, first.head), y)

    scores = []
    for terms in ([], [rehearse]):
        schedule = vcl.Schedule(epochs=60, lr=0.01)
        learner = vcl.baseline("finetune", vcl.mlp(64, 16), schedule=schedule, terms=terms)
        results = vcl.run_tasks(learner, tasks)
        scores.append(results["task_accuracy"])
    assert scores[0][0] < 0.3 and min(scores[1]) > 0.75
    assert "rehearse" in results["departures"][-1]


def test_a_term_is_no_part_of_the_history(digits):
    plain = teach(quick_learner(), digits[:1])
    with_term = teach(quick_learner(terms=[lambda step: torch.tensor(50.0)]), digits[:1])
    assert with_term.history[0].elbo == plain.history[0].elbo
    assert_same(snapshot(with_term.posterior), snapshot(plain.posterior))


def test_a_file_asks_for_its_terms_again():
    quick_learner(terms=[print]).save("learner")
    with pytest.raises(vcl.InputError, match="your own terms"):
        vcl.VCL.load("learner")
    assert vcl.VCL.load("learner", terms=[]).terms == ()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"terms": print}, "list of functions"),
        ({"terms": [lambda step: 1.0]}, "tensor of one number"),
        ({"terms": [lambda step: step.weights("trunk.0.wieght")]}, "Did you mean"),
        ({"terms": [lambda step: step.outputs(torch.eye(2), "other")]}, "Unknown head"),
        ({"terms": [print], "guide": "exact", "network": vcl.mlp(2)}, "Drop terms"),
    ],
)
def test_a_wrong_term_gets_a_message(parts, message):
    with pytest.raises(vcl.InputError, match=message):
        quick_learner(**{"network": vcl.mlp(2, 3)} | parts).observe(torch.eye(2), [0, 1])
