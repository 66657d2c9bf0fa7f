"""Plays the workers' records in the kernel, in the order of the iterations."""

import functools
import operator
import time
from collections import Counter, deque
from collections.abc import Callable
from types import FunctionType
from typing import Any

from parallel_magics.errors import SerialLoopWarning, UnsafeLoop, describe_item, warn
from parallel_magics.loops import finals, programs
from parallel_magics.loops.guards import Guards
from parallel_magics.loops.plan import Plan
from parallel_magics.loops.task import unwrap
from parallel_magics.pool.feed import Batch
from parallel_magics.pool.job import Job, Piece, add_note
from parallel_magics.transfer import references
from parallel_magics.transfer.changes import Watch, apply_patch
from parallel_magics.transfer.pickling import Loose, unpack_loose
from parallel_magics.transfer.scope import Scope

_TURN = 0.01  # the pool is attended to at least this often, if the iterations allow
_SERIAL_AFTER = 2.0


class Playback:
    def __init__(self, plan: Plan, filename: str, job: Job, guards: Guards) -> None:
        self._plan, self._filename, self._job, self._guards = plan, filename, job, guards
        self._namespace = namespace = job.shared.namespace
        self._function = FunctionType(programs.kernel_code(plan, filename), namespace)
        self._helpers = functools.partial(finals.bind, namespace), unwrap
        self.position = 0  # the iterations before this one have been applied
        self.broke = False
        self.in_iteration = False  # an exception has left iteration `position` half applied
        self._stride = 1
        self._started = time.perf_counter()
        self._busy = 0.0
        self._step_seconds: Counter[int] = Counter()
        self._warned = False

    def play(self, piece: Piece, between: Callable[[], object]) -> None:
        job, batch = self._job, piece.batch
        self._restore_reused(batch)
        values = job.open(piece.parcel, piece.memory, batch.objects)[0]
        sealed = (self._plan.careful or bool(batch.objects)) and Loose in set(map(type, values))
        watched = self._plan.risky and bool(batch.objects)
        record: Any = deque(values)
        while self.position < piece.stop and not self.broke:
            started, first = time.perf_counter(), self.position
            stop = min(piece.stop, first + self._stride)
            # Now and then one iteration is timed step by step, to learn which line holds the loop back.
            if sealed or watched or job.replay.pending or stop == first + 1:
                while self.position < stop and not self.broke:
                    self._play_one(batch, record, watched)
            else:
                self._play_one(batch, record, watched=False)
                self._play_many(batch.items[self.position - batch.start : stop - batch.start], record)
            seconds = time.perf_counter() - started
            self._busy += seconds
            self._stride = max(1, min(4 * self._stride, 16_384, int(_TURN * (stop - first) / (seconds + 1e-9))))
            self._guards.check_shared()
            self._warn_if_serial()
            if not self.broke:
                between()

    def _play_many(self, items: Any, record: deque[Any]) -> None:
        if self.broke:
            return
        rest = iter(items)
        try:
            self.broke = bool(self._function(rest, record.popleft, record.popleft, *self._helpers))
        except BaseException as error:
            begun = len(items) - operator.length_hint(rest)
            self.position += max(0, begun - 1)
            self._blame(error, items[max(0, begun - 1)])
            raise
        self.position += len(items) - operator.length_hint(rest)

    def _play_one(self, batch: Batch, record: deque[Any], watched: bool) -> None:
        job, index, length = self._job, self.position, len(record)
        item, returned = batch.items[index - batch.start], list[Any]()
        watch = Watch(skip=job.shared.known).add([item]) if watched else None
        timing = [0, 0.0]

        def next_step() -> int:
            self._step_seconds[int(timing[0])] += time.perf_counter() - timing[1] if timing[0] else 0  # type: ignore[assignment]
            while True:
                if index in job.replay.pending:
                    job.replay.show_item(index, length - len(record))
                if type(step := record.popleft()) is not Loose:
                    break
                if values := self._open(step, batch, returned):
                    record.extendleft(reversed(values[1:]))
                    step = values[0]
                    break
            timing[:] = step, time.perf_counter()
            return int(step)

        try:
            self.broke = bool(self._function((item,), next_step, record.popleft, *self._helpers))
        except BaseException as error:
            self._blame(error, item)
            raise
        self.position += 1
        if index in job.replay.pending:
            job.replay.show_item(index)
        if watch and (changed := [obj for obj, _ in watch.changed()]):
            self._guards.before_change(index, changed, job.batches)

    def _open(self, step: Loose, batch: Batch, returned: list[Any]) -> tuple[Any, ...]:
        resolve = references.resolver(self._job.shared.objects, batch.objects, returned)
        (patches, bindings, values), copies = unpack_loose(step, Scope(self._namespace), resolve)
        returned += copies
        if patches and batch.objects:
            self._guards.before_change(self.position, [patch[0] for patch in patches], self._job.batches)
        for patch in patches:
            apply_patch(*patch)
        self._namespace.update(bindings)
        return tuple(values)

    def _restore_reused(self, batch: Batch) -> None:
        """If the iterator has since overwritten an item, the kernel too uses the copy that was sent."""
        watches, batch.watches = batch.watches, {}
        stale = {position for position, watch in watches.items() if watch.changed()}
        if not stale:
            return
        if not self._plan.whole_item:
            raise UnsafeLoop(
                f"The iterable of the loop on line {self._plan.loop.lineno} reuses its items. Yield copies."
            )
        memory, position, offset = batch.segment.map(), 0, 0
        for parcel in batch.parcels:
            items, copies = self._job.open(parcel, memory)
            if position in stale:
                batch.items[position] = items[0]
                batch.objects[offset : offset + len(copies)] = copies
            position, offset = position + len(items), offset + len(copies)

    def _blame(self, error: BaseException, item: object) -> None:
        self.in_iteration = True
        if isinstance(error, Exception) and not isinstance(error, UnsafeLoop):
            add_note(error, f"Raised by {describe_item(self.position, item)}.")

    def _warn_if_serial(self) -> None:
        elapsed = time.perf_counter() - self._started
        if self._warned or elapsed < _SERIAL_AFTER or self._busy < elapsed / 2:
            return
        timed = [number for number, _ in self._step_seconds.most_common() if 0 < number <= len(self._plan.steps)]
        if timed and sum(self._step_seconds.values()) > 0:
            self._warned, step = True, self._plan.steps[timed[0] - 1]
            name = step.reason.variable
            scratch = (
                f"If `{name}` is only scratch, use --private {name}. "
                if name.isidentifier() and name[:4] != "_pm_"
                else ""
            )
            message = (
                f"{self._busy / elapsed:.0%} of this loop's time goes to the kernel, most of it to line {step.lineno}, "
                f"which must run in order ({step.reason}).\n{scratch}"
                "If the slow work does not need it, give that work a line of its own. For an inner loop, use pm.map."
            )
            warn(SerialLoopWarning(message), (self._filename, step.lineno))
