"""Detects whether code uses files, or writes anything else outside its process."""

import ast

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.draws import may_draw
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.transfer.callees import Callees
from parallel_magics.transfer.names import Names, names_in
from parallel_magics.transfer.origin import code_of

READING_WORDS = ("read_", "load", "imread")  # how the names of functions that read a file begin
_WRITING_MODES = frozenset({"w", "w+", "wb", "wb+", "w+b", "wt", "r+", "rb+", "r+b", "a", "a+", "ab", "at", "x", "xb"})


def leaves_traces(code: Callees) -> bool:
    """Return whether an item may write a file or a database row, which a second run of the item would then find.

    The kernel does not run such an item again merely to compare its result with the worker's.
    """
    return Effect.WRITES_ELSEWHERE in calls.of_code(code) or writes_files(code)


def writes_files(code: Callees) -> bool:
    """Return whether the code visibly writes a file.

    This helps to decide whether a loop's iterator may be read early: either it or the body may depend on a file that
    the other writes.
    """
    effects = calls.of_code(code)
    if effects & (Effect.WRITES_PATH | Effect.WRITES_RECEIVER):
        return True
    defaults = (each for f in code.functions for each in (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()))
    strings = code.strings.union(each for each in defaults if type(each) is str)
    return Effect.OPENS in effects and not strings.isdisjoint(_WRITING_MODES)


def uses_files(names: Names) -> bool:
    """Return whether a function visibly reads or writes any file.

    If a loop's ordered statements call such a function, their use of files is checked against that of the workers.
    """
    on_files = Effect.OPENS | Effect.WRITES_PATH | Effect.WRITES_RECEIVER
    return any(calls.of_name(word) & on_files or word.startswith(READING_WORDS) for word in names.mentioned)


def changes_argument(call: ast.Call, facts: Facts) -> bool:
    """Return whether the functions behind a call visibly change an object that one of them is given."""
    for code in map(code_of, facts.called_by([call.func]).functions):
        names, given = names_in(code), code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if not (calls.changed_variables(names) | names.given_attributes).isdisjoint(set(given) - {"self"}):
            return True
    return False


def has_visible_effects(node: ast.expr, facts: Facts) -> bool:
    """Return whether the functions that this code calls visibly print, draw, write, or change data outside themselves.

    Such a call must not run in a worker before a call that precedes it in the same statement has run in the kernel.
    """
    code = facts.called_by([node])
    for names in (names_in(code_of(each)) for each in code.functions):
        if names.written or names.changes_own or (calls.changed_variables(names) | names.given_attributes) & names.read:
            return True
    return Effect.SHOWS in calls.of_code(code) or leaves_traces(code) or may_draw([node], facts)
