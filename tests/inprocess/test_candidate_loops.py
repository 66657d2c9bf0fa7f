"""Repeated work that the user has not pointed at: in calls, in pandas, in joblib, and under `pm.parallel`."""

import textwrap

import pytest

from parallel_magics.loops.runtime import plain

SLOW = """
    def slow(x):
        time.sleep(0.02)
        return x, bool(pm.current_worker())
    def shared(results):
        assert [x for x, _ in results] == list(range(len(results)))
        return sum(away for _, away in results) > len(results) / 2
"""


# The kernel runs a found loop's items while workers start and import, which could leave them none.
WARM_UP = """
    pm.map(lambda _: (time.sleep(0.01), {}) and None, range(4), chunk=1, progress=False)
"""


@pytest.fixture
def notebook(notebook):
    notebook.run(SLOW + WARM_UP.format("time"))
    return notebook


CALLED = {
    "a loop": "def run(n):\n  out = []\n  for i in range(n): out.append(slow(i))\n  return out",
    "a while": "def run(n):\n  out, i = [], 0\n  while i < n:\n    out.append(slow(i))\n    i += 1\n  return out",
    "a generator": "def run(n): return sorted(slow(i) for i in range(n))",
    "a lambda": "run = lambda n: list(map(slow, range(n)))",
    "two deep": "def inner(n): return [slow(i) for i in range(n)]\ndef run(n): return inner(n)",
    "a method": "class A:\n  def go(self, n):\n    self.out = []\n    for i in range(n): self.out.append(slow(i))\n"
    "    return self.out\nrun = A().go",
    "a closure": "def make(k):\n  def run(n): return [slow(i + k) for i in range(n)]\n  return run\nrun = make(0)",
    "a local with a global's name": "i = os\ndef run(n, time=0): return [slow(i + time) for i in range(n)]",
    "a decorated one": "import functools\ndef logged(f):\n  @functools.wraps(f)\n  def g(n): return f(n)\n  return g\n"
    "@logged\ndef run(n): return [slow(i) for i in range(n)]",
}


@pytest.mark.parametrize("name", CALLED)
def test_a_call_is_followed_and_the_function_is_then_as_it_was(notebook, name):
    notebook.run(CALLED[name])
    notebook.run("code, names = run.__code__, {*globals(), 'code', 'names', 'got'}")
    assert not notebook.parallel("got = run(16)").stderr
    notebook.run("assert shared(got) and run.__code__ is code and not shared(run(2))")
    notebook.run("left = [name for name in globals().keys() - names if not name[2:].isdigit()]; assert not left, left")


@pytest.mark.parametrize(
    "call", ["max(XS, key=KEY)", "min(XS, key=KEY, default=0)", "sorted(XS, key=KEY, reverse=True)"]
)
def test_a_slow_key_is_worked_out_in_workers(notebook, call):
    call = call.replace("XS", "range(16)").replace("KEY", "lambda x: slow(x)[0] % 5")
    notebook.run(f"def run(): return {call}\nbefore = pm.last_job()")
    notebook.parallel("got = run()")
    notebook.run("assert got == run() and pm.last_job() is not before")
    notebook.run("%%parallel\nmax([1, 2], key=lambda x: next(iter([1] * (x - 1))))", raises="StopIteration")


def test_a_cheap_place_starts_no_job(notebook):
    notebook.run("pm.map(abs, [1], serial=True); before = pm.last_job()")
    output = notebook.parallel("text = ', '.join(str(x) for x in range(1000))")
    notebook.run("assert pm.last_job() is before and text.endswith('999')")
    assert not output.stderr and not output.displays


