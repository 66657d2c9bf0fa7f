"""`pm.Pool` and `pm.Executor`, beside the standard library's where that can run the same code."""

import subprocess
import sys
import textwrap

import pytest

SAME_AS_STANDARD = """
import itertools, multiprocessing as mp, os, pickle, sys, threading, time
import concurrent.futures as cf

def square(x): return x * x
def invert(x): return 1 / x
def pid(_): return os.getpid()
def keywords(a, b=0): return a, b
def broken():
    yield 1
    raise KeyError("input")
def attempt(call):
    try: return call()
    except BaseException as error: return type(error).__name__

def with_pool(Pool):
    with Pool(2) as pool:
        yield pool.map(square, range(50)), pool.map(square, iter([1, 2]), 1)
        yield pool.map(square, []), pool.map(len, {"a": 1})
        yield pool.starmap(pow, [(2, 3), [3, 2]]), pool.apply(keywords, (1,), {"b": 2}), pool.apply(list)
        yield list(pool.imap(square, (x for x in range(3000)), 7)), sorted(pool.imap_unordered(square, range(9)))
        yield attempt(lambda: pool.map(invert, [1, 0])), attempt(lambda: pool.apply(invert, [0]))
        for stream in (pool.imap(invert, [1, 0, 2]), pool.imap(square, broken())):
            yield [attempt(stream.next) for _ in range(4)]
        slow, seen = pool.apply_async(time.sleep, [1]), []
        yield slow.ready(), attempt(slow.successful), attempt(lambda: slow.get(0.01)), slow.wait(0.01)
        yield attempt(lambda: pool.imap(time.sleep, [0.5]).next(timeout=0.01)), slow.get(), slow.successful()
        for start, argument in itertools.product([pool.apply_async, pool.map_async], [[2], [0]]):
            result = start(invert, argument, callback=seen.append, error_callback=lambda e: seen.append(type(e)))
            yield result.wait(), result.successful(), seen.pop()
        yield pool.starmap_async(pow, [(2, 2)]).get(), attempt(pool.join), attempt(lambda: pickle.dumps(pool))
        room = threading.Semaphore(2)  # the input waits for the results
        yield [room.release() or x for x in pool.imap(square, (x for x in range(20) if room.acquire()))]
    yield attempt(lambda: pool.map(square, [1])), attempt(lambda: pool.apply_async(list)), attempt(pool.__enter__)
    pool, seen = Pool(1), []
    for x in range(20):
        (pool.apply_async if x % 3 else pool.map_async)(square, [x], callback=seen.append)
    late = pool.imap(square, iter(range(5)))
    pool.close(), pool.join(), pool.terminate()
    yield seen, list(late)
    for tasks, chunk in ((1, 1), (2, 1), (1, 3)):
        with Pool(1, maxtasksperchild=tasks) as pool: yield len(set(pool.map(pid, range(6), chunk)))
    yield [attempt(lambda: Pool(*arguments)) for arguments in ([0], [1, 5], [1, None, (), 0])]

def with_executor(Executor):
    with Executor(max_workers=2) as executor:
        futures = [executor.submit(keywords, x, b=-x) for x in range(9)] + [executor.submit(invert, 0)]
        yield len(cf.wait(futures).done), [attempt(each.result) for each in futures], isinstance(executor, cf.Executor)
        yield list(executor.map(pow, range(40), itertools.repeat(2), chunksize=7)), list(executor.map(square, []))
        stream = executor.map(invert, [1, 0, 2])
        yield [attempt(stream.__next__) for _ in range(3)], attempt(lambda: executor.map(square, [1], chunksize=0))
        yield attempt(lambda: list(executor.map(time.sleep, [0.5], timeout=0.01)))
    yield attempt(lambda: executor.submit(list)), attempt(lambda: executor.map(square, [1]))
    yield attempt(lambda: Executor(0))
    executor = Executor(1)
    futures = [executor.submit(time.sleep, 0.5) for _ in range(8)]
    while not futures[0].running() and not futures[0].done(): time.sleep(0.01)
    yield futures[0].cancel(), futures[6].cancel(), executor.shutdown(cancel_futures=True)
    yield futures[0].result(0), futures[7].cancelled()
    with Executor(1, mp.get_context("spawn"), max_tasks_per_child=2) as executor:
        yield len({executor.submit(pid, 0).result() for _ in range(4)})

if __name__ == "__main__":
    import parallel_magics as pm
    for check, theirs, ours in ((with_pool, mp.Pool, pm.Pool), (with_executor, cf.ProcessPoolExecutor, pm.Executor)):
        for expected, got in zip(list(check(theirs)), check(ours), strict=True):
            assert got == expected, (got, expected)
            print("same")
"""


