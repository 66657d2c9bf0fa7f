"""Each tutorial runs, checks its own result, and fits in Binder's memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[2]
BINDER_MB, JUPYTERLAB_MB = 2048, 150


@pytest.mark.parametrize("notebook", sorted((ROOT / "binder").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_tutorial_runs(notebook, tmp_path):
    code = [cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in code) and any("assert " in "".join(cell["source"]) for cell in code)
    command = [sys.executable, ROOT / "scripts" / "run_notebook.py", notebook, "--memory"]
    if notebook.name[0] in "134":  # Binder may give one CPU. The other tutorials would take too long on it.
        command = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), *command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=540, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "ParallelWarning" not in done.stdout and "LostChangeWarning" not in done.stdout
    assert int(re.search(r"Peak memory: (\d+)", done.stdout)[1]) < BINDER_MB - JUPYTERLAB_MB


def test_a_tutorial_passes_its_own_checks_under_the_switch(tmp_path):
    notebook = nbformat.read(ROOT / "binder" / "4_faults_and_debugging.ipynb", as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%load_ext parallel_magics\n%parallel on"))
    nbformat.write(notebook, path := tmp_path / "switched.ipynb")
    command = [sys.executable, ROOT / "scripts" / "run_notebook.py", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
