"""Arrays, deep graphs and handles cross whole; what cannot is named; changes that stay behind are reported."""

import pytest


def test_arrays_of_every_layout_cross_both_ways(notebook):
    notebook.run("""
        import numpy as np
        big = np.arange(120_000.0).reshape(300, 400)
        frozen = big.copy(); frozen.flags.writeable = False
        arrays = [big, big.T, big[::2, ::-3], frozen, np.array(3), np.empty((0, 2)), big.astype(">i4"),
                  np.arange(20_000).astype("M8[s]"), np.array(["a", "bcd"]), np.array([{}, 1]), big > 9,
                  np.zeros(9000, [("a", "i2"), ("b", "f8")]), np.ma.masked_less(big, 5), big.astype("c16"),
                  np.array(["x"], dtype=np.dtypes.StringDType()), np.arange(3, dtype="q")]
        got = pm.map(lambda a: (a.copy("K"), a.flags.writeable, a.flags.f_contiguous), arrays)
        for a, (b, writeable, fortran) in zip(arrays, got):
            assert type(a) is type(b) and a.dtype == b.dtype and a.shape == b.shape and a.tolist() == b.tolist()
            assert (writeable, fortran) == (a.flags.writeable, a.flags.f_contiguous)
    """)


def test_a_long_column_of_text_keeps_its_layout_and_its_missing_values(notebook):
    notebook.run("""
        import numpy as np
        cells = np.array(["a", np.nan, None, float("nan"), 1.5, "\\ud800"] * 400, object)
        for text in (cells, cells.reshape(6, -1).T, cells[::2], cells.reshape(3, -1), np.full(1000, "a", object)):
            [back] = pm.map(lambda _: text.copy("K"), [0])
            assert repr(back.tolist()) == repr(text.tolist()) and back.flags.f_contiguous >= text.flags.f_contiguous
            assert [cell is np.nan for cell in back.flat] == [cell is np.nan for cell in text.flat]
    """)


def test_what_many_items_hold_crosses_once(notebook):
    notebook.run("""
        class World:
            def __init__(self): self.cells = list(range(50_000))
            def __setstate__(self, state):
                vars(self).update(state)
                with open("arrivals", "a") as arrivals: arrivals.write("x")
        world = World()
        assert pm.map(lambda w, i: w.cells[i], [world] * 300, range(300), workers=2, chunk=5) == list(range(300))
        assert len(open("arrivals").read()) <= 2
    """)


def test_handles_that_only_read_are_reopened(notebook):
    notebook.run(r"""
        import datetime, h5py, lmdb, numpy as np, sqlite3, zipfile
        open("t.txt", "wb").write("skip\r\nhé\r\n".encode("latin-1"))
        np.arange(50).tofile("m.bin")
        with h5py.File("d.h5", "w") as f: f["g/x"] = np.arange(5)
        with zipfile.ZipFile("z.zip", "w") as z: z.writestr("a", "zipped")
        with lmdb.open("store") as env, env.begin(write=True) as put: put.put(b"k", b"v")
        sqlite3.register_converter("loud", bytes.upper)
        db = sqlite3.connect("s.db", detect_types=sqlite3.PARSE_DECLTYPES)
        db.execute("create table t(x loud)"); db.execute("insert into t values ('a')"); db.commit()
        db.row_factory = sqlite3.Row
        text = open("t.txt", encoding="latin-1", newline=""); text.readline()
        view, h5, archive = np.memmap("m.bin", int, "r")[10::5], h5py.File("d.h5"), zipfile.ZipFile("z.zip")
        store = lmdb.open("store", readonly=True, lock=False)
        def read(_):
            sqlite3.register_converter("loud", bytes.upper)
            with store.begin() as get: value = get.get(b"k")
            row = db.execute("select x from t").fetchone()
            return text.read(), int(view[1]), int(h5["g/x"][3]), archive.read("a"), row["x"], value
        for _ in range(2):
            assert pm.map(read, [0], private="text") == [("hé\r\n", 15, 3, b"zipped", b"A", b"v")]
        h5.close()
        h5py.File("d.h5", "a").close()  # no worker holds a lock on it
        os.mkdir("elsewhere"); os.chdir("elsewhere")
        assert pm.map(lambda _: text.read(), [0], private="text") == ["hé\r\n"]
    """)


