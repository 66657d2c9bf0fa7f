"""The wording of the setbacks and warnings that failed checks lead to."""

from parallel_magics.backends.checks.conflicts import FileConflict
from parallel_magics.errors import ParallelWarning, headline
from parallel_magics.jobs.run import Setback
from parallel_magics.worker.messages import GIVES_UP, NEEDS_HASH, VARIES, Action, Change

DRAWS = Setback(
    "its items draw from a seeded generator inside calls, and only the kernel can give the serial numbers",
    "With --seed N each item draws numbers of its own, in the workers.",
)
SLOW_COPIES = Setback("its items and results take longer to copy than to run", is_about_speed=True)
ONE_CPU = Setback("there is only one CPU", is_about_speed=True)
ITEM_FAILED = Setback("an item failed in a worker")
FILES_ON_BOTH_SIDES = Setback(
    "its iterations use files both in a worker and, before that, in a statement that must run in the kernel"
)
MOST_CONFLICTS_TOLD = 3  # the most paths for which one run gives the `out_of_turn` warning
_OWN_PATHS = "A path for each item would be faster."


def for_variable(name: str) -> Setback:
    """Return the setback for items that change the shared variable `name`."""
    return Setback(f"its items change `{name}`", "Return the values instead.", name if name.isidentifier() else None)


def for_change(change: Change) -> Setback:
    """Return the setback for a change that an item has made to its worker's copy of an object."""
    name = change.variable
    if name is None:
        whose = "that other items hold too" if change.item is None else "in place"
        return Setback(f"an item changes a {change.type_name} {whose}")
    if not name.replace(".", "").isidentifier():
        return Setback(f"its items change {name}", "Return the values instead.")
    return for_variable(name)


def for_action(action: Action, has_break: bool) -> Setback:
    """Return the setback for something that an item must not do in a worker. `has_break`: the loop may end early."""
    if action.words == GIVES_UP:
        return SLOW_COPIES
    if action.words == NEEDS_HASH:
        return Setback(f"its items {action.words}", "zlib.crc32(text.encode()) is the same in every process.")
    if action.words == VARIES:
        return Setback(f"its items {action.words}", "To run them in parallel, seed that library in each item.")
    if has_break:
        why = f"its items {action.words}, which one past a `break` must not do"
        return Setback(why, "If that would do no harm, add --allow-break.")
    return Setback(f"its items {action.words}, which must not happen twice, or out of turn")


def for_failure(index: int, error: BaseException) -> Setback:
    """Return the setback for an item whose error may occur only in a worker."""
    advice = "If an import or a call has set something inside a library, do that in the function too."
    return Setback(f"item {index} raises an error in a worker alone ({headline(error)})", advice, failed=index)


def for_path(name: str) -> Setback:
    """Return the setback for items that must use the file `name` one at a time."""
    return Setback(f"its items take turns at {name}", _OWN_PATHS)


def for_log(name: str) -> Setback:
    """Return the setback for items that read the file `name`, to which a handler of the notebook's writes."""
    return Setback(f"its items read the log {name}, which only the kernel writes", "Read it after the loop.")


def remark_on_turns(name: str) -> str:
    """Return the closing line's note that items had to use the file `name` one at a time."""
    return f" The items took turns at {name}. {_OWN_PATHS}"


def out_of_turn(conflict: FileConflict) -> ParallelWarning:
    """Return the warning that two items may have used a file in the wrong order."""
    return ParallelWarning(
        f"Items {conflict.first} and {conflict.second} have both used {conflict.name}, and not in turn. "
        "So the file, and what was read from it, may be wrong.\n"
        "Give each item a path of its own, or return the data and write it afterwards."
    )
