"""What goes ahead of a loop's slow part, and what else the kernel need not hold."""

import functools
import textwrap

import pytest

from tests.inprocess.test_candidate_loops import SLOW
from tests.inprocess.test_generated_loops import HEADER, in_parallel, outcome


@pytest.fixture
def notebook(notebook):
    notebook.run(SLOW)
    return notebook


READING = """
    import io
    file, got, count = io.StringIO("".join(f"{n}\\n" for n in range(12))), [], 0
"""
READER = """
    for _ in range(100):
        line = file.readline()
        if not line:
            break
        count += 1
        got.append(slow(check(int(line))))
"""


def test_a_reader_and_its_break_go_ahead(notebook):
    notebook.run(READING + "    check = int")
    notebook.parallel(READER)
    notebook.run("assert shared(got) and count == len(got) == 12 and line == ''")


def test_after_an_error_the_counter_is_pythons_and_a_resume_loses_no_line(notebook):
    notebook.run(READING + "    check = lambda n: n + 0 // (n - 5)")
    notebook.parallel(READER, raises="ZeroDivisionError")
    notebook.run("assert (count, len(got), line) == (6, 5, '5\\n')\ncheck = int\npm.last_job().resume()")
    notebook.run("assert shared(got) and count == len(got) == 12")


def test_a_batch_that_is_flushed_goes_to_a_worker(notebook):
    notebook.parallel("""
        batch, got = [], []
        for x in range(25):
            batch.append(x)
            if len(batch) == 3:
                got.append(slow(sum(batch) // 9))
                batch = []
    """)
    notebook.run("assert shared(got) and len(got) == 8 and batch == [24]")


DRAWS = {
    "random": ("random.seed(1)", "random.gauss(0, 1)", "random.random()"),
    "NumPy's own": ("np.random.seed(1)", "np.random.rand(2).tolist()", "np.random.rand()"),
    "a generator": ("rng = np.random.default_rng(1)", "rng.choice(9, 3).tolist()", "rng.random()"),
    "a sample": ("np.random.seed(1)", "list(column[column > 1].sample(3))", "np.random.rand()"),
    "random_state": ("rng = np.random.RandomState(1)", "list(column.sample(3, random_state=rng))", "rng.rand()"),
    "a seed of the loop's own": ("", "random.seed(i) or random.random()", "0"),
}


@pytest.mark.parametrize("name", DRAWS)
def test_seeded_draws_are_the_serial_numbers(notebook, name):
    seeding, draw, after = DRAWS[name]
    notebook.run("import random, numpy as np, pandas as pd\ncolumn = pd.Series(range(9))")
    cell = f"{seeding}\ngot = []\nfor i in range(6):\n    got.append(slow({draw}))\nnext_draw = {after}"
    notebook.run(f"{cell}\nexpected = [(x, True) for x, _ in got], next_draw")
    assert not notebook.parallel(cell).stderr
    notebook.run("assert (got, next_draw) == expected")


@pytest.mark.parametrize(
    "step",
    ["sum(dice.randint(0, k) for k in range(3))", "max(0, dice.gauss(0, 1))", "1 if dice.random() < 0.5 else -1"],
)
def test_a_total_of_draws_that_a_shuffled_list_keeps_has_the_serial_numbers(notebook, step):
    cell = f"""
        import random
        dice, total, totals, got = random.Random(1), 0, [], []
        for i in range(6):
            total += {step}
            totals.append(total)
            dice.shuffle(totals)
            got.append(slow(totals[0]))
    """
    notebook.run(cell + "    expected = [(x, True) for x, _ in got], totals")
    assert not notebook.parallel(cell).stderr
    notebook.run("assert (got, totals) == expected")


def test_seeded_draws_hidden_in_a_call_are_the_serial_numbers(notebook):
    notebook.run("import random\ndef trial(): return getattr(random, 'random')()")
    for count in 4, 400:
        cell = f"random.seed(1)\ngot = [trial() for _ in range({count})]\ngot, random.random()"
        assert notebook.parallel(cell).value == notebook.run(cell).value


def test_an_estimator_is_fitted_in_the_workers_and_ends_as_the_last_fold_left_it(notebook):
    notebook.run("import numpy as np\nfrom sklearn.linear_model import Ridge\nX = np.arange(20.0).reshape(10, 2) ** 2")
    cell = """
        model, got = Ridge(), []
        for k in range(4, 9):
            model.set_params(alpha=k)
            model.fit(X[:k], X[:k, 0])
            got.append((model.score(X, X[:, 0]), slow(0)[1]))
    """
    notebook.run(cell + "    expected = [(x, True) for x, _ in got], model.coef_.tolist()")
    assert not notebook.parallel(cell).stderr
    notebook.run("assert (got, model.coef_.tolist()) == expected and model.alpha == 8")


