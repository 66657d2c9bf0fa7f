"""What is safe to do early, in the kernel, before the iterations that come first have finished."""

import ast
import io
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from parallel_magics.loops.analysis import calls, estimators
from parallel_magics.loops.analysis.draws import Place, place_of
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import callee, target_names, usage
from parallel_magics.transfer.callees import stored_into
from parallel_magics.transfer.kinds import is_value_type, loaded
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of, is_users

PLAIN_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict, Counter)
_LARGEST = 100_000  # elements of a container of which each item gets a copy
_MOST_GROWING = 10_000  # items, if that container grows with each of them
_ADDS = frozenset({"append", "appendleft", "add", "extend", "insert", "update", "setdefault"})
_REMOVES = frozenset({"pop", "popleft", "popitem", "remove", "discard", "clear"})
_SELECT = re.compile(r"\s*(select|with)\b", re.IGNORECASE)
_SQL_WRITES = re.compile(r"\b(insert|update|delete|into|nextval)\b", re.IGNORECASE)
_NEVER = (ast.Lambda, ast.Await, ast.Yield, ast.YieldFrom, ast.MatMult)


def can_be_copied(value: Any) -> bool:
    if type(value) in loaded("numpy", "ndarray"):
        return bool(value.size <= 10 * _LARGEST)
    if estimators.is_estimator(value):
        return estimators.forgets(value)
    return is_value_type(type(value)) or (type(value) in PLAIN_CONTAINERS and len(value) <= _LARGEST)


def outgrows_copies(name: str, body: list[ast.stmt], facts: Facts) -> bool:
    """Whether copies of this container for each item would take time in the square of a long input."""
    value = facts.value(name)
    is_short = facts.items is not None and facts.items <= _MOST_GROWING
    if is_short or type(value) not in PLAIN_CONTAINERS or getattr(value, "maxlen", None):
        return False
    grows = False
    for node in (node for statement in body for node in ast.walk(statement)):
        match node:
            case ast.Attribute(ast.Name(owner), word) if owner == name and word in _REMOVES:
                return False
            case ast.Assign([ast.Name(owner)]) | ast.Subscript(ast.Name(owner), _, ast.Del()) if owner == name:
                return False
            case ast.Attribute(ast.Name(owner), word) if owner == name:
                grows |= word in _ADDS
            case ast.Subscript(ast.Name(owner), key, ast.Store()) if owner == name:
                grows |= isinstance(value, dict) and not isinstance(key, ast.Constant)
            case ast.AugAssign(ast.Name(owner)) if owner == name:
                grows = True
    return grows


def reader_of(call: ast.Call, effects: Effects) -> str | None:
    """The variable that it reads from: a file, a video, an iterator, a cursor or a connection."""
    match call:
        case ast.Call(ast.Name("next"), [ast.Name(name), *_]):
            return name
        case ast.Call(ast.Attribute(_, "read_sql" | "read_sql_query"), [query, ast.Name(name), *_]):
            return name if _only_selects(query, effects) else None
        case ast.Call(ast.Attribute(ast.Name(name), "execute"), [query, *_]):
            return name if _only_selects(query, effects) else None
        case ast.Call(ast.Attribute(ast.Call() as inner, word)) if word in calls.FETCHES:
            return reader_of(inner, effects)
        case ast.Call(ast.Attribute(ast.Name(name), word)) if word in calls.READS | calls.ASKS_READER:
            return None if isinstance(effects.values_of(ast.Name(name))[0], ModuleType) else name
    return None


def _only_selects(query: ast.expr, effects: Effects) -> bool:
    parts = [getattr(part, "value", "") for part in ast.walk(query) if isinstance(part, ast.Constant)]
    if isinstance(query, ast.Name) and not effects.is_bound(query.id):
        parts = effects.values_of(query)
    text = " ".join(part for part in parts if isinstance(part, str))
    return bool(_SELECT.match(text)) and not _SQL_WRITES.search(text)


def moving_readers(body: list[ast.stmt], effects: Effects) -> set[str]:
    """The variables from outside whose every read gives something new, as is plain when it names no place."""
    return {
        name
        for call in _calls_in(body)
        if callee(call) in calls.READS
        and (name := reader_of(call, effects))
        and not any(map(effects.is_bound, usage(call).reads))
    }


