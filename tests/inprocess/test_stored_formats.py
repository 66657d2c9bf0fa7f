"""A store of each released format opens whole. Those in `tests/stores` were made by these cells, and never change."""

import shutil
from pathlib import Path

import pytest

from parallel_magics.jobs.store.versions import Version

STORES = Path(__file__).parents[1] / "stores"
SETUP = """
    import dataclasses, os, random, numpy as np, pandas as pd
    from pathlib import PurePosixPath
    @dataclasses.dataclass
    class Fit:
        word: str
        letters: frozenset
        settings: dict
    API_KEY, VOWELS, SETTINGS = "not-a-real-key", {"a", "e", "i", "o", "u"}, {"rate": 0.5}
    WEIGHTS, TABLE = np.arange(3.0), pd.DataFrame({7: [1, 2], 8: [0.5, 1.5]}, index=[10, 20])
    def work(n):
        assert os.path.exists("may run"), "it was not found in the store"
        return n * n
    def fit(word):
        print("fitting", word, work(2))
        return Fit(word, frozenset(word) - VOWELS, SETTINGS), "with " + API_KEY
    def weigh(item):
        return work(1) * float(WEIGHTS.sum() + TABLE[8].sum()), item
    def draw(n):
        return work(n) + random.random()
"""
CELLS = {
    "numbers": ("out = pm.map(work, [1, 2, 2], keep='k')", "out == [1, 4, 4]", ""),
    "classes, output and a secret": (
        "out = pm.map(fit, ['ash'], keep='k')",
        "out == [(Fit('ash', frozenset('sh'), SETTINGS), 'with ' + API_KEY)] and out[0][0].settings is SETTINGS",
        "fitting ash 4\n",
    ),
    "items of many kinds": (
        "items = [None, 1.5, b'x', ('a', 1), {'a': [1]}, {2, 'b'}, PurePosixPath('no/file'), np.float32(2)]\n"
        "out = pm.map(weigh, items, keep='k')",
        "out == [(5.0, item) for item in items] and out[4][1] is items[4]",
        "",
    ),
    "random numbers": ("out = pm.map(draw, [3, 3], seed=1, keep='k')", "9 < out[0] != out[1] < 10", ""),
    "a loop": (
        "%%parallel --keep k\nout, total = [], 0\nfor n in range(3):\n    value = work(n)\n    print(n)\n"
        "    parts = [n, value]\n    out.append(value + 1)\n    total += value",
        "(out, total, value, parts) == ([1, 2, 5], 5, 4, [2, 4])",
        "0\n1\n2\n",
    ),
    "a loop in threads that changes its items": (
        "%%parallel --io 2 --keep k\nrows = [{'n': 2}, {'n': 3}]\nfor row in rows:\n    row['square'] = work(row['n'])",
        "rows == [{'n': 2, 'square': 4}, {'n': 3, 'square': 9}]",
        "",
    ),
}


@pytest.mark.parametrize("name", CELLS)
def test_format_1(notebook, name):
    shutil.copytree(STORES / "1", "k")
    cell, check, printed = CELLS[name]
    notebook.run(SETUP)
    told = notebook.run(cell)
    assert (told.stdout, told.stderr) == (printed, "")
    notebook.run(f"assert {check}")


# The store `1-loops` has these. Each leaves its answer in `out`.
LOOPS = {
    "quick expressions of a shared value": "for a in range(3):\n    v = work(a)\n    out.append((v * SCALE, len(out)))",
    "branches and an inner loop": """
        for b in range(4):
            if b == 1: continue
            for j in range(b):
                out.append(work(j))
            out.append(-work(b))
    """,
    "an ordered statement that assigns a temporary": """
        for c in range(3):
            v = work(c)
            v += len(out)
            other = work(c + 1)
            out.append((v, other))
    """,
    "a value that changes after it was gathered": """
        for d in range(3):
            made = [work(d)]
            out.append(made)
            made.append(len(made))
    """,
    "a first stage": "count = 0\nfor e in range(3):\n    count += 2\n    out.append(work(e + count))",
    "a try": """
        for f in range(3):
            try:
                v = work(f)
                out.append(v)
            except KeyError:
                out.append(None)
    """,
    "a large temporary": "for g in range(3):\n    big = list(range(work(g) * 100))\nout = len(big)",
    "random numbers": "for h in range(3):\n    v = work(h)\n    out.append(int(draw(h)) + v)",
    "a comprehension": "out = {i: work(i) for i in range(4) if i != 2}",
    "a found loop": "out = sum(work(k) for k in range(4))",
    "a function's locals": """
        def squares(step):
            found = []
            for m in range(3):
                found.append(work(m * step) + 1)
            return found
        out = pm.parallel(squares, keep="k")(2)
    """,
}


