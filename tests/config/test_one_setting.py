"""Each setting changes nothing but itself, and either has an effect or gets a warning."""

import json
from functools import cache
from pathlib import Path

import pytest

from pyro_vcl.catalogue import BASELINES, BENCHMARKS, GUIDES
from pyro_vcl.config import documents
from pyro_vcl.config.recipes import explain
from pyro_vcl.config.run import RunConfig
from pyro_vcl.config.sections import CONDITIONS, unfolded
from pyro_vcl.config.settings import GROUPS, flag
from pyro_vcl.errors import InputError
from pyro_vcl.experiments.monitor import Monitor, Resources
from pyro_vcl.experiments.protocol import learn_tasks
from pyro_vcl.experiments.setup import checked_learner, load_tasks, scoring_of

# What a method, a guide or a network may have its own default for.
OPTIMISER = {"epochs", "init_epochs", "batch_size", "lr", "variances", "start"}
OPTIMISER |= {"start_log_variance", "refine_epochs", "refine_lr", "curvature_weight", "draws"}
OPTIMISER |= {"strength"}
DECLARING = ("method", "guide", "loss", "variances", "network")
OWN_PRIOR = {"exact", "kronecker"}
# Each pair is one choice, which can be said in two ways.
SAME_CHOICE = [{"scenario", "heads"}, {"coreset", "size", "budget"}]

MODEL_VALUES = {
    "coreset": "kcenter",
    "size": 6,
    "budget": 9,
    "coreset_use": "rehearse",
    "shared_layers": 3,
    "head_layers": 2,
    "width": 7,
    "channels": 3,
    "likelihood": "calibrated",
    "guide": "diagonal",
    "rank": 2,
    "curvature_weight": 7.0,
    "temperature": 1.5,
    "prior": "fan-in",
    "prior_scale": 0.4,
    "centre_prior": True,
    "objective": "likelihood",
    "kl_weight": 0.3,
    "epochs": 3,
    "init_epochs": 2,
    "batch_size": 100,
    "lr": 0.03,
    "lr_decay": False,
    "variances": "adam",
    "start": "random",
    "start_log_variance": -5.0,
    "precision": "bfloat16",
    "refine_epochs": 3,
    "refine_lr": 0.03,
    "refine_batch_size": 2,
    "refine_kl_weight": 0.01,
    "draws": 3,
    "seed": 1,
    "loss": "mine:loss",
    "term": "mine:term",
    "strength": 30.0,
    "outputs_by_task": True,
}
RUN_VALUES = {
    "tasks": "mine:tasks",
    "order": "4/5,6/7",
    "scenario": "class",
    "heads": "single",
    "permutations": 2,
    "network": "patches",
    "augment": True,
    "encoder": "nowhere/",
    "image_size": 8,
    "method": "ewc",
    "score": "end",
    "forward_transfer": True,
    "unseen": "split-digits",
    "validation": True,
    **dict.fromkeys(GROUPS["columns"].split(), "a"),
    **{"decimal": ",", "dates": "dmy", "header": False},
}
VALUES = MODEL_VALUES | RUN_VALUES
OTHER_VALUES = [
    *(("guide", guide) for guide in CONDITIONS["guide"]),
    *(("method", method) for method in BASELINES),
    *(("start", start) for start in ("posterior", "capped")),
    *(("network", network) for network in ("mlp", "cnn", "mine:network")),
    ("objective", "kl"),
]
OWN_CODE = """
import pyro_vcl as vcl
from pyro.infer import Trace_ELBO

def loss(model, guide, *batch):
    return Trace_ELBO().differentiable_loss(model, guide, *batch).abs().sqrt()

def term(step):
    return step.rows * sum(step.outputs(x, head).mean() for head, (x, _) in step.batch.items())

def tasks():
    return vcl.benchmark(order="1/7,3/8")
"""


def test_every_setting_has_a_value_to_try():
    assert VALUES.keys() == RunConfig.model_fields.keys()


