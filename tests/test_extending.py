"""A new guide, likelihood or benchmark is one file and one line, in a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = {
    "networks/methods/sharp.py": """
from pyro.infer.autoguide import AutoDelta
from ...core.posterior import Diagonal, Posterior

class Sharp(AutoDelta):
    def to_posterior(self, fit):
        return Posterior([Diagonal(s, w, 0.125 + 0 * w) for s, w in self.median().items()])
""",
    "networks/likelihoods/cold.py": """
import pyro.distributions as dist
from .base import Likelihood

class Cold(Likelihood):
    has_classes = True

    def __call__(self, outputs, log_noise=None):
        return dist.Categorical(logits=4 * outputs)
""",
    "experiments/benchmarks/corners.py": """
import torch
from .tasks import Dataset

def corners(folder, on_download):
    rows = torch.eye(4).repeat(5, 1), torch.arange(20) % 4
    return Dataset(rows, rows, "wxyz")
""",
}
LINES = {
    "GUIDES = {": '"sharp": Guide(".networks.methods.sharp:Sharp", departure="a fixed width"),',
    "LIKELIHOODS = {": '"cold": Likelihood(".networks.likelihoods.cold:Cold", "classes"),',
    "BENCHMARKS = {": '"corners": Benchmark(".experiments.benchmarks.corners:corners", '
    '"w/x,y/z", tuple("wxyz")),',
}
SCRIPT = """
from pyro_vcl_cli.main import main
import pyro_vcl as vcl

flags = "--tasks corners --guide sharp --likelihood cold --width 8 --epochs 30 --out run --json"
main(["train", *flags.split()], standalone_mode=False)
print(vcl.VCL.load("run/model.safetensors").posterior.stddev("trunk.0.weight").unique().item())
main(["train", "--help"])
"""


def test_one_file_and_one_line_reach_the_command_line_and_the_model_file():
    for source, place in {
        "pyro_vcl": "pyro_vcl",
        "configs": "pyro_vcl/configs",
        "cli": "pyro_vcl_cli",
    }.items():
        shutil.copytree(ROOT / source, place)
    for name, text in FILES.items():
        Path("pyro_vcl", name).write_text(text)
    catalogue = Path("pyro_vcl/catalogue.py")
    for start, line in LINES.items():
        catalogue.write_text(
            catalogue.read_text("utf-8").replace(start, f"{start}\n{line}"), "utf-8"
        )
    environment = os.environ | {"PYTHONPATH": str(Path.cwd()), "PYTHONUTF8": "1"}
    run = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr
    results, deviation, usage = run.stdout.decode().split("\n", 2)
    assert json.loads(results)["tasks"] == ["w/x", "y/z"]
    assert json.loads(results)["departures"] == ["a fixed width"]
    assert float(deviation) == 0.125
    assert all(name in usage for name in ("sharp", "cold", "corners"))
