"""Old data enters by one door, and leaves it complete."""

import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

import pyro_vcl as vcl
from pyro_vcl.config.documents import read
from pyro_vcl.config.recipes import resolve
from pyro_vcl.config.run import RunConfig
from pyro_vcl.experiments.sweep import Run, plan
from pyro_vcl.migrations.configs import FIRST_RUN_SETTINGS
from pyro_vcl.storage.container import ModelFile

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"


def document_of(path):
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get("pyro_vcl", "null"))


def keys(value, path=""):
    """The paths of all keys. A list's items share theirs."""
    if isinstance(value, dict):
        return {key for k, v in value.items() for key in {f"{path}.{k}", *keys(v, f"{path}.{k}")}}
    return {key for item in value for key in keys(item, path)} if isinstance(value, list) else set()


MODELS = [
    path
    for path in sorted(FIXTURES.rglob("*.safetensors"))
    if document_of(path) and path.stem not in ("own-network", "continual")
]


@pytest.mark.parametrize("path", MODELS, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_a_migrated_model_has_every_key_that_saving_it_again_writes(path):
    migrated = ModelFile.read(path, "VCL", "Model").document
    (vcl.Model if "table" in migrated["notes"] else vcl.VCL).load(path).save("again")
    added = keys(document_of("again")) - keys(migrated) - {".sha256"}
    assert not {key for key in added if not key.startswith(".traits.")}  # which loading measures


def test_no_other_source_file_knows_of_an_older_format():
    past = re.compile(r"formats?[ _]\d|(older|earlier|first) (format|release)|\b0\.[12]\.0", re.I)
    files = [*(ROOT / "pyro_vcl").rglob("*.py"), *(ROOT / "cli").glob("*.py")]
    knowing = {f.parent.name for f in files if past.search(f.read_text(encoding="utf-8"))}
    assert knowing == {"migrations"}


def test_every_setting_has_a_value_for_what_was_stored_without_it():
    assert FIRST_RUN_SETTINGS.keys() == RunConfig.model_fields.keys()


def test_a_sweep_of_format_4_keeps_its_folders():
    variants = 'a = {}\nb = { recipe = "kronecker" }\nc = { method = "ewc" }'
    Path("study.toml").write_text(f'format = 4\ntasks = "split-mnist"\n[variants]\n{variants}')
    hashes = [run.id.removeprefix("split-mnist-") for run in plan("study.toml", {}).runs]
    assert hashes == ["ddbf69ab56", "43dd256e3c", "54a8ed5a69"]


def test_a_folders_name_does_not_follow_a_default_that_moves(monkeypatch):
    class Moved(RunConfig):
        prior: str = "laplace"

    usual, names = RunConfig(prior="normal"), []
    monkeypatch.setattr("pyro_vcl.experiments.sweep.RunConfig", Moved)
    for config in (usual, Moved(prior="normal"), Moved()):
        names.append(Run(config, {}).id)
    assert names[0] == names[1] != names[2]


def test_a_sweep_file_with_no_format_resumes_under_the_defaults_that_it_began_with(cli):
    shutil.copytree(FIXTURES / "format-1/sweep", "sweep")
    text = (FIXTURES / "format-1/study.toml").read_text()
    Path("study.toml").write_text(text.replace("format = 1\n", ""))
    assert "of which 0 have finished" in cli("sweep study.toml --out new --dry-run").stdout
    result = cli("sweep study.toml --out sweep --dry-run")
    assert "of which 1 have finished" in result.stdout and "keeps the defaults" in result.stderr


def test_an_old_runs_results_have_every_key_of_a_new_ones(cli):
    [[old]] = vcl.load_results(FIXTURES / "format-1/sweep").values()
    new = json.loads(cli("train --order 0/1 --width 2 --epochs 1 --json").stdout)
    assert {key for key in keys(new) - keys(old) if "kl_by_layer." not in key} == set()


def test_a_model_whose_scores_have_no_baseline_gets_its_report():
    vcl.Model.load(FIXTURES / "format-3/two-batches.safetensors").report("report.html")
    assert "Batches learned: 2" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ('guide = "eigen"', ("eigen", "normal", 1.0, 100.0, 5e-3)),
        ('guide = "kronecker"', ("tempered", "normal", 1.0, 100.0, 4e-3)),
        ('guide = "kronecker"\nnetwork = "cnn"', ("tempered", "normal", 0.1, 100.0, 4e-3)),
        ('recipe = "best"\ntasks = "permuted-mnist"', ("tempered", "normal", 0.173, 30.0, 4e-3)),
    ],
)
def test_a_config_of_format_4_keeps_its_guide_and_its_prior(settings, expected):
    Path("old.toml").write_text(f"format = 4\n{settings}")
    c = resolve([read("old.toml")], RunConfig)
    assert (c.guide_name, c.prior, c.prior_scale, c.curvature_weight, c.lr) == expected
    Path("new.toml").write_text(settings)
    new = resolve([read("new.toml")], RunConfig)
    assert (new.guide_name, new.prior) in {("eigen", "centred"), ("kronecker", "relative")}
