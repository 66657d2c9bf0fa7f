"""Tells which of the notebook's objects a background cell may change, and which a later statement may touch."""

import argparse
import ast
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import DEFINITIONS, callee, remembering, usage
from parallel_magics.memory import parts
from parallel_magics.transfer.adapters import torch_
from parallel_magics.transfer.generators import is_generator
from parallel_magics.transfer.kinds import ATOMS, by_type, is_value_type, loaded
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of, is_users, own_file
from parallel_magics.transfer.recompiling import source_of

_ONLY_READS = Effect.PURE | Effect.QUICK | Effect.HARMLESS | Effect.SHOWS | Effect.WRITES_PATH
_PLAIN_BASES = (object, SimpleNamespace, argparse.Namespace)

Key = int | tuple[str, int]  # an object's id, or a tensor's device and memory


class Opaque:
    """A base for our classes that hold notebook objects which no cell can get at, so `reach` does not look inside."""


def reach(roots: Iterable[Any], namespace: dict[str, Any]) -> dict[Key, Any]:
    """Return every object reachable from the roots, without running user code or following a function's globals.

    A statement must wait for a background cell if it can reach an object that the cell may change.
    """
    found: dict[Key, Any] = {id(namespace): namespace}
    level = list(roots)
    while level:
        fresh: dict[Key, Any] = {id(obj): obj for obj in level if type(obj) not in ATOMS and id(obj) not in found}
        found |= fresh
        level = [part for obj in fresh.values() for part in _reader(type(obj))(obj)]
    del found[id(namespace)]
    for tensor in [obj for obj in found.values() if issubclass(type(obj), loaded("torch", "Tensor"))]:
        found |= {(device, address): tensor for device, address, *_ in torch_.holdings(tensor)[0]}
    return found


@by_type
def _reader(cls: type) -> Any:
    """Return a function that lists the objects that an instance of `cls` refers to."""
    if issubclass(cls, type):
        return lambda obj: list(vars(obj).values()) if is_users(obj) else []
    if issubclass(cls, ModuleType):
        return lambda obj: [each for name, each in vars(obj).items() if name[:2] != "__"] if _is_own(obj) else []
    if issubclass(cls, loaded("numpy", "ndarray")):
        return lambda array: [array.base, *(array.ravel().tolist() if array.dtype.hasobject else ())]
    return (not issubclass(cls, Opaque) and parts.reader(cls)) or (lambda _: [])


def _is_own(obj: object) -> bool:
    """Return whether `obj` is one of the user's own modules, whose variables count as the notebook's data."""
    return isinstance(obj, ModuleType) and obj.__name__ != "__main__" and own_file(obj) is not None


def _is_plain_data(obj: Any) -> bool:
    """Return whether reading the user's code is enough to tell if this object changes.

    That is not so for a model, a generator or an iterator, which a library's code changes.
    """
    kind = type(obj)
    if isinstance(obj, loaded("torch", "Tensor")):
        return not obj.requires_grad
    if isinstance(obj, type | FunctionType) or all(base in _PLAIN_BASES or is_users(base) for base in kind.__mro__):
        return True
    is_torchs = kind.__module__.partition(".")[0] == "torch"
    return calls.is_data(obj) and not (is_torchs or is_generator(obj) or isinstance(obj, Iterator))


def may_change(
    body: list[ast.stmt], functions: list[FunctionType], sent: list[Any], namespace: dict[str, Any]
) -> dict[Key, Any]:
    """Return the objects among those `sent` that the statements, or the `functions` they call, may change in place."""
    with remembering():
        roots = list(_changed_roots(body, functions, namespace))
    for function in functions:  # a `global` statement in one of the user's modules
        roots += [sys.modules.get(function.__module__)] * bool(names_in(code_of(function)).written)
    roots = [obj for obj in roots if _is_own(obj) or not (is_value_type(type(obj)) or isinstance(obj, ModuleType))]
    ids, found = (
        {*map(id, sent), *map(id, roots)},
        reach([*roots, *(obj for obj in sent if not _is_plain_data(obj))], namespace),
    )
    bases = {id(obj.base) for key, obj in found.items() if key in ids and isinstance(obj, loaded("numpy", "ndarray"))}
    is_code = {key for key, obj in found.items() if isinstance(obj, type | FunctionType)} - set(map(id, roots))
    return {
        key: obj
        for key, obj in found.items()
        if type(key) is tuple or key in bases or (key in ids and key not in is_code)
    }


