"""`map`, `starmap` and `imap`, and the items' random streams."""

import pytest


def test_any_iterable_gives_the_serial_answer(notebook):
    notebook.run("""
        import itertools, numpy as np
        inputs = [lambda: [], lambda: range(5, 90_000, 7), lambda: "abc", lambda: {1: 2}.items(), lambda: {3},
                  lambda: (x for x in range(5000)), lambda: np.arange(4), lambda: itertools.product("ab", [1, 2]),
                  lambda: (x if x % 3 else [x] for x in range(50)), lambda: enumerate([[1], [2]])]
        for make in inputs:
            assert pm.map(repr, make()) == list(pm.imap(repr, make())) == [repr(x) for x in make()]
        assert pm.map(pow, [2, 3, 4], itertools.count()) == [1, 3, 16] == pm.starmap(pow, [(2, 0), [3, 1], (4, 2)])
        assert pm.map(lambda _: os.getpid(), [0], serial=True) == [os.getpid()]
        assert pm.map(lambda n: sum(pm.map(abs, range(n))), [3, 4]) == [3, 6]
    """)


def test_a_reused_buffer_is_sent_as_it_was_when_taken(notebook):
    notebook.run("""
        import numpy as np
        def frames(size):
            buffer = np.zeros(size)
            for i in range(60):
                buffer[:] = i
                yield buffer
        for size in (3, 50_000):
            assert [frame[-1] for frame in pm.map(lambda frame: frame, frames(size))] == list(range(60))
    """)


def test_a_stream_reads_only_as_far_as_its_window(notebook):
    notebook.run("""
        import itertools
        for window, most in ((6, 6), (None, 1200)):
            source = itertools.count()
            stream = pm.imap(abs, source, window=window)
            assert list(itertools.islice(stream, 9)) == list(range(9)) and next(source) <= 9 + most
            del stream
    """)
    assert "busy" not in notebook.run("%workers").stdout


def test_an_unordered_stream_yields_what_is_ready(notebook):
    notebook.run("""
        def work(i):
            while i == 0 and not os.path.exists("go"): time.sleep(0.01)
            return i
        stream = pm.imap(work, range(4), ordered=False, workers=2)
        early = [next(stream) for _ in range(3)]
        open("go", "w").close()
        assert sorted(early) == [1, 2, 3] and list(stream) == [0]
    """)


def test_a_stream_yields_what_came_before_a_failure(notebook):
    notebook.run("""
        def source():
            yield from range(5)
            raise OSError("the input broke")
        def until_error(stream):
            got = []
            try: got.extend(stream)
            except Exception as error: return got, type(error)
        assert until_error(pm.imap(abs, source())) == ([0, 1, 2, 3, 4], OSError)
        assert until_error(pm.imap(lambda x: 6 // (3 - x), range(9))) == ([2, 3, 6], ZeroDivisionError)
        assert until_error(pm.imap(lambda x: next(iter(x)), [[1], []])) == ([1], RuntimeError)
    """)


def test_jobs_share_the_pool(notebook):
    notebook.run("""
        from concurrent.futures import ThreadPoolExecutor
        assert sum(pm.imap(lambda x: 2 * x, pm.imap(lambda x: x + 1, range(3000)))) == 3000 * 3001
        with ThreadPoolExecutor(4) as threads:
            totals = list(threads.map(lambda k: sum(pm.map(lambda x: k * x, range(500))), range(20)))
        assert totals == [k * 124_750 for k in range(20)]
    """)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("pm.map(abs, [1], wokers=2)", "TypeError", "Did you mean workers?"),
        ("pm.map(abs, [1], workers=100_000)", "ValueError", "workers must be from 1 to 1024"),
        ("pm.map(abs, [1], chunk=1.5)", "TypeError", "chunk takes a whole number"),
        ("pm.map(abs, [1], private='nothing')", "ValueError", "'nothing'"),
        ("pm.imap(abs, [1], window=0)", "ValueError", "window must be at least 1"),
        ("pm.map([1], abs)", "TypeError", "must be a function"),
        ("pm.map(abs)", "TypeError", "at least one iterable"),
    ],
)
@pytest.mark.local
def test_a_mistake_is_named(notebook, call, error, words):
    assert words in notebook.run(call, raises=error).message


@pytest.mark.local
def test_a_script_has_a_snapshot_too():
    import parallel_magics as pm

    pm.map(abs, range(5), workers=1)
    assert pm.snapshot()["jobs"][0]["done"] == 5


