"""The three scenarios, and the networks of `train`."""

import io
import json
import sys
import tarfile
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same
from PIL import Image

import pyro_vcl as vcl
from pyro_vcl.config import documents, recipes
from pyro_vcl.config.run import RunConfig
from pyro_vcl.experiments.benchmarks import readers
from pyro_vcl.experiments.monitor import Resources
from pyro_vcl.experiments.setup import load_tasks

SHORT = f"--order 0/1,2/3 --score end {TINY}"


def trained(cli, flags, out="run"):
    return json.loads(cli(f"train {flags} --out {out} --json").stdout)


def resolved(*layers):
    return recipes.resolve(layers, RunConfig)


@pytest.mark.parametrize(
    ("scenario", "heads", "labels"),
    [
        ("task", [("7/1", 2), ("2-4", 3)], [0, 1, 0, 1, 2]),
        ("domain", [("shared", 3)] * 2, [0, 1, 0, 1, 2]),
        ("class", [("shared", 5)] * 2, [0, 1, 2, 3, 4]),
    ],
)
def test_each_scenario_has_its_heads_and_labels(scenario, heads, labels):
    tasks = vcl.benchmark(order="7/1,2-4", scenario=scenario)
    assert [(task.head, task.classes) for task in tasks] == heads
    x, digit = readers.digits(None, None).test
    for task, group, own in zip(tasks, ([7, 1], [2, 3, 4]), (labels[:2], labels[2:]), strict=True):
        for number, label in zip(group, own, strict=True):
            assert_same(task.test[0][task.test[1] == label], x[digit == number])


def test_permuted_tasks_follow_the_scenario_and_keep_an_images_shape(monkeypatch):
    monkeypatch.setattr(readers, "mnist", readers.digits)
    flat = vcl.benchmark("permuted-mnist", permutations=2)
    tasks = vcl.benchmark("permuted-mnist", permutations=2, scenario="class", images=True)
    assert [(task.head, task.classes) for task in tasks] == [("shared", 20)] * 2
    assert_same(tasks[1].test, (flat[1].test[0].view(-1, 1, 8, 8), flat[1].test[1] + 10))


def test_heads_and_scenario_agree_and_the_later_one_wins():
    for layers, expected in [
        ([{"heads": "single"}], ("single", "class")),
        ([{"tasks": "permuted-mnist"}], ("single", "domain")),
        ([{"tasks": "permuted-mnist", "scenario": "task"}], ("multi", "task")),
        ([{"heads": "multi"}, {"scenario": "domain"}], ("single", "domain")),
        ([{"scenario": "domain"}, {"heads": "multi"}], ("multi", "task")),
        ([{"scenario": "domain"}, {"heads": "single"}], ("single", "domain")),
    ]:
        config = resolved(*layers)
        assert (config.heads, config.scenario_name) == expected
        assert resolved(tomllib.loads(documents.to_toml(config).split("\n", 1)[1])) == config


def test_a_flag_at_the_recipes_own_value_changes_nothing():
    best = {"recipe": "best", "scenario": "class"}
    assert resolved(best, {"prior_scale": 3}) == resolved(best)


def test_best_follows_a_network_or_an_encoder_that_is_named():
    best = {"recipe": "best", "tasks": "split-cifar100"}
    for network, guide in (("patches", "exact"), ("cnn", "kronecker")):
        config = resolved(best, {"network": network})
        assert (config.guide, config.augment) == (guide, True)
    for layer in ({"encoder": "any"}, {"when": {"tasks": {"split-cifar100": {"encoder": "any"}}}}):
        assert (resolved(best, layer).network, resolved(best, layer).augment) == ("mlp", False)


def test_a_size_that_the_network_does_not_use_gets_a_warning(cli):
    said = cli(f"train {SHORT} --network cnn --channels 2 --shared-layers 3").stderr
    assert "does not use --shared-layers" in said and "--width" not in said
    assert "does not use --width" in cli(f"train {SHORT} --network patches --channels 2").stderr
    assert "mlp does not use --channels" in cli(f"train {SHORT} --channels 2").stderr


