"""Builds the errors, warnings and messages that say what went wrong in a job."""

import linecache
import sys
from typing import Any

from parallel_magics import system
from parallel_magics.errors import (
    Failure,
    ItemTimeout,
    LostChangeWarning,
    ParallelError,
    ParallelWarning,
    SerialLoopWarning,
    UnsafeLoop,
    WorkerDied,
    add_note,
    describe_item,
    headline,
)
from parallel_magics.jobs.ledger import Counts
from parallel_magics.jobs.reporting.output import shell
from parallel_magics.jobs.run import Delivery, Flight, Kind, Setback
from parallel_magics.options import flags_as_keywords
from parallel_magics.pool.accounts import Loss, Stall
from parallel_magics.pool.launcher import OUT_OF_MEMORY
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.telemetry.text import TOP_LEVEL, duration, place
from parallel_magics.transfer.adapters import ipython_
from parallel_magics.transfer.origin import is_library_file
from parallel_magics.transfer.reducers import tracebacks
from parallel_magics.worker.messages import Change

NOT_SERIAL_NUMBERS = (
    "These are not the serial random numbers: each item drew its own, since the draws are inside a call or depend on "
    "the slow work. For the serial ones, draw in the loop's body and pass the numbers on; give the call a seed of its "
    "own, such as random_state=0; or use --serial."
)
LET_GO = "Its results were discarded. Return less from each item, or take the results as they come with pm.imap."
_MOST_FRAMES = 8
_MOST_LISTED = 10
_WHILE = {
    Stage.SHARED: " while it loaded the job's functions and data",
    Stage.ITEMS: " while the item was unpickled",
    Stage.RESULTS: " while its result was pickled",
}


# Cell names by file name, for a background cell's process, which has no shell to ask.
cell_names: dict[str, str] = {}


def cell_name(file: str) -> str | None:
    """Return the name of the notebook cell whose code has this file name, or None if it is not a cell's."""
    label = shell() and ipython_.cell_label(shell(), file)
    return f"cell {label}" if label else cell_names.get(file)


def describe_place(frame: Frame) -> str:
    """Describe where a frame is: its cell or file, its line number and its source line."""
    return place(cell_name(frame.file) or frame.file, frame.line, linecache.getline(frame.file, frame.line))