DRAWS = """
    import random, numpy as np
    class Holder: pass
    holder, rng, own = Holder(), np.random.default_rng(1), random.Random(2)
    holder.state = np.random.RandomState(3)
    def inner(): return holder.state.rand(), own.random()
    def draw(_): return random.random(), np.random.rand(), rng.random(), rng.spawn(1)[0].random(), *inner()
    def states(): return repr([random.getstate(), np.random.get_state(), rng.bit_generator.state, own.getstate()])
"""


@pytest.mark.parametrize("call", ["range(6)", "range(4200)", "(x for x in range(2100))", "range(4200), chunk=7"])
def test_a_seed_gives_the_same_numbers_in_the_kernel(notebook, call):
    notebook.run(DRAWS)
    notebook.run(f"""
        before, expected = states(), pm.map(draw, {call}, seed=3)
        assert pm.map(draw, {call}, seed=3, serial=True) == expected and states() == before
    """)


def test_a_seeded_stream_in_the_kernel_and_its_reader_keep_their_own_numbers(notebook):
    notebook.run(DRAWS)
    notebook.run("""
        expected = list(pm.imap(draw, range(2100), seed=3))
        random.seed(5); mine = [random.random() for _ in expected]; random.seed(5)
        assert [(x, random.random()) for x in pm.imap(draw, range(2100), seed=3, serial=True)] == [*zip(expected, mine)]
        random.seed(5)
        assert pm.map(lambda _: random.random(), range(3), serial=True) == mine[:3]
        def flaky(_): return 1 // (random.random() < 0.5) * random.random()
        assert pm.map(flaky, range(9), seed=1, retries=60) == pm.map(flaky, range(9), seed=1, retries=60, serial=True)
        def nested(_): return pm.map(draw, range(3), seed=3)
        assert pm.map(nested, [0]) == [pm.map(draw, range(3), seed=3)]
    """)


def test_jobs_that_are_open_together_draw_other_numbers_and_repeat_after_a_seed(notebook):
    notebook.run(DRAWS)
    notebook.run("""
        def together():
            global rng
            random.seed(5); np.random.seed(5); own.seed(6); holder.state.seed(7); rng = np.random.default_rng(5)
            streams = [pm.imap(draw, range(20)) for _ in "ab"]
            return [*pm.map(draw, range(20)), *streams[0], *pm.map(draw, range(20)), *streams[1]]
        first = together()
        assert all(len(set(column)) == 80 for column in zip(*first)) and together() == first
    """)


def test_a_serial_map_reads_each_item_only_when_its_turn_has_come(notebook):
    notebook.run("""
        log = []
        def source():
            for n in range(3): yield log.append(f"read {n}") or n
        stream = pm.imap(lambda n: log.append(f"ran {n}"), source(), serial=True)
        assert log == [] and next(stream) is None and log == ["read 0", "ran 0"]
        stream.close()
        log.clear(), pm.map(lambda n: log.append(f"ran {n}"), source(), serial=True)
        assert log == [f"{verb} {n}" for n in range(3) for verb in ("read", "ran")]
    """)


@pytest.mark.local
@pytest.mark.parametrize(
    "job",
    [
        "pm.map(table.get, [1])",
        "list(pm.imap(table.get, [1]))",
        "pm.map(table.get, [1], serial=True)",
        "%%parallel\nfor i in [1]: print(len(table) + i)",
    ],
)
def test_a_finished_job_frees_its_data_without_a_collection(notebook, job):
    """Jobs that lingered would also change the counts of references by which the search for patches is spared."""
    notebook.run("""
        import gc, weakref
        class Table(dict): pass
        table = Table()
        alive = weakref.ref(table)
        gc.disable()
    """)
    try:
        notebook.run(job)
        notebook.run("del table\npm.map(abs, [1])\nassert alive() is None")
    finally:
        notebook.run("gc.enable()")


def test_a_resumed_stream_is_not_stopped_when_its_earlier_iterator_is_collected(notebook):
    notebook.run("""
        import gc
        class Negate:
            def __getstate__(self):  # so that the collector runs while the job resumes
                gc.collect()
            def __call__(self, n):
                return -n
        gc.disable()
        try:
            cycle = [pm.imap(Negate(), range(6), window=1)]
            cycle.append(cycle)
            got = [next(cycle[0])]
            pm.last_job().cancel()
            del cycle
            got += pm.last_job().resume()
        finally:
            gc.enable()
        assert got == [0, -1, -2, -3, -4, -5]
    """)
