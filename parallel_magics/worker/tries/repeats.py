"""Runs an item a second time, to detect hidden state inside a library that no other check can see."""

from typing import Any

from parallel_magics.transfer.differences import differs
from parallel_magics.transfer.pickling import Loose
from parallel_magics.transfer.quiet import quietly
from parallel_magics.transfer.reducers import mapped
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.session import ChunkResults, Session


def varies(session: Session, item: Any, index: int, work: ChunkResults, held: list[Any]) -> bool:
    """Run the first item of `work` again, and return whether its result differs.

    Return False without running it if that may be unsafe, or if it drew random numbers. `held` lists the objects in the
    chunk's items.
    """
    actions = session.actions
    session.check(force=True)
    has_acted = actions.may_have_acted or actions.lasting or actions.forbidden or session.changes.has_news
    if has_acted or session.generators.has_drawn or mapped.has_file_backed_array([*session.objects, *held]):
        return False
    first, again = work.values[: work.end_of(1)], ChunkResults(running=[index], mutable=work.mutable)
    if any(type(each) is Loose for each in first):  # it has changed its item
        return False
    (runner := session.task.start(session)).begin(again)
    locate, capture.locate = capture.locate, None  # discard the second run's output
    try:
        with quietly():
            runner.run([item], index)
        return differs(again.values, first, first)
    except Exception:
        return False
    finally:
        capture.settle()
        capture.locate = locate
