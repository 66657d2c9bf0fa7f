"""Maps from several threads leave the interpreter as it was, and no thread of ours swallows an error."""

import contextlib
import io
import time
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest

import parallel_magics as pm
from parallel_magics.jobs.consumer import Consumer
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.run import Delivery, Kind, Run
from parallel_magics.options import Options
from parallel_magics.pool.stalls import StallWatch
from parallel_magics.transfer.shared import SharedData

CROWD = """
    import gc, threading, warnings
    from concurrent.futures import ThreadPoolExecutor
    def crowd(work, count):
        "Threads take turns as often as Python lets them."
        usual = sys.getswitchinterval()
        sys.setswitchinterval(1e-6)
        try:
            with ThreadPoolExecutor(4) as threads: return list(threads.map(work, range(count)))
        finally: sys.setswitchinterval(usual)
"""


@pytest.fixture
def crowd(notebook):
    notebook.run(CROWD)


def test_the_recursion_limit_and_the_collector_are_never_touched_for_good(notebook, crowd):
    notebook.run("""
        class Link:
            def __init__(self, after): self.after = after
            def __reduce__(self): return seen.add(sys.getrecursionlimit()) or Link, (self.after,)
        chain, seen, usual, filters = None, set(), sys.getrecursionlimit(), warnings.filters[:]
        for _ in range(50): chain = Link(chain)
        sys.setrecursionlimit(5000)
        try:
            def work(_): return pm.map(bool, [chain], private="seen")
            assert crowd(work, 40) == [[True]] * 40
            assert seen == {sys.getrecursionlimit()} == {5000} and gc.isenabled() and warnings.filters == filters
        finally: sys.setrecursionlimit(usual)
    """)


def test_each_thread_gets_its_own_function_and_its_own_settings(notebook, crowd):
    notebook.run("""
        import decimal
        def first(_): return "first", decimal.getcontext().prec
        def second(_): return "second", decimal.getcontext().prec
        def work(n):
            with decimal.localcontext(prec=n + 1): return pm.map([first, second][n % 2], [0])[0]
        assert crowd(work, 60) == [(["first", "second"][n % 2], n + 1) for n in range(60)]
    """)


def test_jobs_from_threads_draw_other_numbers(notebook, crowd):
    notebook.run("""
        import random
        def draw(_): return random.random()
        assert len({number for part in crowd(lambda _: pm.map(draw, range(3)), 40) for number in part}) == 120
    """)


def test_another_threads_job_does_not_hide_one_that_has_work_left(notebook, crowd):
    notebook.run("def work(n): return 1 // n\npm.map(work, [0])", raises="ZeroDivisionError")
    notebook.run("""
        crowd(lambda _: pm.map(abs, [-7]), 1)
        work = str
        assert pm.last_job().resume() == ["0"]
        crowd(lambda _: pm.map(abs, [-7]), 1)
        assert pm.last_job().results == {0: 7}
    """)


def test_the_watchdog_tells_of_its_fault_once_and_goes_on(notebook):
    def fail(*_):
        raise OSError("no look")

    pm.map(abs, [1])
    with (
        contextlib.redirect_stderr(told := io.StringIO()),
        mock.patch.object(StallWatch, "look", side_effect=fail) as look,
    ):
        while look.call_count < 2:
            time.sleep(0.05)
    assert told.getvalue().count("the watchdog of a pool has failed") == 1 and "OSError: no look" in told.getvalue()


class OnThreads(Run):
    """All that a further backend has to do. Items that `known` has results for do not run, as with a store."""

    where = "on threads"

    def __init__(self, spec, work, known):
        super().__init__(spec, Delivery(kind=Kind.MAP, ordered=True))
        self.threads, self.work, self.known, self.calls = ThreadPoolExecutor(2), work, known, {}

    def _advance(self):
        for future in [each for each in self.calls if each.done()]:
            index, attempt = self.calls.pop(future)
            if future.exception():
                self.fail(index, future.exception(), attempt)
            else:
                self.ledger.add_values(self.ledger.packet_of(index), index, [future.result()])
        while not self.feed.ended and not self.error and len(self.calls) < 2:
            packet = Packet(start=self.feed.taken, block=1, shared=SharedData({}))
            self.ledger.take(packet, lambda: self.feed.read_into(packet, 1, bool))  # noqa: B023
            if packet.items and packet.items[0] in self.known:
                self.ledger.add_values(packet, packet.start, [self.known[packet.items[0]]])
            else:
                self._retry(range(packet.start, packet.stop), 0)

    def _retry(self, items, attempt):
        for index in items:
            self.calls[self.threads.submit(self.work, self.ledger.packet_of(index).item(index))] = index, attempt

    def _wait(self):
        wait(self.calls, 0.1, "FIRST_COMPLETED")

    def close(self):
        self.threads.shutdown()


class Collect(Consumer):
    kind, label = Kind.MAP, "collect"

    def __init__(self, work, items, known):
        self.work, self.items, self.known, self.got = work, items, known, []

    def open_input(self):
        return Feed(self.items)

    def prepare(self, spec):
        return OnThreads(spec, self.work, self.known)

    def take(self, run, result_range):
        self.got += result_range.values
        run.consume(result_range)

    def deliver(self, job):
        job.complete()
        return self.got


def test_a_further_backend_gets_order_retries_counts_and_resuming_from_the_job():
    tries = []
    consumer = Collect(lambda n: tries.append(n) or 1 // (n != 3 or tries.count(3) > 2) * n, range(6), {1: "kept"})
    with pytest.raises(ZeroDivisionError):
        consumer.deliver(Job(consumer, Options()))
    assert consumer.got == [0, "kept", 2] and pm.snapshot()["jobs"][0]["state"] == "failed"
    assert pm.last_job().resume(retries=1) == [0, "kept", 2, 3, 4, 5] and 1 not in tries


def test_a_function_with_no_source_changes_shared_data_in_turn(notebook):
    notebook.run("""
        numbers = {}
        exec("def number(word): return time.sleep(0.1 * (word == 'a')) or numbers.setdefault(word, len(numbers))")
        assert pm.map(number, "abc", io=3) == [0, 1, 2]
        state = __import__("types").SimpleNamespace(last="")
        exec("def note(word): time.sleep(0.1 * (word == 'a')); state.last = word")
        pm.map(note, "abc", io=3)
        assert state.last == "c"
    """)


@pytest.mark.parametrize("job", ["pm.map(fetch, range(6), io=6)", "%%parallel --io 6\nfor n in range(6): fetch(n)"])
@pytest.mark.parametrize("change", ["log.append(n)", "table['all'].append(n)", "log.append(len(log))"])
def test_a_closures_changes_are_made_in_order(notebook, change, job):
    notebook.run(f"""
        def make(log, table):
            def fetch(n):
                time.sleep(0.02 * (6 - n))
                {change}
            return fetch
        fetch = make(rows := [], dict(all=rows))
    """)
    notebook.run(job)
    notebook.run("assert rows == list(range(6)), rows")
