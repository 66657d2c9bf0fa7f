"""Streams keep to their bounds, and nothing of ours is left behind."""

import os
import subprocess
import sys
import textwrap

import psutil
import pytest

PEAK = """
    import ctypes, gc, itertools, psutil, threading, numpy as np
    def held():
        '''The kernel's own memory, and the shared memory that it maps or holds open.'''
        ctypes.CDLL(None).malloc_trim(0)  # one small object can pin a heap of freed frames
        me = psutil.Process()
        maps = [line.split()[0].split("-") for line in open("/proc/self/maps") if "memfd:parallel" in line]
        files = 0
        for fd in os.listdir("/proc/self/fd"):
            try: files += os.stat(f"/proc/self/fd/{fd}").st_size * ("memfd:" in os.readlink(f"/proc/self/fd/{fd}"))
            except OSError: pass
        mapped = sum(int(end, 16) - int(start, 16) for start, end in maps)
        return (me.memory_info().rss - me.memory_info().shared + files + mapped) / 1e6
"""


def test_memory_is_flat_over_a_million_items(new_kernel):
    new_kernel.run(PEAK)
    new_kernel.run("""
        stream = pm.imap(lambda x: x + 1, itertools.count(), workers=2)
        marks = [sum(itertools.islice(stream, 100_000)) and held() for _ in range(10)]
        assert max(marks) < marks[0] + 25, marks
        del stream
    """)
    body = """
        marks, total = [], 0
        for x in itertools.count():
            total += x + 1
            if total and x % 100_000 == 0: marks.append(total and held())
            if len(marks) > 10: break
    """
    new_kernel.parallel(body, "--allow-break --ordered held")
    new_kernel.run("assert max(marks) < marks[1] + 25, marks")


@pytest.mark.parametrize(
    "stream",
    [
        "pm.imap(lambda frame: frame[::-1].copy(), (np.full(SHAPE, i % 9, 'u1') for i in itertools.count()))",
        "pm.imap(lambda i: np.full(SHAPE, i % 9, 'u1'), range(1_000_000))",
    ],
)
def test_memory_is_bounded_over_video_frames(new_kernel, stream):
    new_kernel.run(PEAK)
    new_kernel.run(f"""
        SHAPE, before, marks = (1080, 1920, 3), held(), []
        for i, frame in enumerate(itertools.islice({stream}, 400)):
            assert frame[5, 5, 0] == i % 9
            time.sleep(1 if i in (70, 300) else 0)
            marks += [held() - before] * (i % 10 == 0)
        assert max(marks) < 800, marks
        del frame
        pm.map(abs, [1])
        for _ in range(50):
            gc.collect()
            if held() < before + 100: break
            time.sleep(0.1)
        assert held() < before + 100, held() - before
    """)


def test_dropping_a_stream_ends_it_and_the_one_that_feeds_it(kernel):
    kernel.run("""
        import itertools
        def source():
            try: yield from itertools.count()
            finally: open("closed", "w").close()
        def work(i): return time.sleep(600 if i == 3 else 0) or i
        stream = pm.imap(abs, pm.imap(work, source(), window=4, workers=3), window=1, workers=3)
        assert next(stream) == 0
        del stream
        assert os.path.exists("closed")
    """)
    assert "busy" not in kernel.run("%workers").stdout


def test_idle_workers_exit_unless_they_hold_state(new_kernel):
    new_kernel.run("""
        import psutil
        sys.modules["parallel_magics.pool.watchdog"].IDLE_SECONDS = 1
        state = pm.per_worker(lambda: [])
        def meet(i):
            io.FileIO(str(i), "w").close()
            while not os.path.exists(str(1 - i)): time.sleep(0.01)
            return i or state(), os.getpid()
        (_, holder), (_, other) = pm.map(meet, range(2), workers=2)
        while psutil.pid_exists(other): time.sleep(0.1)
        time.sleep(2)
        assert psutil.pid_exists(holder)
        del state
        __import__("gc").collect()
        pm.map(time.sleep, [0.5] * 4, workers=2)
        while psutil.Process().children(): time.sleep(0.1)
        assert pm.map(abs, [-1]) == [1]
    """)


@pytest.mark.parametrize("end", ["kill", "restart"])
@pytest.mark.engines("forkserver", "spawn")
def test_nothing_outlives_the_kernel(new_kernel, end):
    before = set(os.listdir("/dev/shm"))
    new_kernel.run("""
        import ctypes, subprocess, numpy as np
        table = np.ones(1_000_000)
        def work(name):
            subprocess.Popen(["sleep", "600"]), open(name, "w").close(), ctypes.PyDLL(None).sleep(600 * int(table[0]))
        stream, pool = pm.imap(work, ["a"], workers=2), pm.Pool(1)
        pool.apply_async(work, ["b"])
        while not (os.path.exists("a") and os.path.exists("b")): time.sleep(0.05)
    """)
    family = new_kernel.process.children(recursive=True)
    files = {
        path
        for each in family
        for path in (*(f.path for f in each.open_files()), *(m.path for m in each.memory_maps()))
    }
    new_kernel.process.kill() if end == "kill" else new_kernel.manager.restart_kernel()
    alive = psutil.wait_procs(family, timeout=5)[1]
    assert len(family) >= 7 and [each for each in alive if each.status() != "zombie"] == []
    assert not {f"/dev/shm/{name}" for name in set(os.listdir("/dev/shm")) - before} & files


def test_jobs_work_with_few_descriptors_and_no_room_in_dev_shm(tmp_path, start_method, monkeypatch):
    monkeypatch.setenv("PARALLEL_MAGICS_START_METHOD", start_method)
    script = """
        import resource, psutil, numpy as np, parallel_magics as pm
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        table = np.ones(12_000_000)
        def work(row): return row + table[0], row[0] == 7 and [m.path for m in psutil.Process().memory_maps()]
        rows = [np.full(9000, i) for i in range(3000)]
        for got in (pm.map(work, rows, chunk=1), list(pm.imap(work, (row for row in rows), chunk=1))):
            assert [row[0] for row, _ in got] == list(range(1, 3001))
            assert got[7][1] and not [path for path in got[7][1] if path.startswith("/dev/shm")]
        with pm.Executor(2) as executor:
            assert sum(each.result() for each in [executor.submit(len, row) for row in rows]) == 27_000_000
        held = [open("/dev/null") for _ in range(1000 - psutil.Process().num_fds())]
        try: pm.map(abs, [1], workers=30)
        except pm.ParallelError as error: print(error)
        for file in held: file.close()
        assert pm.map(abs, [-1]) == [1]
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=150)
    assert done.returncode == 0 and "Ask for fewer workers" in done.stdout, done.stderr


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


def test_a_raised_recursion_limit_does_not_crash_the_kernel(new_kernel):
    new_kernel.run("""
        sys.setrecursionlimit(10**7)
        nest = []
        for _ in range(300_000): nest = [nest]
        assert pm.map(lambda _: len(nest), [0]) == [1]
    """)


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
def test_deep_graphs_cross_both_ways(notebook, name):
    notebook.run(DEEP[name])
    notebook.run("""
        def length(node):
            count = 0
            while node is not None: node, count = step(node), count + 1
            return count
        assert pm.map(lambda _: length(start), [0]) == pm.map(length, [start]) == [20_000]
        assert length(pm.map(lambda node: node, (start for _ in [0]))[0]) == 20_000
    """)
