"""Runs a notebook in a real kernel, and prints what each cell shows. --memory adds the peak of all its processes."""

import sys
import tempfile
import threading
import time
from contextlib import suppress

import nbformat
import psutil
from nbclient import NotebookClient
from traitlets.config import Config

peak = 0


def show(cell, **_):
    for output in cell.outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain") or output.get("evalue", "")
        print(text.rstrip("\n"), flush=True)


def follow_memory():
    global peak
    while True:
        total = 0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        peak = max(peak, total)
        time.sleep(1)


measures = "--memory" in sys.argv
if measures:
    threading.Thread(target=follow_memory, daemon=True).start()
with tempfile.TemporaryDirectory() as folder:
    sockets = Config({"KernelManager": {"transport": "ipc", "ip": f"{folder}/kernel"}})  # no network port
    notebook = nbformat.read(sys.argv[1], as_version=4)
    NotebookClient(notebook, config=sockets, timeout=600, on_cell_executed=show).execute()
if measures:
    print(f"Peak memory: {peak / 1e6:.0f} MB")
