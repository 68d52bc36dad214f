import os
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
NEEDS = {
    "5-a-pretrained-transformer": ["PYRO_VCL_DATA", "PYRO_VCL_TEST_ENCODERS"],
    "6-a-vae-one-digit-at-a-time": ["PYRO_VCL_DATA"],
}


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_stored_with_its_plots(path):
    if missing := [name for name in NEEDS.get(path.stem, ()) if not os.environ.get(name)]:
        pytest.skip(f"it needs real data or a real encoder: set {' and '.join(missing)}")
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(BRIEF))
    nbclient.NotebookClient(notebook, timeout=300).execute()
    assert pictures(notebook) == stored > 0
