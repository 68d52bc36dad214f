"""`learn`, `predict`, `inspect`, `evaluate` and `restore`."""

import csv
import errno
import io
import json
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

from pyro_vcl.config.run import RunConfig
from pyro_vcl.experiments.monitor import Resources, Rules
from pyro_vcl.experiments.setup import load_tasks
from pyro_vcl.files import locked
from pyro_vcl.own_data import update
from pyro_vcl.own_data.model import TableModel

MODEL = Path("model.safetensors")
FAST = "--width 16 --epochs 10 --lr 0.08 --draws 10 --refine-epochs 5 --device cpu"
CENTRES = {"ash": (4, 0), "elm": (0, 4), "oak": (-4, 0), "yew": (0, -4)}


def batch(name, classes=("ash", "elm"), rows=40, names=None):
    random = np.random.default_rng(list(name.encode()))
    labels = np.resize(classes, rows)
    points = np.array([CENTRES[label] for label in labels]) + random.normal(0, 0.5, (rows, 2))
    frame = pd.DataFrame(points.round(3), columns=["east", "north"])
    frame["id"] = [f"{name}-{row}" for row in range(rows)]
    frame["species"] = [(names or {}).get(label, label) for label in labels]
    frame.to_csv(name, index=False)
    return frame


def table(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


@pytest.fixture
def first(cli):
    batch("january.csv")
    return cli("learn", MODEL, "january.csv --label species --ignore id", FAST)


def test_batches_tasks_predictions_and_inspection(cli, first):
    batch("february.csv")
    assert (
        "Before learning, on this batch: accuracy 100.0%"
        in cli("learn", MODEL, "february.csv").stdout
    )
    site = batch("site.csv", ("oak", "yew")).rename(columns={"species": "grade"})
    site.to_csv("site.csv", index=False)
    assert "Before" not in cli("learn", MODEL, "site.csv --task b --label grade").stdout

    new = batch("new.csv", rows=7)
    new[["north", "id", "east"]].assign(extra="?").to_csv("bare.csv", index=False)
    output = cli("predict", MODEL, "bare.csv --id id")
    rows = table(output)
    assert list(rows[0]) == [
        "id",
        "prediction",
        "probability_ash",
        "probability_elm",
        "entropy",
        "mutual_information",
    ]
    assert [(row["id"], row["prediction"]) for row in rows] == list(
        zip(new.id, new.species, strict=True)
    )
    assert cli("predict", MODEL, "new.csv --id id").stdout == output.stdout
    assert json.loads(cli("evaluate", MODEL, "site.csv --task b --json").stdout)["accuracy"] == 1

    shown = cli("inspect", MODEL).stdout
    assert all(words in shown for words in ("no raw rows", "'oak', 'yew'", "north", "february.csv"))
    assert all(t.numel() == 0 for name, t in load_file(MODEL).items() if "coreset" in name)


def test_predictions_stream_in_order_and_can_abstain(cli, first, monkeypatch):
    pd.DataFrame({"east": np.linspace(4, 0, 41), "north": np.linspace(0, 4, 41)}).to_csv("line.csv")
    whole = table(cli("predict", MODEL, "line.csv"))
    monkeypatch.setattr("pyro_vcl.own_data.readers.table.chunk_rows", lambda columns: 7)
    rows = table(cli("predict", MODEL, "line.csv --min-confidence 0.9"))
    chances = [float(row["probability_ash"]) for row in rows]
    assert chances == pytest.approx([float(row["probability_ash"]) for row in whole], abs=1e-5)
    expected = ["ash" if p >= 0.9 else "elm" if p <= 0.1 else "" for p in chances]
    assert [row["prediction"] for row in rows] == expected and len(set(expected)) == 3


def test_options_are_remembered_and_predictions_are_refined_unasked(cli):
    for name in ("a.csv", "b.csv", "c.csv"):
        batch(name)
    cli("learn", MODEL, "a.csv --label species --ignore id --size 6 --coreset-use refine", FAST)
    cli("learn", MODEL, "b.csv")
    cli("learn", MODEL, "c.csv --size 3")
    summary = json.loads(cli("inspect --json", MODEL).stdout)
    assert (summary["stored_rows"], summary["config"]["epochs"]) == (15, 10)
    scores = (
        json.loads(cli("evaluate --json", MODEL, "a.csv", flag).stdout)
        for flag in ("", "--no-refine")
    )
    refined, unrefined = (score["nll"] for score in scores)
    truth = [
        float(row[f"probability_{row['species']}"])
        for row in table(cli("predict", MODEL, "a.csv --id species"))
    ]
    assert -np.log(truth).mean() == pytest.approx(refined, abs=1e-6) and refined != unrefined


@pytest.mark.parametrize("recipe", ["default", "new-classes"])
def test_new_classes_are_refused_unless_the_setting_keeps_old_ones(cli, recipe):
    batch("a.csv", ("ash",))
    batch("b.csv", ("elm", "oak", "yew"))
    batch("all.csv", list(CENTRES))
    cli("learn", MODEL, "a.csv --label species --ignore id --config", recipe, FAST, "--width 200")
    assert {row["prediction"] for row in table(cli("predict", MODEL, "all.csv"))} == {"ash"}
    before, refusal = MODEL.read_bytes(), "no rows of 'ash'" if recipe == "default" else None
    output = cli("learn", MODEL, "b.csv", fails=refusal)
    assert (MODEL.read_bytes() == before) == (recipe == "default")
    assert "40 rows of classes not yet learned" in output.stdout
    if recipe == "new-classes":
        assert json.loads(cli("evaluate --json", MODEL, "all.csv").stdout)["accuracy"] == 1


def test_labels_come_back_as_first_written_and_stay_text(cli):
    names = {"ash": "=1+1", "elm": "[bold]\x1b[2J", "oak": "-1", "yew": "1.0"}
    batch("a.csv", list(CENTRES), names=names)
    batch("b.csv", list(CENTRES), names=names | {"yew": "1"})
    cli("learn", MODEL, "a.csv --label species --ignore id", FAST)
    assert "new classes" not in cli("learn", MODEL, "b.csv").stdout
    predicted = [row["prediction"] for row in table(cli("predict", MODEL, "b.csv"))[:4]]
    assert predicted == ["'=1+1", names["elm"], "-1", "1.0"]
    shown = cli("inspect", MODEL).stdout
    assert "[bold]" in shown and "\x1b" not in shown


def test_regression_gives_a_mean_and_an_interval_in_the_labels_units(cli):
    x = np.random.default_rng(0).normal(size=(2, 600))
    frame = pd.DataFrame({"x": x[0], "y": 5000 + 100 * x[0] + 30 * x[1]})
    frame[:300].to_csv("a.csv", index=False)
    frame[300:].to_csv("b.csv", index=False)
    cli("learn", MODEL, "a.csv --regression --epochs 100 --lr 0.05 --width 16")
    rows = pd.DataFrame(table(cli("predict", MODEL, "b.csv --id y"))).astype(float)
    scores = json.loads(cli("evaluate --json", MODEL, "b.csv").stdout)
    assert scores["rmse"] == pytest.approx(((rows.prediction - rows.y) ** 2).mean() ** 0.5)
    assert scores["rmse"] == pytest.approx(30, rel=0.15)
    assert 0.85 < rows.y.between(rows.lower, rows.upper).mean() == scores["coverage"] < 0.98


def test_the_same_batch_is_refused_in_any_dialect_unless_forced(cli, first):
    pd.read_csv("january.csv")[::-1].to_csv(
        "copy.txt", sep=";", decimal=",", encoding="utf-16", index=False
    )
    cli("learn", MODEL, "copy.txt", fails="same rows as update 1 (january.csv)")
    assert json.loads(cli("learn", MODEL, "copy.txt --force --json").stdout)["update"] == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("learn model.safetensors narrow.csv", "narrow.csv has no column 'north'"),
        ("learn model.safetensors infinite.csv", "infinite.csv, row 5, column 'east'"),
        ("learn model.safetensors absent.csv", "no file or folder"),
        ("learn model.safetensors . ", "learned from a table"),
        ("learn model.safetensors good.csv --width 9", "width was 16, not 9"),
        ("learn model.safetensors good.csv --size 40 --coreset-use refine", "all 40 rows"),
        ("learn model.safetensors good.csv --regression", "predicts classes"),
        ("learn model.safetensors good.csv --label id", "a --task of its own"),
        ("learn model.safetensors good.csv --task t --label east", "one of the model's inputs"),
        ("learn model.safetensors good.csv --task t --label id", "too many to learn"),
        ("learn model.safetensors good.csv --ignore east", "first batch fixed"),
        ("learn model.safetensors good.csv --lr 1e20", "diverged"),
        ("learn good.csv model.safetensors", "not a pyro-vcl model"),
        ("learn model.safetensors good.csv --ignore idd", "no column 'idd'"),
        ("learn other.safetensors good.csv", "--label"),
        ("learn other.safetensors good.csv --label species --ignore idd", "Did you mean 'id'"),
        ("predict model.safetensors good.csv --task defualt", "Did you mean 'default'"),
        ("predict model.safetensors narrow.csv", "no column 'north'"),
        ("predict absent.safetensors good.csv", "no model file"),
        ("restore model.safetensors", "no previous version"),
    ],
)
def test_bad_input_leaves_the_model_untouched(cli, first, command, message):
    frame, before = batch("good.csv"), MODEL.read_bytes()
    frame.drop(columns="north").to_csv("narrow.csv", index=False)
    frame.assign(east=frame.east.mask(frame.index == 3, np.inf)).to_csv("infinite.csv", index=False)
    cli(command, fails=message)
    assert MODEL.read_bytes() == before and not Path("other.safetensors").exists()