FRAME = "import pandas as pd\nframe = pd.DataFrame({'shop': list('abcd') * 2, 'sold': range(8)})"


@pytest.mark.parametrize(
    "cell",
    [
        "for shop in 'abcd':\n  mask = frame.shop == shop\n  frame.loc[mask, 'y'] = away(frame.loc[mask, 'sold'])",
        "for shop, group in frame.groupby('shop'):\n  frame.loc[group.index, 'y'] = away(group.sold)",
        "for k in range(4):\n  name = slow('y')[0]\n  frame[name] = away(frame.sold)",
    ],
)
def test_a_frame_is_read_in_some_columns_and_written_in_others(notebook, cell):
    notebook.run(f"{FRAME}\ndef away(column): return column + 100 * slow(0)[1]")
    notebook.parallel(cell)
    notebook.run("assert list(frame.y) == list(range(100, 108)) and not [n for n in globals() if n[:4] == '_pm_']")


def test_a_written_column_that_turns_out_to_be_read_ends_as_in_python(notebook):
    cell = "for k in range(4):\n  name = slow('sold')[0]\n  frame[name] = slow(frame.sold + 1)[0]"
    for options in "", "--ordered frame":
        notebook.run(FRAME)
        notebook.parallel(cell, options)
        notebook.run("assert frame.sold[0] == 4")


def test_the_iterations_own_entry_is_built_in_a_worker(notebook):
    notebook.parallel("""
        history = {}
        for k in range(4):
            history[k] = []
            while len(history[k]) < 3:
                history[k].append(slow(len(history[k])))
    """)
    notebook.run("assert list(history) == [0, 1, 2, 3] and all(map(shared, history.values()))")


HOLDER = """
    class Model:
        def __init__(self): self.scale, self.lines = 2, (n for n in range(9))
        def run(self, x): return slow(x * self.scale // 2)
        def peek(self, x):
            try: return getattr(self, "li" + "nes"[:x + 9])
            except Exception: return None
    model = Model()
"""


def test_what_a_librarys_object_holds_is_never_withheld(notebook):
    notebook.run("import csv, types; run = types.SimpleNamespace(rows=csv.DictReader(f'{n}' for n in range(9)))")
    notebook.parallel("got = [run.rows.fieldnames + [n] for n in range(3)]")
    notebook.run("assert got == [['0', n] for n in range(3)]")


def test_an_attribute_that_cannot_be_sent_stops_only_work_that_touches_it(notebook):
    notebook.run(HOLDER)
    notebook.parallel("got = [model.run(x) for x in range(6)]")
    notebook.run("assert shared(got) and next(model.lines) == 0")
    notebook.run("assert shared(pm.map(model.run, range(6)))")
    assert "model.lines" in notebook.run("pm.map(lambda x: model.scale * x, [1])", raises="CannotSend").message
    assert "lines" in notebook.run("pm.map(model.peek, range(3))", raises="CannotSend").message


@pytest.mark.parametrize(
    ("items", "goes_ahead"), [("range(8)", True), ("range(20_000)", False), ("(n for n in range(8))", False)]
)
def test_a_growing_container_is_copied_for_each_item_only_of_a_short_input(notebook, items, goes_ahead):
    notebook.run("def count(history): return len(history), os.getpid()")
    notebook.parallel(
        f"history, made = [], []\nfor n in {items}:\n    history.append(n)\n    made.append(count(history))"
    )
    notebook.run("assert [n for n, _ in made] == [n + 1 for n in history] == list(range(1, len(made) + 1))")
    notebook.run(f"assert (os.getpid() not in dict(made).values()) is {goes_ahead}")


def test_an_error_puts_a_large_container_back_from_a_distant_checkpoint(notebook):
    cell = """
        seen, made = set(range(-9000, 0)), []
        for n in range(3000):
            seen.add(n)
            if len(seen) % 2: continue
            made.append((lambda: (os.getpid(), 1 / (2501 - n)))())
    """
    notebook.parallel(cell, "--timeout 60", raises="ZeroDivisionError")  # which keeps such quick items in workers
    notebook.run("assert seen == set(range(-9000, 2502)) and len(made) == 1250 and os.getpid() not in dict(made)")