def test_best_gives_each_task_its_own_outputs_in_the_domain_scenario(cli):
    result = cli("train --order 0/1,2/3 --config best --channels 2 --scenario domain --out run")
    assert "domain-incremental" in result.stdout
    assert vcl.VCL.load("run/model.safetensors").heads == {"shared": 4}


def test_a_sweep_runs_and_reports_every_scenario_with_its_baselines(cli):
    Path("study.toml").write_text(
        '[grid]\nscenario = ["task", "domain", "class"]\nmethod = ["finetune", "joint"]'
    )
    cli(f"sweep study.toml --out out --jobs 1 {SHORT} --epochs 30 --lr 0.03")
    found = {label: runs[0]["task_accuracy"] for label, runs in vcl.load_results("out").items()}
    assert len(found) == 6
    assert found["class, finetune"][0] < 0.1 < 0.8 < found["class, joint"][0]
    assert min(found["domain, joint"]) > 0.9
    assert "domain, joint" in Path("out/report.html").read_text(encoding="utf-8")
    assert not Path("out/figures/study-learning.png").exists()  # a point estimate has no ELBO


@pytest.mark.parametrize(
    "flags",
    [
        "--network cnn --channels 2 --augment --guide kronecker --size 5",
        "--network cnn --channels 2 --method ewc --scenario domain",
        "--config patches --channels 4 --scenario class --unseen split-digits",
        "--augment",
    ],
)
def test_a_run_on_images_is_scored_the_same_from_its_folder(flags, cli):
    results = trained(cli, f"{SHORT} {flags}")
    assert json.loads(cli("evaluate run --device cpu --json").stdout)["nll"] == results["nll"]


@pytest.fixture
def own_module(monkeypatch):
    Path("my_nets.py").write_text(
        "from pathlib import Path\nfrom torch import nn\nPath('imported').touch()\n"
        "def small(shape):\n"
        "    return nn.Sequential(nn.Conv2d(shape[0], 2, 3), nn.BatchNorm2d(2), nn.ReLU())\n"
        "def nothing(shape): pass\n"
        "def typo(shape): return nn.Lineer(2, 2)\n"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "--network my_nets:small"
    sys.modules.pop("my_nets", None)


def test_a_users_network_is_imported_only_when_it_is_named_again(cli, own_module):
    results = trained(cli, f"{SHORT} {own_module} --size 4")
    assert trained(cli, f"{SHORT} {own_module} --size 4", "twin")["nll"] == results["nll"]
    Path("imported").unlink()
    del sys.modules["my_nets"]
    commands = [
        "evaluate run",
        "refine run",
        "train --resume --out run",
        "train --config run/config.toml",
        "sweep run/config.toml --jobs 1 --out sweep",
    ]
    for command in commands:
        cli(command, fails=f"If you trust it, add {own_module}")
    cli("evaluate run --network my_nets:nothing", fails="If you trust it")
    cli("report run")
    with pytest.raises(vcl.InputError, match="network="):
        vcl.VCL.load("run/model.safetensors")
    assert not Path("imported").exists()
    for command in commands[1:]:
        cli(command, own_module, "--device cpu")
    again = cli("evaluate run --json --device cpu", own_module)
    assert json.loads(again.stdout)["nll"] == results["nll"]


def test_naming_a_sweeps_own_network_leaves_its_other_networks(cli, own_module):
    Path("study.toml").write_text('channels = 2\n[grid]\nnetwork = ["mlp", "my_nets:small", "cnn"]')
    cli("sweep study.toml --dry-run", fails="If you trust it")
    cli(f"sweep study.toml --out out --jobs 1 {SHORT} {own_module}")
    found = {name: runs[0]["config"]["network"] for name, runs in vcl.load_results("out").items()}
    assert found == {name: name for name in ("mlp", "my_nets:small", "cnn")}


def test_heads_may_not_undo_a_sweeps_scenarios(cli):
    Path("study.toml").write_text('[grid]\nscenario = ["task", "domain"]')
    for heads in ("single", "multi"):
        cli("sweep study.toml --dry-run --heads", heads, fails="Drop --heads")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--network cnm", "cnn"),
        ("--network absent:net", "ModuleNotFoundError"),
        ("--network my_nets:nothing", "returned a NoneType"),
        ("--network cnn --guide exact", "learns no features"),
        ("--network my_nets:typo", "my_nets.py, line 7"),
        ("--config best --method joint", "or the --config"),
        ("--config patches --augment", "cannot augment"),
        ("--scenario class --heads multi", "Drop --heads"),
        ("--scenario domain --order 0,1", "nothing to tell apart"),
        ("--order 0-10", "'10'"),
        ("--tasks permuted-mnist --augment", "shuffled"),
        ("--encoder any --network cnn", "needs images"),
        ("--image-size 64", "for an --encoder"),
        ("--tasks table.csv --network cnn", "is a table"),
    ],
)
def test_mistakes_are_refused_before_a_run_starts(flags, message, cli, own_module):
    Path("table.csv").write_text("x,label\n" + "".join(f"{n},{n % 2}\n" for n in range(20)))
    cli("train --out run", flags, fails=message)
    assert not Path("run").exists()