STAYING = {
    "a change hidden in a call": ("log = []\ndef f(x): log.append(x); return slow(x)", "log == list(range(12))"),
    "a global": ("calls = 0\ndef f(x):\n  global calls\n  calls += 1\n  return slow(x)", "calls == 12"),
    "what cannot be sent": ("lazy = iter(k for k in range(12))\ndef f(x): return slow(next(lazy))", "True"),
    "a result that cannot": ("def f(x): return slow(x)[0], (k for k in ())", "True"),
    "a global, by work that leaves files": (
        "bad = []\ndef f(x):\n  os.mkdir(f'd{x}')\n  if x == 9: bad.append(x)\n  return slow(x)",
        "bad == [9]",
    ),
    "a file that is added to, by a mode in a default": (
        "def f(x, mode='a'):\n  with open('log', mode) as log: log.write(f'{x} ')\n  return slow(x)",
        "open('log').read().split() == list(map(str, range(12)))",
    ),
    "a file that is added to": (
        "def f(x):\n  with open('log', 'a') as log: log.write(f'{x} ')\n  return slow(x)",
        "open('log').read().split() == list(map(str, range(12)))",
    ),
}


@pytest.mark.parametrize("name", STAYING)
def test_a_place_that_workers_would_spoil_stays_in_the_kernel_with_no_message(notebook, name):
    notebook.run(STAYING[name][0])
    assert not notebook.parallel("got = list(f(x) for x in range(12))").stderr
    notebook.run(f"assert [x for x, _ in got] == list(range(12)) and {STAYING[name][1]}")


FILLING = {
    "its name": "out.extend(see(out) for _ in range(12))",
    "an alias": "out.extend(see(alias) for _ in range(12))",
    "an attribute": "out.extend(see(holder.rows) for _ in range(12))",
    "a filled attribute": "holder.rows.extend(see(out) for _ in range(12))",
    "a filled entry": "table[key].extend(see(out) for _ in range(12))",
    "a filled result of a call": "get().extend(see(out) for _ in range(12))",
    "a bound method": "extend(see(out) for _ in range(12))",
    "a helper": "out.extend(see(get()) for _ in range(12))",
    "a closure": "out.extend(map(closure, range(12)))",
    "a module": "out.extend(see(own.get()) for _ in range(12))",
    "an addition": "rows = alias; rows += (see(out) for _ in range(12))",
    "the iterable": "out.append(0); out.extend(see(range(n + 1)) for n in alias if n < 11)",
    "a late item": "out.extend(see(each) for each in [*map(range, range(10)), out, out])",
}


@pytest.mark.parametrize("name", FILLING)
def test_a_generator_sees_the_container_that_it_fills_grow(notebook, name):
    notebook.run("""
        import types, sys
        with open("own.py", "w") as file: file.write("def get(): return rows")
        sys.modules.pop("own", None); sys.path.insert(0, os.getcwd())
        import own
        del sys.path[0]
        out = alias = own.rows = []
        holder, table, key, extend = types.SimpleNamespace(rows=out), {1: out}, 1, out.extend
        def see(rows): return slow(len(rows))[0]
        def get(): return alias
        closure = (lambda rows: lambda _: see(rows))(out)
    """)
    local = f"def run(out=out, alias=alias): {FILLING[name]}"
    notebook.run(local)
    for cell in FILLING[name], "run()":
        assert not notebook.parallel(cell).stderr
        notebook.run("assert out == list(range(12)), out; out.clear()")
    notebook.run(f"@pm.parallel\n{local}\nrun()\nassert out == list(range(12)), out")


def test_items_that_touch_a_file_are_shared(notebook):
    notebook.run("import pathlib\ndef f(x): return pathlib.Path(f'{x}.done').touch() or slow(x)")
    notebook.parallel("got = list(f(x) for x in range(16))")
    notebook.run("assert shared(got) and len(os.listdir()) == 16")


def test_a_generator_that_only_fills_a_container_runs_in_workers(notebook):
    notebook.run("from collections import defaultdict; table, key = defaultdict(list), 1")
    notebook.parallel("table[key].extend(slow(i) for i in range(16))")
    notebook.run("assert shared(table[1])")


def test_a_loop_whose_method_changes_its_object_leaves_the_workers_to_the_loop_inside(notebook):
    notebook.run("""
        class Study:
            def one(self, name): self.found[name] = [slow(i) for i in range(16)]
            def all(self):
                self.found = {}
                for name in "abc": self.one(name)
        study = Study()
    """)
    assert not notebook.parallel("study.all()").stderr
    notebook.run("assert list(study.found) == list('abc') and all(map(shared, study.found.values()))")


