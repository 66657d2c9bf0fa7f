"""The choices between workers and the kernel that go by the clock, and the reasons that are given for them.

They assert where items ran, and never how long they took.
"""

import ast
import time
from unittest import mock

import pytest

from parallel_magics.jobs.reporting import progress
from parallel_magics.loops.candidates import candidate, cell, head_start
from parallel_magics.loops.candidates.warm_up import Costs, seconds_to_return
from parallel_magics.transfer.shared import SharedData
from tests.support.serial import compare

SETUP = """
    KERNEL = os.getpid()
    def wait_for_job(before):
        "Returns whether a job has begun meanwhile, and has finished an item."
        deadline = time.time() + 30
        while time.time() < deadline:
            if (job := pm.last_job()) is not before and job.counts().done > 1: return True
            time.sleep(0.01)
    pm.map(lambda _: time.sleep(0.01), range(4), chunk=1, progress=False)
    before = pm.last_job()
"""


@pytest.fixture
def notebook(notebook):
    notebook.run(SETUP)
    return notebook


FIRST_WAITS = """
    import builtins
    builtins.first_item = lambda: wait_for_job(before)
    settings = {"scale": 1}
    def work(n):
        if n == 0: getattr(builtins, "first_item")()
        return n * settings["scale"], os.getpid() != KERNEL
    def sweep(count):
        found = {}
        for n in range(count):
            value = work(n)
            found[n] = value
        return found, value
"""


def test_later_items_start_beside_a_long_first_one(notebook, monkeypatch):
    monkeypatch.setattr("builtins.first_item", None, raising=False)
    notebook.run(FIRST_WAITS)
    for _ in range(3):  # an early result is dropped if anything that workers follow has changed meanwhile
        notebook.parallel("before = pm.last_job()\nfound, last = sweep(2)")
        notebook.run("assert [value for value, _ in found.values()] == [0, 1] and last == found[1]")
        if notebook.variables["last"][1]:
            break
    notebook.run("assert found == {0: (0, False), 1: (1, True)}")


def test_items_that_started_early_run_again_if_the_first_has_since_changed_their_data(notebook, monkeypatch):
    monkeypatch.setattr("builtins.first_item", None, raising=False)
    notebook.run(FIRST_WAITS)
    notebook.run("builtins.first_item = lambda: (started.append(wait_for_job(before)), settings.update(scale=10))")
    notebook.run("started = []")
    notebook.parallel("found, _ = sweep(3)")
    notebook.run("assert started == [True] and [value for value, _ in found.values()] == [0, 10, 20]")


def test_a_loop_of_cheap_items_over_large_data_comes_back_to_the_kernel(notebook):
    notebook.run("rows = [{'n': n, 'parts': [n]} for n in range(200_000)]\ndef pid(row): return os.getpid()")
    notebook.parallel("pids = []\nfor row in rows:\n    pids.append(pid(row))")
    notebook.run("assert len(pids) == len(rows) and pids[0] != KERNEL and pids.count(KERNEL) > len(rows) / 2")
    notebook.run("assert list(pm.last_job().results) == list(range(len(rows)))")


def test_such_a_loop_goes_to_workers_again_when_its_items_become_slow(notebook):
    notebook.run("""
        rows = [{"n": n, "parts": [n]} for n in range(60_000)]
        def pid(row):
            if row["n"] >= 40_000 and os.getpid() == KERNEL: time.sleep(0.002)
            elif row["n"] >= 40_000 and row["n"] % 100 == 0: time.sleep(0.01)
            return os.getpid()
    """)
    notebook.parallel("pids = []\nfor row in rows:\n    pids.append(pid(row))")
    notebook.run("assert len(pids) == len(rows) and set(pids[pids.index(KERNEL):]) != {KERNEL}")


def test_a_loop_whose_workers_only_make_its_data_comes_back_to_the_kernel(notebook):
    notebook.run(
        "def make(n): return os.getpid()\ndef step(state, pid): return time.sleep(0.0005) or [*state[-9:], pid]"
    )
    notebook.parallel(
        "state = []\nfor n in range(3000):\n    state = step(state, make(n))\n    if not n: first = state"
    )
    notebook.run("assert first != [KERNEL] and state == [KERNEL] * 10")


