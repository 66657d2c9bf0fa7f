"""`keep` and `reuse`, for maps, streams and loops.

Each item notes in a file that it has really run. It does so through `io.FileIO`, which `keep` does not see.
"""

import errno
import os
import random
import shutil
import stat
import sys
import textwrap
from pathlib import Path

import pytest

from parallel_magics.jobs.reporting import line, progress

NOTING = """
    def note(n):
        with io.FileIO("ran.txt", "a") as ran: ran.write(b"%d\\n" % n)
    def work(n):
        note(n)
        return n * n
"""
BACKENDS = pytest.mark.parametrize("io", [None, 4], ids=["processes", "threads"])


@pytest.fixture
def notebook(notebook, monkeypatch):
    """Closing lines go to stderr, as on a terminal."""
    monkeypatch.setattr(line, "is_terminal", lambda _: True)
    monkeypatch.setattr(progress, "DELAY", 600)
    notebook.run(NOTING)
    return notebook


def ran():
    """Since the last call."""
    file = Path("ran.txt")
    lines = file.read_text().split() if file.exists() else []
    file.unlink(missing_ok=True)
    return sorted(map(int, lines))


def restart(notebook, *cells):
    notebook.reset(Path.cwd())
    for cell in (NOTING, *cells):
        notebook.run(cell)


def loop(notebook, body, io=None, options="", **checks):
    flags = f"--io {io}" if io else "-n 2"
    return notebook.run(f"%%parallel {flags} --keep k {options}\n{textwrap.dedent(body).strip()}", **checks)


def stored():
    return b"".join(path.read_bytes() for path in Path("k").iterdir())


@pytest.mark.parametrize("options", ["workers=2", "io=4", "serial=True", "chunk=3", "rate='500/s'"])
def test_a_map_runs_only_what_is_not_kept_in_any_order(notebook, options):
    notebook.run(f"pm.map(work, range(0, 40, 2), keep='k', {options})")
    assert ran() == list(range(0, 40, 2))
    restart(notebook)
    told = notebook.run(
        f"assert pm.map(work, range(39, -1, -1), keep='k', {options}) == [n * n for n in range(39, -1, -1)]"
    )
    assert ran() == list(range(1, 40, 2)) and "40 items in" in told.stderr and "20 were kept from before" in told.stderr
    notebook.run("job = pm.snapshot()['jobs'][0]\nassert (job['done'], job['kept']) == (40, 20)")


@pytest.mark.parametrize("options", ["workers=2", "io=4", "serial=True", "ordered=False", "window=2"])
def test_a_stream_of_an_iterator_plays_its_output(notebook, options):
    notebook.run("def loud(n):\n    print('at', n)\n    return [work(n)]")
    for _ in range(2):
        told = notebook.run(f"got = list(pm.imap(loud, (n for n in range(600)), keep='k', {options}))")
        notebook.run("assert sorted(got) == [[n * n] for n in range(600)]")
        assert told.stdout == "".join(f"at {n}\n" for n in range(600))
    assert ran() == list(range(600))


def test_kept_items_wait_for_no_rate(notebook):
    notebook.run("pm.map(work, range(50), keep='k')")
    for options in ("workers=2", "io=2", "serial=True"):
        notebook.run(f"assert len(pm.map(work, range(50), keep='k', rate='1/h', {options})) == 50")


@BACKENDS
def test_a_change_is_named_and_going_back_finds_the_old_results(notebook, io):
    notebook.run("offset, table = 1, {'a': [1]}\ndef add(n): return work(n) + offset + table['a'][0]")
    call = f"pm.map(add, range(3), keep='k', io={io})"
    notebook.run(call)
    told = notebook.run(f"offset = 2\ntable['a'][0] = 5\nassert {call} == [7, 8, 11]")
    assert "Nothing that was kept is used: `offset` and `table` have changed." in told.stderr and len(ran()) == 6
    notebook.run(f"offset, table = 1, {{'a': [1]}}\nassert {call} == [2, 3, 6]")
    notebook.run(f'def add( n ):\n    # a comment\n\n    return (work(n) +\n   offset + table["a"][0])\n{call}')
    assert ran() == []
    told = notebook.run(f"offset = 9\nassert pm.map(add, range(4), keep='k', io={io}, reuse=True) == [2, 3, 6, 19]")
    assert "3 were reused although `offset` has changed." in told.stderr and ran() == [3]
    notebook.run(f"assert {call} == [10, 11, 14]")


