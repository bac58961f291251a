"""The walkthrough, as the gallery converts it, in a real Jupyter kernel."""

import json
import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from sphinx_gallery.gen_gallery import DEFAULT_GALLERY_CONF
from sphinx_gallery.notebook import jupyter_notebook
from sphinx_gallery.py_source_parser import split_code_and_text_blocks

ROOT = Path(__file__).parents[2]
VERBOSE_FIT = "fitted = sk.PointwiseConstrainedRegressor(100, verbose=1).fit(X, y)"


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    _, blocks = split_code_and_text_blocks(ROOT / "examples/first_steps/plot_walkthrough.py")
    cells = jupyter_notebook(blocks, DEFAULT_GALLERY_CONF, str(folder))
    notebook = nbformat.reads(json.dumps(cells), as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(VERBOSE_FIT))
    del notebook.cells[-1]["id"]  # The gallery writes a format from before cells had one.
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "IPYTHONDIR": str(folder),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    }
    return NotebookClient(notebook, timeout=300, kernel_name="python3").execute(env=environment)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def shown(notebook, kind):
    return [out.data[kind] for out in outputs(notebook) if kind in out.get("data", {})]


def test_it_prints_a_gamma_and_a_guarantee_and_no_warning(notebook):
    streams = [output for output in outputs(notebook) if output.output_type == "stream"]
    assert [stream.text for stream in streams if stream.name == "stderr"] == []
    text = "".join(stream.text for stream in streams)
    assert "gamma: " in text
    assert "With 95% confidence, at most" in text


def test_it_shows_the_certificate_the_plots_and_the_groups(notebook):
    certificate, table = shown(notebook, "text/html")
    assert "<strong>Not every row meets its tolerance" in certificate
    assert "status: optimal" in certificate
    assert "dual_share" in table
    assert len(shown(notebook, "image/png")) == 2


def test_a_verbose_fit_shows_a_widget_that_fills(notebook):
    assert len(shown(notebook, "application/vnd.jupyter.widget-view+json")) == 1
    widgets = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"]
    (bar,) = (w["state"] for w in widgets.values() if w["model_name"] == "FloatProgressModel")
    assert (bar["value"], bar["max"], bar["bar_style"]) == (100, 100, "success")