def test_an_item_that_leaves_a_file_and_fails_is_not_run_again(notebook):
    notebook.run("""
        def f(x):
            if os.path.exists(f"{x}.txt"): return 0
            with open(f"{x}.txt", "w") as file: file.write(str(slow(x)[1]))
            return 1 / (x - 12)
    """)
    output = notebook.parallel("total = sum(f(x) for x in range(20))", raises="ZeroDivisionError")
    assert "Raised by item 12 (12)." in output.traceback
    notebook.run("assert open('12.txt').read() == 'True'")


def test_agents_whose_method_changes_them_are_stepped_in_workers(notebook):
    notebook.run("""
        class Agent:
            def __init__(self, x): self.x, self.away = x, False
            def move(self): self.x, self.away = slow(self.x + 1)
            def step(self): self.move()
        agents = [Agent(x) for x in range(10)]
    """)
    assert not notebook.parallel("for t in range(4):\n    for agent in agents: agent.step()").stderr
    notebook.run("assert [each.x for each in agents] == list(range(4, 14)) and agents[-1].away")


def test_an_error_in_a_called_loop_is_pythons_own_and_leaves_its_variables(notebook):
    notebook.run("""
        def run(out):
            try:
                for i in range(20):
                    out.append(slow(i))
                    1 / (i - 15)
            except ZeroDivisionError:
                return i
    """)
    notebook.parallel("got = []; last = run(got)")
    notebook.run("assert last == 15 and len(got) == 16 and shared(got)")


def test_a_slow_cell_with_nothing_to_share_says_where_its_time_went(notebook):
    notebook.run("def chain(x):\n    for _ in range(70):\n        x = slow(x)[0] + 1\n    return x")
    told = notebook.run("%%parallel -n 2\ngot = chain(0)\nassert got == 70").stderr
    assert told.count("\n") == 1 and "`chain`" in told and "line 3 must run in order (`x`" in told


def test_the_loop_inside_steps_in_time_is_shared_and_sees_each_step(notebook):
    output = notebook.parallel("""
        state, seen = [0] * 8, []
        for step in range(6):
            top = max(state)
            made = [slow(top + k) for k in range(8)]
            state = [x for x, _ in made]
            seen.append(sum(away for _, away in made))
    """)
    notebook.run("assert state == list(range(35, 43)) and max(seen[1:]) == 8")
    assert not output.stderr


def test_a_short_outer_loop_leaves_the_workers_to_the_inner_one(notebook):
    notebook.parallel("""
        pids = set()
        for model in ["only"]:
            for i in range(16):
                pids.add((slow(i), os.getpid())[1])
    """)
    notebook.run("assert len(pids - {os.getpid()}) == 2")


FRAME = """
    import numpy as np, pandas as pd
    from tqdm import tqdm
    tqdm.pandas(disable=True)
    frame = pd.DataFrame({"key": list("abcdefgh") * 2, "n": range(16), "x": 0.5}, index=[f"r{n}" for n in range(16)])
    def marked(value):
        if slow(0)[1]: open(f"away{os.getpid()}-{time.time_ns()}", "w").close()
        return value
""" + WARM_UP.format("np, frame")
APPLIES = [
    "frame.n.apply(lambda n, k: marked(n * k), args=(2,))",
    "frame.n.map(lambda n: marked(None if n % 2 else n))",
    "frame[['n']].map(lambda n: marked(str(n)))",
    "frame.apply(lambda row: marked([row.name, row.n]), axis=1, result_type='expand')",
    "frame[['n', 'x']].apply(lambda row: marked(row * 2), axis='columns')",
    "frame[['n', 'x']].T.apply(lambda column: marked(column.sum()))",
    "frame.progress_apply(lambda row: marked(row.key * row.n), axis=1)",
    "frame.groupby('key')[['n', 'x']].apply(lambda group: marked(group.assign(of=group.name)))",
    "frame.groupby('key').n.transform(lambda group: marked(group - group.mean()))",
    "frame.groupby('key')[['n', 'x']].transform(lambda part: marked(part - part.mean()))",
    "frame.groupby('key')[['n', 'x']].agg(lambda column: marked(column.max()))",
    "frame[['n', 'x']].rolling(3).apply(lambda window: marked(window.iloc[0] * window.size))",
    "frame.n.expanding().apply(lambda window: marked(window[0] - window[-1]), raw=True)",
    "frame.groupby('key').n.rolling(1).apply(lambda window: marked(window.sum()))",
    "frame.groupby(['key', 'x']).n.progress_apply(lambda group: marked(group.name))",
]


