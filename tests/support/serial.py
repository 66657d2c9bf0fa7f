"""Runs a cell plainly and then in parallel, each time from a fresh start, and compares what they leave."""

import textwrap
from pathlib import Path

# Item 0 takes the longest, so later ones overtake it. No check of the package sees the list that this keeps in `sys`.
WORK = """
    def work(n, seconds=0.01):
        time.sleep(seconds * (1 + 4 * (n == 0)))
        vars(sys).setdefault("items_run_here", []).append(n)
        return n * n % 7
"""


def _files(folder):
    paths = sorted(folder.rglob("*"))
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def compare(notebook, setup, cell, shown, options="", raises=None):
    """`shown` is an expression. Returns how many calls of `work` the kernel has made in the parallel run.

    If `options` is None, the cell calls `spread`, which is first the built-in `map` and then ours.
    """
    home, found = Path(notebook.run("os.getcwd()").value.strip("'")), []
    for is_parallel in (False, True):
        (folder := home / f"{len(list(home.iterdir()))}").mkdir()
        notebook.reset(folder).run(WORK)
        notebook.run(f"{textwrap.dedent(setup)}\nvars(sys).pop('items_run_here', None);")
        if options is None:
            ours = "lambda *given, **more: pm.map(*given, progress=False, **more)"
            notebook.run(f"spread = {ours if is_parallel else 'lambda *given, **_: list(map(*given))'}")
        if is_parallel and options is not None:
            told = notebook.parallel(cell, options, raises=raises)
        else:
            told = notebook.run(cell, raises=raises)
        assert all("SerialLoopWarning" in line for line in told.stderr.splitlines() if "Warning" in line), told.stderr
        found.append((notebook.run(f"print(repr(({shown})))").stdout, told.stdout, told.message, _files(folder)))
    assert found[1] == found[0]
    return int(notebook.run(f"os.chdir({str(home)!r})\nlen(vars(sys).pop('items_run_here', []))").value)
