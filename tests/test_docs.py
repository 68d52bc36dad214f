import doctest
import functools
import inspect
import re
from dataclasses import replace
from pathlib import Path

import pyro
import pytest
import torch
from helpers import compile_latex
from pyro_vcl_cli.main import main

import pyro_vcl as vcl
from pyro_vcl.catalogue import BENCHMARKS
from pyro_vcl.core.schedule import AUTOMATIC_STEPS
from pyro_vcl.experiments.sweep import plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
OWN_METHOD = ROOT / "docs/own-method.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("page", [p for p in PAGES if p != OWN_METHOD], ids=lambda page: page.name)
def test_examples_run(page, monkeypatch):
    monkeypatch.setattr("pyro_vcl.core.schedule.AUTOMATIC_STEPS", dict.fromkeys(AUTOMATIC_STEPS, 5))
    exec("\n".join(blocks(page, "python")), {})
    for text in blocks(page, "toml"):
        Path("example.toml").write_text(text)
        assert plan("example.toml", {}).runs


def test_an_own_method_gets_the_same_table_from_python_and_from_a_sweep(cli, monkeypatch):
    monkeypatch.setattr("pyro_vcl.core.schedule.AUTOMATIC_STEPS", dict.fromkeys(AUTOMATIC_STEPS, 5))
    two_tasks = replace(BENCHMARKS["split-digits"], order="0/1,2/3")
    monkeypatch.setitem(BENCHMARKS, "split-digits", two_tasks)
    monkeypatch.setattr("pyro_vcl.core.schedule.SHARED_REFINEMENT_STEPS", 0)
    monkeypatch.setattr("pyro_vcl.core.schedule.REFINEMENT_EPOCHS", 2)
    monkeypatch.setattr("pyro_vcl.plots.render", lambda figure, kind: b"")
    monkeypatch.syspath_prepend(Path.cwd())
    module, *scripts = blocks(OWN_METHOD, "python")
    Path("blends.py").write_text(module)
    Path("blends.toml").write_text(*blocks(OWN_METHOD, "toml"))
    sweep, compile_it = "".join(blocks(OWN_METHOD, "sh")).splitlines()

    exec("\n".join(scripts), {})
    cli(sweep.removeprefix("pyro-vcl"), "--jobs 1 --device cpu")
    own, swept = (Path(folder, "report.tex").read_text() for folder in ("from-python", "results"))
    table = re.compile(r"\\begin\{tabular\}.*\\end\{tabular\}", re.DOTALL)
    assert table.findall(own) == table.findall(swept) != []
    # The comparison is fair: only the method and its own settings differ.
    for text, term in ((own, "terms"), (swept, "term")):
        differing = re.findall(r"^([a-z\\_ ]+): ", text, re.MULTILINE)
        assert sorted(differing) == ["coreset", "lr", "method", "strength", term]
    compile_latex(compile_it.removeprefix("pdflatex "))


@each_page
def test_links_lead_somewhere_in_the_repository(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_commands_take_the_flags_that_their_examples_give(page):
    script = "\n".join(blocks(page, "sh")).replace("\\\n", "")
    for name, arguments in re.findall(r"pyro-vcl (\w+)(.*)", script):
        options = main.commands[name].params
        flags = {flag for option in options for flag in option.opts + option.secondary_opts}
        assert set(re.findall(r"--[\w-]+", arguments)) <= flags, name


def test_the_api_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert set(vcl.__all__) <= set(re.findall(r":: pyro_vcl\.(\w+)$", reference, re.MULTILINE))


PUBLIC = {name: getattr(vcl, name) for name in vcl.__all__} | {
    f"plots.{name}": getattr(vcl.plots, name) for name in vcl.plots.__all__
}
WITH_EXAMPLES = (
    *("VCL", "Continual", "Network", "mlp", "Likelihood", "Coreset", "Posterior", "Schedule"),
    *("Task", "benchmark", "run_tasks", "Model", "VCLClassifier", "VCLRegressor"),
    *("baseline", "compare"),
)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_names_its_arguments_and_its_examples_run(name, monkeypatch):
    monkeypatch.setitem(AUTOMATIC_STEPS, "natural", 400)
    public = PUBLIC[name]
    members = vars(public) if inspect.isclass(public) else {}
    methods = [getattr(public, key) for key in members if not key.startswith(("_", "set_"))]
    is_error = inspect.isclass(public) and issubclass(public, Exception)
    for function in filter(callable, [*[public] * (not is_error), *methods]):
        words = re.findall(r"\w+", inspect.getdoc(function) or "")
        arguments = inspect.signature(function).parameters
        missing = [a for a in arguments if a not in (*words, "self") and not a.startswith("_")]
        assert words and not missing, function

    names = {"vcl": vcl, "torch": torch, "nn": torch.nn, "pyro": pyro, "functools": functools}
    runner, globs = doctest.DocTestRunner(), names | {"dist": pyro.distributions}
    with pyro.get_param_store().scope():
        for test in doctest.DocTestFinder().find(public, name, globs=globs):
            runner.run(test)
    assert not runner.failures
    assert runner.tries or name not in WITH_EXAMPLES
