"""Runs a notebook in a real kernel, and prints what each cell shows."""

import sys
import tempfile

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config


def show(cell, **_):
    for output in cell.outputs:
        print(output.get("text", "").rstrip("\n") or output.get("data", {}).get("text/plain", ""), flush=True)


with tempfile.TemporaryDirectory() as folder:
    sockets = Config({"KernelManager": {"transport": "ipc", "ip": f"{folder}/kernel"}})  # no network port
    notebook = nbformat.read(sys.argv[1], as_version=4)
    NotebookClient(notebook, config=sockets, timeout=600, on_cell_executed=show).execute()
