"""A kept item runs again once anything that it has used is different, and only then."""

from pathlib import Path

import pytest

from parallel_magics.jobs.store.digests import digest

SETUP = """
    import dataclasses, glob, random, types
    from pathlib import Path
    os.environ["TEST_MODEL"] = "small"
    os.environ.pop("TEST_UNSET", None)
    Path("data").mkdir(), Path("data/a").write_text("1")
    FIRST, SECOND = object(), object()
    def fields(unit):
        return dataclasses.make_dataclass(
            "Row", [("x", int, dataclasses.field(metadata={"unit": unit}))], namespace={"__module__": "__main__"}
        )
    class Holder:
        def __init__(self, **given): vars(self).update(given)
    class Noise(random.Random): pass
    (noise := Noise()).scale = 1
    Row, holder, chosen, space = fields("m"), Holder(a=1, b=2, _cache=3), FIRST, types.SimpleNamespace(cache_size=1)
"""
# Each has what an item works out, and a change after which that is something else.
CHANGES = {
    "a file that the code finds": ("open(os.path.join('data', 'a')).read()", "Path('data/a').write_text('22')"),
    "a file that was missing": ("os.path.exists('data/b')", "Path('data/b').touch()"),
    "a folder's list": ("glob.glob('data/*')", "Path('data/b').touch()"),
    "a variable of the environment": ("os.environ['TEST_MODEL']", "os.environ['TEST_MODEL'] = 'large'"),
    "one that was not set": ("os.getenv('TEST_UNSET')", "os.environ['TEST_UNSET'] = ''"),
    "one that is searched for": ("[k for k in os.environ if 'TEST_UN' in k]", "os.environ['TEST_UNSET'] = ''"),
    "a value that is searched for": (
        "[v for k, v in os.environ.items() if k.endswith('T_MODEL')]",
        "os.environ['TEST_MODEL'] = 'large'",
    ),
    "the order of attributes": ("list(vars(holder))", "holder = Holder(b=2, a=1, _cache=3)"),
    "an attribute that is called a cache": ("holder._cache", "holder._cache = 4"),
    "the same in a library's object": ("space.cache_size", "space.cache_size = 2"),
    "which sentinel": ("(chosen is FIRST, chosen is SECOND)", "chosen = SECOND"),
    "a generator's own attribute": ("noise.scale", "noise.scale = 2"),
    "a field's metadata": ("dataclasses.fields(Row)[0].metadata['unit']", "Row = fields('km')"),
}
JOBS = {
    "a map": "out = pm.map(step, range(2), keep='k')",
    "a map in the kernel": "out = pm.map(step, range(2), keep='k', serial=True)",
    "a loop": "%%parallel --keep k\nout = [step(n) for n in range(2)]",
    "a loop in threads": "%%parallel --keep k --io 2\nout = [step(n) for n in range(2)]",
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("name", CHANGES)
def test_an_item_runs_again_after_a_change(notebook, name, job):
    use, change = CHANGES[name]
    notebook.run(f"{SETUP}\n    def step(n): return {use}, os.urandom(8)")
    for cell in (JOBS[job], "first = out", JOBS[job], "assert out == first", change, JOBS[job]):
        notebook.run(cell)
    notebook.run("assert out[0][0] == out[1][0] == step(0)[0] != first[0][0]")


DECORATED = """
    import contextlib, functools, numpy as np
    @contextlib.contextmanager
    def scaled(settings):
        os.environ["TEST_SCALE"] = str(settings)
        yield
        del os.environ["TEST_SCALE"]
    def product(n): return (torch.ones(1, 1) @ torch.ones(1, 1)).dtype
"""
# Each has a decorated function, and two settings for it.
DECORATORS = {
    "autocast": ("torch.autocast('cpu', dtype={})(product)", "torch.bfloat16", "torch.float16"),
    "a mode": ("torch.set_grad_enabled({})(lambda n: torch.is_grad_enabled())", "True", "False"),
    "errstate": ("np.errstate(divide={})(lambda n: np.geterr()['divide'])", "'ignore'", "'raise'"),
    "a context manager": ("scaled({})(lambda n: os.environ['TEST_SCALE'])", "[1]", "[2]"),
}


@pytest.mark.parametrize("place", ["a variable", "an item"])
@pytest.mark.parametrize("name", DECORATORS)
def test_an_item_runs_again_after_a_change_to_a_decorators_settings(notebook, name, place):
    text, *settings = DECORATORS[name]
    notebook.run(DECORATED)
    if "torch" in text:
        notebook.variables["torch"] = pytest.importorskip("torch")
    call, item = ("function", "0") if place == "a variable" else ("item", "function")
    notebook.run(f"def step(item): return repr({call}([1])), os.urandom(8)\nmade = []")
    job = f"made += pm.map(step, [{item}], keep='k', serial={name == 'a context manager'})"  # which cannot be sent
    for setting in settings:
        notebook.run(f"function = {text.format(setting)}")
        for _ in range(2):  # a call in the kernel changes the state of some wrappers
            notebook.run(f"{job}\nassert made[-1][0] == repr(function([1]))")
    notebook.run("assert made[0] == made[1] and made[2] == made[3] and made[0][0] != made[2][0]")


@pytest.mark.parametrize("job", JOBS)
def test_an_item_runs_again_if_its_file_is_gone(notebook, job):
    notebook.run("def step(n):\n    with open(f'{n}.out', 'w'): return os.urandom(8)")
    for cell in (JOBS[job], "first = out\nos.remove('1.out')", JOBS[job]):
        notebook.run(cell)
    notebook.run("assert out[0] == first[0] and out[1] != first[1] and os.path.exists('1.out')")


def test_a_file_that_is_read_once_counts_for_every_item(notebook):
    notebook.run("""
        import functools
        def read(): return open("weights").read()
        cached, lasting = functools.cache(read), pm.per_worker(read)
    """)
    for text in ("1", "22"):
        Path("weights").write_text(text)
        for use in ("cached", "lasting"):
            notebook.run(f"assert pm.map(lambda n: {use}(), range(6), keep='k') == [{text!r}] * 6")


def test_a_clients_address_counts_and_its_key_does_not(notebook):
    pytest.importorskip("httpx")
    job = "made += pm.map(lambda n: (client.base_url.host, os.urandom(8)), [0], keep='k', io=1)"
    notebook.run("import httpx\nmade = []")
    for host, key in [("first", "one-secret"), ("first", "other-secret"), ("second", "one-secret")]:
        notebook.run(f"client = httpx.Client(base_url='http://{host}.invalid', headers={{'X-Key': '{key}'}})\n{job}")
    notebook.run("assert made[0] == made[1] and made[2][0] == 'second.invalid'")


def test_a_key_in_the_environment_does_not_count_and_the_folder_is_no_password(notebook, monkeypatch):
    monkeypatch.setenv("PWD", "/the/first/folder")
    notebook.run("def step(n): return os.environ['SERVICE_KEY'] and '/the/first/folder/a.csv', os.urandom(8)")
    monkeypatch.setenv("SERVICE_KEY", "the-first-key")
    notebook.run("first = pm.map(step, [0], keep='k')")
    monkeypatch.setenv("SERVICE_KEY", "the-second-key")
    monkeypatch.setenv("PWD", "/another/folder")
    notebook.run("assert pm.map(step, [0], keep='k') == first")


def test_a_kept_sweep_leaves_the_generator_as_its_last_run_did(notebook):
    notebook.run("import random\ndef step(n): return random.seed(n) or random.random()")
    cell = "out = [step(n) for n in range(4)]\nout, random.random()"
    expected = notebook.run(cell).value
    for _ in range(2):
        notebook.run("random.seed()")
        assert notebook.parallel(cell, "--keep k").value == expected
    notebook.run("random.seed()")


def test_every_item_that_has_added_to_a_file_runs_again_if_that_is_gone(notebook):
    notebook.run("def step(n):\n    with open('log', 'a') as log: log.write(str(n))")
    for _ in range(2):
        notebook.run("pm.map(step, range(9), keep='k')\nassert open('log').read() == '012345678'\nos.remove('log')")


@pytest.mark.parametrize("options", ["chunk=1", "io=2", "serial=True"])
@pytest.mark.parametrize("read", ["open('out/made').read()", "os.listdir('out')"])
def test_an_item_runs_again_if_it_has_read_what_an_earlier_one_now_writes_again(notebook, options, read):
    notebook.run(f"""
        os.mkdir("out")
        def step(item):
            if item == "read": return {read}, os.urandom(8)
            if item.startswith("write"):
                time.sleep(0.3 * ("again" in item))  # the last item is looked up meanwhile
                for name in "made", item:
                    with open(f"out/{{name}}", "w") as file: file.write(item)
            return os.urandom(8)
        def run(first, count): return pm.map(step, [first, "other", "read"][:count], keep="k", {options})
        run("write", 1)
        first = run("write", 3)
        assert run("write", 3) == first
        again = run("write again", 3)
        assert again[1] == first[1] and again[2][1] != first[2][1]
    """)
    if options != "io=2":  # a call in a thread that reads too early gets a warning, with or without a store
        notebook.run("assert 'write again' in again[2][0]")


WRITING = """
    def step(item):
        name, mode = item
        time.sleep(0.3 * ("slow" in name))  # the later items are looked up meanwhile
        if mode == "remove":
            while not os.access("out", os.F_OK): time.sleep(0.01)  # an earlier item is about to make it
            os.remove("out")
        elif mode:
            with open("out", mode) as file: file.write(name + ";")
        return time.perf_counter_ns()
    def left(): return os.path.exists("out") and open("out").read()
"""
WRITING_JOBS = {
    "a map": "out = pm.map(step, items, keep='k', chunk=1)",
    "a stream": "out = list(pm.imap(step, items, keep='k', chunk=1))",
    "a map in the kernel": "out = pm.map(step, items, keep='k', serial=True)",
    "a loop": "%%parallel --keep k\nout = [step(item) for item in items]",
    "threads": "out = pm.map(step, items, keep='k', io=2)",
}


@pytest.mark.parametrize("job", WRITING_JOBS)
@pytest.mark.parametrize(
    ("first", "last", "left"),
    [("w", "w", "last;"), ("", "w", "last;"), ("w", "a", "slow;last;"), ("w", "remove", False)],
    ids=["both wrote", "only the last wrote", "the last appended", "the last removed"],
)
def test_an_item_runs_again_if_an_earlier_one_overwrites_its_file(notebook, job, first, last, left):
    notebook.run(f"{WRITING}    items = [('first', {first!r}), ('other', ''), ('last', {last!r})]")
    notebook.run(WRITING_JOBS[job])
    notebook.run("before, items[0] = out, ('slow', 'w')")
    told = notebook.run(WRITING_JOBS[job])
    if job == "threads" and (first == "" or last == "a"):  # a call in a thread cannot be taken back
        assert "Items 0 and 2 have both used 'out'" in told.stderr
        notebook.run(WRITING_JOBS[job])
    notebook.run(f"assert left() == {left!r} and out[1] == before[1]\nbefore = out")
    notebook.run(WRITING_JOBS[job])
    notebook.run(f"assert left() == {left!r}")
    notebook.run(f"assert (out == before) is {last != 'remove'}")  # an item whose file is gone runs again


@pytest.mark.parametrize("job", WRITING_JOBS)
def test_items_that_only_append_to_a_file_stay_kept_when_an_earlier_one_runs(notebook, job):
    notebook.run(f"{WRITING}    items = [(name, 'a') for name in ('first', 'slow', 'last')]")
    for cell in (WRITING_JOBS[job], "items.insert(0, ('new', 'a'))", WRITING_JOBS[job]):
        notebook.run(cell)
    notebook.run("assert left() == 'first;slow;last;new;', left()")


def test_an_item_that_was_applied_before_the_others_took_turns_stays_kept(notebook):
    notebook.run(f"{WRITING}    items = [('first', 'a'), ('slow', 'a')]")
    notebook.run("assert pm.map(step, items, keep='k', chunk=1) == pm.map(step, items, keep='k')")


def test_an_item_runs_again_if_a_new_earlier_one_makes_the_file_that_it_looked_for(notebook):
    notebook.run(f"{WRITING}    def look(item): return step(item) and left()")
    notebook.run("assert pm.map(look, [('last', '')], keep='k') == [False]")
    notebook.run("assert pm.map(look, [('slow', 'w'), ('last', '')], keep='k') == ['slow;'] * 2")


def test_an_item_that_is_a_function_runs_again_after_a_change_to_what_it_uses(notebook):
    notebook.run(f"{SETUP}\n    def ask(): return holder._cache, list(vars(holder))")
    job = "assert pm.map(lambda function: function(), [ask], keep='k') == [ask()]"
    notebook.run(f"{job}\nholder = Holder(b=2, a=1, _cache=3)\n{job}")


def test_long_texts_under_a_name_like_a_keys_do_not_crowd_out_a_real_key(notebook, tmp_path):
    notebook.run("""
        API_KEY = "hunter2-hunter2"
        keywords, authors = ([f"{n} of the {word} that are in a long list" for n in range(50)] for word in "ab")
        pm.map(lambda n: (keywords[n], len(authors), "with " + API_KEY), range(2), keep="k")
    """)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "k").rglob("*") if path.is_file())
    assert b"with " in stored and b"hunter2" not in stored


