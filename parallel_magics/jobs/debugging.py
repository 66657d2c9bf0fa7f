"""The kernel's end of the debugger: `%debug` after a worker's failure, and a worker's `breakpoint()`."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

from parallel_magics.errors import ItemTimeout, WorkerDied
from parallel_magics.jobs.reporting.output import shell
from parallel_magics.patches import Patches
from parallel_magics.pool.contact import Contact
from parallel_magics.worker.debugging.debugger import PostMortem
from parallel_magics.worker.messages import FailureId, Prompt, Typed

_ORIGIN = "__worker__"  # among the globals of a frame that was rebuilt from a worker's
_ANSWER_SECONDS = 10.0
_LINES_ONLY = "The debugger has only the lines. To see the variables, run that item again with --serial or serial=True."


class Origin(NamedTuple):
    """Where the real frames of a failure are."""

    contact: Contact
    failure: FailureId
    item: str
    place: str | None  # unless it is a pool's worker


def note_origin(
    error: BaseException, contact: Contact, failure: FailureId, item: str, place: str | None = None
) -> None:
    """From now on `%debug` on this error goes to that worker."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if frames:
        frames[-1].f_globals[_ORIGIN] = Origin(contact, failure, item, place)
    if frames and (ipython := shell()):
        install(ipython)


def origin_of(entry: TracebackType | None) -> Origin | None:
    """The worker that has the real frames of this traceback, if any."""
    frames = traceback.walk_tb(entry)
    return next((frame.f_globals[_ORIGIN] for frame, _ in frames if _ORIGIN in frame.f_globals), None)


def install(ipython: Any) -> None:
    """`%debug` and `%pdb` both come to this method of the shell."""
    if getattr(ipython.debugger, "func", None) is not _debug:
        Patches().set(ipython, "debugger", functools.partial(_debug, ipython, ipython.debugger))


def _debug(ipython: Any, usual: Callable[..., object], force: bool = False) -> None:
    if force or ipython.call_pdb:
        origin = origin_of(getattr(sys, "last_traceback", None))
        if origin and not (why := _open(origin)):
            return
        if origin:
            print(f"The variables of {origin.item} are gone: {why}. {_LINES_ONLY}", file=sys.stderr)
        elif isinstance(error := getattr(sys, "last_value", None), WorkerDied | ItemTimeout):
            print(f"The worker's frames are gone. This is what is known of them:\n{error}", file=sys.stderr)
    usual(force=force)


def _open(origin: Origin) -> str | None:
    """Returns why it cannot be done."""
    contact = origin.contact
    contact.reactor.pump(0)
    contact.worker.replies.clear()
    contact.send(PostMortem(origin.failure))
    if (prompt := contact.receive(_ANSWER_SECONDS)) is None:
        contact.send(Typed(None))
        return "its worker is busy with another job" if contact.is_alive() else "its worker has ended"
    if prompt.is_gone:
        return "a worker keeps them only until its next job, for two minutes on a GPU, and not when memory has run out"
    print(f"In {origin.place or f'worker {contact.worker.index}'}, where {origin.item} failed.")
    _converse(contact, prompt, is_traced=False)
    return None


def attend(contact: Contact, item: str, show_output: Callable[[], object] = lambda: None) -> bool:
    """Let the user debug a worker that has stopped at a breakpoint. Returns whether they have quit."""
    replies = contact.worker.replies
    while len(replies) > 1:  # the earlier ones are of jobs that were stopped
        replies.popleft()
    if not (prompt := contact.receive(0)):
        return False
    if threading.current_thread() is threading.main_thread():
        show_output()
        print(f"Worker {contact.worker.index} has stopped in {item}.")
        return _converse(contact, prompt, is_traced=True, show_output=show_output)
    contact.send(Typed(None, refused=True))
    contact.receive(_ANSWER_SECONDS)
    return False


def _converse(
    contact: Contact, prompt: Prompt | None, is_traced: bool, show_output: Callable[[], object] = lambda: None
) -> bool:
    while prompt:
        show_output()
        print(prompt.text, end="", flush=True)
        if prompt.prompt is None:
            return prompt.has_quit
        typed = Typed(None)
        try:
            typed = Typed(input(prompt.prompt))
        except (EOFError, OSError, NotImplementedError):  # the last is a front end that takes no input
            typed = Typed(None, refused=is_traced)
        finally:
            contact.send(typed)
        try:
            prompt = contact.receive()
        except KeyboardInterrupt:
            if not is_traced:  # no job would stop the user's command, and the next would wait behind it
                contact.worker.kill()
            raise
    print("The worker has ended.", file=sys.stderr)
    return False
