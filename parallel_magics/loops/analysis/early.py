"""Decides what the prologue can safely do in the kernel, before the earlier iterations have finished."""

import ast
import io
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from types import ModuleType
from typing import Any

from parallel_magics.loops.analysis import calls, estimators
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.draws import SourcePosition, place_of
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import callee, calls_in, remembered, target_names, usage, walk
from parallel_magics.transfer.kinds import is_value_type, loaded
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of, is_users

PLAIN_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict, Counter)
_LARGEST = 100_000  # the most elements in a container that is copied for each item
_MOST_GROWING = 10_000  # the most items in the loop, if that container grows with each item
_ADDS = frozenset({"append", "appendleft", "add", "extend", "insert", "update", "setdefault"})
_REMOVES = frozenset({"pop", "popleft", "popitem", "remove", "discard", "clear"})
_SELECT = re.compile(r"\s*(select|with)\b", re.IGNORECASE)
_SQL_WRITES = re.compile(r"\b(insert|update|delete|into|nextval)\b", re.IGNORECASE)
# These random functions return a single number when given at most this many arguments.
_SCALAR_DRAWS = {
    **dict.fromkeys(("random", "rand", "randn", "standard_normal"), 0),
    **dict.fromkeys(("choice", "exponential", "expovariate", "poisson"), 1),
    **dict.fromkeys(("binomial", "gauss", "integers", "normal", "normalvariate", "randint", "randrange", "uniform"), 2),
}
_NEVER = (ast.Lambda, ast.Await, ast.Yield, ast.YieldFrom, ast.MatMult)  # syntax that the prologue never runs


def can_be_copied(value: Any) -> bool:
    """Return whether it is cheap and safe to give each item its own copy of this value.

    Only then may the prologue take over the changes to its variable.
    """
    if type(value) in loaded("numpy", "ndarray"):
        return bool(value.size <= 10 * _LARGEST)
    if estimators.is_estimator(value):
        return estimators.forgets(value)
    return is_value_type(type(value)) or (type(value) in PLAIN_CONTAINERS and len(value) <= _LARGEST)


@remembered
def outgrows_copies(name: str, facts: Facts, effects: Effects) -> bool:
    """Return whether a container grows with a long input, so that a copy for each item would take quadratic time.

    The changes to such a container are kept out of the prologue.
    """
    value = facts.value(name)
    is_short = facts.items is not None and facts.items <= _MOST_GROWING
    if is_short or type(value) not in PLAIN_CONTAINERS or getattr(value, "maxlen", None):
        return False
    grows = False
    for mention in effects.index.mentions[name]:
        match effects.index.parents[mention]:
            case ast.Attribute(_, word) if word in _REMOVES:
                return False
            case ast.Assign([owner]) | ast.Subscript(owner, _, ast.Del()) if owner is mention:
                return False
            case ast.Attribute(_, word):
                grows |= word in _ADDS
            case ast.Subscript(owner, key, ast.Store()) if owner is mention:
                grows |= isinstance(value, dict) and not isinstance(key, ast.Constant)
            case ast.AugAssign(owner) if owner is mention:
                grows = True
    return grows


@remembered
def reader_of(call: ast.Call, effects: Effects) -> str | None:
    """Return the variable that a call reads from (a file, video, iterator, cursor or connection), or None.

    The planner uses it to find the reads, such as `file.readline()`, that the prologue can make for each item.
    """
    match call:
        case ast.Call(ast.Name("next"), [ast.Name(name), *_]):
            return name
        case ast.Call(ast.Attribute(_, "read_sql" | "read_sql_query"), [query, ast.Name(name), *_]):
            return name if _only_selects(query, effects) else None
        case ast.Call(ast.Attribute(ast.Name(name), "execute"), [query, *_]):
            return name if _only_selects(query, effects) else None
        case ast.Call(ast.Attribute(ast.Call() as inner)) if Effect.FETCHES in effects.of(call):
            return reader_of(inner, effects)
        case ast.Call(ast.Attribute(ast.Name(name) as owner)) if effects.of(call) & (
            Effect.READS_NEXT | Effect.ASKS_READER
        ):
            return None if isinstance(effects.values_of(owner)[0], ModuleType) else name
    return None


def _only_selects(query: ast.expr, effects: Effects) -> bool:
    """Return whether the expression is visibly an SQL query that changes nothing."""
    parts = [getattr(part, "value", "") for part in ast.walk(query) if isinstance(part, ast.Constant)]
    if isinstance(query, ast.Name) and not effects.is_bound(query.id):
        parts = effects.values_of(query)
    text = " ".join(part for part in parts if isinstance(part, str))
    return bool(_SELECT.match(text)) and not _SQL_WRITES.search(text)


def moving_readers(effects: Effects) -> set[str]:
    """Return the variables from outside the loop, such as open files, of which each read gives something new.

    A read counts as such if it uses none of the iteration's variables, since it then cannot say which part it wants.
    Such reads must happen in order, so they are a reason to give the loop a prologue.
    """
    return {
        name
        for call in effects.index.calls
        if Effect.READS_NEXT in effects.of(call)
        and (name := reader_of(call, effects))
        and not any(map(effects.is_bound, usage(call).reads))
    }


