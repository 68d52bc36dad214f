"""Baselines, grids and reports from Python, beside saved runs."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, compile_latex
from pyro.infer.autoguide import AutoLowRankMultivariateNormal
from pyro.optim import ClippedAdam
from torch import nn

import pyro_vcl as vcl
from pyro_vcl import plots
from pyro_vcl.catalogue import BASELINES
from pyro_vcl.core.schedule import AUTOMATIC_STEPS
from pyro_vcl.experiments import latex
from pyro_vcl.experiments.report import _figures, notes
from pyro_vcl.experiments.results import comparison_of, read_studies

TRAIN = "train --order 0/1,2/3 --width 6 --seed 3 --device cpu --json --out run"
SWEEP = 'order = "0/1,2/3"\nwidth = 6\n'
OLD_SWEEP = Path(__file__).parents[1] / "fixtures/format-1/sweep"
HOSTILE = r"50% & $x_1$ {a} ~ ^ \ < > # | é Ångström ß λ=τ ά Ω µ ± † ‡ -- 中 😀 \input{x}"


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr("pyro_vcl.core.schedule.AUTOMATIC_STEPS", dict.fromkeys(AUTOMATIC_STEPS, 6))
    monkeypatch.setattr("pyro_vcl.core.schedule.REFINEMENT_EPOCHS", 2)
    monkeypatch.setattr("pyro_vcl.experiments.report._figures", lambda study: [])
    monkeypatch.setattr("pyro_vcl.plots.render", lambda figure, kind: b"")


@pytest.fixture
def tasks(digits):
    return digits[:2]


def learner(network=None, seed=3, **arguments):
    return vcl.VCL(network or vcl.mlp(64, 6), seed=seed, **arguments)


def first_rows(x, y, count):
    return list(range(count))


def differing(study):
    lines = notes(study)
    start = next((at for at, line in enumerate(lines) if "settings differ" in line), len(lines))
    return dict(line.removesuffix(".").split(": ", 1) for line in lines[start + 1 :])


def swept(cli, text):
    Path("study.toml").write_text(SWEEP + text)
    output = cli("sweep study.toml --out out --jobs 1 --device cpu").stdout
    return read_studies(Path("out"))[0], output


def assert_same_run(own, saved):
    """The same numbers, no setting that the saved run contradicts, and no difference reported."""
    for key in ("accuracy", "nll", "history", "departures"):
        assert json.loads(json.dumps(own[key])) == saved[key]
    assert own["config"].keys() <= saved["config"].keys()
    assert not {"tasks", "order", "scenario", "validation"} & own["config"].keys()
    assert differing(comparison_of({"own": [own], "saved": [saved]}, "")) == {}


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_gives_the_numbers_of_the_command_line(cli, tasks, name):
    coreset = vcl.Coreset("random", 10) if BASELINES[name].needs_coreset else None
    saved = json.loads(cli(TRAIN, f"--method {name}", "--size 10" if coreset else "").stdout)
    baseline = vcl.baseline(name, vcl.mlp(64, 6), coreset=coreset, seed=3)
    own = vcl.run_tasks(baseline, tasks)
    assert_same_run(own, saved)
    assert own["config"]["method"] == name and "draws" not in own["config"]
    x = tasks[0].test[0]
    loaded = vcl.VCL.load("run/model.safetensors")
    assert_same(baseline.predict(x, "0/1").probs, loaded.predict(x, "0/1", draws=0).probs)


def test_a_baseline_takes_arguments_and_says_which_it_cannot_use():
    network, schedule = vcl.mlp(64, 6), vcl.Schedule(lr=0.1, kl_weight=2)
    ewc = vcl.baseline("ewc", network, curvature_weight=7.0, schedule=schedule, init_epochs=2)
    assert ewc.guide.keywords == {"curvature_weight": 7.0}
    assert (ewc.schedule.lr, ewc.schedule.kl_weight, ewc.init_epochs) == (0.1, 2, 2)
    with pytest.warns(UserWarning) as caught:
        vcl.baseline("joint", network, prior="laplace", curvature_weight=7.0, schedule=schedule)
    unused = [str(warning.message).split()[-1] for warning in caught]
    assert unused == ["curvature_weight.", "kl_weight.", "prior."]
    for name, arguments, message in [
        ("fine-tune", {}, "Did you mean 'finetune'"),
        ("ewc", {"guide": "full"}, "Drop the guide"),
        ("coreset-only", {}, "Add coreset"),
        ("joint", {"coreset": vcl.Coreset("random", 5)}, "Drop the coreset"),
    ]:
        with pytest.raises(vcl.InputError, match=message):
            vcl.baseline(name, network, **arguments)


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("", {}),
        ("--guide kronecker", {"guide": "kronecker"}),
        ("--guide low-rank --rank 2", {"guide": partial(AutoLowRankMultivariateNormal, rank=2)}),
        ("--guide exact", {"guide": "exact", "network": vcl.random_features(64, 6, seed=3)}),
        ("--head-layers 2 --shared-layers 2", {"network": vcl.mlp(64, 6, 6, head=[6])}),
        ("--prior laplace --prior-scale 2", {"prior": vcl.NamedPrior("laplace", 2)}),
        (
            "--coreset kcenter --budget 8 --kl-weight 0.5 --batch-size full",
            {
                "coreset": vcl.Coreset("kcenter", budget=8),
                "schedule": vcl.Schedule(kl_weight=0.5, batch_size=None),
            },
        ),
    ],
    ids=lambda flags: flags if isinstance(flags, str) else "",
)
def test_results_from_python_describe_a_run_as_the_command_line_does(cli, tasks, flags, arguments):
    own, saved = vcl.run_tasks(learner(**arguments), tasks), json.loads(cli(TRAIN, flags).stdout)
    assert_same_run(own, saved)
    for key in own["config"].keys() - {"init_epochs"}:  # which the saved run may call auto
        assert own["config"][key] == saved["config"][key], key


def test_own_parts_are_named_and_what_is_unknown_is_left_out(tasks):
    parts = {
        "network": nn.Sequential(nn.Linear(64, 2), nn.ReLU()),
        "prior": dist.Normal(0.0, 2.0),
        "likelihood": lambda outputs: dist.Categorical(logits=outputs),
        "coreset": vcl.Coreset(first_rows, np.int64(5)),
        "refinement": vcl.Schedule(epochs=1, objective="likelihood"),
        "optim": ClippedAdam({"lr": 0.1}),
    }
    own = vcl.run_tasks(learner(**parts).observe(*tasks[0].train), tasks)
    config = json.loads(json.dumps(own["config"]))
    assert not {"lr", "refine_lr", "prior_scale", "width", "shared_layers"} & config.keys()
    assert (config["coreset"], config["size"]) == (f"{__name__}:first_rows", 5)
    found = differing(comparison_of({"a": [own], "b": [vcl.run_tasks(learner(), tasks)]}, ""))
    assert found["network"] == "Sequential of 130 parameters (a), mlp (b)"
    assert found["prior"] == "Normal(loc: 0.0, scale: 2.0) (a), centred (b)"
    assert found["likelihood"] == f"{__name__}:lambda (a), default (b)"
    assert found["optim"] == "pyro.optim.clipped_adam:ClippedAdam (a), default (b)"
    assert found["variances"] == "adam (a), natural (b)"
    assert found["earlier_tasks"] == "1 (a), default (b)"
    assert found["refine_objective"] == "likelihood (a), default (b)"


def test_a_grid_from_python_joins_saved_runs_in_plots_and_reports(cli, tasks):
    swept(cli, "[grid]\nsize = [4, 8]\nseed = [0, 1]")
    learners = {
        "none": lambda seed: vcl.baseline("finetune", vcl.mlp(64, 6), seed=seed),
        "mine": lambda seed: learner(seed=seed, coreset=vcl.Coreset(first_rows, 6)),
    }
    saved, mine = vcl.load_results("out"), vcl.compare(learners, tasks, seeds=range(2))
    assert mine["mine"][1] == vcl.run_tasks(learners["mine"](1), tasks)

    lines = {"random": saved["size 4"] + saved["size 8"]} | mine
    panel = plots.against(lines, "size").axes[0]
    assert [bars[0].get_xdata().tolist() for bars in panel.containers] == [[4, 8], [6]]
    with pytest.raises(vcl.InputError, match="no numeric setting 'coreset'"):
        plots.against(lines, "coreset")

    vcl.report(saved | mine, "both", title="Selectors")
    assert vcl.load_results("both") == json.loads(json.dumps(saved | mine))
    page = Path("both/report.html").read_text()
    Path("both/report.html").unlink()
    output = cli("report both").stdout
    assert Path("both/report.html").read_text() == page
    assert f"coreset: random (size 4; size 8), none (none), {__name__}:first_rows (mine)." in output
    assert "do not name their data" in output and "Scenario" not in output
    with pytest.raises(vcl.InputError, match="its own folder"):
        vcl.report(mine, "out")


def test_compare_seeds_a_module_and_refuses_learners_that_ignore_the_seed(tasks):
    own = {"own": lambda seed: learner(nn.Linear(64, 3), seed)}
    assert vcl.compare(own, tasks, seeds=[1]) == vcl.compare(own, tasks, seeds=[1])
    for build in (lambda seed: learner(), learner(), lambda seed: None):
        with pytest.raises(vcl.InputError, match="'bad' must be a function"):
            vcl.compare(own | {"bad": build}, tasks)
    for seeds in (3, [], [1, 1]):
        with pytest.raises(vcl.InputError, match="different seeds"):
            vcl.compare(own, tasks, seeds=seeds)


def test_a_report_takes_plain_results_and_refuses_anything_else(cli, tasks):
    run = vcl.run_tasks(learner(), tasks, score_each=False, unseen=torch.zeros(4, 64))
    vcl.report(run, "one")
    assert f"{100 * run['average_accuracy']:.2f}" in Path("one/report.tex").read_text()
    for results in ({}, [], "one", {"a": [{"accuracy": []}]}):
        with pytest.raises(vcl.InputError, match="needs results of run_tasks"):
            vcl.report(results, "bad")
    with pytest.raises(vcl.InputError, match="different tasks"):
        vcl.report([run, vcl.run_tasks(learner(), tasks[:1])], "bad")
    assert not Path("bad").exists()
    Path("one/comparison.json").write_text('{"format": 1, "title": "", "results": [3]}')
    cli("report one", fails="comparison.json is damaged")


def test_a_released_run_and_other_data_are_told_apart_from_a_new_run(tasks):
    [old, *_] = next(iter(vcl.load_results(OLD_SWEEP).values()))
    held_out = vcl.benchmark(order="0/1,2/3", validation=True)
    new = vcl.run_tasks(learner(), held_out)
    found = differing(comparison_of({"old": [old], "new": [new]}, ""))
    assert found["variances"] == "adam (old), natural (new)"
    rows = [sum(len(task.test[1]) for task in each) for each in (tasks, held_out)]
    assert found["test rows"] == f"{rows[0]} (old), {rows[1]} (new)" and "task names" not in found


def test_a_report_names_what_differs_off_its_axes(cli):
    study, output = swept(cli, '[grid]\nvariances = ["natural", "adam"]\nprior_scale = [1, 2]')
    assert differing(study) == {
        "lr": "0.005 (natural), 0.002 (adam)",
        "init_epochs": "0 (natural), 3 (adam)",
    }
    for text in (output, Path("out/report.html").read_text(), Path("out/report.tex").read_text()):
        assert "lr: 0.005 (natural), 0.002 (adam)." in text
    assert differing(swept(cli, '[grid]\nscenario = ["task", "class"]')[0]) == {}


def test_a_report_names_what_differs_between_variants_that_use_it(cli):
    variants = '[variants.a]\n[variants.b]\nprior_scale = 2\n[variants.c]\nmethod = "finetune"'
    assert differing(swept(cli, f"[grid]\nseed = [0, 1]\n{variants}")[0]) == {
        "method": "vcl (a; b), finetune (c)",
        "lr": "0.005 (a; b), 0.0003 (c)",
        "prior_scale": "1.0 (a), 2.0 (b)",
    }


def test_every_figure_keeps_the_marks_and_has_their_key(tasks):
    clean = vcl.run_tasks(learner(), tasks) | {"stopped_early": [], "not_learned": []}
    marked = clean | {"departures": ["KL weight 2"], "stopped_early": ["0/1"]}
    several = comparison_of({"clean": [clean], "a very long label " * 9: [clean, marked]}, "T")
    for study in (several, comparison_of({"alone": [marked]}, "T")):
        for name, _, figure in _figures(study):
            texts = [text.get_text() for text in figure.findobj(lambda a: hasattr(a, "get_text"))]
            assert any(text.endswith(" * †") for text in texts), name
            assert figure.get_supxlabel().endswith("* inexact objective   † stopped early")
    for _, _, figure in _figures(comparison_of({"clean": [clean]}, "T")):
        assert figure.get_supxlabel() in ("", "Epoch")


def test_no_scenario_is_claimed_for_the_users_own_benchmark(cli, monkeypatch):
    source = "import pyro_vcl\ndef tasks(): return pyro_vcl.benchmark(scenario='class')[:2]"
    Path("one_head.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    output = cli("train --tasks one_head:tasks --width 4 --out run").stdout
    output += cli("report run").stdout
    assert "After the last task\n" in output
    assert "task known" not in output and "Scenario" not in output


def test_latex_spells_out_text():
    assert latex.escaped(r"50% & $x_1$ {a} ~ ^ \ < >") == (
        r"50\% \& \$x\_1\$ \{a\} \textasciitilde{} \textasciicircum{} \textbackslash{} "
        r"\textless{} \textgreater{}"
    )
    assert latex.escaped("é e\u0301 λ µ Ω ± † a--b 中") == (
        r"\'{e} \'{e} $\lambda$ $\mu$ $\Omega$ $\pm$ $\dagger$ a-{}-b {[}U+4E2D{]}"
    )


def test_a_reports_latex_compiles_whatever_its_labels(tasks):
    run = vcl.run_tasks(learner(guide="kronecker"), tasks)
    codes = [*range(0x500), *range(0x1E00, 0x2300)]
    every = [" ".join(map(chr, codes[at : at + 12])) for at in range(0, len(codes), 12)]
    labels = [HOSTILE, "[1] first", "* second", "a\n\nb", *every]
    vcl.report(dict.fromkeys(labels, run), "out", title=HOSTILE)
    assert Path("out/report.tex").read_bytes().isascii()
    log = compile_latex("out/report.tex")
    assert "Missing character" not in log and "Overfull \\vbox" not in log


def test_the_frozen_baseline_learns_its_heads_and_never_moves_the_trunk(digits):
    trunk = nn.Sequential(nn.Linear(64, 50), nn.ReLU())
    learner = vcl.baseline("frozen", trunk, schedule=vcl.Schedule(epochs=30))
    results = vcl.run_tasks(learner, digits[:2])
    assert results["average_accuracy"] > 0.9 and results["forgetting"] == 0
    assert learner.posterior.mean("trunk.0.weight")[:-1].equal(trunk[0].weight.detach().T)
