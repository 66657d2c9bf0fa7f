"""Starts later items in workers while the kernel is still running a candidate loop's slow first item."""

import contextvars
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from parallel_magics.backends.processes.run import PoolRun
from parallel_magics.errors import UnsafeLoop
from parallel_magics.jobs import pools
from parallel_magics.jobs.job import Job
from parallel_magics.loops.candidates.warm_up import LONG_ITEM
from parallel_magics.loops.planning.comprehensions import RESULT
from parallel_magics.loops.runtime import split
from parallel_magics.loops.runtime.consumer import LoopConsumer
from parallel_magics.loops.runtime.loop import Loop
from parallel_magics.pool.context import current_context
from parallel_magics.transfer.shared import SharedData


class HeadStart:
    """A speculative job for the items after the first, which another thread starts while the first is running.

    Workers get the data as it is in the middle of the first item, so their attempts may have no outside effects. When
    the first item ends, the data is packed again. The job goes on only if that gives exactly the same bytes.
    """

    def __init__(self, make_loop: Callable[[], Loop]) -> None:
        """Start the clock. `make_loop` returns the loop from its second item on, with its variables' current values."""
        self._make_loop, self._began, self._context = make_loop, time.perf_counter(), contextvars.copy_context()
        self._lock, self._is_over = threading.Lock(), False
        self._modules: set[str] | None = None
        self._job: Job | None = None

    @property
    def has_job(self) -> bool:
        """Whether workers have started. The sampler then does not count the first item's time as serial time."""
        return self._job is not None

    def attend(self) -> bool:
        """Start the job once the first item has proved slow, and keep it going. Return False if there will be no job.

        The sampler's thread calls this at each sample.
        """
        with self._lock:
            if not self._is_over and time.perf_counter() > self._began + LONG_ITEM:
                try:
                    self._context.run(self._advance)
                except Exception:  # the data may change while it is packed; a normal job will find any real problem
                    self._is_over = True
            return not self._is_over

    def _advance(self) -> None:
        """Poll the job, or start it if the expected gain outweighs the wait for the workers."""
        if self._job:
            self._job.drive(self._job.current_run().poll)
            return
        consumer = LoopConsumer(loop := self._make_loop())
        choice, shared = pools.choose_pool(loop.options.job), None
        if self._modules is None:
            self._modules = (shared := _pack(loop)).required
        gain = (time.perf_counter() - self._began) * ((loop.feed.total or 0) - 1) * (1 - 1 / choice.workers)
        if choice.get_ready(self._modules) < gain:
            loop.packed, loop.is_early = shared or _pack(loop), True
            self._job = job = Job(consumer, loop.options.job)
            job.ledger.feed = loop.feed
            job.ledger.skip(1)
            job.drive(lambda: job.open().poll())

    def take_over(self) -> Job | None:
        """Return the job, if there is one and its data is still current. Call this when the first item has ended."""
        with self._lock:
            self._is_over, job = True, self._job
        if not (job and isinstance(job.run, PoolRun) and isinstance(job.consumer, LoopConsumer)):
            return None
        run, early = job.run, job.consumer.loop
        with suppress(Exception):
            shared = _pack(loop := LoopConsumer(self._make_loop()).loop)
            shared.add_patches(search=loop.hooks.may_patch)
            is_same_loop = loop.planned and loop.planned.identity == early.program and loop.feed.total == run.feed.total
            if is_same_loop and run.account.spec.context == current_context() and _is_same(shared, run.shared):
                loop.variables.cells.pop(RESULT, None)
                for name in loop.variables.cells:
                    early.variables.pop(name, None)
                early.variables.update(loop.variables.own())
                run.set_window(None)
                self._job = None
                return job
        return None

    def close(self) -> None:
        """Stop a job that has not been taken over."""
        with self._lock:
            self._is_over, job, self._job = True, self._job, None
        if job:
            job.give_up(GeneratorExit())


def _pack(loop: Loop) -> SharedData:
    """Pack the loop's data together with the items that may start early. May raise `UnsafeLoop` or `CannotSend`."""
    choice, program = pools.choose_pool(loop.options.job), loop.choose(loop.options.job)
    if not program or program.leaves_traces or loop.lessons.records:
        raise UnsafeLoop("It cannot be tried.")
    plan, reader = program.plan, loop.feed.reader
    if (
        plan.prologue
        or plan.breaks
        or plan.private
        or plan.copies()
        or plan.scratch
        or plan.slots.reads
        or plan.slots.paths
    ):
        raise UnsafeLoop("To send an item, the kernel must have finished those before it.")
    shared = split.pack(loop, program, choice, uses_cache=False)
    reader.ahead.extend(items := reader.read(choice.workers - 1))
    shared.add({f"item {number}": item for number, item in enumerate(items, 1)})
    if any(objects.match(shared.objects) for objects in plan.changed.values()):
        raise UnsafeLoop("The loop changes what the workers would hold.")
    return shared


def _is_same(one: SharedData, other: SharedData) -> bool:
    """Return whether two packings hold the very same objects, and the same bytes for them.

    If they do, the first item has not changed what workers were sent, and their early results are valid.
    """
    return _contents(one) == _contents(other) and one.segment.map() == other.segment.map()


def _contents(shared: SharedData) -> object:
    """Return the parcels, and the id of the object at each key of their memos, whose own order is not repeatable."""
    keys = [(number, key) for number, parcel in enumerate(shared.parcels) for key in parcel.memo_keys]
    ids = dict(zip(keys, map(id, shared.objects), strict=True))
    return [parcel._replace(memo_keys=()) for parcel in shared.parcels], ids
