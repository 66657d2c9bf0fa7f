"""Each fault costs at most its own item, and the message names it."""

import pytest

TROUBLE = """
    import ctypes, signal, socket, threading
    def crash(): ctypes.string_at(0)
    def refuse(): raise ValueError("no good")
    class AtPickle:
        def __init__(self, act): self.act = act
        def __reduce__(self): self.act()
    class AtUnpickle:
        def __init__(self, act): self.act = act
        def __reduce__(self): return self.act, ()
    def note(i):
        with io.FileIO("runs", "a") as runs: runs.write(b"%d " % i)
    def runs(): return sorted(map(int, open("runs").read().split()))
"""

FAULTS = [
    ("os.kill(os.getpid(), signal.SIGKILL)", "WorkerDied", ["SIGKILL"]),
    ("time.sleep(0.5) or os.kill(os.getpid(), signal.SIGKILL)", "WorkerDied", ["SIGKILL", "last seen at `", "line 2"]),
    ("os.kill(os.getpid(), signal.SIGTERM)", "WorkerDied", ["SIGTERM", "line 2"]),
    ("crash()", "WorkerDied", ["SIGSEGV", "at `def crash(): ctypes.string_at(0)` in cell [", "work, at `"]),
    ("os.abort()", "WorkerDied", ["SIGABRT", "line 2"]),
    ("os._exit(3)", "WorkerDied", ["exit code 3", "line 2"]),
    ("sys.exit(3)", "WorkerDied", ["sys.exit(3)", "line 2"]),
    ("socket.socket()", "CannotSend", ["a socket"]),
    ("AtPickle(refuse)", "CannotSend", ["no good"]),
    ("AtPickle(crash)", "WorkerDied", ["SIGSEGV while its result was pickled"]),
    ("AtPickle(sys.exit)", "WorkerDied", ["while its result was pickled"]),
    ("AtUnpickle(refuse)", "CannotSend", ["cannot be unpickled in the kernel", "no good"]),
    ("AtUnpickle(sys.exit)", "CannotSend", ["cannot be unpickled in the kernel"]),
    ("threading.Event().wait()", "ItemTimeout", ["timeout of 1 s", "line 2"]),
    ("ctypes.PyDLL(None).sleep(600)", "ItemTimeout", ["line 2"]),
    ("__import__('re').match('(a*)*b', 'a' * 99)", "ItemTimeout", ["line 2"]),
    ("sum(range(10**15))", "ItemTimeout", ["line 2"]),
]


