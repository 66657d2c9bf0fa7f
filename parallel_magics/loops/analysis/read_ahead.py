"""Finds out whether taking items early would change what earlier items see, because their iterator has side effects.

No check during a run can do this: by the time that an iterator has overwritten a file, the earlier items have lost it.
"""

import io
import logging
import sys
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType

from parallel_magics.loops.analysis import calls, draws, traces
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.facts import is_immutable
from parallel_magics.loops.analysis.iterable import Reach
from parallel_magics.transfer.adapters.instances import attribute_values, peek_attributes
from parallel_magics.transfer.callees import Callees, callees, is_users_namespace
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.names import attribute_words, names_in
from parallel_magics.transfer.origin import is_users, module_dict

_LIST_IT = "If the items can all be made first, pass list(...) of it."
_YIELD_IT = "Make it yield that with each item, or count with enumerate."
# The attributes of a file, a reader or a cursor that do not depend on how far it has been read.
_UNCHANGING = frozenset({"name", "mode", "encoding", "fieldnames", "dialect", "description", "shape", "close"})
_SETTERS = frozenset({"localcontext", "rc_context", "config_context", "catch_warnings", "redirect_stdout"})
_LOOK_FOR_FILES = frozenset({"exists", "isfile", "is_file"})
_PRINT_OR_LOG = frozenset({"print", "pprint", "display", "debug", "info", "warning", "warn", "error", "exception"})
_CHANGES = Effect.CHANGES_RECEIVER | Effect.CHANGES_FIRST | Effect.CHANGES_SECOND | Effect.SETS_PROCESS
# A function that makes a call with one of these effects does more than compute its result.
_SIDE_EFFECTS = _CHANGES | Effect.SHOWS | Effect.SEEDS | Effect.READS_NEXT | Effect.REMOVES | Effect.STARTS_PROGRAM


def why_in_order(reach: Reach, work: Callees, items: Collection[object], minds_output: bool) -> str | None:
    """Return why an item must be finished before the next is taken, with advice, or None if it need not be.

    `work` is the code that each item runs, and `items` are the parts of the first item. With `minds_output`, the order
    of what the iterator and the items print matters too.
    """
    code = _code_of(reach)
    effects = calls.of_code(code)
    runs_program = Effect.STARTS_PROGRAM in effects and "Popen" not in code.words  # `Popen` is mostly for reading
    if traces.writes_files(code) or Effect.REMOVES in effects or runs_program:
        return f"Its iterable writes or removes files between one item and the next. {_LIST_IT}"
    if effects & (Effect.SETS_PROCESS | Effect.SETS_MODE) or "environ" in _changed_by(code) or _SETTERS & code.words:
        return "Its iterable changes a setting, such as the current folder, for each item. Set that in the body."
    if Effect.SEEDS in effects and draws.is_likely_in(work.words, work.objects):
        return "Its iterable seeds a generator, from which its items may draw. Seed it in the body."
    name = _shared_state(code, work) or _state_of_iterator(reach, code, work, set(map(id, items)))
    if name := name or _module_holding(reach, work):
        return f"Its items use `{name}`, which its iterable changes as it goes on. {_YIELD_IT}"
    if name := _shared_state(work, code) or _attribute_set_by(work, code):
        return f"Its items may change `{name}`, which its iterable reads. {_LIST_IT}"
    if _LOOK_FOR_FILES & code.words and traces.writes_files(work):
        return f"Its items write files, and its iterable looks for files. {_LIST_IT}"
    if any(_is_still_used(item, reach, code) for item in items):
        return "Its iterable goes on using each item that it has given. Make it yield a copy, or a list."
    if minds_output and _PRINT_OR_LOG & code.words and _PRINT_OR_LOG & work.words:
        return f"Both its iterable and its body print or log, and their lines must alternate. {_LIST_IT}"
    return None


def only_computes(function: object) -> bool:
    """Return whether a function visibly changes, prints and draws nothing.

    Then it does not matter whether it is called between the items of a generator, or after workers have made them all.
    """
    if not callable(function):
        return False
    code = callees([function])
    effects = calls.of_code(code) | calls.of_function(function, getattr(function, "__name__", ""))
    if effects & _SIDE_EFFECTS or _PRINT_OR_LOG & code.words or draws.is_likely_in(code.words, code.objects):
        return False
    summaries = [names_in(each) for each, _ in code.scopes]
    assigns = any(each.written or each.written_cells or each.stored_attributes for each in summaries)
    return not (assigns or _changed_by(code) or traces.leaves_traces(code))