def readers(body: list[ast.stmt], facts: Facts, effects: Effects, carried: Collection[str]) -> set[str]:
    """Return the variables, such as files and cursors, from which the prologue may read.

    One is left out if another variable of the loop may lead to the same file or database.
    """
    asked = {reader_of(call, effects) for call in effects.index.calls if Effect.ASKS_READER not in effects.of(call)}
    found = {name for name in asked if name and name in carried} | moving_readers(effects)
    sources = Counter(_source_of(facts.value(name)) for name in usage(*body).reads)
    outer = (name for name in found if not effects.is_bound(name) and name in facts.variables)
    return {name for name in outer if sources[_source_of(facts.value(name))] <= 1}


def _source_of(value: Any) -> object:
    """Return a key that is equal for two values that may read the same file or database."""
    if isinstance(value, io.IOBase):
        return getattr(value, "name", id(value))
    return "a database" if hasattr(type(value), "execute") else id(value)


def is_quick(node: ast.AST, effects: Effects, draws: Collection[SourcePosition], readers: Collection[str]) -> bool:
    """Return whether the code is quick and simple enough for the prologue.

    It may make the given draws, read from the given readers, and make quick calls that change at most a container or an
    estimator's parameters.
    """
    reads = [call for call in calls_in(node) if reader_of(call, effects) in readers]
    given = [each for call in reads for each in (*call.args, *(keyword.value for keyword in call.keywords))]
    reads += [each for each in given if isinstance(each, ast.Call) and _makes_librarys_object(each, effects)]
    return not any(isinstance(part, _NEVER) for part in walk(node)) and all(
        place_of(call) in draws or call in reads or _is_quick_call(call, effects) for call in calls_in(node)
    )


def _makes_librarys_object(call: ast.Call, effects: Effects) -> bool:
    """Return whether the call instantiates a library's class, like a `Window(...)` that says which part to read."""
    cls = effects.outer_value(call.func)
    return isinstance(cls, type) and not is_users(cls)


def _is_quick_call(call: ast.Call, effects: Effects) -> bool:
    """Return whether the prologue may make this call, which is neither a random draw nor a read from a file."""
    name = callee(call)
    if name in ("print", "id") or any(keyword.arg in calls.CHANGES_KEYWORD for keyword in call.keywords):
        return False
    if effects.is_pure_call(call):
        return True
    if not isinstance(call.func, ast.Attribute):
        return False
    receiver = effects.values_of(call.func.value)[0]
    changes_container = isinstance(receiver, PLAIN_CONTAINERS) and Effect.CHANGES_RECEIVER in effects.of(call)
    sets_parameters = name == "set_params" and estimators.is_estimator(receiver)
    return changes_container or sets_parameters or (Effect.QUICK in effects.of(call) and not is_users(type(receiver)))


@remembered
def changed_in_calls(facts: Facts, effects: Effects) -> set[str]:
    """Return the variables whose objects the user's functions visibly change, as globals or through parameters.

    These are kept out of the prologue, since such a call would change only a worker's copy.
    """
    found, changes_parameter = set[str](), False
    for code in map(code_of, facts.callees.functions):
        names, parameters = names_in(code), code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        fitted = {name for name, word in names.attributes if word in estimators.CHANGES}
        changed = calls.changed_variables(names) | fitted
        found |= changed & names.read
        changes_parameter |= not changed.isdisjoint(parameters) or bool(parameters and "shuffle" in code.co_names)
    for call in filter(effects.is_users_call, effects.index.calls) if changes_parameter else ():
        arguments = (*call.args, *(keyword.value for keyword in call.keywords if keyword.arg))
        found |= {each.id for each in arguments if isinstance(each, ast.Name)}
    return found


def _is_range(node: ast.expr, effects: Effects) -> bool:
    """Return whether this calls the built-in `range`, so that a variable which runs over it is a number."""
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "range" and effects.is_pure_call(node)


def is_scalar(
    node: ast.expr, effects: Effects, draws: Collection[SourcePosition], counters: Collection[str] = ()
) -> bool:
    """Return whether the expression is sure to be a number or a string, so that `+=` with it changes no container.

    `counters` are the variables of enclosing comprehensions that run over a `range`.
    """

    def all_are(*parts: ast.expr) -> bool:
        return all(is_scalar(part, effects, draws, counters) for part in parts)

    match node:
        case ast.Call(ast.Name("len" | "int" | "float" | "round" | "str")) | ast.Constant() | ast.JoinedStr():
            return True
        case ast.Name(name) if name in counters:
            return True
        case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
            return all_are(left, right)
        case ast.Compare(left, _, others):
            return all_are(left, *others)
        case ast.UnaryOp(_, operand):
            return all_are(operand)
        case ast.Call(ast.Name("sum" | "min" | "max" | "abs"), arguments, []) if effects.is_pure_call(node):
            match arguments:
                case [ast.GeneratorExp(element, clauses) | ast.ListComp(element, clauses)]:
                    names = target_names(*(clause.target for clause in clauses))
                    counts = all(_is_range(each.iter, effects) for each in clauses)
                    return counts and is_scalar(element, effects, draws, [*counters, *names])
            return all_are(*arguments)
        case ast.Call(_, arguments, []) if place_of(node) in draws:
            listed = [part for each in arguments for part in getattr(each, "elts", [each])]
            return len(arguments) <= _SCALAR_DRAWS.get(callee(node), -1) and all_are(*listed)
    return all(is_value_type(type(value)) for value in effects.values_of(node))