@pytest.mark.parametrize("clock", ["time.time()", "perf_counter()", "datetime.now()"])
def test_a_clock_times_the_steps_that_the_kernel_runs(notebook, clock):
    notebook.run("""
        from datetime import datetime
        from time import perf_counter
        def advance(state): return time.sleep(0.02) or state + 1
    """)
    notebook.parallel(f"""
        state, spans = 0, []
        for _ in range(4):
            began = {clock}
            state = advance(state)
            spans.append((began, {clock}))
    """)
    notebook.run("moments = [each for span in spans for each in span]; assert moments == sorted(moments)")
    notebook.run("assert all((b - a) / (moments[-1] - moments[0]) > 0.001 for a, b in spans) and state == 4")


def test_a_clock_around_a_workers_call_is_read_there(notebook):
    notebook.parallel("""
        got = []
        for n in range(6):
            began = time.time()
            value = slow(n)
            seconds = time.time() - began
            got.append(value)
    """)
    notebook.run("assert shared(got) and seconds > 0")


REBINDS = """
    last, rows = [], []
    for n in range(6):
        last = [len(last)]
        rows.append({})
"""


def test_a_rebinding_does_not_go_ahead_of_a_helper_that_changes_its_object(notebook):
    notebook.run("def grow(values): return values.append(9) or values[0]")
    notebook.parallel(REBINDS.format("grow(last)"))
    notebook.run("assert rows == [0, 2, 2, 2, 2, 2] and last == [2, 9], (rows, last)")


def test_such_a_change_that_no_syntax_shows_ends_as_in_python_and_a_mere_read_is_shared(notebook):
    notebook.run("import operator; grow = [operator.methodcaller('append', 9)]")
    cell = textwrap.dedent(REBINDS.format("grow[0](last)")) + "\nrows, last"
    assert notebook.parallel(cell).value == notebook.run(cell).value
    notebook.parallel(REBINDS.format("slow(n * len(last))"))
    notebook.run("assert shared(rows)")


@pytest.mark.parametrize("body", ["break", "got.append(slow(n)); break", "y = slow(n); got.append(y); break"])
def test_a_break_with_no_condition_ends_the_loop(notebook, body):
    notebook.parallel(f"got = []\nfor n in range(9):\n    {body}\nelse:\n    got = None", "--allow-break")
    notebook.run(f"assert n == 0 and len(got) == {int(body != 'break')}")


CHANGES_ITEM = {
    "a method": "a = box.bump(1)",
    "a function": "a = moved(box)",
    "a function that finds the item itself": "a = move_current()",
    "a change that the code hides": "a = hidden(box)",
    "the same statement": "a = box.bump(1) + dice.randint(0, box.n)",
}
MOVES = """
dice = random.Random(1)
def moved(it): it.n += 1; return it.n
def move_current(): return moved(box)
def hidden(it): return getattr(it, "bu" + "mp")(1)
"""


@pytest.mark.parametrize("use", ["if box.n == 5: break", "out.append(slow(dice.randint(0, box.n)))"])
@pytest.mark.parametrize("change", CHANGES_ITEM.values(), ids=CHANGES_ITEM)
def test_an_item_is_not_read_ahead_of_a_call_that_changes_it(change, use):
    source = f"{MOVES}{HEADER}\n    {change}\n    rows.append(a)\n    {use}"
    assert outcome(functools.partial(in_parallel, source, chunk=None)) == outcome(functools.partial(exec, source))


@pytest.mark.parametrize("fit", ["pipe.fit(X[n:], y[n:])", "pipe.set_params(ridge__alpha=n).fit(X, y)"])
def test_a_pipelines_step_has_the_latest_fit_under_its_own_name(notebook, fit):
    pytest.importorskip("sklearn")
    notebook.run(f"""
        import numpy as np
        from sklearn import linear_model, pipeline, preprocessing
        X, y, step = np.arange(20.0)[:, None] ** 2, np.arange(20.0), linear_model.Ridge()
        pipe = pipeline.make_pipeline(preprocessing.StandardScaler(), step)
        expected = [({fit}, step.coef_[0])[1] for n in range(6)]
    """)
    notebook.parallel(f"got = []\nfor n in range(6):\n    {fit}\n    got.append(abs(step.coef_).sum())")
    notebook.run("assert got == expected")
