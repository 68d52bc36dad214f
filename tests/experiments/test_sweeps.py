import csv
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from statistics import fmean, stdev

import psutil
import pytest
from helpers import start, wait_until

import pyro_vcl as vcl
from pyro_vcl import plots
from pyro_vcl.config import recipes
from pyro_vcl.config.run import RunConfig
from pyro_vcl.experiments.setup import checked_learner
from pyro_vcl.experiments.sweep import POSTER_STUDIES, plan

BASE = """
order = "0/1,2/3"
width = 4
epochs = 3
init_epochs = 1
refine_epochs = 2
draws = 2
"""
GRID = BASE + 'coreset = "random"\n[grid]\nsize = [10, 20]\nseed = [0, 1]\n'


def study(text):
    Path("study.toml").write_text(text)
    return "study.toml"


def all_results(folder):
    paths = Path(folder).glob("runs/*/results.json")
    return {path.parent.name: json.loads(path.read_text()) for path in paths}


def finished(folder):
    return {name for name, results in all_results(folder).items() if results["complete"]}


def test_grids_and_variants_expand_and_flags_override_them():
    def planned(text, **flags):
        return [
            (r.config.coreset, r.config.size, r.config.seed) for r in plan(study(text), flags).runs
        ]

    assert planned(GRID, seed="7") == [("random", 10, 7), ("random", 20, 7)]
    assert planned(GRID, coreset="none") == [("none", None, 0), ("none", None, 1)]
    both = '[grid]\ncoreset = ["none", "kcenter"]\nsize = [1, 2]'
    assert planned(both) == [("none", None, 0), ("kcenter", 1, 0), ("kcenter", 2, 0)]
    variants = "[grid]\nseed = [3]\n[variants.a]\n[variants.b]\ngrid = { size = [5, 6] }"
    assert planned(variants) == [("none", None, 3), ("random", 5, 3), ("random", 6, 3)]