@pytest.mark.parametrize("tasks", ["split-digits", "split-mnist", "split-cifar100"])
@pytest.mark.parametrize("recipe", ["default", "best", "kronecker", "early-stop", "new-classes"])
def test_a_flag_changes_no_other_setting_but_declared_optimiser_defaults(recipe, tasks):
    layer = {"recipe": recipe, "tasks": tasks} if recipe != "default" else {"tasks": tasks}
    before, tried = explain([layer], RunConfig).config, 0
    for key, value in [*VALUES.items(), *OTHER_VALUES]:
        # Another benchmark has other defaults. Vectors, or the exact guide, rule some networks out.
        if key in ("tasks", "encoder") or ((recipe, key) == ("best", "network") and value != "mlp"):
            continue
        try:
            after = explain([layer, {key: value}], RunConfig).config
        except InputError:
            continue
        allowed = {key}.union(*(choice for choice in SAME_CHOICE if key in choice))
        allowed |= OPTIMISER if key in DECLARING else set()
        if key in ("guide", "temperature") and {before.guide, after.guide} & OWN_PRIOR:
            allowed |= {"prior", *OPTIMISER}
        allowed |= {"prior"} if key == "method" else set()
        assert {name for name, old in before if getattr(after, name) != old} <= allowed, key
        assert getattr(after, key) == value
        tried += 1
    assert tried > 45


def test_the_defaults_that_follow_a_method_a_guide_or_a_network_are_the_optimisers():
    declared = [
        entry.defaults for name, entry in (GUIDES | BASELINES).items() if name not in OWN_PRIOR
    ]
    for settings, _, conditions in unfolded(documents.read("default"), documents.read):
        if (
            any(key in DECLARING for key, _ in conditions)
            and ("guide", "kronecker") not in conditions
        ):
            declared.append(settings)
    assert set().union(*declared) - {"prior"} <= OPTIMISER
    assert {each.get("prior", "normal") for each in declared} == {"normal"}


SMALL = {"order": "0/1,2/3", "width": 5, "channels": 2, "epochs": 2, "init_epochs": 1, "draws": 2}
SMALL |= {"refine_epochs": 2}
RUNS = {
    "default": {},
    "coreset": {"size": 4},
    "kronecker": {"guide": "kronecker"},
    "exact": {"guide": "exact", "size": 4},
    "best": {"recipe": "best", "scenario": "domain", "outputs_by_task": False},
    "finetune": {"method": "finetune"},
}


@cache
def outcome(config):
    tasks = load_tasks(config, Resources())
    learner, scoring = checked_learner(config, tasks, "cpu"), scoring_of(config, tasks, Resources())
    *_, results = learn_tasks(learner, tasks, {}, scoring, Monitor())
    return {key: value for key, value in results.items() if key != "history"}


@pytest.mark.parametrize("run", RUNS)
def test_a_setting_changes_the_result_or_else_gets_a_warning(run, monkeypatch):
    Path("mine.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(".")
    base = documents.Document(SMALL | RUNS[run], documents.Source("the test", is_users=False))
    before, refused = explain([base], RunConfig).config, set()
    for key, value in (VALUES if run == "default" else MODEL_VALUES).items():
        if getattr(before, key) == value:
            continue
        try:
            resolution = explain([base, {key: value}], RunConfig)
            has_effect = outcome(resolution.config) != outcome(before)
        except InputError:
            refused.add(key)
            continue
        is_warned = any(f"does not use {flag(key)}." in line for line in resolution.warnings())
        assert has_effect != is_warned, key
    # Whatever is neither used nor warned of is refused, with a message.
    for_other_data = {"permutations", "encoder", "image_size", *GROUPS["columns"].split()}
    needed = {
        *GUIDES[before.guide].requires,
        *(["objective", "term"] if before.guide == "exact" else []),
    }
    assert refused <= for_other_data | needed | {"coreset", "size", "budget", "guide"}


@pytest.mark.parametrize(
    ("flags", "unused"),
    [
        ("", "--rank 3 --temperature 2 --curvature-weight 5 --refine-lr 0.1"),
        ("--method finetune", "--prior-scale 2 --kl-weight 0.5 --draws 3"),
        ("--guide exact", "--start random"),
        ("--objective elbo --kl-weight 1 --draws 5 --seed 1", "--rank 3 --temperature 2"),
    ],
)
def test_a_dry_run_warns_as_a_run_does_and_reads_no_data(cli, flags, unused):
    result = cli("train --tasks split-mnist --data-dir nowhere --dry-run", flags, unused)
    warnings = result.stderr.splitlines()
    assert len(warnings) == len(unused.split()) / 2
    assert all(any(name in line for line in warnings) for name in unused.split()[::2])
    assert not list(Path().iterdir())
    assert cli("train --order 0/1 --epochs 1 --width 3", flags, unused).stderr.count(warnings[0])


def test_a_dry_run_says_where_each_setting_came_from(cli):
    Path("mine.toml").write_text('recipe = "best"\nscenario = "class"\ntemperature = 2\n')
    flags = "train --config mine.toml --prior-scale 3 --epochs 5 --dry-run"
    result = cli(flags, "--json")
    found = json.loads(result.stdout)
    expected = {
        "prior_scale": (3, "flag"),
        "scenario": ("class", "mine.toml"),
        "guide": ("exact", "recipe patches"),
        "variances": ("adam", "guide exact"),
        "seed": (0, "default"),
    }
    assert {key: (found["config"][key], found["sources"][key]) for key in expected} == expected
    assert "does not use temperature, which mine.toml sets" in result.stderr
    assert "does not use --epochs. To train a network, use --config kronecker" in result.stderr
    rows = [line.split() for line in cli(flags).stdout.splitlines()]
    assert ["epochs", "5", "flag", "not", "used"] in rows


def test_recipes_and_saved_configs_bring_no_warnings():
    for recipe in ("best", "kronecker", "early-stop", "paper", "improved", "new-classes"):
        for tasks in BENCHMARKS:
            resolution = explain([{"recipe": recipe, "tasks": tasks}], RunConfig)
            Path("config.toml").write_text(documents.to_toml(resolution.config))
            again = explain([documents.read("config.toml")], RunConfig)
            assert again.config == resolution.config
            assert not resolution.warnings() and not again.warnings()


def test_refine_warns_too(cli):
    cli("train --order 0/1 --guide exact --size 3 --out run")
    assert "exact guide does not use --refine-epochs" in cli("refine run --epochs 5").stderr


def test_learn_warns_too(cli):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(20)))
    said = cli("learn model.safetensors rows.csv --label y --epochs 2 --rank 3").stderr
    assert said.count("does not use --rank") == 1


