"""`%%parallel --background`. A cell is held at a file that the test makes, so that nothing depends on speed."""

import os
import random
import textwrap
import time

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

HELPERS = """
    from parallel_magics.jobs.reporting import displays
    def held(value=None, gate="go"):
        while not os.path.exists(gate): time.sleep(0.02)
        return value
    def release(gate="go"): io.FileIO(gate, "w").close()
    def release_soon(): __import__("threading").Timer(0.5, release).start()
    def output(): return [each for each in displays.latest.values() if "background" in str(each["data"])][-1]["data"]
    def until(condition):
        deadline = time.time() + 100
        while not condition():
            assert time.time() < deadline
            time.sleep(0.05)
"""


@pytest.fixture
def notebook(kernel):
    kernel.run(HELPERS)
    yield kernel
    kernel.run("sys.modules['parallel_magics.dedicated.background.order'].cancel_all()")


def background(notebook, body, options="", **checks):
    return notebook.run(f"%%parallel -n 2 --background {options}\n{textwrap.dedent(body).strip()}", **checks)


SETUP = """
    import numpy as np, pandas as pd, types
    data, frame, table, log = np.arange(4.0), pd.DataFrame({"a": [1, 2]}), {"k": [1]}, []
    config, grid, scale = types.SimpleNamespace(rate=2), np.zeros(4), 2
    view, holder = grid[:2], {"log": log}
    def fill(target, source): target[:] = source
    def through(numbers): fill(numbers, data)
    def remember(value): log.append(value)
    def report(): return total
"""
WORK = "held()\ntotal = data.sum() * scale + frame.a.sum() + table['k'][0] + config.rate\nthrough(grid)\nremember(1)"


def test_a_cell_that_needs_none_of_its_results_runs_at_once_and_may_change_its_inputs(notebook):
    notebook.run(SETUP)
    background(notebook, WORK)
    free = """
        data += 100; frame.loc[0, "a"] = 100; table["k"].append(5); config.rate = scale = 100
        def later(): return total
        %time len(data)
        job = pm.last_job()
        assert "running" in repr(job) and pm.map(abs, [-1], workers=2) == [1]
    """
    assert "Waiting" not in notebook.run(free).stderr
    notebook.run("release()\nassert total == 18 and list(grid) == [0, 1, 2, 3] and log == [1] and data[0] == 100")


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        ("total", "assigns `total`"),
        ("report()", "assigns `total`"),
        ("int(view[1] * 18)", "may change `view`"),
        ("18 * holder['log'][0]", "may change `holder`"),
        ("globals()['total']", "any variable"),
        ("%time 1 * total", "assigns `total`"),
    ],
)
def test_a_cell_waits_for_what_it_needs_and_says_for_what(notebook, use, reason):
    notebook.run(SETUP)
    background(notebook, WORK)
    notebook.run("release_soon()")
    output = notebook.run(use)
    assert "18" in output.value and "Waiting for cell [" in output.stderr and reason in output.stderr


def test_a_name_that_a_later_cell_has_assigned_stays_even_with_its_old_value(notebook):
    notebook.run("best = None")
    background(notebook, "best = other = held(1)")
    notebook.run("best = None")
    notebook.run("assert best is None\nrelease()\n%parallel wait\nassert best is None and other == 1")


def test_a_later_background_cell_waits_in_the_background_with_the_variables_of_its_own_time(notebook):
    notebook.run("rows, scale = [], 2")
    background(notebook, "class Box:\n    def get(self): return scale\nrows.append(held(Box()))\nmade = [1]")
    background(notebook, "made.append(rows[0].get())\nrows.append(made)")
    background(notebook, "rows[1].append(len(rows))")
    notebook.run("scale = 5\nuntil(lambda: 'Waits in the background' in output()['text/plain'])\nrelease()")
    notebook.run("assert made == [1, 2, 2] and rows[1] is made and type(rows[0]) is Box")
    notebook.run("assert pm.map(lambda box: box.get(), rows[:1]) == [5]")