@pytest.mark.parametrize("call", APPLIES)
def test_pandas_gives_its_own_result(notebook, call):
    notebook.run(FRAME)
    assert not notebook.parallel(f"got = {call}").stderr
    notebook.run(f"""
        assert len(os.listdir()) >= 4
        slow = lambda x: (x, False)
        (pd.testing.assert_series_equal if got.ndim == 1 else pd.testing.assert_frame_equal)(got, {call})
    """)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("frame.n.apply(lambda n: 1 // (marked(n) - 13))", "the row 'r13'"),
        ("frame.apply(lambda row: 1 // (marked(row.n) - 13), axis=1)", "the row 'r13'"),
        ("frame.groupby('key').n.apply(lambda group: 1 // int(marked(group).min() - 6))", "the group 'g'"),
    ],
)
def test_an_error_in_pandas_names_the_row_or_the_group(notebook, call, words):
    notebook.run(FRAME)
    assert words in notebook.parallel(call, raises="ZeroDivisionError").traceback


def test_a_function_that_changes_its_row_or_group_changes_what_it_would_in_pandas(notebook):
    notebook.run(FRAME + "    def change(row):\n        row['x'] = marked(row['n'])\n        return row['x']")
    notebook.run("plain = frame[['n', 'x']].astype(float); other = frame[['n', 'x']].astype(float)")
    notebook.run("expected = plain.apply(change, axis=1)")
    notebook.parallel("got = other.apply(change, axis=1)")
    notebook.run("assert got.equals(expected) and other.equals(plain)")


def test_a_joblib_loop_is_shared_only_if_n_jobs_is_unset(notebook):
    notebook.run("from joblib import Parallel, delayed; call = Parallel.__call__")
    notebook.parallel("got = [Parallel(n)(delayed(slow)(i) for i in range(12)) for n in [None]][0], 0")
    notebook.parallel("plain = Parallel(1)(delayed(slow)(i) for i in range(12))")
    notebook.run("assert shared(got[0]) and not shared(plain) and Parallel.__call__ is call")


def test_a_search_over_a_pipeline_is_fitted_in_workers(notebook):
    notebook.run("""
        import numpy as np
        from sklearn import dummy, model_selection, pipeline, preprocessing
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), dummy.DummyRegressor(strategy="quantile"))
        grid, X = {"dummyregressor__quantile": [0.1, 0.3, 0.5, 0.7]}, np.arange(20.0)[:, None]
        search = model_selection.GridSearchCV(model, grid, scoring=lambda *_: float(slow(0)[1]))
        pm.map(lambda _: time.sleep(0.01) or search.fit and None, range(4), chunk=1, progress=False)
    """)
    for _ in range(2):  # during the first, the kernel fits while the workers import the rest of scikit-learn
        notebook.parallel("search.fit(X, X[:, 0])")
    notebook.run("assert search.cv_results_['mean_test_score'].mean() > 0.5")


MODULE = """
    import parallel_magics as pm
    OFFSET = 100

    class Survey:
        @pm.parallel(workers=2, progress=False, allow_break=True)
        def first_above(self, least):
            self.seen = []
            for n in range(50):
                self.seen.append(pm.current_worker() is not None)
                if n + OFFSET > least:
                    return n
"""


