from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
# This checks that the cells run and draw, which a network's fit need not converge for.
BRIEF = "import pyro_vcl; pyro_vcl.Schedule.passes = lambda self, rows: 10"


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_stored_with_its_plots(path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(BRIEF))
    nbclient.NotebookClient(notebook, timeout=300).execute()
    assert pictures(notebook) == stored > 0
