"""Decides what to blame for a fault in a worker: one item, one of several items, or the job as a whole."""

from typing import NamedTuple

from parallel_magics.errors import ParallelError, add_note, describe_item, headline
from parallel_magics.jobs import failures
from parallel_magics.jobs.ledger import Ledger
from parallel_magics.pool.accounts import Arrival, Loss
from parallel_magics.telemetry.lanes import Stage


class FailedItem(NamedTuple):
    """The verdict that one known item has failed."""

    item: int
    error: BaseException


class Suspects(NamedTuple):
    """The verdict that any of these items may be the cause, so each runs again by itself."""

    items: range


class Breakdown(NamedTuple):
    """The verdict that no item can run, so the job ends whatever its options."""

    error: BaseException
    kernel_can: bool = False  # only loading the job's data has failed, which the kernel need not do


Verdict = FailedItem | Suspects | Breakdown


def of_failure(arrival: Arrival, ledger: Ledger) -> Verdict:
    """Return the verdict on an exception that a worker has reported."""
    report, chunk, host = arrival.report, arrival.chunk, arrival.worker.host
    assert report.failure is not None
    if report.unloaded is Stage.ITEMS and chunk.cargo.length > 1:
        return Suspects(range(chunk.start, chunk.stop))
    index = chunk.start if report.unloaded is not None else report.start + report.done
    packet = ledger.packet_of(index)
    try:
        error = packet.open(report.failure, arrival.memory)[0]
    except (Exception, SystemExit) as trouble:
        error = ParallelError(f"An item raised an exception that the kernel cannot rebuild: {headline(trouble)}")
    if isinstance(error, SystemExit):
        error = failures.exited(error, index, packet.item(index), arrival.worker.index)
    elif report.unloaded is not Stage.SHARED:
        during = f", on {host}" if host else ""
        during += "" if report.unloaded is None else ", while a worker unpickled it"
        add_note(error, f"Raised by {describe_item(index, packet.item(index))}{during}.")
    if report.unloaded is not Stage.SHARED:
        return FailedItem(item=index, error=error)
    if host:
        add_note(error, f"That worker is on {host}, where open files are opened again by path.")
    return Breakdown(error, kernel_can=not host and isinstance(error, Exception) and not isinstance(error, MemoryError))


def of_loss(loss: Loss, ledger: Ledger) -> Verdict:
    """Return the verdict on a worker that has died, or an item that has run past its timeout."""
    index = loss.items.start
    if loss.stage is Stage.SHARED:
        return Breakdown(failures.lost(loss, None))
    if len(loss.items) > 1 or (loss.stage is Stage.ITEMS and loss.chunk.cargo.length > 1):
        return Suspects(loss.items)
    return FailedItem(item=index, error=failures.lost(loss, ledger.packet_of(index).item(index)))
