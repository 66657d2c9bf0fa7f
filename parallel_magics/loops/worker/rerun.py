"""Runs a worker's side of an iteration a second time, as far as the ordered statement that has raised an error.

On the first run the worker went past that statement, so its variables and random generators hold later values than
plain Python would have left. The second run recovers the right ones, and its output and other changes are discarded.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from parallel_magics.transfer import references
from parallel_magics.transfer.pickling import Parcel
from parallel_magics.worker import accesses, actions
from parallel_magics.worker.messages import Permission
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.session import Session
from parallel_magics.worker.tries.draws import Key


class Rerun(NamedTuple):
    """The kernel's request to run an iteration again, from the start of its block of items."""

    parcels: list[Parcel]  # the packet of items as it was first sent, before any of them had changed
    memory: bytearray  # the parcels' large parts
    origin: int  # the index of the packet's first item
    items: range  # from the start of the block to the failed iteration
    steps: int  # the iteration is to stop at this step, counting from 1
    states: dict[Key, Any]  # the states of the seeded generators at the start of the block
    names: set[str]  # the variables whose values are wanted


@contextmanager
def items_again(session: Session, rerun: Rerun) -> Iterator[list[Any]]:
    """Yield fresh copies of the items, and arrange that running them leaves nothing behind.

    Their changes to files are logged as coming after the failed statement, so the kernel undoes them with the others.
    """
    items, copies = session.open_items(rerun.parcels, memoryview(rerun.memory))
    numbers, failed = references.number(copies, references.ITEMS, 0), [rerun.items[-1]]
    session.known.update(numbers)
    session.generators.begin(rerun.items.start)
    session.generators.restore(rerun.states)
    session.accesses.running, accesses.for_all_threads = failed, session.accesses
    actions.listen(actions.Actions(Permission.REPEATABLE, bool), failed)
    capture.locate = lambda: (failed[0], sys.maxsize)
    if session.journal:
        session.journal.begin_block()
    try:
        yield items[rerun.items.start - rerun.origin : rerun.items.stop - rerun.origin]
    finally:
        accesses.for_all_threads = capture.locate = session.changes.plain_items = None
        actions.listen(None, None)
        session.generators.end(len(rerun.items))
        session.accesses.end_block()
        if session.journal:
            session.journal.end_block()
        capture.settle()
        capture.take()
        for key in numbers:
            session.known.pop(key, None)