def readers(body: list[ast.stmt], facts: Facts, effects: Effects, carried: Collection[str]) -> set[str]:
    """The variables from which it may read early. No other of its variables leads to the same file or database."""
    asked = {reader_of(call, effects) for call in _calls_in(body) if callee(call) not in calls.ASKS_READER}
    found = {name for name in asked if name and name in carried} | moving_readers(body, effects)
    sources = {name: _source_of(facts.value(name)) for name in usage(*body).reads}
    return {
        name
        for name in found
        if not effects.is_bound(name)
        and name in facts.variables
        and all(other == name or source != sources[name] for other, source in sources.items())
    }


def _source_of(value: Any) -> object:
    if isinstance(value, io.IOBase):
        return getattr(value, "name", id(value))
    return "a database" if hasattr(type(value), "execute") else id(value)


def _calls_in(body: list[ast.stmt]) -> Iterator[ast.Call]:
    return (node for statement in body for node in ast.walk(statement) if isinstance(node, ast.Call))


def is_quick(node: ast.AST, effects: Effects, draws: Collection[Place], readers: Collection[str]) -> bool:
    """Whether it makes only these draws and reads, and calls that are quick and change no more than a container."""
    for part in ast.walk(node):
        if isinstance(part, _NEVER):
            return False
        if isinstance(part, ast.Call) and not (
            place_of(part) in draws or reader_of(part, effects) in readers or _is_quick_call(part, effects)
        ):
            return False
    return True


def _is_quick_call(call: ast.Call, effects: Effects) -> bool:
    name = callee(call)
    if name in ("print", "id") or any(keyword.arg in calls.CHANGES_KEYWORD for keyword in call.keywords):
        return False
    if effects.is_pure_call(call):
        return True
    if not isinstance(call.func, ast.Attribute):
        return False
    receiver = effects.values_of(call.func.value)[0]
    if isinstance(receiver, ModuleType):
        return name in calls.QUICK_FUNCTIONS.get(receiver.__name__, ())
    changes_container = isinstance(receiver, PLAIN_CONTAINERS) and name in calls.MUTATORS
    sets_parameters = name == "set_params" and estimators.is_estimator(receiver)
    return changes_container or sets_parameters or (name in calls.QUICK_METHODS and not is_users(type(receiver)))


def may_be_changed_in_call(name: str, body: list[ast.stmt], facts: Facts, effects: Effects) -> bool:
    """Whether a function of the user's is seen to change this container, by its name or as a parameter."""
    arguments = (
        argument
        for call in _calls_in(body)
        if effects.is_users_call(call)
        for argument in (*call.args, *(keyword.value for keyword in call.keywords if keyword.arg))
    )
    is_passed = any(getattr(argument, "id", None) == name for argument in arguments)
    for code in map(code_of, facts.callees.functions):
        changing = calls.MUTATORS | estimators.CHANGES
        changed = stored_into(code) | {owner for owner, word in names_in(code).attributes if word in changing}
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if is_passed else ()
        if name in changed & names_in(code).read or not changed.isdisjoint(parameters):
            return True
        if parameters and "shuffle" in code.co_names:
            return True
    return False


def _is_range(node: ast.expr, effects: Effects) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "range" and effects.is_pure_call(node)


def is_scalar(node: ast.expr, effects: Effects, draws: Collection[Place], counters: Collection[str] = ()) -> bool:
    """Whether it is sure to be a number or a string, so that to add it to one changes nothing in place."""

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
                    names = [name for clause in clauses for name in target_names(clause.target)]
                    counts = all(_is_range(each.iter, effects) for each in clauses)
                    return counts and is_scalar(element, effects, draws, [*counters, *names])
            return all_are(*arguments)
        case ast.Call(_, arguments, []) if place_of(node) in draws:
            listed = [part for each in arguments for part in getattr(each, "elts", [each])]
            return len(arguments) <= calls.SCALAR_DRAWS.get(callee(node), -1) and all_are(*listed)
    return all(is_value_type(type(value)) for value in effects.values_of(node))