@pytest.mark.parametrize("pragma", ["case_sensitive_like", "reverse_unordered_selects"])
def test_a_reopened_database_answers_as_the_notebooks_connection_does(notebook, pragma):
    notebook.run(f"""
        import sqlite3
        db = sqlite3.connect("s.db")
        db.executescript("create table t(x); insert into t values ('a'), ('A'), ('ab'); pragma {pragma} = 1")
        def like(text): return db.execute("select x from t where x like ?", [text + "%"]).fetchall()
        assert pm.map(like, "aA", timeout=60) == [like("a"), like("A")]
    """)


def test_a_worker_writes_to_a_mapped_file_unless_it_is_private_and_never_to_a_database(notebook):
    output = notebook.run("""
        import numpy as np, sqlite3
        mapped = np.memmap("m.bin", "u1", "w+", shape=(4, 100_000))
        pm.map(lambda i: mapped.fill(1), [0], private="mapped")
        assert not np.fromfile("m.bin", "u1").any()
        def fill(i): mapped.T[:, i] += i
        pm.map(fill, range(4))
        pm.map(lambda row: row.__iadd__(10).sum(), mapped)
    """)
    assert output.stderr == notebook.parallel("for i in range(4): fill(i)").stderr == ""
    notebook.run("assert np.fromfile('m.bin', 'u1')[::100_000].tolist() == [10, 12, 14, 16]")
    notebook.run("copied = np.memmap('m.bin', 'u1', 'c')")
    assert "its items change `copied`" in notebook.run("pm.map(lambda i: copied.fill(1), [0])").stderr
    notebook.run("assert (copied == 1).all()")
    notebook.run("db = sqlite3.connect('s.db'); db.execute('create table t(x)')")
    notebook.run("pm.map(lambda x: db.execute('insert into t values (1)'), [0])", raises="OperationalError")


@pytest.mark.parametrize("mode", ["w", "wb", "a", "r+", "x"])
def test_a_file_open_for_writing_is_refused_wherever_it_hides(notebook, mode):
    notebook.run(f"""
        mode = {mode!r}
        if mode == "r+": open("log", "w").close()
        log = open("log", mode); log.write(b"kept" if "b" in mode else "kept"); log.flush()
        class Holder: out = log
        def closure(out=log): return lambda x: out
        for fn in (lambda x: log, lambda x, out=log: 0, lambda x: Holder.out, closure(), log.write):
            try: pm.map(fn, [1])
            except pm.CannotSend as error: assert "open for writing ('log')" in str(error), error
            else: raise AssertionError(fn)
        log.close()
        assert pm.map(lambda x: log.closed, [1]) == [True] and open("log").read() == "kept"
    """)


UNSENDABLE = {
    "store = types.SimpleNamespace(cfg={'link': socket.socket()})": "`store.cfg['link']` is a socket",
    "store = [1, (x for x in [1])]": "`store[1]` is a generator",
    "store = {'db': sqlite3.connect(':memory:')}": "`store['db']` is an in-memory database",
    "store = sqlite3.connect('d'); store.execute('create table t(x)'); store.execute('insert into t values (1)')": (
        "`store` is a database with an open transaction"
    ),
    "store = sqlite3.connect('d'); store.create_function('lower', 1, str.casefold)": "SQL's `lower` is replaced",
    "store = h5py.File('w.h5', 'w')": "open for writing ('w.h5')",
    "store = (lambda z: lambda: z)(zlib.compressobj())": "`store.<closure>.z` is a Compress",
}


@pytest.mark.parametrize("code", UNSENDABLE)
def test_what_cannot_be_sent_is_named_by_its_path(notebook, code):
    notebook.run(
        f"import h5py, socket, sqlite3, types, zlib\n{code}\ndef helper(): return store, store.cfg['link'], store['db']"
    )
    message = notebook.run("pm.map(lambda x: helper(), [1])", raises="CannotSend").message
    assert UNSENDABLE[code] in message and "per_worker" in message