@pytest.mark.parametrize(
    ("setup", "cell", "check"),
    [
        (
            "class C: n, log = 0, []",
            "C.n += 1\nC.log.append(1)\nC.twice = lambda: 2",
            "(C.n, C.log, C.twice()) == (1, [1], 2)",
        ),
        ("def f(): f.calls += 1\nf.calls = 0", "f()", "f.calls == 1"),
        (
            "def make(n=0):\n    def count():\n        nonlocal n\n        n += 1\n        return n\n"
            "    return count\nf = make()",
            "f()",
            "f() == 2",
        ),
        (
            "import itertools\nparts = {'rows': (rows := []), 'it': (it := itertools.islice([1, 2], 2))}\nalias = it",
            "parts['rows'].append(next(parts['it']))",
            "rows == [1] and alias is parts['it'] and next(alias) == 2",
        ),
        ("", "import xml.dom.minidom", "xml.dom.minidom.parse"),
        ("", "os.environ['SET_BEHIND'] = 'a'", "os.environ.pop('SET_BEHIND') == 'a'"),
        ("os.mkdir('inner')", "os.chdir('inner')", "os.getcwd().endswith('inner')"),
        (
            "open('own_state.py', 'w').write('RATE, LOG = 1, []\\ndef add(x): LOG.append(x)')\n"
            "sys.path.append(os.getcwd())\nimport own_state\nfrom own_state import LOG",
            "own_state.RATE = 5\nown_state.add(1)",
            "LOG == [1] and own_state.RATE == 5",
        ),
        (
            "os.mkdir('lib')\nopen('lib/far_module.py', 'w').write('class Thing: pass')",
            "sys.path.append(os.path.abspath('lib'))\nimport far_module\nthing = far_module.Thing()",
            "type(thing) is far_module.Thing",
        ),
        (
            "import pickle\nclass Saved: pass\nthing = Saved()",
            "again = pickle.loads(pickle.dumps(thing))",
            "type(again) is Saved",
        ),
    ],
    ids=["class", "function", "closure", "copy", "submodule", "environment", "folder", "module", "path", "pickle"],
)
def test_what_is_no_plain_variable_is_waited_for_and_arrives(notebook, setup, cell, check):
    notebook.run(setup or "pass")
    assert not background(notebook, f"time.sleep(0.3)\n{cell}").stderr
    notebook.run(f"assert {check}")


def test_the_error_of_a_cell_that_has_been_mended_is_dropped(notebook):
    background(notebook, "result = 1 / 0")
    background(notebook, "result = 2")
    notebook.run("%parallel wait\nassert result == 2")


def test_seeded_numbers_are_the_serial_ones_and_unseeded_ones_differ(notebook):
    notebook.run("import numpy as np\nnp.random.seed(3)\nserial = list(np.random.rand(4))\nnp.random.seed(3)")
    background(notebook, "first = [np.random.rand() for _ in range(3)]")
    notebook.run("last = np.random.rand()\nassert [*first, last] == serial")
    notebook.run("np.random.get_bit_generator().__init__()")
    background(notebook, "one = np.random.rand()")
    background(notebook, "other = np.random.rand()")
    notebook.run("assert one != other")


def test_its_output_stays_in_its_cell_as_text(notebook):
    notebook.run("import logging, warnings")
    cell = """
        print("<b>first</b>")
        warnings.warn("careful")
        logging.warning("logged")
        rows = [print("item", n) or time.sleep(0.2) for n in range(8)]
        display({"text/html": "<i>rich</i>", "text/plain": "plain"}, raw=True)
        'ab' * 2
    """
    background(notebook, cell)
    later = notebook.run("%parallel wait\nprint(output()['text/plain'])\nmarkup = output()['text/html']")
    words = ["<b>first</b>", "careful", "logged", "item 0", "item 7", "plain", "abab", "Finished in the background"]
    assert [later.stdout.index(each) for each in words] == sorted(later.stdout.index(each) for each in words)
    assert "8 items in" in later.stdout and not later.stderr
    notebook.run("assert '&lt;b&gt;first' in markup and '<i>rich</i>' in markup")


def test_peek_and_wait(notebook):
    background(notebook, "rows = [n if n < 3 else held(n) for n in range(5)]\nafter = 1", "--chunk 1")
    notebook.run("job = pm.last_job()")
    assert "no variable 'rws'" in notebook.run("job.peek('rws')", raises="ParallelError").message
    assert "not assigned `after` yet" in notebook.run("job.peek('after')", raises="ParallelError").message
    notebook.run("until(lambda: pm.snapshot()['jobs'][0]['done'] == 3 and job.peek('rows') == [0, 1, 2])")
    notebook.run("job.wait(0.1)", raises="TimeoutError")
    notebook.run("assert {'background', 'pool'} <= {row['role'] for row in pm.snapshot()['workers']}")
    notebook.run("release()\njob.wait()\nassert job.peek('rows') == [0, 1, 2, 3, 4] == list(job.results.values())")


LOOP = "rows = []\nfor n in range(6):\n    rows.append(n if n < 3 else held(n))\ntotal = sum(rows)"