IN_THE_KERNEL = {
    "a recurrence": "ys = [1.0] * 500\nfor i in range(1, 500): ys[i] = half(ys[i - 1])",
    "a sieve": "s = [True] * 900\nfor i in range(2, 900):\n  if s[i]:\n    for j in range(i * i, 900, i): s[j] = False",
    "a table": "t = {}\nfor i in range(90):\n  for j in range(90): t[i, j] = i * j % 7",
    "large data": "ys = [half(table[n][0]) for n in range(500)]",
}


@pytest.mark.parametrize("name", IN_THE_KERNEL)
def test_a_loop_that_cannot_repay_a_try_gets_none(notebook, name):
    notebook.run("table = [[n] for n in range(200_000)]\ndef half(x): return x / 2")
    with mock.patch.object(SharedData, "add", side_effect=AssertionError):
        notebook.parallel(IN_THE_KERNEL[name])


@pytest.mark.parametrize("cell", ["pids = [pid(n) for n in range(200)]", "pids = list(map(pid, range(200)))"])
def test_slow_items_over_large_data_still_go_to_workers(notebook, cell):
    notebook.run("table = [[n] for n in range(50_000)]\ndef pid(n): return time.sleep(0.01) or table and os.getpid()")
    notebook.parallel(cell)
    notebook.run("assert pids[0] == KERNEL and pids.count(KERNEL) < 150")


def test_a_search_that_ends_soon_starts_no_job_for_the_rest_of_its_range(notebook):
    notebook.run("def find():\n  for n in range(10**9):\n    if sum(range(1000)) + n > 500_000: return n")
    notebook.parallel("assert find() == 501")
    notebook.run("assert pm.last_job() is before")


def test_a_found_loop_whose_values_are_dear_to_send_starts_no_job(notebook):
    notebook.run("""
        def grow(n, base):
            rest = grow(n - 1, base) if n else {"": 1}
            return {a + b: base[a] * rest[b] for a in base for b in rest}
    """)
    with mock.patch.object(candidate, "time", mock.Mock(perf_counter=time.thread_time)):  # other tests share the cores
        notebook.parallel("table = grow(18, {'h': 0.25, 't': 0.75})")
    notebook.run("assert len(table) == 2**19 and pm.last_job() is before")


@pytest.mark.parametrize("result, is_too_dear", [([0.5], False), ({0.5}, True), ({"a": 0.5}, True)])
def test_values_of_a_microsecond_or_two_repay_sending_only_for_a_list(result, is_too_dear):
    costs = Costs(ast.parse(""), waits=False)
    costs.weigh_results(1.5, lambda: seconds_to_return(1_000_000, result))
    assert costs.has_large_results is is_too_dear


def test_a_found_loop_whose_time_goes_to_its_iterable_starts_no_job(notebook):
    notebook.run("""
        def rows():
            for n in range(100):
                time.sleep(0.005)
                yield [n]
        def run():
            return [row[0] * 2 for row in rows()]
    """)
    notebook.parallel("found = run()")
    notebook.run("assert found == list(range(0, 200, 2)) and pm.last_job() is before")


def test_a_functions_locals_never_stand_in_the_notebooks_namespace(notebook):
    notebook.run("""
        seen = []
        def lent(): return {"scale", "n"} & vars(sys.modules["__main__"]).keys() if seen else set()
        def run(scale):
            for n in range(16):
                seen.append((time.sleep(0.02), n * scale, lent()))
    """)
    notebook.parallel("run(2)")
    notebook.run("assert [each[1:] for each in seen] == [(2 * n, set()) for n in range(16)]")
    notebook.run("assert pm.last_job() is not before")


REASONS = {
    "def rows():\n  for n in range(10):\n    yield time.sleep(0.05)\ndef run(): any(rows())": "a generator makes each",
    "import re\ndef run(): re.sub('a', lambda _: time.sleep(0.05) or '', 'a' * 10)": "re's `sub` makes the calls",
    "def run(n=0):\n  while (n := n + 1) < 10: time.sleep(0.05)\n  else: pass": "such as `:=`, `while ... else`",
    "def add(): return sum(k for k in range(10**6))\ndef run(): [v for n in range(20) if (v := add())]": "such as `:=`",
    "def run():\n  for n in range(80_000_000):\n    if n < 0: print(n)": "line 2), in the kernel: its loop's first",
    "def run():\n  x = 0\n  for n in range(10): x = time.sleep(0.05 + x) or 0": "line 3 must run in order",
    "def run():\n  for row in map(time.sleep, [0.012] * 40): time.sleep(0.001)": "goes to its loop's iterable",
    "def nap(): time.sleep(0.05)\ndef run():\n  for n in range(10): nap(), locals()": "it calls `locals()`",
    "def run(): time.sleep(0.5)": "it has no loop",
    "import threading\ndef run(): threading.Event().wait(0.5)": "it calls threading's `Event.wait`",
}