def test_an_item_or_result_that_cannot_be_sent_is_named(notebook):
    notebook.run("import socket\ndef make(i): return {'s': socket.socket() if i == 7 else i}")
    output = notebook.run("pm.map(make, range(20), chunk=10)", raises="CannotSend")
    assert "`result['s']` is a socket" in output.message and "item 7 (7)" in output.traceback
    output = notebook.run("pm.map(len, [make(i) for i in range(20)], chunk=10)", raises="CannotSend")
    assert "`item['s']` is a socket" in output.message and "item 7" in output.traceback


# Workers cannot record these.
CHANGES = {
    "a list that is read": ("held = []", "held.append(len(held))"),
    "a global number that is read": ("held = 1", "global held; held *= 2"),
    "a class attribute that is read": ("class held: n = 1", "held.n *= 2"),
    "a small array": ("held = np.zeros(3)", "held[0] = 1"),
    "one page of a large array": ("held = np.zeros(3_000_000)", "held[1_234_567] = 1"),
    "a frame": ("held = pd.DataFrame({'a': [1.0]})", "held['b'] = 2"),
    "a file's position": ("open('f', 'w').write('a\\nb'); held = open('f')", "held.readline()"),
    "an estimator": ("held = sklearn.linear_model.SGDRegressor(random_state=0)", "held.partial_fit([[x]], [1])"),
    "the last of many items": ("held = [[i] for i in range(30_000)]", "x == 39 and held[-1].append(1)"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_lost_change_is_reported_once_unless_private(notebook, name):
    check_lost_change(notebook, *CHANGES[name])


def check_lost_change(notebook, setup, change):
    notebook.run(f"import numpy as np, pandas as pd, sklearn.linear_model\n{setup}\ndef f(x): {change}")
    tied = notebook.run("pm.map(f, range(40), timeout=60);")
    assert tied.stderr.count("LostChangeWarning: Workers changed `held`") == 1
    assert notebook.run("pm.map(f, range(40), private='held');").stderr == ""
    shown = "with __import__('warnings').catch_warnings(action='always', category=pm.SerialLoopWarning):"
    free = notebook.run(f"{shown} pm.map(f, range(40))")  # an earlier test in the same kernel may have hidden it
    assert free.stderr.count("runs in the kernel, one item at a time: its items change `held`") == 1


@pytest.mark.parametrize("size", [None, 8])
def test_a_change_to_what_a_cached_function_returns_is_reported(notebook, size):
    notebook.run(f"import functools\n@functools.lru_cache({size})\ndef bucket(key): return {{}}")
    assert not notebook.run("pm.map(lambda n: len(bucket(n % 3)), range(20))").stderr
    told = notebook.run("pm.map(lambda n: bucket(0).update({n: n}), range(20))").stderr
    assert "its items change `bucket`" in told
    notebook.run("assert list(bucket(0)) == list(range(20))")


def test_a_changed_item_is_reported_and_returned_as_changed(notebook):
    output = notebook.run("""
        import pandas as pd
        frames = [pd.DataFrame({"a": [1]}) for _ in range(3)]
        def fill(frame):
            frame.loc[0, "a"] = 9
            return frame
        assert [f.a[0] for f in pm.map(fill, frames, timeout=60) + frames] == [9, 9, 9, 1, 1, 1]
    """)
    assert output.stderr.count("LostChangeWarning") == 1 and "of type DataFrame" in output.stderr
    notebook.run("assert [f.a[0] for f in pm.map(fill, frames) + frames] == [9] * 6")


def test_only_a_filter_that_names_our_class_hides_a_warning(notebook):
    notebook.run("import warnings\nseen = []\ndef run(): pm.map(lambda x: seen.insert(0, x), [1], timeout=60)")
    assert "LostChange" in notebook.run("with warnings.catch_warnings(action='ignore'): run()").stderr
    filtered = "with warnings.catch_warnings(action={!r}, category=pm.ParallelWarning): run()"
    assert notebook.run(filtered.format("ignore")).stderr == ""
    notebook.run(filtered.format("error"), raises="LostChangeWarning")
