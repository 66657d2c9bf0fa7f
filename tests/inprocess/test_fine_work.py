"""Items of a few microseconds, and repeated work that stands in a generator, in NumPy or in a row of statements."""

from unittest import mock

import pytest

from parallel_magics.backends.processes.run import PoolRun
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
    "raw rows of a narrow dataframe": (
        f"import pandas as pd\n{WARM_UP.format('pd').strip()}",
        "pd.DataFrame({'n': range(24), 'm': 0}).apply(lambda row: slow(row[0]), axis=1, raw=True).values.tolist()",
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


LATE = {
    "a loop": "np.array([late(n) for n in range(2 * N)])",
    "Series.apply": "pd.Series(range(2 * N)).apply(late)",
    "DataFrame.map": "pd.DataFrame({'n': range(2 * N)}).map(late).n",
    "vectorize": "np.vectorize(late)(np.arange(2 * N))",
    "apply_along_axis": "np.apply_along_axis(lambda row: late(row[0]), 1, np.arange(2 * N)[:, None])",
}


@pytest.mark.parametrize("name", LATE)
def test_items_that_grow_slow_after_many_quick_ones_go_to_workers(notebook, name):
    """An item in a worker gives its negative."""
    notebook.run(f"import pandas as pd\n{WARM_UP.format('pd').strip()}")
    notebook.run("""
        N, KERNEL = 40_000, os.getpid()
        def late(n):
            if n < N: return int(n) + 0 * sum(range(40))
            sum(range(4000))
            return int(n) if os.getpid() == KERNEL else -int(n)
    """)
    assert notebook.parallel(f"got = list({LATE[name]})").stderr == ""
    notebook.run("assert list(map(abs, got)) == list(range(2 * N)) and min(got) < 0")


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


SEARCHES = {
    "by a result": "if value == 60_014",
    "by a total": "total += value\n    if total > 900_000_000",
    "by a value that differs each time": "stamps.append(stamp)\n    if len(stamps) == 30_000",
}


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_over_quick_items_leaves_the_variables_as_python_does(notebook, in_bulk, name, is_large):
    cell = f"""
total, stamps = 0, []
for n in range(10**9):
    value, stamp, text = twice(n), time.perf_counter_ns(), {"{n: str(n)}" if is_large else "str(n)"}
    if n % 7000 == 5: rare = (n, text)
    {SEARCHES[name]}: break
    late = text
"""
    shown = "n, value, text, rare, late, total, stamps[-1:] in ([], [stamp])"
    with mock.patch.object(PoolRun, "set_window", autospec=True, side_effect=PoolRun.set_window) as spy:
        assert not compare(
            notebook, "def twice(n): return 2 * n if n % 9999 != 5000 else work(1, 0) * 2 * n", cell, shown
        )
    assert (max(call.args[1] for call in spy.call_args_list) > 64) is not is_large


def test_a_slow_test_for_a_break_runs_in_workers(notebook):
    cell = "for n in range(500):\n    if sum(k for k in range(100_000)) + n > 4_999_950_040: break"
    told = notebook.run(f"%%parallel -n 2 --explain\n{cell}").stdout
    assert "ahead" not in told and "it ends the loop" in told
    compare(notebook, "", cell, "n")


@pytest.mark.parametrize("wanted", [25, 99])
@pytest.mark.parametrize("leave", ["break", "return i"])
def test_the_else_of_a_found_loop_runs_only_if_nothing_left_it(notebook, leave, wanted):
    setup = f"""
        def find(wanted):
            for i in range(40):
                if work(i, 0.02) * 0 + i == wanted: {leave}
            else:
                return "none"
            return i
    """
    assert compare(notebook, setup, f"found = find({wanted}), find({wanted})", "found") < 20


@pytest.mark.parametrize("mode", ["w", "ab", "x+"])
def test_a_closed_file_comes_back_with_its_mode(notebook, mode):
    cell = f"for n in range(4):\n    with open(f'{{n}}.txt', {mode!r}) as file: work(n)"
    assert not compare(notebook, "", cell, "file, file.mode, file.closed")
