"""A store of each released format opens whole. Those in `tests/stores` were made by these cells, and never change."""

import shutil
from pathlib import Path

import pytest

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
