"""`train`, `evaluate` and `refine`, and the folders that they share."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from helpers import TINY, assert_same, snapshot, start, wait_until
from safetensors.torch import load_file

import pyro_vcl as vcl
from pyro_vcl.config import documents, recipes
from pyro_vcl.config.run import RunConfig
from pyro_vcl.experiments.monitor import Monitor
from pyro_vcl.experiments.run import train
from pyro_vcl.files import locked, write_atomically

SMALL = f"{TINY} --order 0/1,2/3,4/5 --coreset kcenter --size 10"


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def test_a_bare_train_reaches_97_percent(cli):
    printed = json.loads(cli("train --json --device cpu").stdout)
    assert printed["average_accuracy"] >= 0.97
    assert [len(row) for row in printed["accuracy"]] == [1, 2, 3, 4, 5]
    assert printed["departures"] == [] and printed["config"]["kl_weight"] == 1
    assert printed["stopped_early"] == printed["not_learned"] == []
    assert printed == results("runs/split-digits-1")
    assert sorted(contents("runs/split-digits-1")) == [
        *("accuracy.png", "config.toml", "model.safetensors", "results.json", "versions.json")
    ]


def test_the_saved_config_repeats_the_run_and_flags_override_it(cli):
    output = cli("train --out a --kl-weight 0.5", SMALL)
    assert "Average accuracy" in output.stdout and "KL weight 0.5" in output.stdout
    assert "Learned task 3" in output.stderr
    cli("train --out b --config a/config.toml --device cpu")
    assert contents("a") == contents("b")
    cli("train --out c --config a/config.toml --coreset none --seed 4")
    changed = {"coreset": "none", "size": None, "seed": 4}
    assert results("c")["config"] == results("a")["config"] | changed


def test_a_killed_run_resumes_to_the_result_of_an_unbroken_one(cli):
    flags = f"{SMALL} --epochs 100"
    with start("train --out killed", flags) as process:
        wait_until(Path("killed/model.safetensors").exists)
        process.kill()
    assert len(vcl.VCL.load("killed/model.safetensors").heads) < 3
    cli("train --out killed --resume --device cpu")
    cli("train --out whole", flags)
    assert contents("killed") == contents("whole")


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"guide": guide}
            for guide in ("diagonal", "low-rank", "full", "delta", "eigen", "kronecker", "exact")
        ),
        *({"prior": prior} for prior in ("laplace", "student-t", "mixture", "fan-in")),
        *({"method": method, "coreset": "none"} for method in ("finetune", "ewc", "joint")),
        {"method": "coreset-only"},
        {"budget": 10, "coreset": "balanced", "heads": "single", "score": "end"},
    ],
    ids=str,
)
def test_each_built_in_choice_resumes(settings, monkeypatch):
    class Interrupt(Monitor):
        def finished(self, results):
            raise KeyboardInterrupt

    monkeypatch.setattr("pyro_vcl.plots.render", lambda *_: b"")
    base = {"order": "0/1,2/3", "size": 5, "width": 2, "epochs": 2, "init_epochs": 1, "draws": 2}
    config = recipes.resolve([base | {"refine_epochs": 2}, settings], RunConfig)
    with pytest.raises(KeyboardInterrupt):
        train(config, Path("broken"), device="cpu", monitor=Interrupt())
    assert not results("broken")["complete"]
    for folder in ("broken", "whole"):
        train(config, Path(folder), device="cpu", resume=True)
    assert contents("broken") == contents("whole")


def test_a_saved_model_scores_the_same_in_a_new_process(cli):
    cli("train --out run", SMALL)
    with start("evaluate run --json --device cpu") as process:
        assert json.loads(process.communicate()[0]) == results("run")
    assert json.loads(cli("evaluate run --no-refine --json").stdout)["nll"] != results("run")["nll"]


def test_refining_with_other_settings_changes_only_the_refinement(cli):
    cli("train --out run", SMALL)
    before = contents("run")
    assert json.loads(cli("refine run --json --device cpu").stdout) == results("run")
    cli("refine run --epochs 7 --lr 0.01 --out other --device cpu")
    assert contents("run") == before
    cli("train", SMALL, "--out direct --refine-epochs 7 --refine-lr 0.01")
    assert results("other")["nll"] == results("direct")["nll"] != results("run")["nll"]
    old, new = (load_file(f"{folder}/model.safetensors") for folder in ("run", "other"))
    changed = {name.split("/")[0] for name in old if not torch.equal(old[name], new[name])}
    assert changed == {"refined"}
    assert json.loads(cli("evaluate other --json --device cpu").stdout) == results("other")


def test_scoring_at_the_end_only_changes_no_score(cli):
    cli("train --out each", SMALL)
    cli("train --out end --score end", SMALL)
    assert results("end")["accuracy"] == [None, None, results("each")["accuracy"][-1]]


def test_a_run_is_never_overwritten_unasked(cli):
    cli("train --out run", SMALL)
    before = contents("run")
    cli("train --out run", SMALL, fails="--overwrite")
    cli("train --out run --resume --lr 0.5", fails="not 0.5")
    cli("train --out run --overwrite --size 999", fails="would take all")
    cli("refine run --out run", fails="already holds a run")
    with locked(Path("run/model.safetensors")):
        cli("train --out run --overwrite", SMALL, fails="Another process")
    assert contents("run") == before
    cli("train --out run --overwrite --seed 1", SMALL)
    assert results("run")["config"]["seed"] == 1


def test_a_diverging_run_keeps_its_last_good_task(digits):
    x, y = digits[1].train
    tasks = [digits[0], vcl.Task("huge", "huge", 2, (x * 1e30, y), (x, y))]
    wide = {"prior_scale": 2.0}  # or the scale would be refused before the fit
    config = recipes.resolve([{"epochs": 2, "width": 4}, wide], RunConfig)
    with pytest.raises(vcl.DivergenceError, match=r"Task 2 \('huge'\).*step 1.*after task 1"):
        train(config, Path("run"), tasks=tasks, device="cpu")
    train(config, Path("good"), tasks=tasks[:1], device="cpu")
    kept, good = (vcl.VCL.load(f"{name}/model.safetensors").posterior for name in ("run", "good"))
    assert_same(snapshot(kept), snapshot(good))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tasks split-mnst", "Did you mean 'split-mnist'"),
        ("--tasks nothing.csv", "no file or folder"),
        ("--config papr", "Did you mean 'paper'"),
        ("--config ordering", "pyro-vcl sweep"),
        ("--coreset kcentre --size 5", "Did you mean 'kcenter'"),
        ("--coreset kcenter", "needs a --size"),
        ("--coreset none --size 5", "keeps no rows"),
        ("--size 5 --budget 5", "not both"),
        ("--size 284", "all 284 rows of task '8/9'"),
        ("--budget 1000 --coreset-use refine", "Lower its budget"),
        ("--order 0/1,2/x", "Unknown class in the order 'x'"),
        ("--order 0/1,1/2", "repeats class '1'"),
        ("--order 0/1,2", "has one class"),
        ("--tasks permuted-mnist --order 0/1", "Drop the order"),
        *(
            (f"{flag} {n}", flag)
            for flag in ("--epochs", "--size", "--batch-size")
            for n in (0, -1)
        ),
        *((f"{flag} 0", flag) for flag in ("--width", "--shared-layers", "--head-layers", "--lr")),
        ("--init-epochs -1", "--init-epochs"),
        ("--epochs 1.5", "valid integer"),
        ("--lr nan", "finite"),
        ("--device cuda:63", "No GPU"),
        ("--device gpu", "not auto, cpu"),
        ("--width 5000000 --shared-layers 3", "GB of memory"),
        ("--width 5000000 --head-layers 3", "GB of memory"),
        ("--guide full --width 20000", "GB of memory"),
        ("--guide exact --head-layers 2", "needs --shared-layers 1 and --head-layers 1"),
        ("--method joint --size 5", "takes no coreset"),
        ("--resume", "needs the --out"),
    ],
)
def test_bad_flags_get_one_message_before_training(cli, flags, message):
    assert cli("train", flags, fails=message).stdout == ""
    assert not Path("runs").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_layers_on_its_recipe_in_any_encoding(encoding):
    text = "# café\r\nrecipe = 'paper'\r\nbatch-size = 7\r\n[when.tasks.split-mnist]\r\nlr = 0.5"
    Path("mine.toml").write_bytes(text.encode(encoding))
    config = recipes.resolve([documents.read("mine.toml"), {"tasks": "split-mnist"}], RunConfig)
    assert (config.epochs, config.batch_size, config.lr) == (120, 7, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("label", ["×", "½", "Größe – “€”", "ÀÉÎÕÜ§±²³µ¶"])
def test_a_short_config_keeps_its_characters(label, encoding):
    Path("mine.toml").write_bytes(f"label = '{label}'".encode(encoding))
    assert documents.read("mine.toml") == {"label": label}


def test_a_config_that_is_not_text(cli):
    Path("mine.toml").write_bytes(b"\x81\x8d\x00")
    cli("train --config mine.toml", fails="Save it as UTF-8")


@pytest.mark.parametrize(
    "recipe", ["default", "early-stop", "paper", "poster", "improved", "best", "new-classes"]
)
@pytest.mark.parametrize("tasks", ["split-digits", "split-mnist", "permuted-mnist"])
def test_recipes_resolve_and_survive_a_round_trip(recipe, tasks):
    config = recipes.resolve([documents.read(recipe), {"tasks": tasks}], RunConfig)
    stored = tomllib.loads(documents.to_toml(config))
    assert stored.pop("format") == 5
    assert recipes.resolve([stored], RunConfig) == config
    assert (config.departures() == []) == (recipe in ("default", "early-stop", "paper", "improved"))


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["train", "--help"],
        ["train", "--epochs", "0"],
        ["sweep", "ordering", "--dry-run"],
    ],
)
def test_help_and_usage_errors_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "pyro_vcl_cli", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines}
    assert "click" in imported and not imported & {
        "torch",
        "numpy",
        "Traceback (most recent call last):",
    }


def test_overwrite_keeps_the_old_run_until_there_is_a_new_model(cli, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in Path("run").glob("[!.]*")}

    def full_disk(path, content):
        if path.name == "model.safetensors":
            raise OSError(28, "No space left on device")
        write_atomically(path, content)

    train = f"train {TINY} --order 0/1,2/3 --out run"
    cli(train)
    before = files()
    with monkeypatch.context() as patch:
        patch.setattr("pyro_vcl.experiments.folder.write_atomically", full_disk)
        cli(train, "--seed 1 --overwrite", fails="No space left")
    cli(train, "--lr 1e30 --overwrite", fails="diverged")
    assert files() == before

    cli(train, "--seed 1 --overwrite")
    assert files().keys() == before.keys() and not Path("run/.new").exists()
    results = json.loads(cli("evaluate run --json").stdout)
    assert results["config"]["seed"] == 1 and results["complete"]
