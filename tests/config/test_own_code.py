"""A user's own parts, named as module:function. test_sweeps.py sends one to workers."""

import json
import sys
from pathlib import Path

import pytest
from helpers import TINY

import pyro_vcl as vcl

CODE = """
from pathlib import Path

import pyro.distributions as dist
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDiagonalNormal, AutoNormal

import pyro_vcl as vcl

Path("imported").touch()

def select(x, y, count):
    return x.sum(1).argsort()[:count]

def guide(model):
    return AutoNormal(model)

def prior(site, shape):
    return dist.Normal(0.0, 0.5)

def likelihood(outputs):
    return dist.Categorical(logits=2 * outputs)

def loss():
    return Trace_ELBO(num_particles=2)

def tasks():
    return vcl.benchmark(order="1/7,3/8")

def broken(x, y, count):
    return x.nowhere

def diagonal(model):
    return AutoDiagonalNormal(model)

class Rotated(vcl.AutoKronecker):
    pass

def no_tasks():
    return 3
"""
PARTS = {key: f"parts:{key}" for key in ("guide", "prior", "likelihood", "loss", "tasks")}
PARTS["coreset"] = "parts:select"
CONFIG = "size = 3\n" + "".join(f'{key} = "{name}"\n' for key, name in PARTS.items())


@pytest.fixture(autouse=True)
def parts(own_folder, monkeypatch):
    Path("parts.py").write_text(CODE)
    Path("mine.toml").write_text(CONFIG)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("parts", None)


def test_a_run_of_own_parts_is_the_same_as_in_python_and_can_be_reopened(cli):
    results = json.loads(
        cli("train --config mine.toml --import parts --out run --json", TINY).stdout
    )
    import parts

    learner = vcl.VCL(
        vcl.mlp(64, 8),
        prior=parts.prior,
        guide=parts.guide,
        likelihood=parts.likelihood,
        loss=parts.loss(),
        coreset=vcl.Coreset(parts.select, 3),
        schedule=vcl.Schedule(epochs=3),
        refinement=vcl.Schedule(epochs=2, lr=2.5e-3),
        init_epochs=1,
    )
    assert results["nll"] == vcl.run_tasks(learner, parts.tasks(), draws=3)["nll"]
    for command in ("evaluate run", "refine run", "train --resume --out run"):
        cli(command, fails="add --import parts")
        again = json.loads(cli(command, "--import parts --json --device cpu").stdout)
        assert again["nll"] == results["nll"]


@pytest.mark.parametrize("key", PARTS)
@pytest.mark.parametrize(
    "text", ["{}", "[when.variances.natural]\n{}", "[variants.a]\n{}", 'recipe = "other.toml"']
)
def test_a_file_alone_imports_nothing(cli, key, text):
    line = f'{key} = "{PARTS[key]}"'
    Path("other.toml").write_text(line)
    Path("study.toml").write_text("size = 3\n" + text.format(line))
    is_too_late = "when" in text and key in ("tasks", "guide")
    message = "Move it to the top" if is_too_late else "add --import parts"
    cli("sweep study.toml --out out --import other", fails=message)
    assert not Path("imported").exists()


def resolved(cli, flags):
    return json.loads(cli("train --dry-run --json", flags).stdout)["config"]


@pytest.mark.parametrize(
    ("own", "named"), [("guide", "normal"), ("diagonal", "diagonal"), ("Rotated", "kronecker")]
)
def test_an_own_guide_gets_the_optimiser_of_its_kind(cli, own, named):
    config = resolved(cli, f"--guide parts:{own}")
    if own == "diagonal":  # only its fit can tell that a function's guide takes no natural steps
        config |= {"variances": "separate", "lr": 0.01, "refine_lr": 0.005}
    assert config | {"guide": named} == resolved(cli, f"--guide {named}")


def test_an_own_guide_that_takes_no_natural_steps_evaluates_as_it_trained(cli):
    flags = "--guide parts:diagonal --variances natural --size 3 --order 0/1 --width 2 --epochs 2"
    trained = json.loads(cli("train --out run --json", flags).stdout)
    assert trained["history"][0]["variances"] == "separate"
    assert json.loads(cli("evaluate run --import parts --json").stdout)["nll"] == trained["nll"]


def test_an_own_benchmark_gets_defaults_that_suit_any_size(cli):
    assert resolved(cli, "--tasks parts:tasks --method joint")["epochs"] == "auto"
    best = resolved(cli, "--tasks parts:tasks --config best")
    assert (best["guide"], best["width"], best["epochs"]) == ("kronecker", 256, "auto")


def test_a_flag_is_the_users_own_word(cli):
    results = cli("train --order 0/1 --prior parts:prior --prior-scale 2 --json", TINY)
    assert json.loads(results.stdout)["config"]["prior"] == "parts:prior"
    assert "does not use --prior-scale" in results.stderr


def test_an_own_benchmark_can_be_validated_on_its_training_rows(cli):
    results = json.loads(cli("train --tasks parts:tasks --validation --json", TINY).stdout)
    held_out = [len(task.test[1]) for task in vcl.benchmark(order="1/7,3/8", validation=True)]
    assert sum(rows for rows, _, _ in results["reliability"]) == sum(held_out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size 3 --coreset parts:broken", "parts.py, line 31"),
        ("--size 3 --coreset parts:prior", "takes 2 positional arguments"),
        ("--guide parts:missing", "has no attribute 'missing'"),
        ("--prior nowhere:prior", "in the current folder"),
        ("--tasks parts:no_tasks", "must return a list of pyro_vcl.Task"),
        ("--loss parts:no_tasks", "must be a Pyro loss"),
    ],
)
def test_a_faulty_part_gets_a_message(cli, flags, message):
    cli("train", TINY, flags, fails=message)


def test_editing_a_part_makes_a_sweep_run_again(cli):
    def folder():
        return cli("sweep mine.toml --import parts --dry-run").stdout

    before = folder()
    assert folder() == before
    Path("parts.py").write_text(CODE.replace("0.5", "0.25"))
    assert folder() != before