def run_script(tmp_path, source):
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.engines("forkserver", "spawn")
def test_they_behave_as_the_standard_librarys(tmp_path, start_method, monkeypatch):
    monkeypatch.setenv("PARALLEL_MAGICS_START_METHOD", start_method)
    assert run_script(tmp_path, SAME_AS_STANDARD).count("same") == 30


def test_a_script_finishes_its_futures_and_leaves_its_pool(tmp_path):
    source = """
        import time, parallel_magics as pm
        pool = pm.Pool(1)
        pool.apply_async(time.sleep, [600])
        pm.Executor(1).submit(lambda: time.sleep(0.5) or print("done"))
    """
    assert run_script(tmp_path, source) == "done\n"


def test_calls_see_the_notebook_as_it_was_when_they_were_made(kernel):
    output = kernel.run("""
        import asyncio, concurrent.futures as cf
        class Point:
            def __init__(self, x): self.x = x
        table = {"n": 0}
        with pm.Executor(2) as executor:
            futures = [executor.submit(lambda: k) for globals()["k"] in range(30)]
            for table["n"] in range(30, 35): futures.append(executor.submit(lambda: table["n"]))
            assert [each.result() for each in futures] == list(range(35))
            assert type(executor.submit(Point, 1).result()) is Point
            executor.submit(print, "from a worker").result()
            assert executor.submit(lambda row: row.append(1) or row, row := []).result() == [1] and row == []
    """)
    assert (output.stdout, output.stderr) == ("from a worker\n", "")


def test_a_death_or_an_unsendable_call_fails_alone(kernel):
    kernel.run("""
        import socket
        from concurrent.futures import BrokenExecutor
        link = socket.socket()
        with pm.Executor(2) as executor:
            calls = [(os._exit, 1), (abs, -1), (str, link), (lambda _: link, 0), (abs, -2)]
            futures = [executor.submit(*call) for call in calls]
            errors = [future.exception() and type(future.exception()).__name__ for future in futures]
            assert errors == ["WorkerDied", None, "CannotSend", "CannotSend", None]
            for base in (pm.WorkerDied, BrokenExecutor): assert isinstance(futures[0].exception(), base)
            assert "_exit(1)" in str(futures[0].exception())
        pool = pm.Pool(2)
    """)
    assert "item 3 (3)" in kernel.run("pool.map(lambda i: i == 3 and os._exit(1), range(9))", "WorkerDied").message
    kernel.run("pending = pool.apply_async(time.sleep, [600])\nassert pool.map(abs, [-1]) == [1]\npool.terminate()")
    assert "terminated" in kernel.run("pending.get()", raises="ParallelError").message


def test_a_callback_may_wait_for_the_thread_that_submits(kernel):
    kernel.run("""
        import threading
        lock, seen = threading.Lock(), []
        def keep(value):
            with lock: seen.append(value)
        with pm.Pool(2) as pool:
            with lock:
                pool.apply_async(abs, [1], callback=keep)
                time.sleep(1)
                last = pool.apply_async(abs, [2], callback=keep)
            last.wait()
        assert seen == [1, 2]
    """)


