"""The report for a GPU machine, as far as it goes without one."""

import re
import runpy
import shutil
import subprocess
import sys

import pytest

from tests.docs.test_docs import ROOT

SCRIPT = ROOT / "scripts" / "gpu_report.py"


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="there is a GPU")
def test_without_a_gpu_it_runs_the_rest_and_says_what_it_skipped(tmp_path):
    done = subprocess.run([sys.executable, SCRIPT, "--items=4"], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Skipped: there is no nvidia-smi") == 3
    assert re.findall(r"^\| (\d+) \| [\d.]+ \| [\d.]+ \|$", done.stdout, re.M) == ["1", "2", "4", "8", "16"]


def test_workers_are_matched_with_nvidia_smis_rows_by_pid():
    """The figures are made up."""
    rows = [
        {"index": 0, "pid": 7, "gpus": [{"memory_bytes": 700 << 20, "source": "nvml"}]},
        {"index": 1, "pid": 8, "gpus": [{"memory_bytes": None, "source": "torch"}]},
    ]
    assert list(runpy.run_path(SCRIPT)["memory_table"](rows, [["99", "950"], ["7", "702"]]))[1:] == [
        "| 0 | 7 | 256 | 700 | nvml | 702 |",
        "| 1 | 8 | 512 | - | torch | not listed |",
        "\nnvidia-smi also lists: 950 MiB for pid 99.",
    ]
