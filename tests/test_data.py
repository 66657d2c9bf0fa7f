"""Arrays, deep graphs and handles cross whole; what cannot is named; changes that stay behind are reported."""

import pytest

pytestmark = pytest.mark.engines("forkserver", "spawn")


def test_arrays_of_every_layout_cross_both_ways(kernel):
    kernel.run("""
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


def test_tensors_keep_their_type_layout_and_gradient(kernel):
    kernel.run("""
        import torch
        weight = torch.nn.Parameter(torch.ones(3)); weight.grad = torch.full((3,), 2.0)
        image = torch.rand(2, 3, 90, 90).to(memory_format=torch.channels_last)
        tensors = [weight, image, image[0, 0, 0, :1], torch.ones(2, dtype=torch.bfloat16), torch.tensor(True),
                   torch.empty(0, 2), torch.ones(2).to_sparse(), torch.ones(2, dtype=torch.cfloat).conj()]
        def look(t): return type(t), t.dtype, t.requires_grad, t.grad if t.grad is None else t.grad.tolist()
        for t, (facts, copy) in zip(tensors, pm.map(lambda t: (look(t), t.detach().clone()), tensors)):
            assert facts == look(t) and torch.equal(copy.to_dense(), t.to_dense())
        assert pm.map(lambda t: t.stride(), [image]) == [image.stride()]
        assert pm.map(lambda t: t.untyped_storage().nbytes(), [image[0, 0, 0, :1]]) == [4]
    """)
    assert "grad_fn" in kernel.run("pm.map(lambda x: weight * x, [1])", raises="CannotSend").message


def test_large_data_is_mapped_and_not_copied_into_each_worker(kernel):
    kernel.run("""
        import numpy as np, pandas as pd, psutil, torch
        array, tensor = np.ones(8_000_000), torch.ones(8_000_000)
        frame = pd.DataFrame({"a": np.ones(8_000_000)})
        def mapping_of(address):
            for each in psutil.Process().memory_maps(grouped=False):
                low, high = (int(bound, 16) for bound in each.addr.split("-"))
                if low <= address < high: return "memfd:parallel-magics" in each.path, each.anonymous
        def look(_):
            assert array.sum() == tensor.sum() == frame["a"].sum() == 8e6
            return [mapping_of(a) for a in (array.ctypes.data, tensor.data_ptr(), frame["a"].values.ctypes.data)]
        assert pm.map(look, range(2)) == [[(True, 0)] * 3] * 2
        [result] = pm.map(np.ones, [1_000_000])
        assert mapping_of(result.ctypes.data) == (True, 0)
    """)


def test_large_results_are_writable_and_hold_no_descriptors(kernel):
    kernel.run("""
        import numpy as np, psutil
        pm.map(abs, range(4))
        before = psutil.Process().num_fds()
        results = pm.map(lambda i: np.full(20_000, i), range(1500), chunk=1)
        assert psutil.Process().num_fds() <= before + 2
        %workers stop
        results[7] += 1
        assert [r[-1] for r in results[6:9]] == [6, 8, 8]
    """)


DEEP = {
    "a chain of instances": """
        class Node:
            def __init__(self, rest): self.rest = rest
        start = None
        for _ in range(20_000): start = Node(start)
        def step(node): return node.rest
    """,
    "a chain with slots": """
        class Node:
            __slots__ = ("rest", "n")
            def __init__(self, rest): self.rest, self.n = rest, 1
            def __hash__(self): return self.n
        start = None
        for _ in range(20_000): start = Node(start)
        def step(node): return node.rest
    """,
    "nested lists and dicts": """
        start = None
        for _ in range(20_000): start = [{"rest": start}]
        def step(node): return node[0]["rest"]
    """,
    "objects in sets, hashed by their state": """
        class Node:
            def __init__(self, name, rest): self.links, self.name = {rest} if rest else set(), name
            def __hash__(self): return hash(self.name)
            def __eq__(self, other): return self.name == other.name
        start = None
        for i in range(20_000): start = Node(str(i), start)
        def step(node):
            rest = next(iter(node.links), None)
            assert rest is None or Node(rest.name, None) in node.links
            return rest
    """,
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_graphs_cross_both_ways(kernel, name):
    kernel.run(DEEP[name])
    kernel.run("""
        def length(node):
            count = 0
            while node is not None: node, count = step(node), count + 1
            return count
        assert pm.map(lambda _: length(start), [0]) == pm.map(length, [start]) == [20_000]
        assert length(pm.map(lambda node: node, (start for _ in [0]))[0]) == 20_000
    """)


def test_a_raised_recursion_limit_does_not_crash_the_kernel(new_kernel):
    new_kernel.run("""
        sys.setrecursionlimit(10**7)
        nest = []
        for _ in range(300_000): nest = [nest]
        assert pm.map(lambda _: len(nest), [0]) == [1]
    """)


def test_what_many_items_hold_crosses_once(kernel):
    kernel.run("""
        class World:
            def __init__(self): self.cells = list(range(50_000))
            def __setstate__(self, state):
                vars(self).update(state)
                with open("arrivals", "a") as arrivals: arrivals.write("x")
        world = World()
        assert pm.map(lambda w, i: w.cells[i], [world] * 300, range(300), workers=2, chunk=5) == list(range(300))
        assert len(open("arrivals").read()) <= 2
    """)


def test_handles_that_only_read_are_reopened(kernel):
    kernel.run(r"""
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


def test_a_worker_cannot_change_a_mapped_file_or_a_database(kernel):
    output = kernel.run("""
        import numpy as np, sqlite3
        mapped = np.memmap("m.bin", "u1", "w+", shape=100_000)
        pm.map(lambda i: mapped.fill(1), [0])
        assert not np.fromfile("m.bin", "u1").any()
    """)
    assert "LostChangeWarning: Workers changed `mapped`" in output.stderr
    kernel.run("db = sqlite3.connect('s.db'); db.execute('create table t(x)')")
    kernel.run("pm.map(lambda x: db.execute('insert into t values (1)'), [0])", raises="OperationalError")


@pytest.mark.parametrize("mode", ["w", "wb", "a", "r+", "x"])
def test_a_file_open_for_writing_is_refused_wherever_it_hides(kernel, mode):
    kernel.run(f"""
        mode = {mode!r}
        if mode == "r+": open("log", "w").close()
        log = open("log", mode); log.write(b"kept" if "b" in mode else "kept"); log.flush()
        class Holder: out = log
        def closure(out=log): return lambda x: out
        for fn in (lambda x: log, lambda x, out=log: 0, lambda x: Holder, closure(), log.write):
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
    "store = h5py.File('w.h5', 'w')": "open for writing ('w.h5')",
    "store = (lambda z: lambda: z)(zlib.compressobj())": "`store.<closure>.z` is a Compress",
}


@pytest.mark.parametrize("code", UNSENDABLE)
def test_what_cannot_be_sent_is_named_by_its_path(kernel, code):
    kernel.run(f"import h5py, socket, sqlite3, types, zlib\n{code}\ndef helper(): return store")
    message = kernel.run("pm.map(lambda x: helper(), [1])", raises="CannotSend").message
    assert UNSENDABLE[code] in message and "per_worker" in message


def test_an_item_or_result_that_cannot_be_sent_is_named(kernel):
    kernel.run("import socket\ndef make(i): return {'s': socket.socket() if i == 7 else i}")
    output = kernel.run("pm.map(make, range(20), chunk=10)", raises="CannotSend")
    assert "`result['s']` is a socket" in output.message and "item 7 (7)" in output.traceback
    output = kernel.run("pm.map(len, [make(i) for i in range(20)], chunk=10)", raises="CannotSend")
    assert "`item['s']` is a socket" in output.message and "item 7" in output.traceback


CHANGES = {
    "a list": ("held = []", "held.append(x)"),
    "a nested dict": ("held = {'a': {}}", "held['a'][x] = 1"),
    "a global number": ("held = 0", "global held; held += 1"),
    "a class attribute": ("class held: n = 0", "held.n += 1"),
    "a small array": ("held = np.zeros(3)", "held[0] = 1"),
    "one page of a large array": ("held = np.zeros(3_000_000)", "held[1_234_567] = 1"),
    "a frame": ("held = pd.DataFrame({'a': [1.0]})", "held['b'] = 2"),
    "a gradient": ("held = torch.nn.Linear(1, 1)", "held(torch.ones(1)).sum().backward()"),
    "a file's position": ("open('f', 'w').write('a\\nb'); held = open('f')", "held.readline()"),
    "an estimator": ("held = sklearn.linear_model.Ridge()", "held.fit([[0], [1]], [0, 1])"),
    "the last of many items": ("held = [[i] for i in range(30_000)]", "x == 39 and held[-1].append(1)"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_lost_change_is_reported_once_unless_private(kernel, name):
    setup, change = CHANGES[name]
    kernel.run(f"import numpy as np, pandas as pd, sklearn.linear_model, torch\n{setup}\ndef f(x): {change}")
    assert kernel.run("pm.map(f, range(40));").stderr.count("LostChangeWarning: Workers changed `held`") == 1
    assert kernel.run("pm.map(f, range(40), private='held');").stderr == ""


def test_a_changed_item_is_reported_and_returned_as_changed(kernel):
    output = kernel.run("""
        import pandas as pd
        frames = [pd.DataFrame({"a": [1]}) for _ in range(3)]
        def fill(frame):
            frame.loc[0, "a"] = 9
            return frame
        assert [f.a[0] for f in pm.map(fill, frames) + frames] == [9, 9, 9, 1, 1, 1]
    """)
    assert output.stderr.count("LostChangeWarning") == 1 and "of type DataFrame" in output.stderr


def test_reading_raises_no_alarm(kernel):
    output = kernel.run("""
        import collections, logging, pathlib, re, numpy as np, pandas as pd, scipy.sparse, scipy.stats, torch
        frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"], "c": [0.5, 1], "d": pd.Categorical(["u", "v"])})
        sparse, law, path = scipy.sparse.eye(3).tocsr(), scipy.stats.norm(), pathlib.Path("a/b")
        net, pattern, log = torch.nn.Linear(2, 2), re.compile("a"), logging.getLogger("quiet")
        counts = collections.Counter("aab")
        def read(_):
            frame.groupby("b")["a"].sum(), frame.describe(), frame.values, frame.loc[0], frame.index.is_unique
            (sparse @ sparse).sum(), sparse.has_sorted_indices, law.cdf(0), law.rvs(), str(path), hash(path)
            net(torch.ones(2)), pattern.match("a"), log.debug("x"), counts["z"]
        pm.map(read, range(4));
    """)
    assert output.stderr == ""


def test_only_a_filter_that_names_our_class_hides_a_warning(kernel):
    kernel.run("import warnings\nseen = []\ndef run(): pm.map(lambda x: seen.append(x), [1])")
    assert "LostChange" in kernel.run("with warnings.catch_warnings(action='ignore'): run()").stderr
    filtered = "with warnings.catch_warnings(action={!r}, category=pm.ParallelWarning): run()"
    assert kernel.run(filtered.format("ignore")).stderr == ""
    kernel.run(filtered.format("error"), raises="LostChangeWarning")