def test_what_the_initializer_sets_is_left_alone(kernel, tmp_path):
    (tmp_path / "holder.py").write_text("value = None\ndef get(): return value")
    output = kernel.run("""
        import holder, random, socket, numpy as np
        model, count, state, scale = socket.socket(), -1, {}, 1
        class Config: level = None
        def start(word):
            global model, count
            model, count, state["word"], Config.level, holder.value, look.extra = Config(), 0, word, 3, 4, 5
            os.environ["OWN"] = "6"
            random.seed(7); np.random.seed(7)
            print("started")
        def look(_):
            global count
            count += 1
            elsewhere = Config.level, holder.get(), look.extra, os.environ["OWN"]
            return isinstance(model, Config), count, state["word"], *elsewhere, scale
        def draw(_): return random.random(), np.random.rand()
        with pm.Pool(1, start, ["hi"]) as pool:
            assert pool.map(look, range(2)) == [(True, n, "hi", 3, 4, 5, "6", 1) for n in (1, 2)]
            scale = 10
            assert pool.apply(look, [0]) == (True, 3, "hi", 3, 4, 5, "6", 10)
            assert pm.map(look, [0], pool=pool) == [(True, 4, "hi", 3, 4, 5, "6", 10)]
            drawn = [pool.apply(draw, [0]), *pool.map(draw, [0])]
            random.seed(7); np.random.seed(7)
            assert drawn == [draw(0), draw(0)]
            words = %parallel --pool pool [state["word"] * n for n in (1, 2)]
            assert words == ["hi", "hihi"]
            pool.apply_async(os._exit, [1]).wait()
            assert pool.apply(look, [0])[1] == 1
        with pm.Pool(2) as pool:
            assert len({*pool.map(draw, range(9)), *pool.map(draw, range(9))}) == 18
        del sys.modules["holder"]
    """)
    assert (output.stdout, output.stderr) == ("started\n" * 2, "")


@pytest.mark.parametrize("library", ["multiprocessing", "multiprocessing.get_context('spawn')", "multiprocess"])
def test_locks_queues_and_shared_values_pass_through_initargs(kernel, library):
    kernel.run(f"""
        import multiprocess, multiprocessing
        mp = {library}
        ours, theirs = mp.Pipe()
        things = mp.Lock(), mp.Queue(), mp.Value("i", 0), mp.RawArray("d", 40), mp.Event(), mp.Barrier(2), theirs
        def start(*given):
            global lock, queue, counter, cells, event, barrier, pipe
            lock, queue, counter, cells, event, barrier, pipe = given
        def work(i):
            with lock:
                before = cells[0]; time.sleep(0.002); cells[0] = before + 1
            with counter.get_lock(): counter.value += i
            queue.put(i)
        pool = pm.Pool(2, start, things)
        pool.map(work, range(40))
        assert sorted(pool.map(lambda _: barrier.wait(30), range(2), 1)) == [0, 1]
        waiting = pool.apply_async(lambda: event.wait(30) and pipe.send("set"))
        things[4].set()
        assert ours.recv() == "set"
        with things[0]: assert pool.apply(lambda: lock.acquire(timeout=0.3)) is False
        assert sorted(things[1].get(timeout=30) for _ in range(40)) == list(range(40))
        pool.apply_async(lambda: lock.acquire() and os._exit(1)).wait()
        assert things[0].acquire(timeout=30)
        pool.apply(lambda: [queue.put(i) for i in range(200)])
        pool.close(); pool.join()
        assert [things[1].get(timeout=30) for _ in range(200)] == list(range(200))
        assert (things[2].value, things[3][0]) == (780, 40)
    """)
    assert "initargs" in kernel.run("pm.map(lambda _: ours, [0])", raises="CannotSend").message


def test_a_closed_pool_lets_its_initializers_and_threads_finish(kernel):
    kernel.run("""
        import multiprocessing as mp, threading
        def serve(tasks, results):
            while (n := tasks.get()) is not None: results.put(2 * n)
        tasks, results = mp.Queue(), mp.Queue()
        pool = pm.Pool(2, serve, (tasks, results))
        for n in (1, 2, 3, None, None): tasks.put(n)
        pool.close()
        assert sorted(results.get(timeout=60) for _ in range(3)) == [2, 4, 6]
        pool.join()
        def later(): time.sleep(0.5), open("saved", "w").close()
        with pm.Executor(1) as executor: executor.submit(lambda: threading.Thread(target=later).start())
        assert os.path.exists("saved")
    """)


