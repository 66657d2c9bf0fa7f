"""Progress, errors and `%monitor` where there is no browser: a terminal, and a notebook that is run by a program."""

import os
import re
import sys

import nbclient
import nbformat
import pexpect

CELLS = [
    "%load_ext parallel_magics\nimport time\ndef slow(n):\n    time.sleep(0.4)\n    return 1 // (n - 9)",
    "%monitor",
    "%%parallel -n 2\nout = []\nfor n in range(6):\n    out.append(slow(n))",
]
CLOSING = r"6 items in [\d.]+ s on 2 workers"
TABLE = r"Job +State +Done.*\s+Loop in cell \[\d\], line 3 +● finished +6 of 6"


def test_a_notebook_run_by_nbclient_keeps_a_closing_line_and_the_monitors_table(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=120)
    [monitor], [line] = (cell.outputs for cell in notebook.cells[1:])
    assert re.search(CLOSING, line.data["text/plain"]) and "<progress" not in line.data["text/html"]
    assert re.search(TABLE, monitor.data["text/plain"]) and set(monitor.data) == {"text/plain", "text/html"}


def test_a_terminal_shows_the_bar_the_monitor_and_a_failures_line(tmp_path):
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"]
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    with pexpect.spawn(sys.executable, arguments, cwd=tmp_path, env=environment, encoding="utf8", timeout=90) as shell:

        def run(cell):
            shell.sendline(f"get_ipython().run_cell({cell!r}, store_history=True); print('the', 'end')")
            shell.expect("the end")
            return shell.before

        run(CELLS[0])
        shown = run(CELLS[2])
        assert re.search(r"\d of 6 items[^\r]*\r[^\n]", shown) and re.search(CLOSING, shown)
        assert re.search(TABLE, run("%monitor"))
        assert re.search(r"-> +5 +return 1 // \(n - 9\)", run("%%parallel\nfor n in [9]:\n    slow(n)"))