@pytest.mark.parametrize(("fault", "error", "words"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_fault_deep_in_a_fast_chunk_costs_its_item_alone(kernel, fault, error, words):
    kernel.run(TROUBLE)
    kernel.run(
        f"def work(name):\n    return {fault} if name == 'n7777' else name\nnames = [f'n{{i}}' for i in range(9000)]"
    )
    timeout = "timeout=1" if error == "ItemTimeout" else ""
    output = kernel.run(f"pm.map(work, names, workers=2, {timeout})", raises=error)
    assert all(word in output.traceback for word in ["item 7777 ('n7777')", *words]), output.traceback
    assert "parallel_magics/" not in output.traceback
    listed = kernel.run(f"""
        assert [(f.index, f.item) for f in pm.last_job().failures] == [(7777, "n7777")]
        got = pm.map(work, names, workers=2, errors="continue", {timeout})
        failure = got.pop(7777)
        assert got == names[:7777] + names[7778:] and type(failure.error) is pm.{error}
        assert pm.last_job().failures == [failure] and len(pm.last_job().results) == 8999
    """).stderr
    assert "1 of 9,000 items failed" in listed and "item 7777" in listed
    kernel.run("pm.map(abs, [1, 2], workers=2)")  # a worker is replaced only when there is work for it
    kernel.run("assert sum(row['state'] != 'dead' for row in pm.snapshot()['workers']) == 3")


@pytest.mark.parametrize("form", ["items", "iter(lambda rest=iter(items): next(rest), None)"])
def test_an_item_that_cannot_cross_costs_itself_alone(kernel, form):
    kernel.run(TROUBLE)
    kernel.run(f"""
        bad = {{50: socket.socket(), 51: AtUnpickle(refuse), 170: AtUnpickle(crash), 299: AtUnpickle(sys.exit)}}
        items = [bad.get(i, [i]) for i in range(300)]
        got = pm.map(lambda item: note(item[0]) or item[0], {form}, workers=2, errors="continue")
        assert [g for g in got if type(g) is int] == runs() == [i for i in range(300) if i not in bad]
        errors = {{f.index: type(f.error).__name__ for f in pm.last_job().failures}}
        assert errors == {{50: "CannotSend", 51: "ValueError", 170: "WorkerDied", 299: "WorkerDied"}}, errors
        assert all(got[i].item is bad[i] for i in bad)
        items[50] = items[51] = items[299] = [0]
    """)
    message = kernel.run(f"pm.map(len, {form}, chunk=99, workers=1)", raises="WorkerDied").message
    assert "item 170" in message and "SIGSEGV while the item was unpickled" in message


@pytest.mark.parametrize(("act", "error"), [("refuse", "ValueError"), ("crash", "WorkerDied")])
def test_shared_data_that_cannot_be_loaded_is_one_error(kernel, act, error):
    kernel.run(f"{TROUBLE}\n    model = AtUnpickle({act})")
    output = kernel.run("pm.map(lambda _: model, range(500), errors='continue', retries=3, timeout=99)", error)
    assert "while it loaded the job's functions and data" in output.traceback
    kernel.run("assert pm.map(abs, [-1]) == [1]")


def test_an_input_that_raises_keeps_what_came_before(kernel):
    kernel.run("def source():\n    yield from range(5)\n    raise OSError('broke')")
    kernel.run("pm.map(abs, source())", raises="OSError")
    kernel.run("assert pm.last_job().results == {i: i for i in range(5)}")
    assert "cannot be read on" in kernel.run("pm.last_job().resume()", raises="ParallelError").message
    listed = kernel.run("*good, bad = pm.map(abs, source(), errors='continue')").stderr
    assert "read no further" in listed
    kernel.run("""
        assert good == [0, 1, 2, 3, 4] and (bad.index, type(bad.error)) == (5, OSError)
        def plain(results): return [type(r.error) if isinstance(r, pm.Failure) else r for r in results]
        assert plain(pm.map(abs, map(int, "1x3"), errors="continue")) == [1, ValueError, 3]
        assert plain(pm.imap(pow, map(int, "1x3"), [1, 2, 3], errors="continue")) == [1, ValueError]
        (closed := open(os.devnull)).close()
        for serial in (False, True):
            assert len(pm.map(len, iter(closed.readline, None), errors="continue", serial=serial)) == 100
        assert plain(pm.map(abs, map(int, "1x3"), errors="continue", serial=True)) == [1, ValueError, 3]
        assert plain(pm.map(abs, source(), errors="continue", serial=True)) == [0, 1, 2, 3, 4, OSError]
    """)


def test_a_job_that_goes_on_runs_no_finished_item_twice(kernel):
    kernel.run(TROUBLE)
    kernel.run("""
        def note(i):
            with open(f"run {i}", "a") as file: file.write(f"{i} ")
        def runs(): return [int(word) for i in range(400) for word in open(f"run {i}").read().split()]
        got = pm.map(lambda i: note(i) or (i % 100 == 57 and os._exit(1)), range(400), errors="continue", chunk=90)
        assert runs() == list(range(400)) and [f.index for f in pm.last_job().failures] == [57, 157, 257, 357]
    """)


@pytest.mark.local
def test_a_crash_does_not_repeat_items_whose_writes_cannot_be_undone(kernel):
    """The shared data is large, so that the worker checks it seldom, and dies with finished items unchecked."""
    kernel.run(TROUBLE)
    kernel.run("""
        import types
        table = [types.SimpleNamespace(value=i) for i in range(30_000)]
        def work(i):
            if i == 150: os._exit(1)
            note(i)
            return table[i].value
        note(150)  # the system counts no further bytes for a page that is waiting to be written
        pm.map(work, range(200), errors="continue", workers=1)
        assert runs() == list(range(200))
    """)


@pytest.mark.local
def test_a_slow_item_is_not_lost_to_the_crash_of_the_next(kernel):
    kernel.run("pm.map(lambda i: os._exit(1) if i else time.sleep(0.15), range(2), chunk=2, workers=1)", "WorkerDied")
    kernel.run("assert pm.last_job().results == {0: None}")


@pytest.mark.local
def test_the_out_of_memory_killer_is_named(kernel):
    """No test may exhaust the machine's memory, so the system's count of victims is faked."""
    kernel.run("""
        from unittest import mock
        def work(_): open("victim", "w").close(), os.kill(os.getpid(), 9)
        real = sys.modules["parallel_magics.system.machine"].oom_kills()
        with mock.patch("parallel_magics.system.machine.oom_kills", lambda: real + os.path.exists("victim")):
            [failure] = pm.map(work, [0], errors="continue")
        assert "SIGKILL from the out-of-memory killer" in str(failure.error)
        def score(whose): return int(open(f"/proc/{whose()}/oom_score_adj").read())
        assert pm.map(score, [os.getpid, os.getppid]) == [min(1000, score(os.getpid) + more) for more in (500, 450)]
        def work(_): open("second", "w").close(), os.kill(os.getppid(), 9), time.sleep(600)
    """)
    told = kernel.run(
        """
        with mock.patch("parallel_magics.system.machine.oom_kills", lambda: real + 9 * os.path.exists("second")):
            pm.map(work, [0])
        """,
        raises="ParallelError",
    )
    assert "starts workers has ended" in told.message and "out-of-memory killer" in told.message
    kernel.run("assert pm.map(abs, [-1]) == [1]")


@pytest.mark.local
def test_a_worker_that_dies_while_it_starts_costs_nothing(new_kernel, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import os\n"
        "def die_once(setsid=os.setsid):\n"
        "    if os.path.exists('always') or not os.path.exists('died'): open('died', 'w').close(), os.abort()\n"
        "    setsid()\n"
        "os.setsid = die_once"
    )
    new_kernel.run("""
        os.environ["PYTHONPATH"] = os.path.abspath("site")
        assert pm.map(abs, [-1, -2], workers=1) == [1, 2] and os.path.exists("died")
        open("always", "w").close()
        %workers stop
    """)
    output = new_kernel.run("pm.map(abs, range(99), errors='continue')", raises="ParallelError")
    assert "Workers cannot start: they end with SIGABRT" in output.message


def test_retries_follow_any_fault_and_draw_other_numbers(kernel):
    kernel.run(TROUBLE)
    kernel.run("""
        import random
        def flaky(i):
            note(i)
            if runs().count(i) <= 2: [refuse, crash, lambda: time.sleep(600), int][i]()
            return i
        assert pm.map(flaky, range(4), retries=2, timeout=1) == [0, 1, 2, 3]
        assert runs() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3]
        assert pm.map(lambda i: refuse() if random.random() < 0.5 else i, range(40), retries=40) == list(range(40))
    """)
    output = kernel.run("os.remove('runs')\npm.map(lambda i: note(i) or refuse(), [7], retries=2)", raises="ValueError")
    assert "tried 3 times" in output.traceback
    kernel.run("assert runs() == [7, 7, 7]")


def test_a_timeout_counts_each_item_alone_and_spares_the_workers_state(kernel):
    kernel.run("""
        class SlowToLoad:
            def __reduce__(self): return time.sleep, (1.5,)
        data, pid = SlowToLoad(), pm.per_worker(lambda: [os.getpid()])
        def work(seconds): return data, time.sleep(seconds), pid()[0]
        got = pm.map(work, [0.3] * 5 + [600, 0], workers=1, chunk=7, timeout=1, errors="continue")
        assert [f.index for f in pm.last_job().failures] == [5] and got[0] == got[6]
        del pid
    """)


def test_a_timeout_holds_while_nobody_reads_the_stream(kernel):
    kernel.run("""
        stream = pm.imap(time.sleep, [2.5], timeout=0.3, errors="continue")
        time.sleep(4)
        assert isinstance(next(stream).error, pm.ItemTimeout)
    """)


def test_a_loop_leaves_out_what_fails(kernel):
    kernel.run(TROUBLE)
    body = """
        out, total = [], 0
        for i in range(9):
            value = None if i == 6 else {1: refuse, 2: crash, 4: lambda: time.sleep(600)}.get(i, int)() + i
            total += value
            out.append(value)
            print(i)
        after = True
    """
    output = kernel.parallel(body, "--errors continue --timeout 1")
    assert output.stdout.split() == list("03578") and "4 of 9 items failed, and were left out" in output.stderr
    kernel.run("""
        assert (out, total, i, after) == ([0, 3, 5, 7, 8], 23, 8, True)
        errors = {f.item: type(f.error) for f in pm.last_job().failures}
        assert errors == {1: ValueError, 2: pm.WorkerDied, 4: pm.ItemTimeout, 6: TypeError}
        assert list(pm.last_job().results) == [0, 3, 5, 7, 8]
        halves = %parallel --errors continue [6 // n for n in (3, 0, 2)]
        assert halves == [2, 3] and pm.last_job().results == {0: 2, 2: 3}
    """)


def test_a_loop_retries_on_a_fresh_copy_of_its_item(kernel):
    kernel.run(TROUBLE)
    body = """
        rows = [[i] for i in range(40)]
        for row in rows:
            row.append("seen")
            note(row[0])
            if row[0] % 9 == 0 and runs().count(row[0]) == 1: refuse()
    """
    kernel.parallel(body, "--retries 1")
    kernel.run("assert rows == [[i, 'seen'] for i in range(40)]")


def test_a_map_in_the_kernel_or_in_a_worker_has_the_same_policies(kernel):
    kernel.run("""
        def inner(_): return [getattr(r, "index", r) for r in pm.map(lambda n: 6 // n, [3, 0], errors="continue")]
        assert pm.map(inner, [0]) == [[2, 1]]
        tries = []
        assert pm.map(lambda n: tries.append(n) or 1 // (len(tries) - 1), [5], retries=1, serial=True) == [1]
    """)


STALL = """
    import ctypes, subprocess, threading
    from unittest import mock
    sooner = mock.patch("parallel_magics.telemetry.stalls.LEAST_SECONDS", 3)
    def deadlock():
        mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
        libc.pthread_mutex_lock(mutex); libc.pthread_mutex_lock(mutex)
"""


@pytest.mark.local
def test_a_stall_is_told_in_the_running_cell_and_the_item_goes_on(kernel):
    """Until one item has finished, a sleep may last three times as long as another stall."""
    kernel.run(STALL)
    kernel.run("""
        SPIN = "import time\\nend = time.time() + 14\\nwhile time.time() < end: pass"
        def work(kind):
            if kind == "asleep": return ctypes.PyDLL(None).sleep(14)
            exec(SPIN, {}) if kind == "busy" else subprocess.run([sys.executable, "-c", SPIN])
    """)
    told = kernel.run("with sooner: assert pm.map(work, ['busy', 'asleep', 'child'], workers=3)[1] == 0").stderr
    assert told.count("has stalled") == 1 and "item 1 ('asleep')" in told and "sleep(14)` in cell [" in told


@pytest.mark.local
def test_stacks_show_a_native_deadlock(kernel):
    kernel.run(STALL)
    kernel.run("""
        def wärte(): threading.Event().wait()
        def work(i): open(str(i), "w").close(); wärte() if i else (lambda: deadlock())()
        stream = pm.imap(work, range(2), workers=2)
        while len(os.listdir()) < 2: time.sleep(0.05)
        time.sleep(0.5)
    """)
    shown = kernel.run("%workers stacks").stdout
    assert "on item 0\n  deadlock, at `libc.pthread_mutex_lock" in shown and "  wärte, at `" in shown
    kernel.run(
        "sooner.start()\nwhile sum(row['state'] == 'stalled' for row in pm.snapshot()['workers']) < 2: time.sleep(1)"
    )
    assert kernel.run("time.sleep(2)\n%workers").stdout.count("stalled") == 2
    waits = kernel.run(
        "pm.map(abs, [1], workers=2)",
        raises="KeyboardInterrupt",
        on_stderr=lambda _: kernel.manager.interrupt_kernel(),
    )
    assert "every worker has stalled in another job" in waits.stderr
    kernel.run("sooner.stop()\ndel stream\nassert pm.map(abs, [-1]) == [1]")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("timeout=0", "more than 0"),
        ("timeout=float('nan')", "more than 0"),
        ("retries=-1", "from 0 to 1000"),
        ("errors='ignore'", "raise or continue"),
        ("chunk=10**12", "chunk must be from 1"),
        ("gpus='first'", "gpus takes all"),
    ],
)
@pytest.mark.local
def test_an_absurd_option_is_refused(kernel, option, words):
    assert words in kernel.run(f"pm.map(abs, [1], {option})", raises="ValueError").message