def describe_stack(frames: list[Frame], most: int = _MOST_FRAMES) -> list[str]:
    """Return a line for each frame, innermost first. The middle of a long stack is left out."""
    lines = [f"  {TOP_LEVEL.sub('the loop', frame.function)}, {describe_place(frame)}" for frame in frames]
    return lines if len(lines) <= most else [*lines[: most // 2], "  ...", *lines[-most // 2 :]]


def own_place(frames: list[Frame]) -> str | None:
    """Describe the innermost frame in the user's own code, or the innermost of all if there is none."""
    return describe_place(next((f for f in frames if not is_library_file(f.file)), frames[0])) if frames else None


def located(opening: str, frames: list[Frame], *advice: str, exact: bool = True) -> str:
    """Build a message from `opening`, the user's own innermost line, the stack and the advice."""
    if frames:
        opening += f", {'' if exact else 'last seen '}{own_place(frames)}"
    return "\n".join([f"{opening}.", *(describe_stack(frames) if len(frames) > 1 else ()), *advice])


def lost(loss: Loss, item: object) -> ParallelError:
    """Return the error for an item whose worker died, or was killed at the item's timeout."""
    name, how = describe_item(loss.items.start, item), f"{loss.cause}{_WHILE.get(loss.stage, '')}"
    if loss.cause is None:
        return ItemTimeout(located(f"{name} ran past its timeout of {loss.chunk.timeout:g} s", loss.frames))
    advice = {
        OUT_OF_MEMORY: ["Use fewer workers, or smaller items. In a loop or a map with retries, it runs again alone."],
        "SIGKILL": ["Another process may have sent it, for example to free memory."],
    }.get(loss.cause, [])
    who = f"{loss.worker} on {loss.host}" if loss.host else loss.worker
    opening = f"{name} killed worker {who}" if loss.stage is not Stage.SHARED else f"Worker {who} ended"
    return WorkerDied(located(f"{opening} with {how}", loss.frames, *advice, exact=loss.exact))


def frames_of(error: BaseException) -> list[Frame]:
    """Return the frames of the error's traceback, innermost first."""
    return [
        Frame(file=each.file, line=each.line, function=each.function)
        for each in reversed(tracebacks.describe(error.__traceback__))
    ]


def exited(leaving: SystemExit, index: int, item: object, worker: int) -> WorkerDied:
    """Return the error for an item that called `sys.exit`. The `SystemExit` itself would end the user's program."""
    opening = f"{describe_item(index, item)} called sys.exit({leaving.code!r}) in worker {worker}"
    return WorkerDied(located(opening, frames_of(leaving)))


def left_call(leaving: BaseException, name: str) -> ParallelError:
    """Return the error for a call that raised something other than an `Exception`, such as `SystemExit`.

    Raising the original would look like the end of the user's program, or like an interrupt.
    """
    return ParallelError(located(f"{name} ended with {leaving!r}", frames_of(leaving)))


def given_up(index: int, item: object, timeout: float, frames: list[Frame], goes_on: bool) -> ItemTimeout:
    """Return the error for a call in a thread or an asyncio task that ran past its timeout."""
    advice = ["A thread cannot be stopped, so its call may go on. Give the call a timeout of its own."] * goes_on
    return ItemTimeout(located(f"{describe_item(index, item)} ran past its timeout of {timeout:g} s", frames, *advice))


def stalled_call(flight: Flight, delivery: Delivery) -> str:
    """Return the message for a call in a thread or an asyncio task that is taking unusually long."""
    opening = f"The call for {describe_item(flight.index, flight.item)} has not returned in {duration(flight.seconds)}"
    advice = "The job goes on. An interrupt keeps what has finished; --timeout S abandons such calls."
    return located(opening, flight.frames, delivery.spell(advice))


def stalled(stall: Stall, item: list[object], delivery: Delivery) -> str:
    """Return the message for a worker that makes no progress. `item` holds its item, or is empty if unknown."""
    if stall.foreign:
        opening = f"This job waits, since every worker has stalled in another job. Worker {stall.worker} is"
        advice = "Interrupt this job. Then close the other, if it is a pm.imap, or use %workers restart."
        return located(f"{opening} on its item {stall.item}", stall.frames, advice)
    what = "It is still starting" if stall.item is None else f"It is on {describe_item(stall.item, *item or [...])}"
    opening = f"Worker {stall.worker} has stalled: no progress and no CPU use for {duration(stall.seconds)}."
    advice = delivery.spell("The job goes on. An interrupt keeps what has finished; --timeout S ends such items.")
    advice = "" if delivery.kind is Kind.CALLS else advice
    during = _WHILE.get(stall.stage, "") if stall.item is not None and stall.stage is not Stage.RESULTS else ""
    return located(f"{opening} {what}{during}", stall.frames, advice).rstrip()


FROM_MONITOR = "from the monitor"


def cancelled(kind: Kind, how: str, can_resume: bool) -> ParallelError:
    """Return the error that a cancelled job raises. `how` is a phrase such as "from the monitor"."""
    if kind is Kind.CALLS:
        return ParallelError(f"This call was cancelled {how}. The pool goes on: make the call again.")
    advice = " What had finished is in pm.last_job(), which can resume it." * can_resume
    return ParallelError(f"The job was cancelled {how}.{advice}")


def name_limit(error: BaseException) -> None:
    """If a limit of the operating system may have caused the error, add a note that names the limit."""
    if isinstance(error, OSError | MemoryError | RuntimeError) and not isinstance(error, ParallelError):
        words = "MemoryError" if isinstance(error, MemoryError) else headline(error)
        if (limit := system.limits.behind(words)) and limit not in getattr(error, "__notes__", ()):
            add_note(error, limit)


def runs_in_kernel(why: str, advice: str = "") -> SerialLoopWarning:
    """Return the warning that a map runs serially in the kernel, with the reason and any advice."""
    advice = flags_as_keywords(advice)
    return SerialLoopWarning(f"This job runs in the kernel, one item at a time: {why}.\n{advice}".strip())


def too_late(setback: Setback, action: str, position: int, delivery: Delivery) -> UnsafeLoop:
    """Return the error for a setback that comes after an item has done something that must not be repeated."""
    cure = f"--ordered {setback.variable}" if setback.variable and delivery.kind is Kind.LOOP else "--serial"
    return UnsafeLoop(
        f"The work has stopped before item {position}: {setback.why}. The kernel cannot take over, since {action}, "
        f"which must not happen twice.\nUndo that if need be, and run it again with {delivery.spell(cure)}."
    )


def input_edited() -> ParallelWarning:
    """Return the warning that a resume ignores the edits made to its input since the stop."""
    return ParallelWarning(
        "The input has been changed since the job stopped. It goes on with the items as they were. "
        "To use the new ones, start it again."
    )


def advise_resume(error: Any, counts: Counts, kind: Kind, lasted: bool) -> None:
    """Add to the error how many items have finished, and how to resume.

    `WorkerDied` and `ItemTimeout` always get this advice. Other errors get it only if the job has taken some time.
    """
    done, total = counts.done, counts.total
    advice = f"{f'{done:,} of {total:,}' if total else f'{done:,}'} items finished. Go on with pm.last_job().resume()"
    if not isinstance(error, KeyboardInterrupt):
        advice += ", or use --errors continue" if kind is Kind.LOOP else ', or pass errors="continue"'
    if isinstance(error, WorkerDied | ItemTimeout):
        error.args = (f"{error}\n{advice}.",)
    elif lasted:
        add_note(error, f"{advice}.")


def list_failures(label: str, failures: list[Failure], counts: Counts, kind: Kind) -> None:
    """Print a summary of the items that failed in a job that has run to its end."""
    total = counts.done + counts.failed
    fate = f", and {'was' if len(failures) == 1 else 'were'} left out" if kind is Kind.LOOP else ""
    lines = [f"{label}: {len(failures):,} of {total:,} items failed{fate}. See pm.last_job().failures."]
    for failure in failures[:_MOST_LISTED]:
        name, words = describe_item(failure.index, failure.item), headline(failure.error)
        remarks = [
            note for note in getattr(failure.error, "__notes__", ()) if note.startswith(("The input", "Its earlier"))
        ]
        lines.append(
            "  " + " ".join([words if name in words else f"{name}: {words}", *(f"({each})" for each in remarks)])
        )
    if len(failures) > _MOST_LISTED:
        lines.append(f"  and {len(failures) - _MOST_LISTED:,} more")
    print("\n".join(lines), file=sys.stderr)


def lost_change(change: Change, delivery: Delivery) -> LostChangeWarning:
    """Return the warning for a change that workers made and that did not reach the notebook."""
    if change.variable is None:
        what = "an object that several items hold" if change.item is None else f"item {change.item}"
        instead = "" if delivery.kind is Kind.LOOP else ", or use %%parallel, which writes changes back"
        return LostChangeWarning(
            f"Workers changed {what}, of type {change.type_name}, and the notebook's copy did not change. "
            f"Change a copy and return it{instead}."
        )
    name = change.variable
    if not name.isidentifier() or delivery.kind is Kind.CALLS:  # a `Pool` or `Executor` takes no `private`
        cure = "Return the values instead."
    elif delivery.kind is Kind.LOOP:
        cure = delivery.spell(
            f"Use --ordered {name} to make the change in the kernel, or --private {name} if it is not wanted."
        )
    else:
        cure = f"Return the values instead, or pass private={name!r} if the change is not wanted."
    return LostChangeWarning(
        f"Workers changed `{name}`, and the notebook's copy did not change. "
        f"Results that depend on the change may be wrong.\n{cure}"
    )
