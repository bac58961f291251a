"""The example from a fit to its export."""

import runpy
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt


def test_credit(monkeypatch, tmp_path):
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    monkeypatch.setattr(tempfile, "mkdtemp", lambda: tmp_path)
    found = runpy.run_path(str(Path(__file__).parents[2] / "examples/applications/plot_credit.py"))
    assert list(found["report"].to_frame()["verdict"]) == ["proved"] * 4 + ["refuted"]
    assert found["reasons"].map(len).median() == 4
    assert found["difference"] < 1e-9
    assert sorted(file.name for file in tmp_path.iterdir()) == ["audit.html", "credit.onnx"]