def test_a_worker_knows_that_it_is_one(kernel):
    kernel.run("""
        import multiprocessing as mp
        def who(): return mp.current_process().name, mp.current_process()._identity, mp.parent_process().pid
        with pm.Pool(1) as pool: assert pool.apply(who) == ("PoolWorker-1", (1,), os.getpid())
    """)


def test_a_managers_proxies_cross(kernel):
    kernel.run("""
        import multiprocessing
        with multiprocessing.Manager() as manager, pm.Pool(2) as pool:
            shared = manager.dict()
            pool.starmap(lambda d, k: d.update({k: k}), [(shared, k) for k in range(3)])
            pm.map(lambda k: shared.update({k: k}), [3])
            assert dict(shared) == {k: k for k in range(4)}
    """)


@pytest.mark.parametrize(("fault", "words"), [("1 / 0", "raised ZeroDivisionError"), ("os.abort()", "SIGABRT")])
def test_a_failing_initializer_is_one_error(kernel, fault, words):
    kernel.run(f"from concurrent.futures import BrokenExecutor\npool = pm.Pool(1, lambda: {fault})")
    for _ in range(2):
        assert words in kernel.run("pool.map(abs, [1])", raises="BrokenPool").message
    kernel.run(f"""
        try: pm.Executor(1, initializer=lambda: {fault}).submit(abs, 1).result()
        except BrokenExecutor as error: assert isinstance(error, pm.ParallelError)
        else: assert False
    """)


def test_a_pool_that_is_closed_or_dropped_leaves_nothing(new_kernel):
    new_kernel.run("""
        import multiprocessing, psutil, threading
        me, lock = psutil.Process(), multiprocessing.Lock()
        def left(): return me.num_fds(), threading.active_count(), len(me.children(recursive=True))
        pm.Pool
        before = left()
        with pm.Pool(2, lambda lock: lock.acquire(False), [lock]) as pool: pool.map(abs, [1])
        with pm.Executor(2) as executor: executor.submit(abs, 1)
        assert pm.Pool(1).apply_async(abs, [-1]).get() == 1 == pm.Executor(1).submit(abs, 1).result()
        del pool, executor
        __import__("gc").collect()
        while any(now > then for now, then in zip(left(), before)): time.sleep(0.1)
    """)


def test_the_pool_option_takes_only_a_pool(kernel):
    assert "takes a pm.Pool" in kernel.run("pm.map(abs, [1], pool=4)", raises="TypeError").message
    assert "not a variable" in kernel.run("%parallel --pool nothing [x for x in 'a']", raises="UsageError").stderr
    kernel.run("with pm.Pool(3) as pool: assert pm.map(lambda _: pm.current_worker().count, [0], pool=pool) == [3]")
    kernel.run("pm.map(abs, [1], pool=pool)", raises="ValueError")


def test_in_a_burst_of_calls_a_death_and_a_cancel_each_cost_their_own(kernel):
    kernel.run("""
        def work(n):
            with open("ran", "a") as ran: print(n, file=ran)
            while n < 2 and not os.path.exists("go"): time.sleep(0.01)
            return os._exit(1) if n == 300 else n
        with pm.Executor(2) as executor:
            futures = [executor.submit(work, n) for n in range(600)]
            cancelled = [n for n in range(500, 600, 7) if futures[n].cancel()]
            open("go", "w").close()
        rest = [n for n in range(600) if n not in cancelled]
        assert cancelled and sorted(map(int, open("ran"))) == rest
        assert isinstance(futures[rest.pop(300)].exception(), pm.WorkerDied)
        assert [futures[n].result() for n in rest] == rest
    """)
