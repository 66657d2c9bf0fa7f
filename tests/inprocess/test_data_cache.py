"""Large shared data is not sent twice, and yet every job sees it as it is."""

import pytest

ROWS = """
    import copy, numpy as np
    tags = ["a"]
    rows = [{"n": n, "tags": tags if n < 2 else [n], "pair": (n, [0.5]), "xy": np.zeros(2)} for n in range(5000)]
    def look(_): return repr([rows[:3], rows[-1], len(rows)]), rows[0]["tags"] is rows[1]["tags"]
    def both(): assert pm.map(look, range(4), workers=2, chunk=1) == [look(0)] * 4
"""
CHANGES = [
    "rows[1]['n'] = 1.0",
    "rows[1]['n'] = True",
    "rows[-1]['pair'][1].append(2)",
    "rows[-1]['xy'][1] = -0.0",
    "rows[-1]['xy'].shape = 1, 2",
    "rows[1]['tags'] = ['a']",
    "rows[2]['n'] = rows[2].pop('n')",
    "rows[0], rows[2] = rows[2], rows[0]",
    "rows.pop()",
    "rows[2]['tags'].append(rows[2]['pair'][1].pop())",
    "rows[0]['n'] = range",
]


def test_each_change_between_jobs_is_seen(notebook):
    notebook.run(ROWS)
    for change in CHANGES:
        assert notebook.run(f"both(); both()\n{change}\nboth()").stderr == "", change


def test_a_worker_keeps_its_copy_until_the_notebook_lets_go(notebook):
    notebook.run(ROWS)
    notebook.run("""
        from parallel_magics.transfer.data_cache import data_cache
        def mark(_):
            seen = sys.__dict__.setdefault("seen", [])  # so that no later copy can have the same address
            seen.append(rows)
            return seen[0] is rows
        assert pm.map(mark, [0], workers=1) + pm.map(mark, [0], workers=1) == [True, True]
        pm.map(lambda _: vars(sys).pop("seen") and None, [0], workers=1)
        held = data_cache.numbers()
        del rows
        data_cache.review()
        assert data_cache.numbers() < held
    """)


@pytest.mark.parametrize("change", ["rows[7]['n'] += 1", "rows[7]['pair'][1].clear()", "rows[7]['xy'][0] = 1"])
def test_a_change_in_a_worker_is_named_and_reaches_no_later_job(notebook, change):
    notebook.run(ROWS)
    output = notebook.run(f"def spoil(_): {change}\npm.map(spoil, [0], workers=1, timeout=60)")
    assert "LostChangeWarning" in output.stderr and "rows" in output.stderr
    notebook.run("assert pm.map(lambda _: repr(rows[7]), [0], workers=1) == [repr(rows[7])]")


def test_parts_come_back_as_the_notebooks_own(notebook):
    notebook.run(ROWS)
    for _ in range(2):
        notebook.run("assert all(got is rows[n] for n, got in enumerate(pm.map(lambda n: rows[n], range(5))))")


def test_a_large_array_is_seen_as_it_is_in_each_job(notebook):
    notebook.run("""
        import numpy as np
        table = np.zeros(2_000_000)
        def total(_): return float(table.sum())
        stream = pm.imap(total, range(50), window=2)
        assert next(stream) == 0
        for expected in (1, 2, 2):
            table[1_234_567] = expected
            assert pm.map(total, range(4)) == [expected] * 4
        assert set(stream) == {0}
    """)


@pytest.mark.parametrize("odd", ["'plain'", "''", r"'a\0b'", r"'\ud800é'", "Word('sub')", "7"])
def test_many_short_strings_cross_whole(notebook, odd):
    notebook.run(f"""
        class Word(str): pass
        words = [str(n) for n in range(100_000)]
        words[60_000::1000] = [{odd}] * 40
        back = pm.map(lambda word: word, words)
        assert back == words and list(map(type, back)) == list(map(type, words))
    """)