def run_with_store(notebook, cell, **checks):
    notebook.run(SETUP)
    notebook.run("SCALE, out = 3, []")
    return notebook.run(cell, **checks) if "keep=" in cell else notebook.parallel(cell, "--keep k --seed 1", **checks)


@pytest.mark.parametrize("name", LOOPS)
def test_each_kind_of_loop_finds_its_records_of_format_1(notebook, name):
    shutil.copytree(STORES / "1-loops", "k")
    assert run_with_store(notebook, LOOPS[name]).stderr == ""
    found = notebook.variables["out"]
    Path("may run").touch()
    notebook.run("out = []")
    notebook.run(LOOPS[name].replace('pm.parallel(squares, keep="k")', "squares"))
    assert found == notebook.variables["out"]


def test_an_edited_loop_leaves_the_stored_records_to_their_own_cell(notebook):
    shutil.copytree(STORES / "1-loops", "k")
    cell = LOOPS["quick expressions of a shared value"]
    edited = cell.replace("v * SCALE", "v - SCALE")
    assert "not found" in run_with_store(notebook, edited, raises="AssertionError").message
    Path("may run").touch()
    run_with_store(notebook, edited)
    assert notebook.variables["out"] == [(-3, 0), (-2, 1), (1, 2)]
    Path("may run").unlink()
    run_with_store(notebook, cell)
    assert notebook.variables["out"] == [(0, 0), (3, 1), (12, 2)]


# What only format 2 can hold. The store `2` has these, and all of `CELLS`.
MORE_SETUP = """
    def work(n):  # a record of this format would note that os.path.exists had found the file
        with io.FileIO("may run"): return n * n
    def scaled(name):
        return work(3) * int(os.environ["TEST_SCALE"])
    def labelled(name):
        made = pd.DataFrame({7: [work(2)]}, index=[1]).to_numpy().view(Labelled)
        made.source = name
        return made
    class Labelled(np.ndarray): pass
    os.environ["TEST_SCALE"] = "2"
"""
MORE_CELLS = {
    "a variable of the environment": ("out = pm.map(scaled, ['a'], keep='k')", "out == [18]", ""),
    "attributes that a pickle drops": (
        "[out] = pm.map(labelled, ['a'], keep='k')",
        "(out.tolist(), out.source) == ([[4]], 'a')",
        "",
    ),
}


@pytest.mark.parametrize("name", CELLS | MORE_CELLS)
def test_format_2(notebook, name, monkeypatch):
    monkeypatch.setenv("TEST_SCALE", "")
    shutil.copytree(STORES / "2", "k")
    cell, check, printed = (CELLS | MORE_CELLS)[name]
    notebook.run(SETUP + MORE_SETUP)
    told = notebook.run(cell)
    assert (told.stdout, told.stderr) == (printed, "")
    notebook.run(f"assert {check}")


@pytest.mark.parametrize("job", ["pm.map(wrapped, [2], keep='k')", "pm.map(lambda it: it(2), [wrapped], keep='k')"])
def test_a_record_without_a_decorators_settings_is_still_found(notebook, monkeypatch, job):
    notebook.run("import numpy as np\nwrapped = np.errstate(all='ignore')(lambda n: os.urandom(8))")
    with monkeypatch.context() as patch:
        patch.setattr(Version, "of_wrappers", lambda _: b"")
        notebook.run(f"first = {job}")
    notebook.run(f"assert {job} == first")


def test_a_record_of_format_2_is_checked_against_the_environment(notebook, monkeypatch):
    monkeypatch.setenv("TEST_SCALE", "")
    shutil.copytree(STORES / "2", "k")
    notebook.run(f"{SETUP}{MORE_SETUP}    os.environ['TEST_SCALE'] = '3'")
    notebook.run(MORE_CELLS["a variable of the environment"][0], raises="FileNotFoundError")
