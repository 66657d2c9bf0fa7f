"""Finds out whether taking items early would change what earlier items see, because their iterator has side effects.

No check during a run can do this: by the time that an iterator has overwritten a file, the earlier items have lost it.
"""

from collections.abc import Iterable, Iterator
from types import FunctionType

from parallel_magics.loops.analysis import calls, draws, traces
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.iterable import Reach
from parallel_magics.transfer.callees import Callees, callees, is_users_namespace
from parallel_magics.transfer.names import attribute_words, names_in, strings_in
from parallel_magics.transfer.origin import is_users
from parallel_magics.transfer.tracking.state import attributes_of

_CURE = "If the items can all be made first, pass list(...) of it."
_YIELD_IT = "Make it yield that with each item, or count with enumerate."
_FIXED = frozenset({"name", "mode", "encoding", "fieldnames", "dialect", "description", "shape", "close"})
_SHOW = frozenset({"print", "pprint", "display", "debug", "info", "warning", "warn", "error", "exception"})


def why_in_order(reach: Reach, work: Callees, items: Iterable[object], minds_output: bool) -> str | None:
    """Return why an item must be finished before the next is taken, with advice, or None if it need not be.

    `work` is the code that each item runs, and `items` are the parts of the first item.
    """
    code = _code_of(reach)
    effects = calls.of_code(code)
    runs_program = Effect.STARTS_PROGRAM in effects and "Popen" not in code.words  # that usually only reads its output
    if traces.writes_files(code) or Effect.REMOVES in effects or runs_program:
        return f"Its iterable writes or removes files between one item and the next. {_CURE}"
    if effects & (Effect.SETS_PROCESS | Effect.SETS_MODE) or "environ" in _changed_by(code):
        return "Its iterable changes a setting, such as the current folder, for each item. Set that in the body."
    if Effect.SEEDS in effects and draws.is_likely_in(work.words, work.objects):
        return "Its iterable seeds a generator, from which its items may draw. Seed it in the body."
    if name := _moving_state(reach, code, work, set(map(id, items))):
        return f"Its items use `{name}`, which its iterable changes as it goes on. {_YIELD_IT}"
    if minds_output and _SHOW & code.words and _SHOW & work.words:
        return f"Both its iterable and its body print or log, and their lines must alternate. {_CURE}"
    return None


def _code_of(reach: Reach) -> Callees:
    """Return the user's code that the iterator may run as it advances."""
    own = [(code, home) for code, home in reach.generators if is_users_namespace(home)]
    roots = [obj for obj in reach.objects.values() if isinstance(obj, FunctionType) or is_users(type(obj))]
    roots += [home.get(name) for code, home in own for name in names_in(code).read]
    found = callees(roots, [word for code, home in own for word in attribute_words(names_in(code), home)])
    for code, home in own:
        found.scopes.append((code, home))
        found.words |= names_in(code).mentioned
        found.strings.update(strings_in(code))
    return found


def _changed_by(code: Callees) -> set[str]:
    """Return the names of the variables and attributes whose containers this code changes in place."""
    return set[str]().union(*(calls.changed_variables(names_in(each)) for each, _ in code.scopes))


def _moving_state(reach: Reach, code: Callees, work: Callees, skipped: set[int]) -> str | None:
    """Return the name of a variable or an attribute that the iterator changes and the work uses, or None."""
    used = [names_in(each) for each, _ in work.scopes]
    for each, home in code.scopes:
        names = names_in(each)
        changed = names.written | (calls.changed_variables(names) & names.read)
        if found := {
            name for name in changed if any(name in its.read for its in used) and not callable(home.get(name))
        }:
            return min(found)
    attributes = {word for names in used for _, word in names.attributes}
    assigned = _changed_by(code).union(
        *(names_in(each).stored_attributes for each, _ in code.scopes + reach.generators)
    )
    for obj in (obj for obj in work.objects if id(obj) in reach.objects and id(obj) not in skipped):
        if name := reach.changed.get(id(obj)):
            return name
        if is_users(type(obj)):
            found = attributes & assigned
        else:
            own = {word for word in attributes if word in attributes_of(obj) or hasattr(type(obj), word)}
            found = own - _FIXED if isinstance(obj, Iterator) else own & assigned
        if found:
            return min(found)
    return None