def test_a_kept_item_may_remove_the_file_that_a_slower_earlier_one_makes(notebook):
    notebook.run("""
        def step(n):
            if n:
                return os.remove("made")
            time.sleep(0.5)
            open("made", "w").close()
        pm.map(time.sleep, [0.2, 0.2], workers=2)
        assert pm.map(step, [0, 1], keep="k", workers=2) == [None, None] and not os.path.exists("made")
    """)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("path", "mode", "left"),
    [("f'{n}.out'", "'w'", "1:1;"), ("'1.out'", "'w'", "1:1;"), ("'1.out'", "'a' if n else 'w'", "1:0;1:1;")],
    ids=["a file each", "one file", "a header and rows"],
)
def test_an_item_runs_again_if_another_version_has_overwritten_its_file(notebook, job, path, mode, left):
    notebook.run(f"""
        def step(n):
            time.sleep(0.1 * n)
            with open({path}, {mode}) as file: file.write(f"{{k}}:{{n}};")
            return os.urandom(8)
    """)
    for k in (1, 2, 1):
        notebook.run(f"k = {k}")
        notebook.run(JOBS[job])
    assert Path("1.out").read_text() == left
    for cell in ("first = out\nos.utime('1.out', (0, 0))", JOBS[job], "assert out == first"):
        notebook.run(cell)


