"""Items of a few microseconds, and repeated work that stands in a generator, in NumPy or in a row of statements."""

from unittest import mock

import pytest

from parallel_magics.jobs.input.packets import Packet
from parallel_magics.loops.runtime.payoff import Payoff
from tests.inprocess.test_candidate_loops import SLOW, WARM_UP
from tests.support.serial import compare


@pytest.fixture
def notebook(notebook):
    notebook.run(f"import numpy as np\n{WARM_UP.format('np').strip()}")
    return notebook


@pytest.fixture
def in_bulk():
    """Whether such items pay depends on the clock, so here they always do."""
    add_tree = mock.patch.object(Packet, "add_tree", autospec=True, side_effect=Packet.add_tree)
    with mock.patch.object(Payoff, "is_losing", return_value=False), add_tree as spy:
        yield spy


ROWS = """
    tags = [[n] for n in range(5)]
    rows = [(tags[n % 5], {"n": n, "seen": []}) for n in range(6000)]
    def size(row): return sum(row[0]) + row[1]["n"]
    def touch(row):
        if row[1]["n"] == 5000: row[1]["seen"].append(1)
        return size(row)
    def spoil(row):
        if row[1]["n"] == 5000: row[0].append(1)
        return size(row)
"""
PLAIN_ITEMS = {
    "a filter": (
        "out = [row for row in rows if size(row) % 999 == 0]",
        "[row[1] is rows[row[1]['n']][1] for row in out]",
    ),
    "a change to one": ("out = [touch(row) for row in rows]", "sum(out), rows[5000]"),
    "a change to what many hold": ("out = [spoil(row) for row in rows]", "sum(out), tags"),
    "a temporary that is a part": (
        "out = 0\nfor row in rows:\n    out += size(row)\n    if size(row) == 5000: part = row[1]",
        "out, part is rows[part['n']][1]",
    ),
    "an error": (
        "out = []\nfor row in rows:\n    out.append(touch(row) // (row[1]['n'] != 5001))",
        "len(out), rows[5000]",
    ),
}


@pytest.mark.parametrize("name", PLAIN_ITEMS)
def test_plain_items_go_in_bulk(notebook, in_bulk, name):
    compare(notebook, ROWS, *PLAIN_ITEMS[name], raises="ZeroDivisionError" if name == "an error" else None)
    assert in_bulk.called


@pytest.mark.parametrize("odd", ["shared", "[n]", "1 / 0"])
def test_an_iterators_quick_items_with_an_odd_one_among_them(notebook, in_bulk, odd):
    setup = f"""
        shared = []
        def source():
            for n in range(9000):
                shared[:] = [n]
                yield {odd} if n == 7000 else (n, 1)
        def total(item): return sum(item)
    """
    cell = "out = []\nfor item in source():\n    out.append(total(item))"
    compare(notebook, setup, cell, "len(out), sum(out)", raises="ZeroDivisionError" if "/" in odd else None)


