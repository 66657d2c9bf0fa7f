"""One map or loop, on the kernel's side: it feeds the pool, and hands finished items to its consumer."""

import bisect
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from parallel_magics.errors import ParallelError, describe_item, warn
from parallel_magics.options import Options
from parallel_magics.pool import default, failures, pace
from parallel_magics.pool.engine import Account, Arrival, Death
from parallel_magics.pool.feed import Batch, Feed
from parallel_magics.pool.modules import own_modules
from parallel_magics.pool.processes import WorkerProcess
from parallel_magics.pool.progress import Progress
from parallel_magics.pool.replay import Replay, output_limit
from parallel_magics.pool.scheduler import Chunk
from parallel_magics.transfer import references
from parallel_magics.transfer.pickling import Parcel, unpack
from parallel_magics.transfer.scope import Scope
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker import resident, streams
from parallel_magics.worker.context import Recorder
from parallel_magics.worker.messages import Change, Findings, Finished, Opening, Report
from parallel_magics.worker.session import Task

_POLL = 0.1  # the longest wait without a look at the progress bar
_recorder = Recorder()


@dataclass
class Piece:
    """Successive items that have finished."""

    start: int
    stop: int
    batch: Batch
    parcel: Parcel
    memory: memoryview | None

    @property
    def size(self) -> int:
        return (len(self.parcel.data) if isinstance(self.parcel.data, bytes) else 0) + len(self.memory or b"")


@dataclass
class Failure:
    index: int
    item: list[Any]  # empty if the input itself failed
    error: BaseException


@dataclass
class Consumer:
    """What differs between a map, a stream and a loop."""

    label: str
    ordered: bool  # pieces come in input order, and items before a failure finish first
    bounded: bool = True  # read only so far ahead
    window: int | None = None
    shows_output: bool = False  # it takes finished items' output from the replay itself
    is_loop: bool = False
    live_offset: float = math.inf  # the earliest item's output shows at once, up to this offset
    code: CodeType | None = None
    bars: list[Any] = field(default_factory=list)
    on_batch: Callable[[Batch], None] | None = None
    on_change: Callable[[Change], None] | None = None
    on_wait: Callable[[], None] | None = None


