"""Works out what a loop's calls do, and which objects its statements change, directly or through aliases."""

import ast
import functools
import inspect
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.estimators import is_estimator
from parallel_magics.loops.analysis.facts import ANY_ITEM, UNKNOWN, Facts, Lookup, Path, lookup_of, one_of_each_type
from parallel_magics.loops.analysis.usage import (
    COMPREHENSIONS,
    DEFINITIONS,
    callee,
    children,
    index_of,
    reachable,
    remembered,
    target_names,
    usage,
    walk,
    walk_scope,
)
from parallel_magics.transfer.attributes import CONTAINERS
from parallel_magics.transfer.callees import changes_itself
from parallel_magics.transfer.kinds import is_value_type
from parallel_magics.transfer.origin import is_users, own_file

_LONGEST_PATH = 6
_USE_EXCEPTION = frozenset({"exception", "exc_info", "print_exc", "format_exc", "showtraceback"})
_SCOPES = (*COMPREHENSIONS, *DEFINITIONS)


class Ref(NamedTuple):
    """A reference to the object at `path` from the variable `root`, nested inside `wraps` newly made containers."""

    root: str
    path: Path = ()
    wraps: int = 0

    def follow(self, lookup: Lookup) -> "Ref":
        """Return the reference that results from one more attribute or item lookup."""
        return self._replace(wraps=self.wraps - 1) if self.wraps else self._replace(path=(*self.path, lookup))

    def wrapped(self, levels: int = 1) -> "Ref":
        """Return the reference for the same object put inside `levels` more new containers, as by `[x]`."""
        return self._replace(wraps=self.wraps + levels)


class Write(NamedTuple):
    """A change to the object at `path` from `root`."""

    root: str
    path: Path
    node: ast.expr  # the expression that is stored into, or the call
    direct: bool  # `node` names `root` itself, not an alias of it
    changed: ast.expr  # the part of `node` that gives the object

    @property
    def is_later(self) -> bool:
        """Whether this only takes a method, as in `push = rows.append`, and a later call makes the change.

        Such a variable cannot go into the prologue, since it is not known which line changes it.
        """
        return isinstance(self.node, ast.Attribute) and isinstance(self.node.ctx, ast.Load)


