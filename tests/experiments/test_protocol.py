"""`run_tasks` on tasks of the user's own."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_same, quick_learner

import pyro_vcl as vcl
from pyro_vcl import plots


def test_numpy_tasks_by_keyword_score_as_the_benchmarks_own(digits):
    def arrays(rows):
        return rows[0].double().numpy(), rows[1].tolist()

    own = [vcl.Task(t.name, train=arrays(t.train), test=arrays(t.test)) for t in digits[:2]]
    assert vcl.run_tasks(quick_learner(), own) == vcl.run_tasks(quick_learner(), digits[:2])


@pytest.mark.parametrize("score_each", [True, False])
def test_regression_is_scored_by_rmse_and_coverage(score_each):
    x = np.random.default_rng(0).normal(size=(2, 40, 1))
    tasks = [
        vcl.Task(train=(r, s * r[:, 0]), test=(r, s * r[:, 0]))
        for r, s in zip(x, (1, 2), strict=True)
    ]
    learner = vcl.VCL(vcl.mlp(1), guide="exact", likelihood=vcl.Gaussian(0.3))
    results = vcl.run_tasks(learner, tasks, score_each=score_each)
    assert (
        results["tasks"] == ["1", "2"]
        and results["complete"]
        and list(learner.heads) == ["default"]
    )
    for task, rmse, coverage in zip(tasks, results["rmse"][-1], results["coverage"], strict=True):
        prediction = learner.predict(task.test[0], seed=0)
        errors = prediction.mean[:, 0].numpy() - task.test[1]
        assert rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
        assert coverage == np.mean(abs(errors) <= 1.645 * prediction.stddev[:, 0].numpy())
    assert results["average_rmse"] == pytest.approx(np.mean(results["task_rmse"]))
    if score_each:  # the second slope pulls the shared head away from the first
        assert results["forgetting"] == results["rmse"][1][0] - results["rmse"][0][0] > 0.2
    with pytest.raises(vcl.InputError, match="rmse"):
        plots.task_accuracy(results)


def test_a_task_can_be_copied_with_changes():
    rows = torch.arange(6.0).view(2, 3), torch.arange(2)
    task = vcl.Task("a", "head", 2, rows, rows, torch.tensor([2, 0, 1]))
    assert_same(replace(task, name="b").train, task.train)
    shorter = replace(task, train=tuple(t[:1] for t in task.train))
    assert_same((shorter.train[0], shorter.test), (task.train[0][:1], task.test))


def test_mistaken_tasks_are_refused(digits):
    with pytest.raises(vcl.InputError, match=r"test=\(inputs, targets\)"):
        vcl.Task(train=digits[0].train)
    with pytest.raises(vcl.InputError, match="at least one Task"):
        vcl.run_tasks(quick_learner(), [digits[0].train])
    short = replace(digits[0], test=(digits[0].test[0], [0, 1]))
    with pytest.raises(vcl.InputError, match="2 targets to score"):
        vcl.run_tasks(quick_learner(), [short])
