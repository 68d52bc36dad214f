"""A second writer, an interrupt or a kill loses nothing, and leaves nothing behind."""

import copy
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import TINY, quick_learner

import pyro_vcl as vcl
from pyro_vcl.experiments import replacement
from pyro_vcl.experiments.folder import FILES
from pyro_vcl.files import HOST, write_atomically


def mean_of(y):
    pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def rows():
    return pd.DataFrame({"x": torch.randn(9).numpy(), "y": list("aab" * 3)})


LEARNERS = {  # how to make one, to teach it, and to load it
    "VCL": (
        lambda: quick_learner(vcl.mlp(2)),
        lambda learner: learner.observe(torch.eye(2), [0, 1]),
        vcl.VCL.load,
    ),
    "Continual": (
        lambda: vcl.Continual(mean_of, steps=2),
        lambda learner: learner.observe(torch.tensor(1.0)),
        lambda path: vcl.Continual.load(path, mean_of),
    ),
    "Model": (vcl.Model, lambda model: model.learn(rows()), vcl.Model.load),
}


@pytest.mark.parametrize("kind", LEARNERS)
@pytest.mark.usefixtures("few_units")
def test_a_save_never_loses_another_writers_update(kind):
    build, teach, load = LEARNERS[kind]
    first = teach(build())
    first.save("model")
    one, other = load("model"), load("model")
    branch = copy.deepcopy(one)
    for _ in range(2):  # its own saves are no conflict
        teach(one).save("model")
    saved = Path("model").read_bytes()
    for stale in (first, other, branch):
        teach(stale).save("elsewhere")
        with pytest.raises(vcl.InputError, match="has changed since"):
            stale.save("model")
    assert Path("model").read_bytes() == saved


def test_a_callbacks_checkpoints_are_the_learners_own_saves():
    quick_learner(vcl.mlp(2)).save("model")
    learner = vcl.VCL.load("model")
    learner.observe(torch.eye(2), [0, 1], callback=lambda epoch: epoch.learner.save("model"))
    learner.save("model")
    assert vcl.VCL.load("model").history[0].converged is not None


def test_the_next_write_removes_a_killed_writers_scratch_file_but_not_a_live_ones():
    script = "from pyro_vcl.files import *\nwith replacing(Path('a')) as p: p.touch(); os._exit(1)"
    subprocess.run([sys.executable, "-c", script], check=False)
    assert len(list(Path().glob(".a.*.partial"))) == 1
    live = Path(f".a.{HOST}-{os.getpid()}-00.partial"), Path(".a.00000000-1-00.partial")
    for path in live:
        path.touch()
    write_atomically(Path("b"), "text")
    assert set(Path().glob(".*")) == set(live)


class Killed(BaseException):
    pass


def test_a_kill_at_any_point_of_a_replacement_leaves_one_whole_run(monkeypatch):
    def lethal(operation, left):
        def run(*arguments, **options):
            if next(left) <= 0:
                raise Killed
            return operation(*arguments, **options)

        return run

    found = []
    for steps in range(12):
        folder = Path(f"run{steps}")
        (folder / ".new-0").mkdir(parents=True)
        for name in FILES:
            (folder / name).write_text("old")
            if name != replacement.PLOT:  # as under --score end
                (folder / ".new-0" / name).write_text("new")
        with monkeypatch.context() as patch, suppress(Killed):
            left = count(steps, -1)
            for name in ("unlink", "replace"):
                patch.setattr(Path, name, lethal(getattr(Path, name), left))
            replacement.take_over(folder)
        replacement.recover(folder)
        texts = [path.read_text() for path in folder.iterdir() if path.suffix != ".lock"]
        assert texts in (["old"] * 5, ["new"] * 4)
        found.append(texts[0])
    assert found == ["old"] + ["new"] * 11


@pytest.mark.parametrize("command", ["evaluate run", "report run", "train --resume --out run"])
def test_the_next_command_finishes_an_overwrite_that_was_cut_short(cli, command, monkeypatch):
    monkeypatch.setattr("pyro_vcl.plots.render", lambda *_: b"")
    monkeypatch.setattr("pyro_vcl.experiments.report._figures", lambda study: [])
    cli("train --order 0/1 --seed 7 --out new", TINY)
    Path("run").mkdir()
    shutil.move("new", "run/.new-0")
    Path("run/.results.json.0a.partial").touch()
    cli(command)
    assert json.loads(Path("run/results.json").read_text())["config"]["seed"] == 7
    assert {path.name for path in Path("run").glob(".*")} <= {".model.safetensors.lock"}