def test_a_users_own_images_reach_the_network_in_planes_of_colour(cli):
    pixels = np.random.default_rng(0).integers(256, size=(4, 5, 6, 9, 3), dtype=np.uint8)
    pixels[:, :, 0, 0] = [0, 255, 0]
    for label, images in enumerate(pixels):
        Path("pets", str(label)).mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray(image).save(f"pets/{label}/{number}.png")
    _, task = load_tasks(
        resolved({"tasks": "pets", "network": "cnn", "scenario": "domain"}), Resources()
    )
    torch.testing.assert_close(task.test[0], torch.tensor(pixels[2:, 4]).permute(0, 3, 1, 2) / 255)
    assert (task.head, task.test[1].tolist()) == ("shared", [0, 1])
    assert trained(cli, f"--tasks pets --network cnn --augment {TINY}")["complete"]
    trained(cli, "--tasks pets --config patches --channels 2 --augment", "both")
    learner, (x, _) = vcl.VCL.load("both/model.safetensors"), task.test
    assert_same(*(learner.predict(rows, "2/3").probs for rows in (x, x.flip(3))))


def cifar_archive(records, names=("train", "test")):
    path = Path("data/CIFAR100/cifar-100-binary.tar.gz")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name in names:
            member = tarfile.TarInfo(f"cifar-100-binary/{name}.bin")
            member.size = records.size
            archive.addfile(member, io.BytesIO(records.tobytes()))
    return path


@pytest.fixture
def records():
    rows = np.random.default_rng(0).integers(256, size=(100, 3074), dtype=np.uint8)
    rows[:, 1] = np.arange(100)[::-1]
    return rows


def test_cifar_is_read_from_its_archive_or_unpacked(records):
    archive = cifar_archive(records)
    for _ in range(2):
        tasks = vcl.benchmark("split-cifar100", data_dir="data", images=True)
        assert [task.name for task in tasks[::9]] == ["0-9", "90-99"]
        x, y = tasks[9].train
        assert y.tolist() == list(range(10))[::-1]
        assert x[1, 2, 3, 4] == records[1, 2 + 2 * 1024 + 3 * 32 + 4]
        if archive.exists():
            for name in readers.CIFAR_FILES:
                (archive.parent / name).parent.mkdir(exist_ok=True)
                (archive.parent / name).write_bytes(records.tobytes())
            archive.unlink()


def test_a_damaged_cifar_is_refused(records):
    def cut():
        path = cifar_archive(records)
        path.write_bytes(path.read_bytes()[:-4])

    for damage in (
        cut,
        lambda: cifar_archive(records, ["train"]),
        lambda: cifar_archive(records[:, 1:]),
        lambda: cifar_archive(records + 1),
    ):
        damage()
        with pytest.raises(vcl.InputError, match="cut off or damaged"):
            vcl.benchmark("split-cifar100", data_dir="data")