def test_only_the_last_item_that_wrote_a_file_runs_again_to_restore_it(notebook):
    notebook.run(f"{WRITING}    items = [(name, 'w') for name in 'abc']\n    {WRITING_JOBS['a map']}")
    notebook.run(f"before = out\nwith open('out', 'w') as file: file.write('edited')\n{WRITING_JOBS['a map']}")
    notebook.run("assert left() == 'c;' and out[:2] == before[:2]")


@pytest.mark.parametrize(
    ("name", "values", "counts"),
    [
        ("MAX_TOKENS", ("1", "200"), True),
        ("TOKENIZERS_PARALLELISM", ("true", "false"), True),
        ("SORT_KEY", ("date_of_purchase", "price"), True),
        ("KEY_COLUMN", ("2020-01-01 total", "2021-01-01 total"), True),
        ("AUTHOR", ("Jean-Paul Sartre", "Flann O'Brien"), True),
        ("DATABASE_URL", ("pg://me:abc@first", "pg://me:abc@second"), True),
        ("DB_PASS", ("abc", "def"), False),
        ("PGPASSWORD", ("abc", "def"), False),
        ("SOME_API_KEY", ("abc", "def"), False),
        ("HUB_TOKEN", ("hf_abcdefghijkl", "hf_mnopqrstuvwx"), False),
    ],
)
def test_a_setting_counts_although_its_name_is_like_a_secrets(notebook, monkeypatch, name, values, counts):
    notebook.run(f"def step(n): return os.environ[{name!r}] and os.urandom(8)\nmade = []")
    for value in (values[0], *values):
        monkeypatch.setenv(name, value)
        notebook.run("made += pm.map(step, [0], keep='k')")
    notebook.run(f"assert made[0] == made[1] and (made[1] != made[2]) is {counts}")
    assert not any(digest(values[0].encode()) in path.read_bytes() for path in Path("k").iterdir())