@pytest.mark.parametrize(
    "resume", ["job.resume()", f"%%parallel --resume\n{LOOP}", f"%%parallel --resume --background\n{LOOP}"]
)
def test_a_cancelled_cell_has_applied_what_had_finished_and_goes_on_after_other_loops(notebook, resume):
    background(notebook, LOOP, "--chunk 1")
    notebook.run("job = pm.last_job()\nuntil(lambda: pm.snapshot()['jobs'][0]['done'] == 3)\njob.cancel()")
    notebook.run("assert rows == [0, 1, 2] and 'total' not in globals()\nrelease()")
    notebook.parallel("others = []\nfor n in range(6):\n    others.append(1 // (n - 2))", raises="ZeroDivisionError")
    notebook.run(resume)
    notebook.run("assert rows == list(range(6)) and total == 15")


def test_a_cell_with_no_loop_is_cancelled_too(notebook):
    background(notebook, "before = 1\nrelease('begun')\nafter = held()")
    notebook.run("held(gate='begun')\npm.last_job().cancel()\nassert before == 1 and 'after' not in globals()")
    assert "cannot be resumed" in notebook.run("pm.last_job().resume()", raises="ParallelError").message


@pytest.mark.parametrize("cell", ["result = divide(0)", "result = [divide(n) for n in (1, 0)]"])
def test_its_error_shows_in_its_cell_is_raised_once_and_opens_in_the_debugger(notebook, cell):
    notebook.run("def divide(n):\n    secret = 41 + 1\n    return 1 / n")
    background(notebook, f"early = 1\n{cell}")
    background(notebook, "later = result")
    error = notebook.run("later", raises="ZeroDivisionError")
    assert "return 1 / n" in error.traceback and "parallel_magics/" not in error.traceback
    assert "42" in notebook.run("%debug", typed=["p secret", "q"]).stdout
    notebook.run("assert early == 1 and any('ZeroDivisionError' in str(each) for each in displays.latest.values())")
    notebook.run("result", raises="NameError")


def test_the_death_of_its_process_is_named_and_its_loop_goes_on_from_what_was_saved(notebook):
    body = "rows = []\nfor n in range(60):\n    rows.append(time.sleep(0.15) or n if n < 40 else held(n))"
    background(notebook, body)
    notebook.run("""
        job = pm.last_job()
        until(lambda: job.cell.outcome)
        pids = {row["role"]: row["pid"] for row in pm.snapshot()["workers"]}
        os.kill(pids["background"], 9)
    """)
    assert "SIGKILL" in notebook.run("rows", raises="WorkerDied").message
    notebook.run("import psutil\nuntil(lambda: not any(map(psutil.pid_exists, [pids['background'], pids['pool']])))")
    notebook.run(
        "assert rows and rows == list(range(len(rows)))\nrelease()\njob.resume()\nassert rows == list(range(60))"
    )


def test_it_goes_with_io_and_keep_and_ends_with_the_kernel(new_kernel):
    new_kernel.run(HELPERS)
    new_kernel.run(
        "def work(n):\n    with io.FileIO('runs', 'a') as file: file.write(b'.')\n    return n if n < 4 else held(n)"
    )
    cell = "%%parallel --io 2 --keep store {}\nrows = [work(n) for n in range(6)]"
    new_kernel.run(cell.format("--background"))
    new_kernel.run("until(lambda: pm.snapshot()['jobs'][0]['done'] == 4)\ntime.sleep(1.5)")
    new_kernel.run("pm.last_job().cancel()\nrelease()\nos.remove('runs')")
    new_kernel.run(cell.format(""))
    new_kernel.run("assert rows == list(range(6)) and os.path.getsize('runs') == 2")
    background(new_kernel, "rows = [held(n, 'never') for n in range(4)]")
    new_kernel.run("until(lambda: sum(row['state'] == 'busy' for row in pm.snapshot()['workers']) == 4)")
    family = psutil.Process(int(new_kernel.run("os.getpid()").value)).children(recursive=True)
    new_kernel.manager.restart_kernel(now=True)
    deadline = time.monotonic() + 30
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("setup", "cell", "why"),
    [
        ("import sqlite3; db = sqlite3.connect(':memory:')", "one = db.execute('select 1').fetchone()[0]", "`db`"),
        ("lines = iter(open(os.devnull))", "one = len(list(lines)) + 1", "`lines`"),
        ("", "%time one = 1", "magic"),
    ],
)
def test_what_cannot_leave_the_kernel_runs_in_the_foreground(notebook, setup, cell, why):
    notebook.run(setup or "pass")
    notebook.run("import parallel_magics.dedicated.background.order")
    told = background(notebook, f"zero = 0\n{cell}").stderr
    assert "runs in the foreground" in told and why in told
    notebook.run("assert vars()['one'] == 1")