def test_the_decorator_works_on_a_modules_method_and_takes_return_for_break(notebook, tmp_path, monkeypatch):
    (tmp_path / "surveys.py").write_text(textwrap.dedent(MODULE))
    monkeypatch.syspath_prepend(tmp_path)
    notebook.run("""
        from surveys import Survey
        survey = Survey()
        assert survey.first_above(104) == 5 and survey.seen == [True] * 6 and survey.first_above(999) is None
        assert "OFFSET" not in globals() and "n" not in globals()
        del sys.modules["surveys"]
    """)


def test_the_decorator_shares_even_a_cheap_loop_and_runs_plainly_in_a_worker(notebook):
    notebook.run("""
        @pm.parallel
        def pids(n, scale=1):
            "Its words."
            return [os.getpid() * scale for _ in range(n)]
        assert os.getpid() not in pids(3) and pids.__doc__ == "Its words."
        assert pm.map(lambda n: pids(n) == [os.getpid()] * n, [2, 3]) == [True, True]
    """)


def test_the_decorator_names_what_is_wrong(notebook):
    assert "has no loop" in notebook.run("@pm.parallel\ndef one(): return 1").stderr
    assert "takes a function" in notebook.run("pm.parallel(int)", raises="TypeError").message
    assert "wokers" in notebook.run("pm.parallel(wokers=2)", raises="TypeError").message


def test_a_decorated_loop_that_only_computes_may_return_with_no_option(notebook):
    leaves = "@pm.parallel\ndef find():\n    for n in range(9):\n        if slow(n)[0] > 3: return slow(n)\nfind()"
    assert notebook.run(leaves).value == "(4, True)"


def test_explain_marks_the_watched_places_and_the_first_stage(notebook):
    notebook.run("def run(n): return [slow(i) for i in range(n)]")
    body = "got, count = run(3), 0\nfor x in range(4):\n    count += 1\n    got.append(slow(count))"
    shown = notebook.parallel(body, "--explain").stdout
    assert "2  either" in shown and "the loops in `run`" in shown and "4  ahead" in shown
    notebook.run("def values(n):\n    for i in range(n): yield slow(i)")
    assert "the loops in `values`" in notebook.parallel("got = list(values(3))", "--explain").stdout


@pytest.mark.parametrize("options", ["-n -1", "--workers 2", "--workers=-2"])
def test_the_number_of_workers_as_joblib_spells_it(notebook, options):
    cell = f"%%parallel {options}\n%%time\ngot = [pm.current_worker().count for _ in range(2)]"
    assert "Wall time" in notebook.run(cell).stdout
    cpus = notebook.variables["pm"].map(lambda _: __import__("parallel_magics").current_worker().count, [0])[0]
    assert notebook.variables["got"][0] == {"-n -1": cpus, "--workers 2": 2}.get(options, max(1, cpus - 1))


@pytest.mark.parametrize("call", ["frame.apply(logged, axis=1)", "frame.groupby('n').apply(logged)"])
def test_an_apply_whose_helper_adds_to_a_file_runs_each_row_once_and_in_order(notebook, call):
    notebook.run("""
        import pandas as pd
        frame = pd.DataFrame({"n": range(12), "x": range(12)})
        def logged(part):
            with open("log", "a") as log: print(slow(int(part.x.sum()))[0], file=log)
    """)
    notebook.run(f"{call}\nexpected = open('log').read()\nos.remove('log')")
    notebook.parallel(call)
    notebook.run("assert open('log').read() == expected")


def test_advice_for_a_decorated_function_names_keywords_and_no_flags(notebook, monkeypatch):
    monkeypatch.setattr(plain, "SERIAL_AFTER", 0)
    told = notebook.run("""
        @pm.parallel(workers=2, progress=False)
        def search(names):
            for name in names:
                if slow(name)[0] == "e":
                    break
        search(letters := iter("abcdefg"))
        assert list(letters) == ["f", "g"]
    """).stderr
    assert "allow_break=True" in told and "--" not in told
