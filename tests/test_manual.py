"""What the manual's doctests do not reach."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import skeverywhere

DOC = Path(__file__).parents[1] / "doc"


def test_the_reference_lists_every_public_name():
    modules = {"inspection", "metrics", "model_selection", "nn"}
    public = set(skeverywhere.__all__) - modules
    public.update(name for module in modules for name in getattr(skeverywhere, module).__all__)
    reference = (DOC / "reference.rst").read_text(encoding="utf-8")
    assert set(re.findall(r"^   (\w+)$", reference, re.MULTILINE)) == public


def test_the_readme_needs_no_extra(tmp_path):
    for extra in "lightgbm", "matplotlib", "pandas":  # These hide the installed ones.
        (tmp_path / f"{extra}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    command = [sys.executable, "-m", "doctest", "-v", DOC.parent / "README.md"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
    assert "'proved'" in result.stdout


def test_the_readme_links_to_files_that_exist():
    links = re.findall(r"\]\((.+?)\)", (DOC.parent / "README.md").read_text(encoding="utf-8"))
    assert links
    assert [link for link in links if not (DOC.parent / link).exists()] == []


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
@pytest.mark.skipif(torch.__version__ < "2.8", reason="destroy_process_group may deadlock")
def test_the_sharded_fit_covers_all_rows():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [*torchrun, DOC / "scripts" / "sharded_fit.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=300)
        finally:
            launcher.terminate()  # On this signal, torchrun ends its workers.
    assert launcher.returncode == 0
    assert "of 442 rows" in output
    assert "status: optimal" in output
