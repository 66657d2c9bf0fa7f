"""A real kernel to measure in, with the libraries loaded that users have."""

import ast
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from jupyter_client.manager import start_new_kernel

HERE = Path(__file__).parent
PRELUDE = """
%load_ext parallel_magics
import time, numpy as np, pandas as pd, sklearn.ensemble, torch, parallel_magics as pm
"""


class Kernel:
    def __init__(self, client):
        self._client, self.stdout, self.stderr = client, "", ""
        self.echo = False

    def run(self, code):
        """Returns the seconds that the cell took."""
        self.stdout = self.stderr = ""
        reply = self._client.execute_interactive(code, output_hook=self._note, timeout=600)
        if reply["content"]["status"] != "ok":
            raise RuntimeError("{ename}: {evalue}".format_map(reply["content"]))
        return (reply["header"]["date"] - reply["parent_header"]["date"]).total_seconds()

    def value(self, expression):
        self.run(f"print(repr({expression}))")
        return ast.literal_eval(self.stdout.splitlines()[-1])

    def load(self, name):
        """Run a file of this folder as a cell, so that its functions are the notebook's own."""
        self.run(f"import sys\nsys.path.append({str(HERE)!r})")
        self.run((HERE / name).read_text())

    def _note(self, message):
        if message["msg_type"] == "stream":
            name, text = message["content"]["name"], message["content"]["text"]
            setattr(self, name, getattr(self, name) + text)
            if self.echo:
                print(text, end="", flush=True)


@contextmanager
def kernel(prelude=PRELUDE):
    with tempfile.TemporaryDirectory() as folder:
        manager, client = start_new_kernel(cwd=folder, stderr=subprocess.DEVNULL)
        try:
            made = Kernel(client)
            made.run(prelude)
            yield made
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def rounded(figure):
    return f"{float(f'{figure:.3g}'):,g}"


def verdict(ratio, most):
    return f"{ratio:.3g}: {'met' if ratio <= most else 'MISSED'} (≤ {most:.3g})"


def exit_after_running_in_kernel(name, main):
    """For a script of this folder that is its own cell. In the kernel it does nothing."""
    if "ipykernel" not in sys.modules:
        with kernel() as notebook:
            notebook.load(name)
            notebook.echo = True
            notebook.run(f"sys.argv[:] = {sys.argv!r}; status = {main.__name__}()")
            notebook.echo = False
            sys.exit(notebook.value("bool(status)"))