CACHES = """
    import functools
    from pathlib import Path
    class Scorer:
        @functools.cached_property
        def weight(self): return Path("weight").read_text()
    @functools.cache
    def weight(): return Path("weight").read_text()
    @functools.cache
    def model(): return os.environ["TEST_MODEL"]
    scorer = Scorer()
"""


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("is_filled", [False, True], ids=["empty", "filled"])
@pytest.mark.parametrize("use", ["scorer.weight", "weight()", "model()"])
def test_every_item_runs_again_if_what_a_cache_has_read_changes(notebook, use, is_filled, job):
    results = []
    for text in "a", "a", "bb":
        notebook.run(CACHES)
        if not results or text != "a":
            notebook.run(f"Path('weight').write_text({text!r}); os.environ['TEST_MODEL'] = {text!r}")
        notebook.run(f"def step(n): return time.sleep(n / 100) or {use}, os.urandom(8)\n{use if is_filled else ''}")
        notebook.run(JOBS[job].replace("range(2)", "range(6)"))
        results.append(notebook.variables["out"])
    assert results[0] == results[1] and [value for value, _ in results[2]] == ["bb"] * 6


@pytest.mark.parametrize("setting", ["lang", "station_id"])
@pytest.mark.parametrize("table", ["params", "headers"])
def test_an_item_runs_again_if_a_clients_settings_change_but_not_its_key(notebook, table, setting):
    pytest.importorskip("requests")
    notebook.run("import requests\nclient, made = requests.Session(), []\ndef step(n): return client and os.urandom(8)")
    for name, value in (setting, "en"), ("api_key", "0123456789abcdef"), (setting, "de"):
        notebook.run(f"client.{table}[{name!r}] = {value!r}\nmade += pm.map(step, [0], keep='k', io=2)")
    notebook.run("assert made[0] == made[1] != made[2]")


def test_a_search_for_installed_packages_is_no_read_of_the_current_folder(notebook):
    notebook.run("""
        import importlib.metadata
        def step(n): return list(importlib.metadata.distributions(path=["."])), os.urandom(8)
        os.mkdir("k")
        first = pm.map(step, [0], keep="k")
        open("notes", "w").close()
        assert pm.map(step, [0], keep="k") == first
    """)