class Job:
    """Call `finish` whatever happens. It does not raise `failure`: the consumer does."""

    def __init__(self, task: Task, feed: Feed, shared: SharedData, options: Options, consumer: Consumer) -> None:
        self.feed, self.shared, self._options, self._consumer = feed, shared, options, consumer
        self.batches: list[Batch] = []  # taken, and not yet consumed
        self.failure: Failure | None = None
        self.position = 0  # every item before this has been handed to the consumer
        self.end: float = math.inf  # no item from here on is wanted
        self.workers: dict[WorkerProcess, int] = {}  # the last item that each has finished
        self._engine = default.pool.engine
        workers, threads = default.pool.shape(options)
        limit = output_limit()
        self.replay = Replay(limit)
        self._pace = pace.Pace(workers, consumer.window, consumer.code)
        self.progress = Progress(consumer.label, feed.total, workers, options.progress, consumer.bars)
        self._pieces: dict[int, Piece] = {}
        self._handed: dict[int, int] = {}  # the bounds of pieces that were handed over out of order
        self._done = self._consumed = self._bytes = 0
        self._unsettled: set[WorkerProcess] = set()
        self._changes: list[Change] = []
        self._reported: set[object] = set()
        self._drawn: set[str | int] = set()
        self._answers: dict[WorkerProcess, Arrival] = {}
        self._modules_checked = 0
        shared.add_patches()
        context, entropy = _recorder.record(own_modules.versions()), streams.kernel_entropy(options.seed)
        particulars = threads, entropy, options.seed, options.private, limit, resident.living_factories()
        self._account = Account(Opening(task, context, *particulars), shared, stop_early=not consumer.ordered)
        self._opened = False

    def start(self) -> None:
        self._top_up()

    def pieces(self) -> Iterator[Piece]:
        """The finished items, until the last or a failure."""
        while True:
            self.attend()
            if piece := self._next_piece():
                yield piece
                self._release(piece)
            elif self._is_over():
                return
            else:
                self._wait()

    def attend(self) -> None:
        """Keep the workers fed. A consumer that spends long on one piece calls this now and then."""
        self._read_inbox()
        if not (self.feed.slow and self._pieces):
            self._top_up()
        self._warn()
        self.progress.update(self._done)

    def poll(self) -> None:
        self._engine.pump(0)
        self.attend()

    def leftovers(self) -> Iterator[Piece]:
        """After an interrupt: stop the workers, and give what had finished in order."""
        self.halt()
        while piece := self._next_piece():
            yield piece
            self._release(piece)

    def open(self, parcel: Parcel, memory: memoryview | None, *spaces: list[Any]) -> tuple[Any, list[Any]]:
        return unpack(parcel, memory, Scope(self.shared.namespace), references.resolver(self.shared.objects, *spaces))

    def _is_over(self) -> bool:
        if self.failure and not self._consumer.ordered:
            return True
        if self.position >= self.end:
            return True
        if not self.feed.ended or self.position < self.feed.taken:
            return False
        if self.feed.error:
            self.failure = Failure(self.feed.taken, self.feed.unsent, self.feed.error)
        return True

    def _wait(self) -> None:
        if self.position in self.replay.pending:
            self.progress.make_way()
            self.replay.show_item(self.position, self._consumer.live_offset)
        if self._consumer.on_wait:
            self._consumer.on_wait()
        self._engine.pump(_POLL, until=self._account.inbox.__len__)

    def _top_up(self) -> None:
        feed, account = self.feed, self._account
        if feed.ended or self.end < math.inf:
            return
        chunks, started = [], time.perf_counter()
        wanted = self._pace.chunks_wanted - self._engine.chunks_of(account)
        while wanted > 0 and not feed.ended and (room := self._room()):
            remaining = None if feed.total is None else feed.total - feed.taken
            count = min(room, self._options.chunk or self._pace.chunk_size(remaining))
            if not (batch := feed.take(count, self.shared, exact=self._options.chunk is not None)):
                break
            if self._consumer.on_batch:
                self._consumer.on_batch(batch)
            self.batches.append(batch)
            self._bytes += batch.size
            self._pace.note_size(len(batch.items), batch.size)
            chunks.append(Chunk(account.id, batch.start, batch.stop, batch.start, batch.block, batch))
            wanted -= 1
            if time.perf_counter() - started > 0.001:  # no worker waits while the next batch is made
                self._submit(chunks)
                if feed.slow:
                    return
        self._submit(chunks)

    def _submit(self, chunks: list[Chunk]) -> None:
        if not chunks:
            return
        if not self._opened:
            self._opened = True
            self._engine.open(self._account, self._pace.workers)
        self._engine.submit(chunks)
        chunks.clear()
        modules, self._modules_checked = (
            self.shared.own_modules[self._modules_checked :],
            len(self.shared.own_modules),
        )
        own_modules.warn_of_edits(modules)

    def _room(self) -> int:
        """How many more items may be taken now."""
        ahead, consumer = self.feed.taken - self._consumed, self._consumer
        if not consumer.bounded:
            return pace.MOST_AHEAD + (self._options.chunk or 0)
        if len(self.batches) > self._pace.workers:
            files = sum(batch.segment.fd is not None for batch in self.batches) if self._bytes > 1 << 20 else 0
            if self._bytes > pace.MOST_BYTES_AHEAD or files > max(pace.MOST_BATCHES_WITH_FILES, self._pace.workers):
                return 0
        room = max(0, self._pace.items_ahead(self._consumed, self.feed.stored) - ahead)
        if self._options.chunk and not consumer.window:  # never a short chunk, which would move the blocks
            return self._options.chunk if room or len(self.batches) <= self._pace.workers else 0
        return room

    def batch_of(self, index: int) -> Batch:
        return self.batches[bisect.bisect(self.batches, index, key=lambda batch: batch.start) - 1]

    def _read_inbox(self) -> None:
        inbox = self._account.inbox
        while inbox:
            entry = inbox.popleft()
            if isinstance(entry, ParallelError):
                self._fail(Failure(self.position, [], entry))
            elif isinstance(entry, Death):
                item = self._item(entry.item)
                error = failures.worker_died(entry, item, self._done, self.feed.total)
                self._fail(Failure(entry.item, [item], error))
            else:
                self._note(entry.message.findings, entry.worker)
                if isinstance(entry.message, Finished):
                    self._answers[entry.worker] = entry
                else:
                    self._on_report(entry.message, entry.memory, entry.worker)

    def _note(self, findings: Findings, worker: WorkerProcess) -> None:
        self._changes += findings.changes
        self._drawn.update(findings.drawn)
        (self._unsettled.add if findings.unsettled else self._unsettled.discard)(worker)

    def _on_report(self, report: Report, memory: memoryview | None, worker: WorkerProcess) -> None:
        stop = report.start + report.done
        self.replay.add(report.events)
        if report.values:
            piece = Piece(report.start, stop, self.batch_of(report.start), report.values, memory)
            self._pieces[piece.start] = piece
            self._done += report.done
            self.workers[worker] = max(stop - 1, self.workers.get(worker, 0))
            self._bytes += piece.size
            self._pace.note_time(report.done, report.seconds)
            self._pace.note_size(report.done, piece.size)
        if report.halted and stop <= self.end:
            self.end, self.failure = stop, None
        if report.failure and stop < self.end:
            item = self._item(stop)
            try:
                error = self.open(report.failure, memory)[0]
            except Exception as trouble:
                error = ParallelError(f"An item raised an exception that the kernel cannot rebuild: {trouble!r}")
            add_note(error, f"Raised by {describe_item(stop, item)}.")
            self._fail(Failure(stop, [item], error))

    def _item(self, index: int) -> Any:
        batch = self.batch_of(index)
        return batch.items[index - batch.start]

    def _fail(self, failure: Failure) -> None:
        if failure.index < self.end and (self._consumer.ordered or not self.failure):
            self.failure, self.end = failure, failure.index
            self._engine.cancel(self._account, failure.index)  # some may have been submitted since

    def _next_piece(self) -> Piece | None:
        if self._consumer.ordered:
            piece = self._pieces.pop(self.position, None) if self.position < self.end else None
        else:
            piece = self._pieces.pop(next(iter(self._pieces))) if self._pieces else None
        if piece:
            self._handed[piece.start] = piece.stop
            while self.position in self._handed:
                self.position = self._handed.pop(self.position)
            if self.replay.pending:
                self.progress.make_way()
                if not self._consumer.shows_output:
                    self.replay.show_before(self.position)
        return piece

    def _release(self, piece: Piece) -> None:
        count, batch = piece.stop - piece.start, piece.batch
        self._consumed += count
        self._bytes -= piece.size
        batch.settled += count
        if batch.settled == len(batch.items):
            self._bytes -= batch.size
            self.batches.remove(batch)

    def _warn(self) -> None:
        while self._changes:
            change = self._changes.pop(0)
            if change.variable not in self._reported:
                self._reported.add(change.variable)
                if self._consumer.on_change:
                    self._consumer.on_change(change)
                warn(failures.lost_change(change, self._consumer.is_loop))

    def halt(self) -> None:
        """Stop the items that still run, and wait for what their workers have to report."""
        engine, account = self._engine, self._account
        if self._opened and engine.chunks_of(account):
            if self.position < self.feed.taken:
                engine.cancel(account)
            self._until(lambda: not engine.chunks_of(account))
        self._read_inbox()

    def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._engine.pump(_POLL, until=condition)

    def ask(self, questions: dict[WorkerProcess, Any], final: bool = False) -> dict[WorkerProcess, Arrival]:
        """Put a question to the task in each of these workers. Those that have died give no answer."""
        self._answers = {}
        if questions:
            self._engine.ask(self._account, questions, final)
            self._until(lambda: not self._account.asked)
            self._read_inbox()
        return self._answers

    def finish(self, used: int | None = None) -> None:
        """Stop what still runs, collect the last findings, and free the workers' copies.

        `used` is how many items the consumer made use of, if not all that it was given.
        """
        if self._engine.reentered:  # the collector is dropping a stream, and must not wait
            self._engine.close(self._account)
            return
        try:
            self.halt()
            self.ask(dict.fromkeys(self._unsettled), final=True)
            if self.failure:
                self.replay.show_before(self.failure.index + 1)
        finally:
            self._engine.close(self._account)
            self._advance_generators()
            remark = " Each item drew random numbers of its own, not the serial ones." if self._drawn else ""
            used = self._done if used is None else used
            complete = self.feed.ended and used == self.feed.taken and not self.failure
            self.progress.close(used, complete, remark, self._consumer.is_loop)
            self.batches.clear()
            self._pieces.clear()
        self._warn()

    def _advance_generators(self) -> None:
        """So that the next job draws other numbers. With a seed of its own, a job leaves them alone."""
        for key in self._drawn if self._options.seed is None else ():
            if isinstance(key, int):
                generator = streams.adapt(references.resolver(self.shared.objects)(key))
            else:
                generator = streams.global_generator(key) if key in sys.modules else None
            if generator:
                generator.draw()


def add_note(error: BaseException, note: str) -> None:
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]  # the class may be frozen