class Effects:
    """Answers what a loop's calls do, and which objects its statements may change.

    `bound` holds the names that the loop assigns. For those also in `outside`, the value from before the loop counts
    too.
    """

    def __init__(self, body: list[ast.stmt], facts: Facts, bound: Collection[str], outside: Collection[str]) -> None:
        self.facts, self._bound, self._outside = facts, bound, outside
        self._holds: defaultdict[str, set[Ref]] = defaultdict(set)  # what the body may put in each variable
        self.index = index_of(*body)
        loops = (node.target for node in self.index.nodes if isinstance(node, ast.For))
        self._inner_targets = set(target_names(*loops))
        for node in self.index.nodes:
            self._learn(node)

    def is_bound(self, name: str) -> bool:
        """Return whether the loop assigns this variable."""
        return name in self._bound

    @remembered
    def is_counter(self, name: str) -> bool:
        """Return whether the variable is a number that the loop changes only by a constant, as in `n += 1`.

        The planner may then assume that this statement cannot raise.
        """
        stores = [self.index.parents.get(node) for node in self.index.binders[name]]
        numbers = [getattr(each.value, "value", None) if isinstance(each, ast.AugAssign) else None for each in stores]
        return all(type(number) in (int, float) for number in [self.facts.value(name), *numbers])

    def is_outside(self, name: str) -> bool:
        """Return whether the variable may hold a value from outside the current iteration."""
        return name not in self._bound or name in self._outside

    def objects(self, ref: Ref | Write) -> list[Any]:
        """Return the objects that a reference or a write may lead to."""
        known = self.is_outside(ref.root) or ref.root in self.facts.first
        return self.facts.resolve(ref.root, ref.path) if known else [UNKNOWN]

    def of(self, node: ast.AST) -> Effect:
        """Return what a call may do, according to `calls`. A generator expression counts as a call of `iter`."""
        if isinstance(node, ast.GeneratorExp):
            return Effect.GIVES_ITERATOR | Effect.GIVES_HANDLE
        return functools.reduce(operator.or_, self._of_each(node)) if isinstance(node, ast.Call) else calls.NOTHING

    @remembered
    def _of_each(self, call: ast.Call) -> list[Effect]:
        """Return the call's effects for each type of object that it may be made on."""
        name = callee(call)
        if isinstance(call.func, ast.Attribute):
            return [calls.of_method(obj, name) for obj in self._receivers(call.func)]
        if self.is_bound(name) and any(isinstance(each, DEFINITIONS) for each in self.index.binders[name]):
            return [calls.NOTHING]
        return [calls.of_function(UNKNOWN if self.is_bound(name) else self.facts.value(name), name)]

    @remembered
    def _receivers(self, method: ast.Attribute) -> list[Any]:
        """Return one object of each type that the method may be called on."""
        return one_of_each_type(self.values_of(method.value))

    def outer_value(self, node: ast.expr) -> Any:
        """Return the one object that an expression stands for in every iteration, or `UNKNOWN`.

        This finds, for example, the generator that `rng.normal()` draws from.
        """
        if isinstance(node, ast.Call) or any(map(self.is_bound, usage(node).reads)):
            return UNKNOWN
        values = self.values_of(node)
        return values[0] if len(values) == 1 else UNKNOWN

    def values_of(self, node: ast.expr) -> list[Any]:
        """Return the objects that an expression may stand for."""
        return [obj for ref in self._refs(node) if not ref.wraps for obj in self.objects(ref)] or [UNKNOWN]

    @remembered
    def _refs(self, node: ast.expr | None) -> list[Ref]:
        """Return references to the existing objects that an expression's value may be, or may contain."""
        match node:
            case ast.Name(id=name):
                return [Ref(name)]
            case ast.Subscript(value=value, slice=ast.Slice()):  # a view of an array, or a copy of a list
                refs = self._refs(value)
                copies = all(isinstance(obj, list | tuple) for obj in self.values_of(value))
                return [ref.follow(ANY_ITEM).wrapped() for ref in refs] if copies else refs
            case ast.Attribute(value=value) | ast.Subscript(value=value):
                return [ref.follow(lookup_of(node)) for ref in self._refs(value)]
            case ast.NamedExpr(value=value):
                return self._refs(value)
            case ast.IfExp(body=body, orelse=other):
                return self._refs(body) + self._refs(other)
            case ast.BoolOp(values=values):
                return [ref for value in values for ref in self._refs(value)]
            case ast.Starred(value=value):
                return self._elements(value)
            case ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Dict(values=parts):
                return [ref.wrapped() for part in parts for ref in self._refs(part)]
            case ast.ListComp(elt=part) | ast.GeneratorExp(elt=part) | ast.DictComp(value=part):
                return [ref.wrapped() for ref in self._refs(part)]
            case ast.Call():
                return self._refs_of_call(node)
        return []

    def _elements(self, node: ast.expr) -> list[Ref]:
        """Return references to what iterating over the expression's value may give."""
        return [ref.follow(ANY_ITEM) for ref in self._refs(node)]

    def _refs_of_call(self, call: ast.Call) -> list[Ref]:
        """Return references to the existing objects that a call hands back, as a view or as elements."""
        name, effects, sources = callee(call), self.of(call), list(call.args)
        if isinstance(call.func, ast.Attribute) and not isinstance(self.values_of(call.func.value)[0], ModuleType):
            sources = [call.func.value]
        if name in ("dict", "SimpleNamespace") and call.keywords:
            held = [ref for each in call.keywords for ref in (self._refs if each.arg else self._elements)(each.value)]
            return [ref.wrapped() for ref in (*held, *(ref for each in call.args for ref in self._elements(each)))]
        if Effect.GIVES_VIEW in effects:
            return self._refs(sources[0]) if sources else []
        if name == "copy" and sources and not all(isinstance(o, list | dict) for o in self.values_of(sources[0])):
            return []
        if name in ("min", "max") and sources != call.args:  # an array's method, which returns a new number
            return []
        for levels, effect in enumerate((Effect.GIVES_ELEMENT, Effect.GIVES_ELEMENTS, Effect.GIVES_PAIRS)):
            if effect in effects:
                return [ref.wrapped(levels) for source in sources for ref in self._elements(source)]
        return []

    def _learn(self, node: ast.AST) -> None:
        """Record which objects this node may put into which variables."""
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, value, self._refs(value))
            case ast.AugAssign(target=target, value=value):
                self._keep(
                    target,
                    self._elements(value)
                    if isinstance(value, (ast.List, ast.Tuple, ast.Dict, *COMPREHENSIONS))
                    else [],
                )
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, value, self._refs(value))
            case ast.For(target=target, iter=source) | ast.comprehension(target=target, iter=source):
                self._assign(target, None, self._elements(source))
            case ast.withitem(context_expr=value, optional_vars=ast.expr() as target):
                self._assign(target, value, self._refs(value))
            case ast.Call(ast.Attribute(receiver, method)) if Effect.CHANGES_RECEIVER in calls.of_name(method):
                spread = Effect.CONSUMES in calls.of_name(method)
                kept = [ref for part in node.args for ref in (self._elements(part) if spread else self._refs(part))]
                self._keep(receiver, kept + [ref for each in node.keywords for ref in self._refs(each.value)])

    def _assign(self, target: ast.expr, value: ast.expr | None, refs: list[Ref]) -> None:
        """Record that an assignment's target may now hold the objects of `refs`."""
        if isinstance(target, ast.Name):
            self._holds[target.id].update(refs)
        elif isinstance(target, ast.Attribute | ast.Subscript):
            self._keep(target.value, refs)
        elif isinstance(target, ast.Starred):
            self._assign(target.value, None, [ref.wrapped() for ref in refs])
        elif isinstance(target, ast.Tuple | ast.List):
            if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
                for part, source in zip(target.elts, value.elts, strict=True):
                    self._assign(part, source, self._refs(source))
            else:
                for part in target.elts:
                    self._assign(part, None, [ref.follow(ANY_ITEM) for ref in refs])

    def _keep(self, holder: ast.expr, kept: list[Ref]) -> None:
        """Record that the objects of `kept` may be stored inside the object of `holder`."""
        for place in self._refs(holder):
            self._holds[place.root].update(ref.wrapped(len(place.path) + 1) for ref in kept)

    @remembered
    def _held(self, name: str, levels: int) -> list[Ref]:
        """Return references to what the variable may hold, at most `levels` containers deep."""
        return [ref for ref in self._holds.get(name, ()) if ref.wraps <= levels]

    @remembered
    def _aliases(self, ref: Ref) -> set[Ref]:
        """Return every way to reach the same object, from any variable."""
        found, stack = set(), [ref]
        while stack:
            ref = stack.pop()
            if ref not in found and not ref.wraps and len(ref.path) <= _LONGEST_PATH:
                found.add(ref)
                for held in self._held(ref.root, len(ref.path)):
                    for lookup in ref.path:
                        held = held.follow(lookup)
                    stack.append(held)
        return found

    def keepers(self, name: str, depth: int) -> set[str]:
        """Return the other variables that may come to hold this one's object, or a part less than `depth` deep.

        For `history.append(state)`, `history` keeps `state`. The prologue may send a copy of a variable only if no such
        holder would have seen a later change to it.
        """
        holders = self._holders
        first = (holder for holder, paths in holders[name].items() if min(map(len, paths)) < depth)
        return reachable(first, holders) - {name}

    @functools.cached_property
    def _holders(self) -> defaultdict[str, dict[str, list[Path]]]:
        """Map each variable to the others that may hold its object or parts of it, with the paths to those parts."""
        found: defaultdict[str, dict[str, list[Path]]] = defaultdict(dict)
        for holder, refs in self._holds.items():
            for ref in refs:
                found[ref.root].setdefault(holder, []).append(ref.path)
        return found

    @remembered
    def writes(self, top: ast.AST) -> list[Write]:
        """Return the changes that a statement or expression is known to make."""
        found = []
        for node in walk_scope(top, skipped=_SCOPES):
            if isinstance(node, _SCOPES):
                if isinstance(node, COMPREHENSIONS):
                    own = set(target_names(*(clause.target for clause in node.generators)))
                else:
                    own = {part.id for part in walk(node) if isinstance(part, ast.Name)} - usage(node).later
                found += [write for part in children(node) for write in self.writes(part) if write.root not in own]
            elif isinstance(node, ast.Call | ast.AugAssign | ast.Attribute | ast.Subscript):
                found += self._own_writes(node)
        return found

    @remembered
    def _own_writes(self, node: Any) -> list[Write]:
        """Return the changes that this node itself makes, not counting its children, once for each alias."""
        site = node.target if isinstance(node, ast.AugAssign) else node
        found = [
            Write(alias.root, alias.path, site, direct=alias == ref, changed=changed)
            for changed, applies in self._changes(node)
            for ref in self._refs(changed)
            for alias in self._aliases(ref)
            if any(map(applies, one_of_each_type(self.objects(alias))))
        ]
        is_named = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        if is_named and self.is_outside(name := node.func.id):  # `add = rows.append`
            method = self.facts.value(name)
            if isinstance(method, BuiltinMethodType) and Effect.CHANGES_RECEIVER in calls.of_function(method, name):
                found.append(Write(name, (Lookup("attribute", "__self__"),), node, direct=True, changed=node.func))
        return found

    def _changes(self, node: Any) -> Iterator[tuple[ast.expr, Any]]:
        """Yield each expression whose object this node may change, with a test of whether it changes a given object."""
        if isinstance(node, ast.AugAssign):
            yield node.target, calls.changes_in_place
        elif isinstance(node, ast.Call):
            name, keywords = callee(node), {each.arg: each.value for each in node.keywords}
            if isinstance(node.func, ast.Attribute):
                in_place = getattr(keywords.get("inplace"), "value", "inplace" in keywords) is not False
                yield node.func.value, lambda obj: in_place or Effect.CHANGES_RECEIVER in calls.of_method(obj, name)
                if name == "set" and self.facts.in_threads:  # a cookie, say, which the other threads would send too
                    yield node.func.value, _is_changeable
                # As in `for agent in agents: agent.move()`.
                if getattr(node.func.value, "id", None) in self._inner_targets:
                    yield node.func.value, lambda obj: changes_itself(type(obj), name)
            changed = [value for keyword, value in keywords.items() if keyword in calls.CHANGES_KEYWORD]
            for argument, effect in zip(node.args, (Effect.CHANGES_FIRST, Effect.CHANGES_SECOND), strict=False):
                changed += [argument] * (effect in self.of(node))
            if changed and (not self.is_users_call(node) or self.values_of(node.func)[0] is UNKNOWN):
                yield from ((argument, _is_changeable) for argument in changed)
        elif not isinstance(node.ctx, ast.Load):
            yield node.value, lambda _: True
        elif isinstance(node, ast.Attribute) and getattr(self.index.parents.get(node), "func", None) is not node:
            is_in_body = node in self.index.parents  # as in `push = rows.append`, which is called later
            yield node.value, lambda obj: is_in_body and type(obj) in CONTAINERS and _is_changing(obj, node.attr)

    @remembered
    def is_pure_call(self, call: ast.Call) -> bool:
        """Return whether the call changes nothing, and takes no time worth moving to a worker."""
        if not isinstance(call.func, ast.Attribute):
            name = callee(call)
            return name.startswith("_pm_") or (name not in self.facts.variables and Effect.PURE in self.of(call))
        receivers = self._receivers(call.func)
        if any(each is math for each in receivers):
            return True
        is_data = all(map(calls.is_data, receivers)) and not self._may_be_users_method(call.func)
        return is_data and all(Effect.PURE in each for each in self._of_each(call))

    @remembered
    def is_known_call(self, call: ast.Call) -> bool:
        """Return whether the call's changes are all known, so that `writes` lists every one."""
        if self.is_pure_call(call) or not isinstance(call.func, ast.Attribute):
            return self.is_pure_call(call)
        hides_more = self._may_be_users_method(call.func) or any(map(is_estimator, self._receivers(call.func)))
        return not hides_more and all(Effect.CHANGES_RECEIVER in each for each in self._of_each(call))

    def _may_be_users_method(self, method: ast.Attribute) -> bool:
        """Return whether a method may be the user's own, so that its name says nothing of what it does.

        For an object that the loop makes, any class of the user's that the loop reaches is considered.
        """
        receivers = self._receivers(method)
        reached = self.facts.callees.functions if any(each is UNKNOWN for each in receivers) else ()
        is_reached = any(each.__qualname__.endswith(f".{method.attr}") for each in reached)
        return is_reached or any(is_users(type(each)) for each in receivers)

    def may_use_exception(self, statement: ast.stmt) -> bool:
        """Return whether the statement may need the exception that is being handled, which only its process has."""
        nodes = walk(statement)
        words = {getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "arg", "") for node in nodes}
        words |= self.facts.called_by([statement]).words
        return not _USE_EXCEPTION.isdisjoint(words) or any(isinstance(node, ast.Raise) for node in nodes)

    @functools.cached_property
    def has_generators(self) -> bool:
        """Whether the loop may call a generator function of the user's, which may change what it has yielded."""
        return any(map(inspect.isgeneratorfunction, self.facts.callees.functions))

    def mentions(self, word: str) -> bool:
        """Return whether the loop, or a function that it may call, uses this name."""
        return word in self.facts.callees.words

    def is_users_call(self, call: ast.Call) -> bool:
        """Return whether the call may run the user's code, which might change anything that it is given."""
        if self.is_known_call(call):
            return False
        if not isinstance(call.func, ast.Attribute):
            # IPython wraps `open`.
            return callee(call) != "open" and any(map(_is_users_code, self.values_of(call.func)))
        saves = callee(call) != "save" and self.of(call) & (Effect.WRITES_PATH | Effect.WRITES_RECEIVER)
        only_reads = saves or Effect.QUICK in self.of(call)  # as `model.state_dict()` does
        return any(not only_reads if each is UNKNOWN else _is_users_code(each) for each in self._receivers(call.func))


def _is_users_code(obj: Any) -> bool:
    """Return whether calling `obj` or one of its methods may run the user's code. In doubt, it may."""
    if isinstance(obj, MethodType):
        obj = obj.__self__
    if isinstance(obj, ModuleType):
        return own_file(obj) is not None
    wrapper = isinstance(obj, functools.partial) or hasattr(obj, "__wrapped__")
    return obj is UNKNOWN or wrapper or is_users(obj if isinstance(obj, type | FunctionType) else type(obj))


def _is_changing(obj: object, method: str) -> bool:
    return Effect.CHANGES_RECEIVER in calls.of_method(obj, method)


def _is_changeable(obj: object) -> bool:
    """Return whether a call could change this argument. Printing to stdout or stderr is not a change."""
    return not is_value_type(type(obj)) and obj is not sys.stdout and obj is not sys.stderr
