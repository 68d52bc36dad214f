import os
from itertools import product
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
# This checks that the cells run and draw, which a fit need not converge for.
BRIEF = """
import pyro.infer, pyro_vcl
from pyro_vcl.any_model import stages
pyro_vcl.Schedule.passes = lambda self, rows: 1 if self.batch_size == 16 else 10
take, nuts = stages.StagedProjection._take, pyro.infer.NUTS
stages.StagedProjection._take = lambda self, steps: take(self, 2)
stages.STAGES, stages.LOSS_DRAWS, stages.KL_DRAWS = (2,), 2, 1
pyro.infer.NUTS = lambda model, **options: nuts(model, **options | {"max_tree_depth": 1})
"""
SMALLER = {
    "draws=30": "draws=2",
    "STEPS = 10,": "STEPS = 2,",
    "intents, 16)": "intents, 2)",
    "intents, 20)": "intents, 2)",
}
NEEDS_ENCODER = "5-a-pretrained-transformer"
NEED_DATA = (NEEDS_ENCODER, "6-a-vae-one-digit-at-a-time")


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_stored_with_its_plots(path, request, monkeypatch):
    if path.stem == NEEDS_ENCODER and not os.environ.get("PYRO_VCL_TEST_ENCODERS"):
        pytest.skip("set PYRO_VCL_TEST_ENCODERS to download real encoders")
    if path.stem in NEED_DATA:
        monkeypatch.setenv("PYRO_VCL_DATA", str(request.getfixturevalue("real_data")))
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    for cell, (large, small) in product(notebook.cells, SMALLER.items()):
        cell.source = cell.source.replace(large, small)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(BRIEF))
    nbclient.NotebookClient(notebook, timeout=300).execute()
    assert pictures(notebook) == stored > 0
