"""IPython's own shell, in the tests' process. Cells, magics and workers are real; there is no kernel around them."""

import contextlib
import io
import sys
import textwrap
import warnings

from IPython.core.displayhook import DisplayHook
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.support.notebook import PRELUDE, Notebook, Output


class _Hook(DisplayHook):
    def write_output_prompt(self):
        pass

    def write_format_data(self, format_dict, md_dict=None):
        self.shell.output.value = format_dict["text/plain"]


class _Shell(InteractiveShell):
    def _showtraceback(self, kind, error, lines):
        self.output.traceback = "\n".join(lines)


def show_warnings_as_a_kernel_does():
    """pytest records them instead, and puts everything back after the test."""
    warnings.resetwarnings()
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.simplefilter("ignore", ResourceWarning)
    warnings.showwarning = lambda *parts: sys.stderr.write(warnings.formatwarning(*parts[:4]))


class Shell(Notebook):
    def __init__(self, folder):
        config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"colors": "nocolor"}})
        self._shell = _Shell.instance(config=config, displayhook_class=_Hook, ipython_dir=str(folder))
        self.run(PRELUDE)

    @property
    def variables(self):
        return self._shell.user_ns

    def run(self, code, raises=None):
        output = self._shell.output = Output()
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
            result = self._shell.run_cell(textwrap.dedent(code).strip("\n"), store_history=True)
        error = result.error_before_exec or result.error_in_exec
        output.stdout, output.stderr = out.getvalue(), err.getvalue()
        output.error, output.message = error and type(error).__name__, str(error or "")
        assert output.error == raises, output.traceback or output.stderr or output
        return output
