"""`map`, `starmap` and `imap`, and the items' random streams."""

import pytest

pytestmark = pytest.mark.engines("forkserver", "spawn", "dask")


def test_any_iterable_gives_the_serial_answer(kernel):
    kernel.run("""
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


def test_a_reused_buffer_is_sent_as_it_was_when_taken(kernel):
    kernel.run("""
        import numpy as np
        def frames(size):
            buffer = np.zeros(size)
            for i in range(60):
                buffer[:] = i
                yield buffer
        for size in (3, 50_000):
            assert [frame[-1] for frame in pm.map(lambda frame: frame, frames(size))] == list(range(60))
    """)


def test_a_stream_reads_only_as_far_as_its_window(kernel):
    kernel.run("""
        import itertools
        for window, most in ((6, 6), (None, 1200)):
            source = itertools.count()
            stream = pm.imap(abs, source, window=window)
            assert list(itertools.islice(stream, 9)) == list(range(9)) and next(source) <= 9 + most
            del stream
    """)
    assert "busy" not in kernel.run("%workers").stdout


def test_a_stream_of_large_items_is_bounded_in_bytes(kernel):
    kernel.run("""
        import numpy as np
        taken = 0
        def frames():
            global taken
            for taken in range(1, 400): yield np.zeros(1_000_000)
        stream = pm.imap(lambda frame, i: time.sleep(0 if i else 2), frames(), range(400), workers=2)
        next(stream)
        assert taken < 50, taken
        stream.close()
    """)


def test_an_unordered_stream_yields_what_is_ready(kernel):
    kernel.run("""
        def work(i):
            while i == 0 and not os.path.exists("go"): time.sleep(0.01)
            return i
        stream = pm.imap(work, range(4), ordered=False, workers=2)
        early = [next(stream) for _ in range(3)]
        open("go", "w").close()
        assert sorted(early) == [1, 2, 3] and list(stream) == [0]
    """)


def test_a_stream_yields_what_came_before_a_failure(kernel):
    kernel.run("""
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


def test_jobs_share_the_pool(kernel):
    kernel.run("""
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
def test_a_mistake_is_named(kernel, call, error, words):
    assert words in kernel.run(call, raises=error).message


DRAW = """
    import random, numpy as np, torch
    from numpy.random import rand
    class Holder: pass
    def reseed():
        global rng, own, holder, twister
        random.seed(1); np.random.seed(1); torch.manual_seed(1)
        rng, own, holder = np.random.default_rng(1), random.Random(2), Holder()
        holder.state, twister = np.random.RandomState(3), torch.Generator().manual_seed(4)
    def draw(_):
        ours = random.random(), rand(), rng.random(), rng.spawn(1)[0].random(), own.random(), holder.state.rand()
        return *ours, *(torch.rand((), dtype=torch.float64, generator=g).item() for g in (None, twister))
"""


@pytest.mark.parametrize("items", ["range(30)", "range(4200)", "(x for x in range(2100))"])
def test_random_numbers_differ_by_item_and_not_by_worker_count(kernel, items):
    kernel.run(DRAW)
    output = kernel.run(f"""
        reseed(); one = pm.map(draw, {items}, workers=1)
        reseed(); three = pm.map(draw, {items}, workers=3)
        again = pm.map(draw, {items}, workers=3)
        assert one == three
        assert all(len(set(column)) == 2 * len(one) for column in zip(*one, *again))
    """)
    assert output.stderr == ""


def test_a_seed_fixes_the_streams_and_leaves_the_kernels_generators(kernel):
    kernel.run(DRAW)
    kernel.run("""
        reseed(); expected = draw(0); reseed()
        first = pm.map(draw, range(4), seed=5)
        assert draw(0) == expected and first == pm.map(draw, range(4), seed=5) != pm.map(draw, range(4), seed=6)
    """)


def test_only_generators_that_were_drawn_from_advance(kernel):
    kernel.run(DRAW)
    kernel.run("""
        reseed(); expected = draw(0); reseed()
        pm.map(lambda x: (rng.random() if x == 17 else 0, own is None, holder is None, torch.ones(1)), range(20))
        assert [a == b for a, b in zip(draw(0), expected)] == [True, True, False, True, True, True, True, True]
    """)