def _code_of(reach: Reach) -> Callees:
    """Return the user's code that the iterator may run as it advances."""
    own = [(code, home) for code, home in reach.generators if is_users_namespace(home)]
    roots = [obj for obj in reach.objects.values() if isinstance(obj, FunctionType) or is_users(type(obj))]
    roots += [home.get(name) for code, home in own for name in names_in(code).read]
    found = callees(roots, [word for code, home in own for word in attribute_words(names_in(code), home)])
    for code, home in own:
        found.add_code(code, home)
    return found


def _changed_by(code: Callees) -> set[str]:
    """Return the names of the variables and attributes whose containers this code changes in place."""
    return set[str]().union(*(calls.changed_variables(names_in(each)) for each, _ in code.scopes))


def _shared_state(changer: Callees, user: Callees) -> str | None:
    """Return the name of a global that one piece of code may change and the other uses, or None."""
    read = {name for each, _ in user.scopes for name in names_in(each).read}
    for each, home in changer.scopes:
        names = names_in(each)
        changed = names.written | (calls.changed_variables(names) | names.called_for_effect) & names.read
        if found := [name for name in changed & read if _holds_state(home.get(name))]:
            return min(found)
    return None


def _holds_state(value: object) -> bool:
    """Return whether a change to this value can matter to other code. One to a logger or a progress bar cannot."""
    if isinstance(value, ModuleType):
        return value.__name__ == "matplotlib.pyplot"
    return not isinstance(value, (FunctionType, logging.Logger, *loaded("tqdm.std", "tqdm")))


def _attributes_read(code: Callees) -> set[str]:
    """Return the attribute names that this code uses, to compare with those that the other side changes."""
    return {word for each, _ in code.scopes for _, word in names_in(each).attributes}


def _state_of_iterator(reach: Reach, code: Callees, work: Callees, items: set[int]) -> str | None:
    """Return the name of an attribute or a local of the iterator that it changes and the work uses, or None."""
    attributes, scopes = _attributes_read(work), code.scopes + reach.generators
    assigned = _changed_by(code).union(*(names_in(each).stored_attributes for each, _ in scopes))
    for obj in (obj for obj in work.objects if id(obj) in reach.objects and id(obj) not in items):
        if name := reach.changed.get(id(obj)):
            return name
        if is_users(type(obj)):
            found = attributes & assigned
        else:
            own = {word for word in attributes if word in peek_attributes(obj) or hasattr(type(obj), word)}
            found = own - _UNCHANGING if isinstance(obj, Iterator) else own & assigned
        if found:
            return min(found)
    return None


def _module_holding(reach: Reach, work: Callees) -> str | None:
    """Return a module that the work uses and that keeps its own iterator in a global, as `fileinput` does, or None."""
    used = {
        each.__name__ if isinstance(each, ModuleType) else each.__module__
        for each in work.objects
        if isinstance(each, ModuleType | FunctionType)
    }
    for obj in (each for each in reach.objects.values() if isinstance(each, Iterator) and not is_users(type(each))):
        name = type(obj).__module__
        if name in used and any(each is obj for each in module_dict(sys.modules.get(name)).values()):
            return name
    return None


def _attribute_set_by(work: Callees, code: Callees) -> str | None:
    """Return an attribute that the work assigns, other than in a constructor, and the iterator reads, or None."""
    stores = (names_in(each).stored_attributes for each, _ in work.scopes if not each.co_name.endswith("init__"))
    return min(_attributes_read(code) & set[str]().union(*stores), default=None)


def _is_still_used(item: object, reach: Reach, code: Callees) -> bool:
    """Return whether the iterator goes on using an item that it has given, or the item reads on from its source."""
    if isinstance(item, Iterator):
        return not isinstance(item, io.IOBase) and type(item).__module__ in ("builtins", "itertools")
    if is_immutable(item):
        return False
    holders = (obj for obj in reach.objects.values() if isinstance(obj, Iterator) and not is_users(type(obj)))
    is_held = any(item is each for obj in holders for each in attribute_values(obj))
    return is_held or any(names_in(each).rereads_yielded for each, _ in code.scopes)