def test_a_sweep_does_not_repeat_a_run_along_an_axis_that_has_no_effect(cli):
    grid = '[grid]\nmethod = ["vcl", "finetune"]\nprior_scale = [0.5, 1, 2]\nseed = [0, 1]'
    Path("study.toml").write_text(grid)
    result = cli("sweep study.toml --dry-run --rank 3")
    assert "8 runs" in result.stdout and "finetune, seed 1" in result.stdout
    assert result.stderr.count("finetune does not use prior_scale, which study.toml sets") == 1
    assert "normal guide does not use --rank" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs = 3", "Did you mean 'epochs'"),
        ("epochs = true", "true or false"),
        ("epochs = [1]", "valid integer"),
        ("epochs = ", "not valid TOML"),
        ("format = 99", "Upgrade pyro-vcl"),
        ("device = 'cpu'", "Pass it as --device"),
        ("recipe = 'mine.toml'", "starts from itself"),
        ("[when.tasks.split-mnst]", "Did you mean 'split-mnist'"),
        ("[when.tasks.split-mnist]\nepocs = 3", "Did you mean 'epochs'"),
        ('learner = "bogus"', "Unknown learner 'bogus'"),
        ("recipe = 5", "recipe must be"),
        ('epochs = "many"', "epochs"),  # which the flag replaces
        ('[when.tasks.split-mnist]\nlr = "fast"', "lr"),  # which does not apply
        ('[when.tasks.split-mnist]\nguide = "nromal"', "Did you mean 'normal'"),
        ("format = 4\nunless_tuned = true", "Unknown setting 'unless_tuned'"),
        ('format = 3\nunless_tuned = "no"', "true or false"),
        ('loss = "elbo"', "module:function"),
        ("order = 5", "order"),
        ("permutations = 3", "has no permutations"),
        ('tasks = "~nobody-at-all/x.csv"', "no file or folder"),
        ('recipe = "~nobody-at-all/x.toml"', "no config file"),
    ],
)
def test_a_wrong_value_is_refused_wherever_it_stands(cli, text, message):
    Path("mine.toml").write_text(text)
    cli("train --config mine.toml --epochs 1 --dry-run", fails=message)
    cli("sweep mine.toml --epochs 1 --dry-run", fails=message)


@pytest.mark.parametrize(
    "text", ['[grid]\nepochs = ["x"]', "[quick]\nlr = [-1]", "report.title = 5"]
)
def test_a_wrong_value_in_a_sweep_is_refused_even_if_it_goes_unread(cli, text):
    Path("study.toml").write_text(text)
    cli("sweep study.toml --epochs 1 --dry-run", fails="but is")
