"""Finds out whether a loop's body changes what its iterable reads, in which case items cannot be taken in advance."""

import ast
import gc
import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FunctionType, GeneratorType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.carried import Carried, Objects
from parallel_magics.loops.analysis.effects import Write
from parallel_magics.loops.analysis.facts import Facts, lookup_of
from parallel_magics.loops.analysis.usage import callee, calls_in, lookups
from parallel_magics.transfer.adapters import pandas_
from parallel_magics.transfer.adapters.instances import attribute_values
from parallel_magics.transfer.kinds import ATOMS, dataframe_types
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import is_users

CURE = "Workers take their items ahead of time. If it need not see the change, loop over a copy, such as list(...)."
_DEPTH = 8


@dataclass
class Reach:
    """The objects and variables that an iterator may read as it advances."""

    objects: dict[int, Any] = field(default_factory=dict)
    variables: set[str] = field(default_factory=set)
    generators: list[tuple[CodeType, Any]] = field(default_factory=list)  # each one's code, with its globals
    changed: dict[int, str] = field(default_factory=dict)  # by id, the locals that generators change in place


def reach_of(iterator: Any, namespace: dict[str, Any]) -> Reach:
    """Return what an iterator may read, not counting the elements of containers.

    Call this before the first item is taken.
    """
    reach, level = Reach(), [iterator]
    for depth in range(_DEPTH):
        deeper: list[Any] = []
        for obj in level:
            if type(obj) in ATOMS or id(obj) in reach.objects or isinstance(obj, type | ModuleType):
                continue
            reach.objects[id(obj)] = obj
            code = home = None
            if isinstance(obj, GeneratorType):
                if obj.gi_frame and not pandas_.yields_groups(obj):
                    code, home = obj.gi_code, obj.gi_frame.f_globals
                    deeper += (variables := dict(obj.gi_frame.f_locals)).values()
                    reach.generators.append((code, home))
                    names = names_in(code)
                    changed = (calls.changed_variables(names) | (names.called_for_effect - {"self"})) & variables.keys()
                    reach.changed |= {id(variables[name]): name for name in changed}
            elif isinstance(obj, FunctionType):
                code, home = obj.__code__, obj.__globals__
            elif is_users(type(obj)):
                deeper += [*attribute_values(obj), getattr(type(obj), "__next__", None)]
            elif isinstance(obj, Iterator | MethodType | BuiltinMethodType | MethodWrapperType):
                deeper += [*gc.get_referents(obj), *attribute_values(obj)]
            elif type(obj) is tuple and len(obj) <= 16:  # the arguments of `zip` or `chain`, or else the items
                chained = any(type(each) is itertools.chain for each in reach.objects.values()) and depth > 1
                deeper += [each for each in obj if chained or isinstance(each, Iterator)]
            if code and home is namespace:
                reach.variables |= names_in(code).read
                deeper += [namespace[name] for name in names_in(code).read if name in namespace]
        level = deeper
    return reach


def _own_keys(target: ast.expr, source: ast.expr, facts: Facts) -> Iterator[tuple[str, str]]:
    """Yield the source text of each container that holds the current item, and of the key under which it does.

    For `for k, v in d.items()` that is ("d", "k"). The body may write to `d[k]`, since no later item reads it.
    """
    name = callee(source) if isinstance(source, ast.Call) else ""
    arguments, parts = getattr(source, "args", []), getattr(target, "elts", [])
    if name == "tqdm" and arguments:
        yield from _own_keys(target, arguments[0], facts)
    elif name in ("enumerate", "zip") and parts and arguments:
        sources = arguments[:1] if name == "enumerate" else arguments
        counts = (
            len(arguments) == 1 and not getattr(source, "keywords", [])
            if name == "enumerate"
            else _is_range(arguments[0])
        )
        for each in _sequences(sources) if counts else ():
            if not isinstance(facts.value(ast.unparse(each)), dict):
                yield from _spellings(each, ast.unparse(parts[0]), facts, is_position=True)
        for part, each in zip(parts[name == "enumerate" :], sources, strict=False):
            yield from _own_keys(part, each, facts)
    elif isinstance(source, ast.Call) and isinstance(source.func, ast.Attribute):
        container = source.func.value
        if name in ("items", "iterrows", "itertuples") and parts:
            yield from _spellings(container, ast.unparse(parts[0]), facts)
        elif name == "itertuples":
            for suffix in ".Index", "[0]":
                yield from _spellings(container, ast.unparse(target) + suffix, facts)
        elif name == "keys":
            yield from _spellings(container, ast.unparse(target), facts)
    elif all(isinstance(obj, dict) for obj in _containers(source, facts)):
        yield ast.unparse(source), ast.unparse(target)


