"""The big data sets. One seed each, as a guard: docs/results.md has the full figures."""

import json

import pytest
from torch import nn

import pyro_vcl as vcl

pytestmark = pytest.mark.real_data


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("split-mnist", 70_000),
        ("split-fashion-mnist", 70_000),
        ("split-notmnist", 18_724),
        ("split-cifar100", 60_000),
    ],
)
@pytest.mark.filterwarnings("ignore:Skipped 2 unreadable")
def test_every_image_is_in_one_task(real_data, name, rows):
    tasks = vcl.benchmark(name, data_dir=real_data)
    assert sum(len(task) + len(task.test[1]) for task in tasks) == rows


def split_mnist(cli, folder, flags):
    output = cli("train --tasks split-mnist --score end --json", flags, "--data-dir", folder)
    return json.loads(output.stdout)


def test_the_owners_command_keeps_all_five_tasks(cli, real_data, monkeypatch):
    monkeypatch.setenv("PYRO_VCL_DATA", str(real_data))
    output = cli("train --tasks split-mnist --coreset kcenter --size 200 --out run --json").stdout
    results = json.loads(output)
    assert len(results["task_accuracy"]) == 5 and min(results["task_accuracy"]) >= 0.98
    assert results["average_accuracy"] >= 0.994 and results["forgetting"] < 0.005
    assert results["departures"] == results["stopped_early"] == []
    stddev = vcl.VCL.load("run/model.safetensors").posterior.stddev("trunk.0.weight")[:-1]
    assert stddev[0].min() == pytest.approx(10 * (2 / 785) ** 0.5, rel=0.02)  # always blank
    assert stddev.min() < stddev[0].min() / 2


def test_the_kronecker_recipe_keeps_three_tasks(cli, real_data):
    results = split_mnist(cli, real_data, "--config kronecker --order 2/3,4/5,8/9 --epochs 5")
    assert results["average_accuracy"] >= 0.992


def test_a_small_convolutional_trunk(real_data):
    trunk = nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 5, stride=2), nn.ReLU()),
    )
    learner = vcl.VCL(trunk, schedule=vcl.Schedule(epochs=3, lr=5e-3, start_log_variance=-12))
    tasks = vcl.benchmark("split-mnist", data_dir=real_data)[:3]
    assert vcl.run_tasks(learner, tasks, draws=10, score_each=False)["average_accuracy"] >= 0.97
