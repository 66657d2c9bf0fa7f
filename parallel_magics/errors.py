"""The public exceptions and warnings, and how they are shown."""

import reprlib
import sys
import warnings
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any


class ParallelError(Exception):
    """The base of every error that this package raises.

    It is raised itself when workers cannot start, a GPU is missing, a cluster is unfit or lost, or a job cannot be
    resumed.
    """


class CannotSend(ParallelError):
    """An object cannot cross between the kernel and a worker."""


class UnsafeLoop(ParallelError):
    """Workers cannot give the serial answer, and it is too late for the kernel, or an option ties them to the job."""


class WorkerDied(ParallelError):
    """A signal or an exit ended a worker while it ran an item. It names the item, the cause and the last stack."""


class ItemTimeout(ParallelError):
    """An item ran past its `timeout`. It names the item and its stack."""


class OutOfMemory(ParallelError, MemoryError):
    """The kernel has no room for a job's results."""


@dataclass(frozen=True, repr=False)
class Failure:
    """An item that failed. With `errors="continue"` it stands in the place of the result."""

    index: int
    item: Any
    error: BaseException

    def __repr__(self) -> str:
        return f"Failure(index={self.index}, item={brief(self.item)}, error={headline(self.error)!r})"


class ParallelWarning(UserWarning):
    """The base of our warnings. `filterwarnings("ignore")` does not hide them: a filter must name their class.

    It is given itself where an option keeps a job from the serial answer: for a file that two items share, a setting
    that is not followed, or a module that was edited and not reloaded. It is also given for an option that `--serial`
    cannot follow, an iteration that a resume runs twice, a variable that changed before it, a `@pm.parallel` function
    with no loop, a loop in the kernel that `rate` cannot pace or `keep` cannot keep, and a loader's repeated stream,
    copied generator or lack of workers.
    """


class LostChangeWarning(ParallelWarning):
    """Workers changed an object, and the notebook's copy did not change. An option kept the job in the workers."""


class SerialLoopWarning(ParallelWarning):
    """A loop has run for 2 s, mostly in the kernel or one iteration at a time. It names the line and the variable.

    It is also given when a whole job has to run in the kernel.
    """


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


def brief(item: object) -> str:
    """Return a short repr of the item, on one line."""
    return " ".join(_BRIEF.repr(item).split())[:120]


def message_of(error: BaseException) -> str:
    """Return `str(error)`, or a placeholder if the user's `__str__` raises, which must not hide the error."""
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"  # the text that Python's own tracebacks use


def headline(error: BaseException) -> str:
    """Return the error's type and the first line of its message."""
    return f"{type(error).__name__}: {message_of(error).partition(chr(10))[0][:200]}".removesuffix(": ")


def add_note(error: BaseException, note: str) -> None:
    """Add a note to the error, even if its class is frozen and so refuses `BaseException.add_note`."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def describe_item(index: int, item: object) -> str:
    """Describe an item on one short line, such as `item 7 ('scan_7.tif')`."""
    return f"item {index} ({brief(item)})"


def is_ours(frame: FrameType) -> bool:
    """Return whether a frame runs this package's code, which is left out of the stacks that users see."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] == __package__


def _is_loop_of(outer: TracebackType, inner: TracebackType) -> bool:
    """Return whether the inner frame runs a parallel loop that was taken from the outer frame's code.

    The comparison uses `co_qualname`, because IPython 7 changes a cell's `co_name`.
    """
    around, code = outer.tb_frame.f_code, inner.tb_frame.f_code
    is_same = (around.co_filename, around.co_qualname) == (code.co_filename, code.co_qualname)
    is_in_hook = around.co_varnames == ("_pm_items",) and code.co_name.endswith("comp>")  # a hook's lambda runs it
    return is_in_hook or (is_same and (code.co_qualname == "<module>" or "_pm_items" in code.co_varnames))


def hide_our_frames(error: BaseException) -> None:
    """Remove this package's frames from the error's traceback. Follow with a bare `raise`, which adds no frame."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        if not is_ours(entry.tb_frame):
            if kept and _is_loop_of(kept[-1], entry):
                kept.pop()  # plain Python has one frame for a loop's header and body, so keep only the body's
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        entry = TracebackType(entry, outer.tb_frame, outer.tb_lasti, outer.tb_lineno)
    error.__traceback__ = entry


_told: set[object] = set()


def tell_of_fault(where: str, error: BaseException) -> None:
    """Print an error from a background thread, which has no caller to raise to. Each distinct one is printed once."""
    import traceback

    key = where, type(error), *((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    if key not in _told:
        _told.add(key)
        words = "".join(traceback.format_exception(error))
        print(
            f"parallel-magics: {where} has failed, and goes on as far as it can.\n{words}", file=sys.stderr, flush=True
        )


def warn(warning: ParallelWarning, place: tuple[str, int] | None = None) -> None:
    """Show `warning` at `place` (by default the user's call), even under `filterwarnings("ignore")`."""
    for action, pattern, category, _, _ in warnings.filters:
        if not isinstance(warning, category) or (pattern and not pattern.match(str(warning))):
            continue
        if action == "error":
            raise warning
        if isinstance(category, type) and issubclass(category, ParallelWarning):
            if action == "ignore":
                return
            break
    if place is None:
        frame = sys._getframe()
        while frame.f_back and is_ours(frame):
            frame = frame.f_back
        place = frame.f_code.co_filename, frame.f_lineno
    warnings.showwarning(warning, type(warning), *place)