FORMS = {
    "a generator function": ("def rows(n):\n  for i in range(n): yield slow(i)", "list(rows(24))"),
    "one with more than its loop": (
        "def rows(n, *, first=0):\n  yield slow(first)\n  for i in range(1, n):\n    yield from [slow(i)]"
        "\n  return\n  yield",
        "sorted(rows(24))",
    ),
    "a generator method, in a function": (
        "class Table:\n  def rows(self):\n    for i in range(24): yield slow(i)\n"
        "def run(): return tuple(Table().rows())",
        "run()",
    ),
    "apply_along_axis": ("", "np.apply_along_axis(lambda row: slow(row[0]), 1, np.arange(24)[:, None]).tolist()"),
    "along a middle axis": (
        "cube = np.stack([np.arange(24).reshape(4, 6)] * 2, 1)",
        "np.apply_along_axis(lambda part, k: slow(part[k]), 1, cube, 1).transpose(0, 2, 1).reshape(24, 2).tolist()",
    ),
    "vectorize": ("each = np.vectorize(slow)", "list(zip(*each(np.arange(24))))"),
    "vectorize with two arrays": (
        "each = np.vectorize(lambda a, b: slow(a + b), otypes=[int, bool])",
        "list(zip(*map(np.ravel, each(np.arange(24).reshape(4, 6, order='C').copy('F'), 0))))",
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_it_is_shared(notebook, name):
    setup, value = FORMS[name]
    notebook.run(SLOW)
    notebook.run(f"{setup}\nreal = np.vectorize.__call__")
    assert notebook.parallel(f"got = {value}").stderr == ""
    notebook.run("assert shared(got) and real is np.vectorize.__call__, got")


@pytest.mark.parametrize(
    "cell",
    [
        "out = []\nout.extend(rows(out))",
        "out = list(itertools.islice(rows([]), 3))",
        "out = list(echo())",
        "out = list(rows(None))",
    ],
)
def test_a_generator_is_as_lazy_as_its_reader_can_tell(notebook, cell):
    setup = """
        import itertools
        def rows(seen):
            for n in range(12): print(n); yield work(n, 0.02), len(seen)
        def echo():
            for n in range(12): got = yield work(n, 0.02)
    """
    compare(notebook, setup, f"out = None\n{cell}", "out", raises="TypeError" if "None" in cell else None)


def test_a_function_that_writes_to_its_slice(notebook):
    setup = "import numpy as np\ntable = np.ones((24, 2))\ndef mark(row):\n    row[0] = work(3, 0.02)\n    return 1"
    compare(notebook, setup, "out = np.apply_along_axis(mark, 1, table)", "out, table")


RUN = """
    import random
    log = []
    def run(n):
        work(1, 0.45)
        print("ran", n)
        return n + 1
    def logged(n):
        log.append(n)
        return run(len(log))
    def drawn(n): return run(random.random())
    def lazy(n): return iter([run(n)]), (k for k in [n])
    random.seed(1)
"""


def test_statements_that_do_not_need_each_other_run_side_by_side(notebook):
    assert compare(notebook, RUN, "low = run(1)\nhigh, n = run(2), 0\nrun(3)", "low, high") < 3
    assert notebook.parallel("low = run(1)\nrun(5) * 2").value == "12"
    notebook.run("assert not [name for name in globals() if name.startswith('_pm_')]")


@pytest.mark.parametrize(
    "cell",
    [
        "low = run(1)\nhigh = run(low)",
        "low = run(high := 1)\nhigh = run(2)",
        "low = logged(1)\nhigh = logged(2)",
        "low = drawn(1)\nhigh = drawn(2)",
        "low = lazy(1)\nhigh = lazy(2)\nlow, high = next(low[1]), next(high[1])",
        "high = 0\nlow = run(1)\nhigh = run(None)",
    ],
)
def test_statements_give_the_serial_answer(notebook, cell):
    compare(notebook, RUN, cell, "low, high, log", raises="TypeError" if "None" in cell else None)


@pytest.mark.parametrize("form", ["[row(n) for n in range(40)]", "list(map(row, range(40)))"])
@pytest.mark.parametrize("result", ["shared", "[shared, n]", "shared[:]"])
def test_elements_that_a_later_item_changes(notebook, form, result):
    setup = f"""
        shared = [0]
        def row(n):
            time.sleep(0.004)
            getattr(shared, "__setitem__")(0, n)
            return {result}
    """
    compare(notebook, setup, f"out = {form}", "out, [each is shared for each in out]")


@pytest.mark.parametrize("numbers", ["range(90_000)", "range(90_000, 0, -3)"])
def test_a_quick_loop_over_a_range_stops_and_resumes_at_the_right_number(notebook, numbers):
    notebook.run("seen, bad = [], 60_000")
    notebook.parallel(f"for n in {numbers}:\n    seen.append(n + 0 // (n - bad))", raises="ZeroDivisionError")
    notebook.run(f"assert n == bad and seen == list({numbers}[: {numbers}.index(bad)])")
    notebook.run(f"bad = -1\npm.last_job().resume()\nassert seen == list({numbers})")
