"""The notebooks run, and are stored with their figures and nothing of the machine that ran them."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@each_notebook
def test_it_is_stored_as_run_from_top_to_bottom(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert count_figures(notebook) > 0
    for output in outputs(notebook):
        output.get("data", {}).pop("image/png", None)
        assert output.get("name") != "stderr"
        assert not re.search(r"/\w+/\w+/", json.dumps(output))
    prose = " ".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert all((path.parent / link).exists() for link in re.findall(r"\]\(([^)#]+)", prose))


@pytest.mark.slow
@each_notebook
def test_it_runs_without_data_or_warnings(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")  # so that the kernel draws inline
    monkeypatch.delenv("ONEPASS_DATA", raising=False)
    notebook = nbformat.read(path, as_version=4)
    stored = count_figures(notebook)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert count_figures(notebook) == stored
    assert not any("OnePassWarning" in output.get("text", "") for output in outputs(notebook))
