"""Decides what becomes of a job's faults: try again, find the culprit, let it pass, or stop."""

from dataclasses import replace

from parallel_magics.errors import CannotSend, Failure, ParallelError, add_note, describe_item, hide_our_frames
from parallel_magics.jobs import failures
from parallel_magics.jobs.input.supply import Supply
from parallel_magics.jobs.ledger import Ledger, Piece
from parallel_magics.options import Options
from parallel_magics.pool.accounts import Account, Arrival, Loss
from parallel_magics.pool.engine import Engine
from parallel_magics.telemetry.lanes import Stage

_MOST_DEATHS_IN_LOADING = 2  # the first may be chance


class Triage:
    def __init__(self, engine: Engine, account: Account, ledger: Ledger, supply: Supply, options: Options) -> None:
        self._engine, self._account, self._options = engine, account, options
        self._ledger, self._supply = ledger, supply
        self.error: BaseException | None = None  # what ends the job
        self.failure: Failure | None = None  # set if that is an item's doing
        self.halted = False  # nothing more is sent
        self._deaths_in_loading = 0

    def stop(self, index: int, error: BaseException | None, failure: Failure | None = None) -> None:
        """No item from `index` on is wanted. Of several reasons the earliest counts, or in a map the first seen."""
        if (index < self._supply.end or (error is None and index == self._supply.end)) and not (
            self.error and self._account.stop_early
        ):
            self.error, self.failure, self._supply.end = error, failure, index
            self._engine.cancel(self._account, 0 if self._account.stop_early else index)

    def on_failure(self, arrival: Arrival) -> None:
        report, chunk = arrival.report, arrival.chunk
        assert report.failure is not None
        if report.unloaded is Stage.ITEMS and chunk.cargo.length > 1:
            self._supply.send_alone(range(chunk.start, chunk.stop), chunk.attempt)
            return
        index = chunk.start if report.unloaded is not None else report.start + report.done
        packet = self._ledger.packet_of(index)
        try:
            error = packet.open(report.failure, arrival.memory)[0]
        except (Exception, SystemExit) as trouble:
            error = ParallelError(f"An item raised an exception that the kernel cannot rebuild: {trouble!r}")
        if isinstance(error, SystemExit):
            error = failures.exited(error, index, packet.item(index), arrival.worker.index)
        elif report.unloaded is not Stage.SHARED:
            during = f", on {arrival.worker.host}" if arrival.worker.host else ""
            during += "" if report.unloaded is None else ", while a worker unpickled it"
            add_note(error, f"Raised by {describe_item(index, packet.item(index))}{during}.")
        if report.unloaded is Stage.SHARED:
            if arrival.worker.host:
                add_note(error, f"That worker is on {arrival.worker.host}, where open files are opened again by path.")
            self.stop(self._ledger.position, error)
        else:
            self._failed(index, error, chunk.attempt)

    def on_loss(self, loss: Loss) -> None:
        index, chunk = loss.items.start, loss.chunk
        self._deaths_in_loading += loss.stage is Stage.SHARED
        if loss.stage is Stage.SHARED and self._deaths_in_loading <= _MOST_DEATHS_IN_LOADING:
            if not self.halted:
                self._supply.send_again(replace(chunk, start=index, stop=loss.items.stop))
        elif loss.stage is Stage.SHARED:
            self.stop(self._ledger.position, failures.lost(loss, None))
        elif len(loss.items) > 1 or (loss.stage is Stage.ITEMS and chunk.cargo.length > 1):
            self._supply.send_alone(loss.items, chunk.attempt)
        else:
            self._failed(index, failures.lost(loss, self._ledger.packet_of(index).item(index)), chunk.attempt)

    def on_unopened(self, piece: Piece, trouble: BaseException) -> None:
        """The kernel cannot unpickle these results."""
        self._ledger.discard(piece)
        if piece.stop - piece.start > 1:
            for index in range(piece.start, piece.stop):
                self._ledger.output.pop(index, None)
            self._supply.send_alone(range(piece.start, piece.stop), piece.attempt)
            return
        name = describe_item(piece.start, self._ledger.packet_of(piece.start).item(piece.start))
        error = CannotSend(
            f"The result of {name} cannot be unpickled in the kernel: {trouble!r}\nReturn plain data instead."
        )
        hide_our_frames(trouble)
        error.__cause__ = trouble
        self._failed(piece.start, error, piece.attempt)

    def on_feed_error(self) -> None:
        """An item cannot be sent, or the input has raised. In a job that stops, earlier items finish first."""
        feed = self._ledger.feed
        assert feed.error is not None
        failure = Failure(feed.taken, next(iter(feed.unsent), None), feed.error)
        if self._options.errors == "continue" and feed.pass_error():
            self._let_pass(failure, Piece(failure.index, failure.index + 1, None))
        elif self._ledger.position >= feed.taken:
            self.stop(feed.taken, failure.error, failure if feed.unsent else None)

    def _failed(self, index: int, error: BaseException, attempt: int) -> None:
        if index >= self._supply.end and not self._account.stop_early:
            return
        if attempt < self._options.retries:
            self._supply.send_alone(range(index, index + 1), attempt + 1)
            return
        if attempt:
            add_note(error, f"It was tried {attempt + 1} times.")
        packet = self._ledger.packet_of(index)
        failure = Failure(index, self._ledger.feed.as_taken(packet, index), error)
        if self._options.errors == "continue":
            self._let_pass(failure, Piece(index, index + 1, packet))
        else:
            self.stop(index, error, failure)
            if self._account.stop_early:
                self._ledger.failures[index] = failure

    def _let_pass(self, failure: Failure, piece: Piece) -> None:
        piece.failure, piece.values, self._ledger.failures[failure.index] = failure, [failure], failure
        self._ledger.add(piece)