def _spellings(container: ast.expr, key: str, facts: Facts, is_position: bool = False) -> Iterator[tuple[str, str]]:
    """Yield the ways to look up the current item by `key`, which is its label unless it `is_position`.

    In pandas, a label and a position mean the same row only if the rows are labelled 0, 1, 2 and so on.
    """
    frames = [obj for obj in _containers(container, facts) if isinstance(obj, dataframe_types())]
    are_same = all(frame.index.equals(sys.modules["pandas"].RangeIndex(len(frame))) for frame in frames)
    by_label, by_position = ("", ".loc", ".at"), (".iloc", ".iat")
    for indexer in by_label + by_position if are_same else by_position if is_position else by_label:
        yield ast.unparse(container) + indexer, key


def _containers(node: ast.expr, facts: Facts) -> list[Any]:
    """Return the objects that a chain of lookups like `a.b[0]` may give, or `[None]` for any other expression."""
    root, *path = reversed(lookups(node))
    is_path = isinstance(root, ast.Name) and not any(isinstance(each, ast.Call) for each in path)
    return facts.resolve(root.id, tuple(map(lookup_of, path))) if is_path else [None]


def _is_range(node: ast.expr) -> bool:
    """Return whether this is `range(n)`, which numbers the other iterables of a `zip` as `enumerate` would."""
    return isinstance(node, ast.Call) and callee(node) == "range" and len(node.args) == 1


def _sequences(sources: list[ast.expr]) -> Iterator[ast.expr]:
    """Yield the containers that these iterables go over, looking inside `zip`, `tqdm` and dataframe row iterators."""
    for source in sources:
        name = callee(source) if isinstance(source, ast.Call) else ""
        if isinstance(source, ast.Call) and name in ("zip", "tqdm"):
            yield from _sequences(source.args if name == "zip" else source.args[:1])
        elif isinstance(source, ast.Call) and name in ("iterrows", "itertuples"):
            yield getattr(source.func, "value", source)
        else:
            yield source


def _is_at_own_key(write: Write, own: set[tuple[str, str]]) -> bool:
    """Return whether a write goes to the current item's own position in its container."""
    for node in lookups(write.node) if write.direct else ():
        if isinstance(node, ast.Call) and node is not write.node:
            break
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Del):
            keys = [node.slice, *getattr(node.slice, "elts", [])[:1]]
            if any((ast.unparse(node.value), ast.unparse(key)) in own for key in keys):
                return True
    return False


def check(loop: ast.For, reach: Reach, facts: Facts, carried: Carried, rebound: set[str]) -> set[str]:
    """Raise `UnsafeLoop` if the body changes what the iterable reads, other than at the current item's own key.

    Return the variables that the body does change at that key. `rebound` holds the variables that the body assigns.
    """
    if assigned := reach.variables & rebound:
        raise UnsafeLoop(f"The loop on line {loop.lineno} assigns `{min(assigned)}`, which its iterable reads. {CURE}")
    dataframes = [
        obj
        for call in calls_in(loop.iter)
        if isinstance(call.func, ast.Attribute) and call.func.attr == "itertuples"
        for obj in _containers(call.func.value, facts)
    ]
    read, found = Objects([*reach.objects.values(), *dataframes]), set()
    own = {pair for pair in _own_keys(loop.target, loop.iter, facts) if rebound.isdisjoint(re.findall(r"\w+", pair[1]))}
    for name, writes in carried.writes.items():
        for write in writes:
            along = [facts.resolve(name, write.path[:length]) for length in range(len(write.path) + 1)]
            if any(map(read.match, along)):
                if not _is_at_own_key(write, own):
                    raise UnsafeLoop(f"Line {write.node.lineno} changes `{name}`, which the loop is reading. {CURE}")
                found.add(name)
    return found