@pytest.mark.parametrize("definition", REASONS)
def test_a_slow_cell_gives_the_real_cause(notebook, monkeypatch, definition):
    monkeypatch.setattr(cell, "_WORTH_A_LINE", 0.2)
    notebook.run(definition)
    assert REASONS[definition] in notebook.run("%%parallel -n 2\nrun()").stderr


def test_slow_items_are_not_called_quick_when_there_is_one_worker(notebook, monkeypatch):
    monkeypatch.setattr(cell, "_WORTH_A_LINE", 0.2)
    notebook.run("def run(): return [time.sleep(0.05) for _ in range(10)]")
    assert "there is only one worker" in notebook.run("%%parallel -n 1\nrun()").stderr


def test_the_closing_line_names_the_kernel_when_it_has_done_the_work(notebook):
    with mock.patch.object(progress.Progress, "_show", autospec=True, side_effect=progress.Progress._show) as show:
        notebook.run("%%parallel -n 2\nx = 0\nfor n in range(8):\n    x = time.sleep(0.1 + x) or 0")
    line = show.call_args.args[1]
    assert line.startswith("8 items") and "in the kernel" in line and "Line 4 must run in order" in line


def test_explain_does_not_say_kernel_of_a_call_whose_loop_is_shared(notebook):
    notebook.run("def run(): return [time.sleep(0.05) for _ in range(10)]")
    assert "either  got = run()" in notebook.parallel("got = run()", "--explain").stdout
    notebook.run("class Study:\n    def run(self): self.got = [time.sleep(0.05) for _ in range(10)]\nstudy = Study()")
    assert "either  study.run()" in notebook.parallel("study.run()", "--explain").stdout
    assert (
        "both        y ="
        in notebook.parallel("out = []\nfor n in range(9):\n    y = run(); out.append(y)", "--explain").stdout
    )


def test_early_items_are_kept_whatever_order_the_picklers_memo_has():
    data, (one, other, changed) = {"rows": [[1], [2]]}, (SharedData({}) for _ in range(3))
    one.add(data), other.add(data), changed.add({"rows": [[1], [2]]})
    [parcel] = other.parcels
    other.parcels, other.objects = [parcel._replace(memo_keys=parcel.memo_keys[::-1])], other.objects[::-1]
    assert head_start._is_same(one, other) and not head_start._is_same(one, changed)


@pytest.mark.parametrize(
    ("header", "body", "is_chain"),
    [
        ("range(1, 9)", "x[t] = slow(x[t - 1])", True),
        ("range(7, -1, -1)", "y = slow(x[t + 1, :]); x[t, :] = y", True),
        ("range(8)", "x[t + 1, 0] = slow(x[t, 0])", True),
        ("range(1, 9)", "x[t] = slow(x[t])", False),
        ("range(8)", "x[t] = slow(x[t + 1])", False),
        ("range(1, 9)", "x[t, 1] = slow(x[t - 1, 0])", False),
    ],
)
def test_a_recurrence_that_is_found_is_not_sent_to_workers(notebook, header, body, is_chain):
    setup = "import numpy as np\nx = np.ones((9, 2))\ndef slow(v): return work(1, 0.1) + v"
    notebook.parallel("for n in range(2): import numpy")  # the workers are then ready
    in_kernel = compare(notebook, f"{setup}\ndef run():\n    for t in {header}: {body}", "run()", "x.tolist()")
    assert (in_kernel == 8) is is_chain


MODEL = """
    import gc
    class Agent:
        def __init__(self): self.x, self.v = 0, 1
        def move(self): self.x += self.v
    class World:
        def __init__(self): self.name, self.agents = "w", [Agent() for _ in range(9)]
        def step(self):
            time.sleep(0.005)
            for agent in self.agents: agent.move()
        def run(self):
            for _ in range(60): self.step()
    world = World()
    def layout(): return [list(map(type, gc.get_referents(each))) for each in (world, *world.agents)]
    before = layout()
"""


@pytest.mark.parametrize("cell", ["world.run()", "for _ in range(60): world.step()"])
def test_a_model_that_stays_in_the_kernel_gets_no_dicts_which_would_slow_it(notebook, cell):
    notebook.run(MODEL)
    notebook.parallel(cell)
    notebook.run("assert layout() == before and world.agents[-1].x == 60")