def test_reuse_does_not_mix_two_functions_but_follows_a_new_name(notebook):
    notebook.run("def old(n): return n\ndef new(n): return -n\ndef other(n): return 10 * n")
    notebook.run("pm.map(old, [1], keep='k')\nassert pm.map(new, [1], keep='k', reuse=True) == [1]")
    notebook.run("assert [pm.map(each, [1], keep='both', reuse=True) for each in (old, other)] == [[1], [10]]")


def test_helpers_of_the_users_own_modules_count_as_far_as_they_are_reached(notebook, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    text = "RATE = 2\ndef inner(n): return n * RATE\ndef outer(n): return inner(n)\ndef unused(): return 0\n"
    Path("kept_tools.py").write_text(text)
    notebook.run("import importlib, kept_tools\ndef use(n): return kept_tools.outer(work(n))")
    notebook.run("def late(n):\n    from kept_tools import outer\n    return outer(work(n))")
    both = "assert [pm.map(each, [3], keep='k') for each in (use, late)] == [[{0}], [{0}]]"
    notebook.run(both.format(18))
    Path("kept_tools.py").write_text("# a comment\n" + text.replace("return 0", "return 100"))
    notebook.run("importlib.reload(kept_tools)\n" + both.format(18))
    assert ran() == [3, 3]
    Path("kept_tools.py").write_text(text.replace("n * RATE", "n + RATE + 0"))
    assert notebook.run("importlib.reload(kept_tools)\n" + both.format(11)).stderr.count("`kept_tools.inner` has") == 2
    assert "`kept_tools.RATE` has" in notebook.run("kept_tools.RATE = 3\n" + both.format(12)).stderr
    del sys.modules["kept_tools"]


CLASSES = """
    import dataclasses, enum, numpy as np
    class Kind(enum.Enum): A, B = 1, 2
    @dataclasses.dataclass
    class Fit:
        kind: Kind
        config: dict
        row: list
        missing: float = np.nan
    CONFIGS, rows = [{"text": "nobody else's business"}], [[1], [2]]
    def fit(row):
        note(row[0])
        return Fit(Kind(row[0]), CONFIGS[0], row)
"""


@BACKENDS
def test_results_hold_the_new_notebooks_own_classes_and_objects(notebook, io):
    for _ in range(2):
        restart(notebook, CLASSES, f"got = pm.map(fit, rows, keep='k', io={io})")
        notebook.run("assert type(got[1]) is Fit and got[1].kind is Kind.B and got[1].missing is np.nan")
        notebook.run("assert got[1].config is CONFIGS[0] and got[1].row is rows[1]")
    assert ran() == [1, 2] and b"business" not in stored()


@BACKENDS
def test_no_key_reaches_the_disk(notebook, io, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    setup = "API_KEY, GREETING = 'hunter2-hunter2', 'an ordinary shared string'"
    cell = """
        out = []
        for n in range(3):
            url = f"https://example.org/?say={GREETING}"
            headers = {"secret": "with " + API_KEY, "say": GREETING}
            print("calling with", API_KEY, os.environ["SERVICE_TOKEN"])
            out.append((work(n), headers["secret"]))
    """
    for _ in range(2):
        restart(notebook, setup)
        assert loop(notebook, cell, io).stdout == "calling with hunter2-hunter2 from-the-environment\n" * 3
        notebook.run("assert out[2] == (4, 'with ' + API_KEY) and headers['say'] == GREETING and GREETING in url")
    assert ran() == [0, 1, 2] and not any(word in stored() for word in (b"hunter2", b"ordinary", b"environment"))


def test_a_client_counts_by_its_type(notebook):
    pytest.importorskip("httpx")
    for key in ("first-secret", "second-secret"):
        restart(notebook, f"import httpx\nclient = httpx.Client(headers={{'X-Api-Key': '{key}'}})")
        notebook.run("pm.map(lambda n: (client.is_closed, work(n)), [1], keep='k', io=2)")
    assert ran() == [1]
    notebook.run("pm.map(lambda n: client.build_request('GET', 'http://localhost'), [1], keep='k', io=2)")
    assert b"X-Api-Key" in stored() and b"-secret" not in stored()


LOOPS = {
    "gathering, with output and temporaries": """
        out, total = {}, 0
        for n in range(9):
            big = list(range(work(n)))
            print("before", n)
            if n % 3 == 0:
                third = [n]
                continue
            with open(os.devnull) as file: small = len(big) / 7
            out[n] = small
            print("so far", len(out))
            total += small
    """,
    "items that change": """
        rows, out = [{"n": n, "seen": []} for n in range(6)], []
        for row in rows:
            row["square"] = work(row["n"])
            seen = row["seen"]
            seen.append("here")
            out.append(row)
        same = out[5] is rows[5] and seen is rows[5]["seen"]
    """,
    "a value that changes after it was gathered": """
        out = []
        for n in range(6):
            made = [work(n)]
            out.append(made)
            made.append(len(made))
    """,
    "a break": """
        out = []
        for n in range(6):
            square = work(n)
            if square > 10: break
            out.append(square)
        else:
            out.append("else")
    """,
    "a first stage": """
        import random
        random.seed(3)
        out, count = [], 0
        for n in range(6):
            count += 2
            out.append(work(n) + count + random.random())
        after = random.random()
    """,
    "a comprehension": "out = {n: work(n) for n in range(6) if n != 2}",
    "a found loop": "out = sum(work(n) for n in range(6))",
}


@BACKENDS
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_played_as_if_it_had_run(notebook, name, io):
    def variables():
        names = "out total n big third small rows row seen same made square count after".split()  # noqa: SIM905
        return {name: repr(notebook.variables.get(name)) for name in names}

    printed, expected = notebook.run(LOOPS[name]).stdout, variables()
    for _ in range(2):
        restart(notebook), ran()
        told = loop(notebook, LOOPS[name], io, "--allow-break")
        assert (told.stdout, variables()) == (printed, expected) and "unbound" not in told.stderr
    assert "kept from before" in told.stderr and set(ran()) <= ({5} if name == "a break" else set())


GATHER = "out, total = [], 0\nfor n in range(6):\n    text = str(n)\n    value = work(n)\n    print(text)\n"


@BACKENDS
@pytest.mark.parametrize(
    "ordered",
    ["total += value", "out.append((n, value * 2, text))", "total -= round(value / 3)\n    out.append(value)", "pass"],
)
def test_an_edited_loop_runs_again_and_going_back_finds_the_old_results(notebook, ordered, io):
    first, edited = (f"{GATHER}    {each}\nout, total, value, text" for each in ("out.append(value)", ordered))
    expected = {cell: notebook.run(cell) for cell in (first, edited)}
    for cell, runs in (first, True), (edited, True), (first, False), (edited, False):
        restart(notebook), ran()
        told = loop(notebook, cell, io)
        assert (told.value, told.stdout) == (expected[cell].value, expected[cell].stdout)
        assert ran() == list(range(6)) * runs
        assert ("is used: the loop's body has changed." in told.stderr) == (runs and cell == edited)


def test_a_functions_loop_is_found_whatever_variables_the_notebook_has(notebook):
    notebook.run("""
        @pm.parallel(keep="k")
        def squares():
            out = []
            for n in range(3):
                out.append(work(n))
            return out
        out = squares()
        assert squares() == out == [0, 1, 4]
    """)
    assert ran() == [0, 1, 2]


def test_comments_and_the_rest_of_the_cell_do_not_count(notebook):
    loop(notebook, "out = []\nfor n in range(3):\n    out.append(work(n))"), ran()
    loop(notebook, "\nout = [7]\n\nfor n in (2, 0):\n    # a comment\n    out.append( work(n) )\nout.append(8)")
    assert ran() == [] and notebook.variables["out"] == [7, 4, 0, 8]


REBINDING = [
    "",
    "value += total",
    "value = total",
    "if total % 2: value = -1",
    "if total % 2: value = -1\n    out.append(value)",
    "value += total\n    total += value\n    value -= total",
]


def test_an_ordered_statement_that_assigns_a_workers_variable_may_come_or_go(notebook):
    body = "out, total = [], 1\nfor n in range(4):\n    value = work(n)\n    {}\n    other = work(n + 1)\n    {}"
    for ordered in REBINDING:
        for last in "total += other", "total += other; out.append((value, other))":
            cell = body.format(ordered, last) + "\nout, total, value"
            assert loop(notebook, cell).value == notebook.run(cell).value, cell


@pytest.mark.parametrize("binding", ["a = work(n)", "match work(n):\n        case a: pass", "import os as a"])
def test_a_new_ordered_statement_above_a_binding_sees_the_iteration_before(notebook, binding):
    body = "out, a = [], -1\nfor n in range(3):\n    {}\n    " + binding + "\nout"
    for cell in body.format(""), body.format("out.append(str(a))"):
        assert loop(notebook, cell).value == notebook.run(cell).value


def test_a_value_that_only_a_quick_expression_reads_is_named_and_gives_no_old_answer(notebook):
    for scale, runs in (2, True), (3, True), (2, False):
        notebook.run(f"scale = {scale}")
        told = loop(notebook, "out = []\nfor n in range(3):\n    value = work(n)\n    out.append(value * scale)")
        notebook.run("assert out == [0, scale, 4 * scale]")
        assert ran() == [0, 1, 2] * runs and ("is used: `scale` has changed." in told.stderr) == (scale == 3)


@BACKENDS
def test_reuse_overlooks_a_mended_helper_but_not_other_work_in_the_body(notebook, io):
    body = "out = []\nfor n in range({}):\n    out.append(step({}))"
    notebook.run("def step(n): return work(n)")
    loop(notebook, body.format(2, "n"), io)
    notebook.run("def step(n): return -work(n)")
    assert "2 were reused although `step` has changed" in loop(notebook, body.format(3, "n"), io, "--reuse").stderr
    notebook.run("assert out == [0, 1, -4]")
    assert "ran again: the loop's statements" in loop(notebook, body.format(3, "n + 1"), io, "--reuse").stderr
    notebook.run("assert out == [-1, -4, -9]")


def test_the_last_item_runs_again_for_a_large_temporary_that_was_not_kept(notebook):
    body = "for n in {}:\n    parts = [work(n)]"
    loop(notebook, body.format("range(4)")), ran()
    assert "the last one must give `parts` its value" in loop(notebook, body.format("range(3)")).stderr
    assert ran() == [2] and notebook.variables["parts"] == [4]


def test_pandas_apply_is_kept_from_its_first_row(notebook):
    for _ in range(2):
        restart(notebook, "import pandas as pd\nframe = pd.DataFrame({'n': range(5), 'text': list('abcde')})")
        loop(notebook, "out = frame.apply(lambda row: row.text * work(row.n), axis=1)")
        notebook.run("assert list(out) == [c * n * n for n, c in enumerate('abcde')]")
    assert ran() == list(range(5))


@BACKENDS
def test_failures_are_not_kept_and_a_resume_keeps_too(notebook, io):
    notebook.run("def fragile(n):\n    if n == 2 and not os.path.exists('mended'): raise OSError\n    return work(n)")
    loop(notebook, "out = []\nfor n in [0, 1, 2, 1]:\n    out.append(fragile(n))", io, raises="OSError")
    Path("mended").touch()
    notebook.run("pm.last_job().resume()\nassert out == [0, 1, 4, 1]")
    ran()
    loop(notebook, "out = []\nfor n in [0, 1, 2, 1]:\n    out.append(fragile(n))", io)
    assert ran() == [] and notebook.variables["out"] == [0, 1, 4, 1]


def test_random_items_follow_their_position_and_seed(notebook):
    notebook.run("import random, numpy as np\ndef draw(n): return note(n) or np.random.rand()")
    notebook.run("plain = pm.map(draw, [0] * 6, seed=1)\npm.map(draw, [0] * 3, seed=1, keep='k')")
    ran()
    notebook.run("assert pm.map(draw, [0] * 6, seed=1, keep='k') == plain")
    assert ran() == [0] * 3
    assert "the random seed" in notebook.run("assert pm.map(draw, [0] * 6, seed=2, keep='k') != plain").stderr
    seeded = "np.random.seed({})\nmade.append((pm.map(draw, range(3), keep='k'), np.random.rand()))"
    notebook.run("made = []\n" + "\n".join(map(seeded.format, (5, 5, 6))) + "\nnp.random.seed(None)")
    notebook.run("assert made[0] == made[1] and set(made[0][0]).isdisjoint(made[2][0])")


@BACKENDS
def test_equal_items_stay_apart_where_the_randomness_is_unseen(notebook, io):
    call = f"pm.map(lambda _: os.urandom(8), [0] * {{}}, keep='k', io={io})"
    notebook.run(
        f"first = {call.format(4)}\nsecond = {call.format(6)}\nassert second[:4] == first and len(set(second)) == 6"
    )


def test_an_items_files_count_but_not_those_that_it_writes(notebook):
    notebook.run("def copy(pair):\n    note(0)\n    with open(pair[1], 'w') as file: file.write(open(pair[0]).read())")
    Path("in.txt").write_text("one"), Path("old.txt").write_text("")
    call = "pm.map(copy, [('in.txt', 'new.txt'), ('in.txt', 'old.txt')], keep='k')"
    notebook.run(f"{call}\n{call}")
    assert len(ran()) == 2
    Path("new.txt").unlink()
    notebook.run(call)
    assert len(ran()) == 1
    Path("in.txt").write_text("three")
    notebook.run(call)
    assert Path("old.txt").read_text() == "three"


def test_a_result_that_cannot_be_pickled_is_returned_and_told_of(notebook):
    told = notebook.run("assert pm.map(lambda n: lambda: n, range(3), keep='k')[2]() == 2")
    assert "3 items were not kept" in told.stderr


def test_a_warning_of_a_lost_change_is_repeated_and_a_try_that_was_thrown_away_is_not_kept(notebook):
    notebook.run("log = []\ndef logs(n): log.append(n)")
    for _ in range(2):
        assert "LostChangeWarning" in notebook.run("pm.map(logs, range(4), keep='other', timeout=60)").stderr
    cell = "inner = []\nrows = [[inner], [inner], [inner]]\nfor row in rows:\n    row[0].append(len(row[0]))\ninner"
    for _ in range(2):
        assert loop(notebook, cell).value == "[0, 1, 2]"


def test_random_damage_never_gives_a_wrong_value(notebook):
    notebook.run("def blob(n): return note(n) or [str(n) * 20]\nexpected = pm.map(blob, range(200), keep='whole')")
    chance, _ = random.Random(15), ran()
    for _ in range(40):
        shutil.rmtree("k", ignore_errors=True), shutil.copytree("whole", "k")
        [segment] = Path("k").glob("*.kept")
        content, flips = bytearray(segment.read_bytes()), chance.randint(1, 4)
        for _ in range(flips):
            content[chance.randrange(len(content))] ^= chance.randint(1, 255)
        segment.write_bytes(content[: len(content) - chance.choice([0, 0, 1, 40])])
        told = notebook.run("assert pm.map(blob, range(200), keep='k') == expected")
        lost = ran()
        assert len(lost) <= flips + 1 and ("damaged" in told.stderr) == bool(lost)
        assert "damaged" not in notebook.run("pm.map(blob, range(200), keep='k')").stderr and ran() == []


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on a file's size")
def test_a_full_disk_stops_the_keeping_and_not_the_job(notebook):
    """A limit on the size of files fails a write halfway, as a full disk does."""
    import resource

    notebook.run("def blob(n): return bytes(2000)\npm.map(blob, range(2))")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
    try:
        told = notebook.run("assert len(pm.map(blob, range(30), keep='k', io=2)) == 30")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert told.stderr.count("No further results are kept") == 1 and os.strerror(errno.EFBIG) in told.stderr
    assert "damaged" not in notebook.run("assert len(pm.map(blob, range(30), keep='k', io=2)) == 30").stderr


def test_a_folder_is_private_and_may_have_any_name(notebook):
    for name in ("007", "'my runs/é'"):
        notebook.run(f"%%parallel --keep {name}\nfor n in range(2): work(n)")
        paths = [Path(name.strip("'")), *Path(name.strip("'")).iterdir()]
        assert len(paths) == 3
        assert sys.platform == "win32" or not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)


def test_bad_folders_and_options_are_refused_before_anything_runs(notebook):
    Path("mine").mkdir(), Path("mine/a.csv").touch(), Path("later").mkdir()
    Path("later/parallel-magics-store-3.txt").touch()
    mode = Path("mine").stat().st_mode
    for folder, words in {"mine": "'a.csv'", "mine/a.csv": "it is a file", "later": "format 3, from a later"}.items():
        assert words in notebook.run(f"pm.map(work, [1], keep={folder!r})", raises="ParallelError").message
        notebook.run(f"%%parallel --keep {folder}\nwork(0)\nfor n in [1]: work(n)", raises="ParallelError")
    assert "reuse needs keep" in notebook.run("pm.map(work, [1], reuse=True)", raises="ValueError").message
    assert "path of a folder" in notebook.run("pm.map(work, [1], keep=True)", raises="TypeError").message
    assert "path of a folder" in notebook.run("pm.map(work, [1], keep='')", raises="ValueError").message
    assert ran() == [] and os.listdir("mine") == ["a.csv"] and Path("mine").stat().st_mode == mode


def test_reuse_gives_no_call_the_results_of_another(notebook):
    body = "first, second = [], []\nfor n in range(3):\n    {}\n    {}"
    one, other = "first.append(work(n))", "second.append(-work(n + 1))"
    loop(notebook, body.format(one, other))
    loop(notebook, body.format(other, one), options="--reuse")
    notebook.run("assert (first, second) == ([0, 1, 4], [-1, -4, -9])")
    loop(notebook, body.format(other, ""), options="--reuse")
    notebook.run("assert second == [-1, -4, -9]")
    assert len(ran()) == 15


def test_paths_in_an_array_count_and_so_does_a_seed_in_threads(notebook):
    for text in ("one", "three"):
        Path("a.txt").write_text(text)
        notebook.run(
            f"import numpy as np\nassert pm.map(lambda p: open(p).read(), np.array(['a.txt']), keep='k') == [{text!r}]"
        )
    call = "np.random.seed({})\nmade += pm.map(lambda n: note(n) or np.random.rand(), [0], keep='k', io=1)"
    notebook.run("\n".join(["made = []", *map(call.format, (1, 2, 1)), "np.random.seed(None)"]))
    notebook.run("assert made[0] == made[2] != made[1]")
    assert len(ran()) == 2


def test_models_that_are_fitted_again_are_equal_and_reading_them_is_no_change(notebook):
    pytest.importorskip("sklearn")
    setup = """
        import numpy as np, pandas as pd
        from sklearn.feature_extraction.text import CountVectorizer
        from sklearn.model_selection import GridSearchCV
        from sklearn.neighbors import KNeighborsClassifier
        words, X = CountVectorizer().fit(["aa bb", "cc"]), np.arange(40.0).reshape(20, 2)
        search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 3]}, cv=2).fit(X, [0, 1] * 10)
        frame = pd.DataFrame({"n": range(3), "at": pd.date_range("2020", periods=3, tz="UTC")})
        def use(n): return work(n), words.transform(["aa"]).sum(), search.predict(X[:1])[0], len(frame.query("n > 0"))
    """
    for _ in range(2):
        restart(notebook, setup)
        assert "Warning" not in notebook.run("pm.map(use, range(2), keep='k')").stderr
    assert ran() == [0, 1]


def test_a_temporary_with_credentials_is_not_kept(notebook):
    notebook.run("import base64, urllib.parse\nAPI_KEY = 'abc/def+123456=='")
    cell = """
        for n in range(2):
            request = {"Authorization": "Basic " + base64.b64encode(b"me:literal").decode()}
            print("at ?key=" + urllib.parse.quote_plus(API_KEY), "sk-written0in0the0code")
    """
    assert (
        loop(notebook, cell).stdout == (again := loop(notebook, cell)).stdout and "`request` is unbound" in again.stderr
    )
    assert not any(word in stored() for word in (b"Basic", b"123456", b"written0"))


SIDE_EFFECTS = {
    "list": ("log = []", "log.append(n)", "log"),
    "counter": ("calls = 0", "global calls; calls += 1", "calls"),
    "assigned": ("", "global seen; seen = True", "seen"),
    "array": ("import numpy as np; grid = np.zeros(4)", "grid[n] = n + 1", "grid.tolist()"),
    "attribute": ("class Meter: n = 0\nmeter = Meter()", "meter.n += 1", "meter.n"),
    "queue": ("import queue; done = queue.Queue()", "done.put(n)", "done.qsize()"),
    "hidden": ("log = []", "getattr(log, 'app' + 'end')(0)", "log"),
}


@pytest.mark.parametrize("options", ["workers=2", "io=2", "serial=True"])
@pytest.mark.parametrize("kind", SIDE_EFFECTS)
def test_items_that_change_what_they_share_are_skipped_only_with_reuse(notebook, kind, options):
    setup, change, value = SIDE_EFFECTS[kind]
    define = f"{setup}\ndef f(n):\n    {change}\n    return work(n)"
    restart(notebook, define, "list(map(f, range(4)))")
    check = f"assert pm.map(f, range(4), keep='k', {options}) == [0, 1, 4, 9]\nassert {value} == "
    check += notebook.run(value).value
    for _ in range(2):
        restart(notebook, define)
        told = notebook.run(check)
    assert "only `--reuse` does without" in told.stderr
    restart(notebook, define)
    ran()
    notebook.run(f"assert pm.map(f, range(4), keep='k', reuse=True, {options}) == [0, 1, 4, 9]")
    assert ran() == []
