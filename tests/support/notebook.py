"""What a kernel and a shell in the tests' own process have in common."""

import textwrap
from dataclasses import dataclass, field

# Items take turns at a file that they are seen to share. So those that signal to each other write with `io.FileIO`.
PRELUDE = "%load_ext parallel_magics\nimport parallel_magics as pm, io, os, sys, time"
# What an earlier test's cells have set in a library would make this one's jobs look doubtful.
FORGET_CALLS = "from parallel_magics.transfer import cells as _cells; _cells.read(); _cells._reader._called.clear()"


@dataclass
class Output:
    error: str = ""
    message: str = ""
    traceback: str = ""
    stdout: str = ""
    stderr: str = ""
    value: str = ""
    displays: list = field(default_factory=list)  # as they stand at the end
    updates: list = field(default_factory=list)
    order: list = field(default_factory=list)  # the text of stdout and displays, as it came


class Notebook:
    def run(self, code, raises=None):
        """Run a cell, and return its `Output`. It must raise the exception named by `raises`, or none."""
        raise NotImplementedError

    def parallel(self, body, options="", **checks):
        return self.run(f"%%parallel -n 2 --quiet {options}\n{textwrap.dedent(body).strip()}", **checks)

    def reset(self, folder):
        """An empty namespace and folder. A reset collects garbage, and later ones need not go through the libraries."""
        self.run(f"%reset -f\n__import__('gc').freeze()\n{PRELUDE}\nos.chdir({str(folder)!r})\n{FORGET_CALLS}")
        return self