def test_bad_input_is_named(notebook):
    for flag in ("--explain", "--serial"):
        assert flag in background(notebook, "x = 1", flag, raises="UsageError").message
    assert "whole cell" in notebook.run("%parallel --background [n for n in 'ab']", raises="UsageError").message
    assert "cannot take input" in background(notebook, "name = input()", raises="ParallelError").message
    notebook.run("def ask(): return input()")
    background(notebook, "name = ask()")
    assert "cannot take input" in notebook.run("name", raises="ParallelError").message


def test_a_change_that_the_code_does_not_show_is_made_and_told_of(notebook):
    notebook.run("import operator\nrows = [0]\nact = operator.methodcaller('append', 1)")
    background(notebook, "done = act(held(rows))")
    notebook.run("len(rows)\nrelease()")
    assert "has changed `rows`" in notebook.run("%parallel wait\nassert rows == [0, 1]").stderr


def statement(rng):
    a, b, c = (rng.choice("xyz") for _ in range(3))
    rows, other, n = rng.choice(["left", "right"]), rng.choice(["left", "right"]), rng.randrange(2, 9)
    return rng.choice(
        [
            f"{a} = {b} + {n}",
            f"{a} = {n}",
            f"{a} += sum({rows}) % 7",
            f"{rows}.append({a})",
            f"{rows} = [each + {a} for each in {other}]",
            f"{rows} = {other}",
            f"push({rows}, {a})",
            f"{a} = peek() + {b}",
            f"bump({n})",
            f"box.value += {a}",
            f"box.add({a})",
            f"{a} = box.value + len(box.rows)",
            f"box.rows = {rows}",
            f"grid[{n % 3}] += {a}",
            f"{a} = int(view.sum())",
            f"{a} = random.randrange(100)",
            f"if {a} % 2:\n    {b} = {c} + 1",
            f"for k in range({n}):\n    {rows}.append(k + {a})",
            f"def peek():\n    return {a} + len({rows})",
        ]
    )


START = """
    import random, numpy as np
    random.seed(1)
    class Box:
        def __init__(self): self.value, self.rows = 0, []
        def add(self, value): self.rows.append(value)
    def push(rows, value): rows.append(value)
    def peek(): return x
    def bump(step):
        global y
        y += step
    x, y, z, left, right, box, grid = 1, 2, 3, [1], [2], Box(), np.zeros(3)
    view = grid[1:]
"""
END = "x, y, z, left, right, left is right, box.value, box.rows, box.rows is left, list(grid), peek(), random.random()"


@pytest.mark.parametrize("seed", range(int(os.environ.get("GENERATED_NOTEBOOKS", 12))))
def test_generated_notebooks_end_as_they_do_with_no_cell_in_the_background(notebook, seed):
    rng = random.Random(seed)
    cells = ["\n".join(statement(rng) for _ in range(rng.randrange(1, 4))) for _ in range(8)]
    notebook.run("\n".join([textwrap.dedent(START), *cells]))
    expected, told = notebook.run(f"print({END})").stdout, ""
    notebook.run(START)
    for cell in cells:
        told += (background(notebook, cell) if rng.random() < 0.5 else notebook.run(cell)).stderr
    last = notebook.run(f"%parallel wait\nprint({END})")
    assert last.stdout == expected, "\n---\n".join(cells)
    assert "foreground" not in told and "Warning" not in told + last.stderr


def test_nbclient_saves_all_its_output_in_its_own_cell(tmp_path):
    sources = [
        "%load_ext parallel_magics\nimport time",
        "%%parallel -n 2 --background\nfor n in range(4):\n    time.sleep(0.2)\n    print('item', n)",
        "print('quick')",
        "%parallel wait",
    ]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(book, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    [output], [quick], last = (cell.outputs for cell in book.cells[1:])
    assert all(f"item {n}" in output.data["text/plain"] for n in range(4)) and quick.text == "quick\n" and not last


def test_a_file_that_only_a_container_holds_is_written_out_and_a_private_name_comes_back(notebook):
    cell = "files = {'a': open('a.txt', 'w')}\nfiles['a'].write('all')\nfor input in [3]: pass\n__best = input"
    background(notebook, cell)
    assert notebook.run("%parallel wait\nopen('a.txt').read(), __best").value == "('all', 3)"


def test_an_option_waits_for_the_variable_that_it_names(notebook):
    background(notebook, "folder = held('store')")
    notebook.run("release_soon()")
    notebook.parallel("out = [abs(n) for n in range(3)]", "--keep {folder}")
    notebook.run("assert os.path.isdir('store')")