def test_restore_undoes_an_update_and_then_itself(cli, first):
    batch("february.csv")
    old = MODEL.read_bytes()
    cli("learn", MODEL, "february.csv")
    new = MODEL.read_bytes()
    for expected in (old, new):
        cli("restore", MODEL)
        assert MODEL.read_bytes() == expected
    MODEL.write_bytes(new[:99])
    cli("learn", MODEL, "february.csv", fails="pyro-vcl restore")
    cli("restore", MODEL)
    assert MODEL.read_bytes() == old


def test_restore_refuses_the_version_of_an_earlier_model(cli, first):
    batch("february.csv")
    cli("learn", MODEL, "february.csv")
    MODEL.unlink()
    cli("learn", MODEL, "february.csv --label species --ignore id", FAST)
    cli("restore", MODEL, fails="earlier model of the same name")


def test_a_network_keeps_a_class_that_a_later_batch_lacks(cli, first):
    batch("february.csv", ("ash",))
    cli("learn", MODEL, "february.csv")
    assert json.loads(cli("evaluate --json", MODEL, "january.csv").stdout)["accuracy"] == 1


def test_a_full_disk_or_a_second_writer_changes_nothing(cli, first, monkeypatch):
    def fill(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    batch("february.csv")
    before = MODEL.read_bytes()
    with locked(MODEL):
        cli("learn", MODEL, "february.csv", fails="Another process is writing")
    monkeypatch.setattr(Path, "write_bytes", fill)
    cli("learn", MODEL, "february.csv", fails="No space left")
    assert MODEL.read_bytes() == before and not list(Path().glob(".*partial"))


def learn_until_killed(step, operation):
    """Die by SIGKILL at a step of the fit, or at one of the save's file operations."""

    def die_at(done, wanted):
        if done == wanted:
            os.kill(os.getpid(), signal.SIGKILL)

    calls = iter(range(99))

    def interrupted(function):
        def call(*arguments):
            die_at(next(calls), operation)
            result = function(*arguments)
            die_at(next(calls), operation)
            return result

        return call

    def write_in_halves(path, content):
        with path.open("wb", buffering=0) as file:
            interrupted(file.write)(content[: len(content) // 2])
            file.write(content[len(content) // 2 :])

    Path.write_bytes = write_in_halves
    os.fsync, os.replace = interrupted(os.fsync), interrupted(os.replace)
    progress = lambda phase, done, *_: die_at(done, step)  # noqa: E731
    with update.updating(MODEL, progress=progress) as model:
        model.learn("february.csv", force=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
def test_twenty_kills_never_lose_or_damage_the_model(cli, first):
    batch("february.csv")
    survivors = []
    for moment in [*((step, None) for step in range(1, 11)), *((None, n) for n in range(10))]:
        before = MODEL.read_bytes()
        process = multiprocessing.get_context("fork").Process(
            target=learn_until_killed, args=moment
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        survivors.append(len(TableModel.load(MODEL, "cpu").updates))
        with update.only_writer(MODEL):  # the next writer finishes what the kill cut short
            previous = update.previous_version(MODEL)
            assert (
                not previous.exists()
                if MODEL.read_bytes() == before
                else previous.read_bytes() == before
            )
    assert survivors == [1] * 19 + [2]  # only the last kill came after the final rename
    cli("learn", MODEL, "february.csv --force")
    assert not list(Path().glob(".*partial"))


def test_train_runs_the_benchmark_protocol_on_a_file(cli):
    batch("trees.csv", list(CENTRES), rows=100)
    flags = "train --tasks trees.csv --label species --ignore id --json --out run"
    results = json.loads(cli(flags, FAST).stdout)
    assert (results["tasks"], results["average_accuracy"]) == (["ash/elm", "oak/yew"], 1)
    assert json.loads(cli("evaluate run --json --device cpu").stdout) == results
    batch("trees.csv", list(CENTRES), rows=96)
    for command in ("evaluate run", "train --resume --out run"):
        cli(command, fails="has changed since")
    cli(flags, "--overwrite --order ash/fir", fails="Unknown class in the order 'fir'")


def test_a_run_encodes_its_file_as_the_first_release_did():
    rows = np.arange(1000)
    frame = pd.DataFrame({f"n{column}": (rows + column) % 11 for column in range(32)})
    frame["day"], frame["shop"] = (
        [f"2024-01-0{n % 3 + 1}" for n in rows],
        [f"s{n % 301}" for n in rows],
    )
    frame.assign(label=rows % 2).to_csv("wide.csv", index=False)
    [task] = load_tasks(RunConfig(tasks="wide.csv"), Resources(), Rules(plain_columns=True))
    x = task.train[0]
    assert x.shape[1] == 3 + 32 + 301  # a category for each day and each shop
    assert x[:, 3:35].unique().tolist() == pytest.approx(np.arange(11) / 10)