@pytest.mark.parametrize(
    ("text", "epochs"),
    [
        ("[variants.a]\nrecipe = 'early-stop'\ngrid = { epochs = [5, 50] }", [5, 50]),
        ("[grid]\nepochs = [5, 50]\n[variants.a]\nrecipe = 'early-stop'", [5, 50]),
        ("epochs = 7\n[variants.a]\nrecipe = 'early-stop'", [7]),
        ("[grid]\nepochs = [5, 50]\n[variants.a.when.data.benchmark]\nrecipe = 'paper'", [5, 50]),
        ("[variants.a.when.data.benchmark]\nrecipe = 'paper'", [120]),
        ("epochs = 7\n[grid]\nrecipe = ['early-stop', 'paper']", [7, 7]),
        ("recipe = 'early-stop'\n[variants.a]\n[variants.b]\nrecipe = 'paper'", [10, 120]),
    ],
)
def test_no_recipe_overrides_what_the_file_says(text, epochs):
    runs = plan(study(f"tasks = 'split-mnist'\n{text}"), {}).runs
    assert [run.config.epochs for run in runs] == epochs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid]\nsiz = [1]", "Did you mean 'size'"),
        ("[grid]\nsize = 5", "must be a list"),
        ("[grid]\nsize = []", "must be a list"),
        ("grid = 5", "must be a table"),
        ("[grid]\nlr = [0.1, -1]", "[grid] of study.toml: lr"),
        ("[grid]\nsize = [10, 5000]", "size 5000"),
        ("[grid]\norder = ['0/1', '0/0']", "repeats class"),
        ("[variants.odd]\nepocs = 1", "(odd)"),
        (f"[grid]\nseed = {list(range(200))}\nwidth = {list(range(1, 200))}", "above the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_every_run_is_validated_before_the_first_starts(cli, text, message):
    cli("sweep", study(text), "--out out", fails=message)
    assert not Path("out").exists()


def test_a_sweep_skips_finished_runs_and_reports_their_mean_and_spread(cli):
    assert cli("sweep", study(GRID), "--dry-run").stdout.count("to run") == 4
    cli("sweep study.toml --out out --jobs 1 --seed 0")
    stamps = {path: path.stat().st_mtime_ns for path in Path("out/runs").glob("*/*")}
    output = cli("sweep study.toml --out out --jobs 1")
    assert "4 runs, of which 2 have finished" in output.stderr
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}

    runs = vcl.load_results("out")["size 20"]
    scores = [100 * run["average_accuracy"] for run in runs]
    assert f"{fmean(scores):.2f} ± {stdev(scores):.2f}" in output.stdout
    with Path("out/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 4 * 3
    last = [rows[-1][key] for key in ("size", "seed", "after_task", "task_name", "accuracy")]
    assert last == ["20", "1", "2", "2/3", str(runs[1]["accuracy"][1][1])]
    kinds = ("by-size", "final", "tasks", "average", "matrix", "reliability", "learning")
    expected = {f"study-{kind}.{ending}" for kind in kinds for ending in ("png", "pdf")}
    assert {path.name for path in Path("out/figures").iterdir()} == expected
    page = Path("out/report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 7


def test_a_failed_run_stops_no_other_and_hostile_names_stay_text(cli):
    name = "=<b>[bold]$\\frac$"
    text = f"{BASE}[variants.bad]\nlr = 1e20\n[variants.'{name}']\n[variants._other]\nseed = 1"
    output = cli("sweep", study(text), "--out out --jobs 1", fails="1 of 3 runs failed")
    assert "diverged" in output.stderr and name in output.stdout
    assert len(finished("out")) == 2
    page = Path("out/report.html").read_text()
    assert "<b>" not in page and "&lt;b&gt;" in page and "1 of its runs failed" in page
    assert f",'{name}," in Path("out/results.csv").read_text()
    legend = plots.average_accuracy(vcl.load_results("out")).legends[0]
    assert [text.get_text() for text in legend.get_texts()] == [name.replace("$", "\\$"), "_other"]


def test_plots_draw_the_numbers_that_they_are_given():
    def run(first, size):
        matrix = [[1.0], [first, 0.9]]
        facts = {"tasks": ["a", "b"], "complete": True, "config": {"size": size}}
        return facts | {"accuracy": matrix, "average_accuracy": fmean(matrix[1])}

    runs = [run(0.5, 10), run(0.7, 20)]
    assert plots.task_accuracy(runs).axes[0].lines[0].get_ydata().tolist() == [100, 60]
    assert plots.average_accuracy(runs).axes[0].lines[0].get_ydata().tolist() == [100, 75]
    assert plots.against(runs, "size").axes[0].lines[0].get_xydata().tolist() == [
        [10, 70],
        [20, 80],
    ]
    cells = plots.accuracy_matrix(runs[0]).axes[0].texts
    assert [text.get_text() for text in cells] == ["100.0", "50.0", "90.0"]


def test_a_report_on_one_run_and_on_nothing(cli):
    cli("train --out run --config", study(BASE))
    [run] = vcl.load_results("run")["split-digits"]
    assert f"{100 * run['average_accuracy']:.2f}" in cli("report run").stdout
    cli("report .", fails="holds no run or sweep")


@pytest.mark.parametrize("name", [*POSTER_STUDIES, "baselines"])
def test_shipped_studies_have_three_seeds_and_a_preview_that_fits_the_digits(name, digits):
    assert {run.config.seed for run in plan(name, {}).runs} == {0, 1, 2}
    for run in plan(name, {"seed": 0}, quick=True).runs:
        assert run.config.tasks == "split-digits"
        checked_learner(run.config, digits, "cpu")


def test_a_preview_replaces_a_variants_own_axes_and_does_not_label_its_fixed_ones():
    runs = plan("coreset-size", {"seed": 0}, quick=True).runs
    assert {(run.config.size, run.config.width) for run in runs} == {(None, 20), (5, 20), (20, 20)}
    assert "mean-field, kcenter, size 5" in [run.label for run in runs]


def test_a_quick_reproduction_says_that_it_is_a_preview(cli, monkeypatch):
    monkeypatch.setattr("pyro_vcl.experiments.report._figures", lambda study: [])
    short = "--seed 0 --epochs 1 --init-epochs 1 --refine-epochs 1 --width 2 --draws 1 --order 0/1"
    cli("reproduce --quick --out out --jobs 1", short)
    page = Path("out/report.html").read_text()
    assert page.count("<h2>") == page.count("only a preview") == 5


@pytest.mark.parametrize(
    ("settings", "rows", "remembers"),
    [
        ({"method": "finetune"}, 289, False),
        ({"method": "coreset-only", "size": 20}, 40, True),
        ({"method": "joint"}, 289 + 289, True),
    ],
)
def test_what_each_baseline_trains_on_and_remembers(settings, rows, remembers):
    config = recipes.resolve([{"width": 16, "epochs": 150, "lr": 0.01}, settings], RunConfig)
    first, second = tasks = vcl.benchmark(order="0/1,2/3", heads="single")
    learner, steps = checked_learner(config, tasks, "cpu"), []
    learner.observe(*first.train, classes=4).observe(*second.train, allow_forgetting=True)
    share = (learner.predict(first.test[0], draws=0).labels == first.test[1]).float().mean()
    assert share > 0.85 if remembers else share < 0.3

    learner = checked_learner(config, tasks, "cpu").observe(*first.train)
    learner.schedule = vcl.Schedule(epochs=1, batch_size=1, objective="likelihood")
    count = lambda phase, done, *_: steps.append(done)  # noqa: E731
    learner.observe(*second.train, allow_forgetting=True, progress=count)
    assert steps[-1] == rows


@pytest.fixture
def serial(cli, monkeypatch):
    """A sweep whose runs take long enough to interrupt, and its results from one process.

    Its selector is the user's own code, which each worker must get.
    """
    monkeypatch.setattr("pyro_vcl.experiments.report._figures", lambda study: [])
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("first.py").write_text("def rows(x, y, count):\n    return range(count)\n")
    text = GRID.replace("epochs = 3", 'epochs = 60\nscore = "end"').replace("random", "first:rows")
    cli("sweep", study(text), "--import first --out serial --jobs 1 --device cpu")
    sys.path.remove(str(Path.cwd()))  # or a cluster started from here would inherit it
    yield all_results("serial")
    sys.modules.pop("first", None)


def is_worker(child):
    with suppress(psutil.NoSuchProcess):  # a child may have ended since it was listed
        return "LokyProcess" in " ".join(child.cmdline())


def workers_of(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if is_worker(child)]


def have_ended(processes):
    _, alive = psutil.wait_procs(processes, timeout=0)
    with suppress(psutil.NoSuchProcess):
        return all(process.status() == "zombie" for process in alive)


def test_no_worker_outlives_a_killed_sweep():
    endless = GRID.replace("epochs = 3", "epochs = 1_000_000")
    with start("sweep", study(endless), "--out out --jobs 2 --device cpu") as process:
        wait_until(lambda: any(Path("out").glob("runs/*")))
        workers = workers_of(process)
        process.kill()
        assert len(workers) == 2
        wait_until(lambda: have_ended(workers))


def test_ctrl_c_leaves_no_process_and_a_killed_worker_costs_one_run(cli, serial):
    flags = "sweep study.toml --import first --out out --jobs 2 --device cpu"

    def heed_ctrl_c():  # a shell's background jobs ignore it, and so do their children
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start(flags, start_new_session=True, preexec_fn=heed_ctrl_c) as process:
        wait_until(lambda: finished("out"))
        done, children = finished("out"), psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0 and len(children) >= 2
    wait_until(lambda: have_ended(children), 10)
    assert done <= finished("out") and len(finished("out")) < 4

    with start(flags.replace("--out out", "--out again")) as process:
        wait_until(lambda: len(workers_of(process)) == 2 and any(Path("again/runs").iterdir()))
        workers_of(process)[0].kill()
        assert "1 of 4 runs failed" in process.communicate()[1]
    assert len(finished("again")) == 3
    for folder in ("out", "again"):
        cli(f"sweep study.toml --import first --out {folder} --jobs 1 --device cpu")
        assert all_results(folder) == serial


def test_a_dask_sweep_of_a_private_file_writes_private_runs(cli):
    distributed = pytest.importorskip("distributed")
    Path("mine.csv").write_text("x,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(40)))
    Path("mine.csv").chmod(0o600)
    Path("study.toml").write_text('tasks = "mine.csv"\nepochs = 1\n[grid]\nseed = [0]')
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, **options) as cluster:
        cli("sweep study.toml --out out --device cpu --scheduler", cluster.scheduler_address)
    assert {file.stat().st_mode & 0o077 for file in Path("out/runs").glob("*/[!.]*")} == {0}


def test_a_dask_sweep_survives_a_killed_worker(serial, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    for name in ("theirs", "scratch"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.chdir("theirs")  # so that a worker cannot reach the client's relative paths
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        pids = client.run(os.getpid)
        flags = f"--import first --out out --device cpu --scheduler {cluster.scheduler_address}"
        with start("sweep study.toml", flags, cwd=tmp_path) as process:

            def training():
                """A worker holds a run folder's lock for just as long as it trains there."""
                files = (
                    (pid, f) for pid in pids.values() for f in psutil.Process(pid).open_files()
                )
                return next((pid for pid, f in files if f.path.endswith("safetensors.lock")), None)

            os.kill(wait_until(training), signal.SIGKILL)
            errors = process.communicate(timeout=180)[1]
    assert process.returncode == 0, errors
    assert list(tmp_path.glob("scratch/*/.model.safetensors.lock"))  # the run that was cut short
    assert all_results(tmp_path / "out") == serial
    assert not Path("out").exists()
