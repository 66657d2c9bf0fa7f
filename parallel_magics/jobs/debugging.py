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

_ORIGIN = "__worker__"  # holds an `Origin`, in the globals of a frame rebuilt from a worker's traceback
_ANSWER_SECONDS = 10.0
_LINES_ONLY = "The debugger has only the lines. To see the variables, run that code again in the kernel."


class Origin(NamedTuple):
    """Identifies the worker that holds the real stack frames of a failure."""

    contact: Contact
    failure: FailureId
    item: str  # what messages call the work that failed, such as "batch 3"
    place: str | None  # what to call the process, such as "rank 1"; None means "worker N"


def note_origin(
    error: BaseException, contact: Contact, failure: FailureId, item: str, place: str | None = None
) -> None:
    """Mark the error's traceback, so that `%debug` opens it in the worker that raised it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if frames:
        frames[-1].f_globals[_ORIGIN] = Origin(contact, failure, item, place)
    if frames and (ipython := shell()):
        install(ipython)


def origin_of(entry: TracebackType | None) -> Origin | None:
    """Return the `Origin` that `note_origin` has put on this traceback, if any."""
    frames = traceback.walk_tb(entry)
    return next((frame.f_globals[_ORIGIN] for frame, _ in frames if _ORIGIN in frame.f_globals), None)


def install(ipython: Any) -> None:
    """Patch the shell's `debugger` method, which both `%debug` and `%pdb` call."""
    if getattr(ipython.debugger, "func", None) is not _debug:
        Patches().set(ipython, "debugger", functools.partial(_debug, ipython, ipython.debugger))


def _debug(ipython: Any, usual: Callable[..., object], force: bool = False) -> None:
    """Debug the last error in its worker if possible, and otherwise with IPython's `usual` debugger."""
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
    """Run a post-mortem debugger in the worker. Return None afterwards, or the reason why it cannot start."""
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
    while len(replies) > 1:  # older prompts belong to jobs that were stopped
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
    """Relay pdb's prompts and the user's input until the debugger ends. Return whether the user has quit.

    `is_traced` is True at a breakpoint, and False for a post-mortem.
    """
    while prompt:
        show_output()
        print(prompt.text, end="", flush=True)
        if prompt.prompt is None:
            return prompt.has_quit
        typed = Typed(None)
        try:
            typed = Typed(input(prompt.prompt))
        except (EOFError, OSError, NotImplementedError):  # the last comes from a front end without stdin
            typed = Typed(None, refused=is_traced)
        finally:
            contact.send(typed)
        try:
            prompt = contact.receive()
        except KeyboardInterrupt:
            # In a post-mortem no job is running to stop the user's pdb command, and it would block the next job.
            if not is_traced:
                contact.worker.kill()
            raise
    print("The worker has ended.", file=sys.stderr)
    return False