def _changed_roots(body: list[ast.stmt], functions: list[FunctionType], namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield the objects that the cell or its functions may change, as the starting points for `reach`.

    Changes through parameters are followed from function to function, until no more are found.
    """
    definitions: list[tuple[Any, Mapping[str, Any], FunctionType | None]] = [
        (node, namespace, None) for statement in body for node in ast.walk(statement) if _is_function(node)
    ]
    for helper in functions:
        if source := source_of(code := code_of(helper), code.co_filename):
            definitions.append((source.node, helper.__globals__, helper))
        else:  # without its source, assume that it changes everything it can reach
            yield from (
                helper,
                *map(helper.__globals__.get, code.co_names),
                *map(namespace.get, usage(*body).reads),
            )
    # For each function's name, the position and name of each parameter that it changes.
    changers: dict[str, set[tuple[int, str]]] = {}
    while True:
        known = sum(map(len, changers.values()))
        changed = [
            _changed_names(_body_of(node), variables, changers, _parameters(node)) for node, variables, _ in definitions
        ]
        for (node, _, function), names in zip(definitions, changed, strict=True):
            own = {each for each in enumerate(_parameters(node)) if each[1] in names}
            for name in _names_for(node, function, namespace) if own else ():
                changers.setdefault(name, set()).update(own)
        if sum(map(len, changers.values())) == known:
            break
    yield from map(namespace.get, _changed_names(body, namespace, changers, []))
    for (node, variables, function), names in zip(definitions, changed, strict=True):
        yield from map(variables.get, names - {*_parameters(node)} - usage(*_body_of(node)).binds)
        is_nonlocal = any(isinstance(each, ast.Nonlocal) for each in ast.walk(node))
        if function and (is_nonlocal or names & {*function.__code__.co_freevars} or (names and function.__defaults__)):
            yield function


def _is_function(node: ast.AST) -> bool:
    return isinstance(node, DEFINITIONS) and not isinstance(node, ast.ClassDef)


def _body_of(node: Any) -> list[ast.stmt]:
    return node.body if isinstance(node.body, list) else [ast.Expr(node.body)]


def _parameters(node: Any) -> list[str]:
    given = node.args
    return [
        each.arg for each in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if each
    ]


def _names_for(node: Any, function: FunctionType | None, namespace: dict[str, Any]) -> set[str]:
    """Return the names by which code may call a function. A lambda written in the cell is `<lambda>`."""
    names = {getattr(node, "name", "<lambda>")} | {
        name for name, value in namespace.items() if function and value is function
    }
    return names | set(function.__qualname__.split(".")[-2:-1] if function and function.__name__ == "__init__" else ())


def _changed_names(
    body: list[ast.stmt], variables: Any, changers: dict[str, set[tuple[int, str]]], parameters: list[str]
) -> set[str]:
    """Return the variables whose objects these statements change, also through an alias or by passing them on.

    An argument that a call may change is analysed as if the code had the statement `argument[...] = 0`.
    """
    bound, stores = usage(*body).binds | {*parameters}, list[ast.stmt]()
    outside = bound - {*parameters} if not parameters else set()
    effects = Effects(body, Facts(variables), bound, outside)
    dropped = {node.value for node in effects.index.nodes if isinstance(node, ast.Expr)}
    for call in effects.index.calls:
        for given in _changed_arguments(call, changers, call in dropped and _is_librarys_action(call, effects)):
            stores.append(ast.Assign([ast.Subscript(given, ast.Constant(...), ast.Store())], ast.Constant(0)))
    effects = Effects([*body, *stores], Facts(variables), bound, outside)
    return {write.root for statement in (*body, *stores) for write in effects.writes(statement)}


def _is_librarys_action(call: ast.Call, effects: Effects) -> bool:
    """Return whether the call is to a library function that may change its argument, like `cv2.line(image, ...)`."""
    owner = effects.outer_value(call.func.value) if isinstance(call.func, ast.Attribute) else None
    is_plot = isinstance(owner, ModuleType) and owner.__name__.startswith(("matplotlib", "seaborn", "time", "logging"))
    return isinstance(owner, ModuleType) and not (
        is_plot or effects.of(call) & _ONLY_READS or effects.is_users_call(call)
    )


def _changed_arguments(
    call: ast.Call, changers: dict[str, set[tuple[int, str]]], changes_first: bool
) -> Iterator[ast.expr]:
    """Yield the arguments that a call may change, given the parameters that each function is known to change."""
    receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
    arguments = [each.value if isinstance(each, ast.Starred) else each for each in call.args]
    every = [*receiver, *arguments, *(each.value for each in call.keywords)]
    handed = {
        "<lambda>" if isinstance(each, ast.Lambda) else getattr(each, "id", getattr(each, "attr", "")) for each in every
    }
    if handed & changers.keys():  # as in `map(update, rows)`
        yield from every
    yield from arguments[:1] * changes_first
    for position, name in changers.get(callee(call), ()):
        is_method = name in ("self", "cls") or any(each == (0, "self") for each in changers[callee(call)])
        shifts = (1,) if is_method else (0, 1) if receiver or callee(call)[:1].isupper() else (0,)
        yield from receiver * (position == 0)
        yield from (arguments[position - n] for n in shifts if 0 <= position - n < len(arguments))
        yield from (each.value for each in call.keywords if each.arg in (name, None))
        yield from (each.value for each in call.args if isinstance(each, ast.Starred))
