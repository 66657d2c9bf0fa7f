"""Runs a worker's side of an iteration a second time, to recover values that no process has kept.

If an ordered statement raises, the worker has already gone past it, so its variables and random generators hold later
values than plain Python would have left. It may also have dropped an earlier iteration's values. The second run
recovers the right ones, and its output and other changes are discarded.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from parallel_magics.transfer import references
from parallel_magics.transfer.pickling import Parcel
from parallel_magics.worker import accesses, actions
from parallel_magics.worker.messages import Permission, Trace
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.session import Session
from parallel_magics.worker.tries.draws import Drawn, Key


class Rerun(NamedTuple):
    """The kernel's request to run an iteration again, from the start of its block of items."""

    parcels: list[Parcel]  # the packet of items as it was first sent, before any of them had changed
    memory: bytearray  # the parcels' large parts
    origin: int  # the index of the packet's first item
    items: range  # from the start of the block to the wanted iteration
    names: set[str]  # the variables whose values are wanted
    steps: int | None  # the iteration is to stop at this step, counting from 1; with None it runs to its end
    states: dict[Key, Any]  # the states of the seeded generators at the start of the block
    knows_draws: bool  # the items will draw the same numbers as before, even from a generator that they do not seed


@contextmanager
def items_again(session: Session, rerun: Rerun) -> Iterator[list[Any]]:
    """Yield fresh copies of the items, and arrange that running them leaves nothing behind.

    Their changes to files are logged as coming after the failed statement, so the kernel undoes them with the others.
    An iteration that runs to its end has been applied, and may do nothing outside its process. Raise `LookupError` if
    the items have drawn other random numbers than before.
    """
    items, copies = session.open_items(rerun.parcels, memoryview(rerun.memory))
    numbers, failed = references.number(copies, references.ITEMS, 0), [rerun.items[-1]]
    session.known.update(numbers)
    session.generators.begin(rerun.items.start)
    session.generators.restore(rerun.states if rerun.knows_draws else {})
    allowed = actions.Actions(Permission.REPEATABLE if rerun.steps else Permission.NOTHING, bool)
    accesses.for_all_threads = session.accesses.for_rerun(allowed, failed)
    actions.listen(allowed, failed)
    capture.locate = lambda: (failed[0], sys.maxsize)
    if session.journal:
        session.journal.begin_block()
    try:
        yield items[rerun.items.start - rerun.origin : rerun.items.stop - rerun.origin]
    finally:
        accesses.for_all_threads = session.changes.plain_items = None
        actions.listen(None, None)
        session.generators.end(len(rerun.items))
        capture.locate = None
        if session.journal:
            session.journal.end_block()
        capture.settle()
        events = capture.take()
        for key in numbers:
            session.known.pop(key, None)
    blocks = (Drawn(*each.content) for each in events if each.kind == Trace.DRAWS)
    if not rerun.knows_draws and any(each.start is not None for each in blocks):
        raise LookupError("The iteration has drawn other numbers.")
