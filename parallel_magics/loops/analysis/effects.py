"""Which objects a loop's statements change, through whichever aliases."""

import ast
import functools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.estimators import is_estimator
from parallel_magics.loops.analysis.facts import ANY_ITEM, UNKNOWN, Facts, Lookup, Path, lookup_of, one_of_each_type
from parallel_magics.loops.analysis.usage import COMPREHENSIONS, DEFINITIONS, bound_by, callee, target_names, usage
from parallel_magics.transfer.callees import changes_itself
from parallel_magics.transfer.kinds import is_value_type
from parallel_magics.transfer.origin import is_users, own_file

_LONGEST_PATH = 6


class Ref(NamedTuple):
    """The object at `path` from the variable `root`, inside `wraps` containers that are new."""

    root: str
    path: Path = ()
    wraps: int = 0

    def follow(self, lookup: Lookup) -> "Ref":
        return self._replace(wraps=self.wraps - 1) if self.wraps else self._replace(path=(*self.path, lookup))

    def wrapped(self, levels: int = 1) -> "Ref":
        return self._replace(wraps=self.wraps + levels)


class Write(NamedTuple):
    """A change to the object at `path` from `root`."""

    root: str
    path: Path
    node: ast.expr  # the expression that is stored into, or the call
    direct: bool  # `node` names `root` itself, not an alias of it


class Effects:
    """Tells which objects a statement may change.

    `bound` are the names that the loop assigns. What those of `outside` held before the loop counts too.
    """

    def __init__(self, body: list[ast.stmt], facts: Facts, bound: Collection[str], outside: Collection[str]) -> None:
        self._facts, self._bound, self._outside = facts, bound, outside
        self._holds: defaultdict[str, set[Ref]] = defaultdict(set)
        self._nodes = [node for statement in body for node in ast.walk(statement)]
        loops = (node for node in self._nodes if isinstance(node, ast.For))
        self._inner_targets = {name for loop in loops for name in target_names(loop.target)}
        for node in self._nodes:
            self._learn(node)

    def is_bound(self, name: str) -> bool:
        return name in self._bound

    def is_counter(self, name: str) -> bool:
        """True for a number that the loop only ever adds constants to."""
        stores = list(bound_by(self._nodes)).count(name)
        additions = [
            node for node in self._nodes if isinstance(node, ast.AugAssign) and getattr(node.target, "id", "") == name
        ]
        numbers = [getattr(node.value, "value", None) for node in additions]
        return stores == len(additions) and all(type(n) in (int, float) for n in [self._facts.value(name), *numbers])

    def is_outside(self, name: str) -> bool:
        return name not in self._bound or name in self._outside

    def objects(self, ref: Ref | Write) -> list[Any]:
        known = self.is_outside(ref.root) or ref.root in self._facts.first
        return self._facts.resolve(ref.root, ref.path) if known else [UNKNOWN]

    def values_of(self, node: ast.expr) -> list[Any]:
        """The objects that an expression may stand for."""
        return [obj for ref in self._refs(node) if not ref.wraps for obj in self.objects(ref)] or [UNKNOWN]

    def _refs(self, node: ast.expr | None) -> list[Ref]:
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
        return [ref.follow(ANY_ITEM) for ref in self._refs(node)]

    def _refs_of_call(self, call: ast.Call) -> list[Ref]:
        name, sources = callee(call), list(call.args)
        if isinstance(call.func, ast.Attribute) and not isinstance(self.values_of(call.func.value)[0], ModuleType):
            sources = [call.func.value]
        if name in calls.SAME_OBJECT:
            return self._refs(sources[0]) if sources else []
        if name == "copy" and sources and not all(isinstance(o, list | dict) for o in self.values_of(sources[0])):
            return []
        if name in ("min", "max") and sources != call.args:  # an array's own
            return []
        for names, levels in ((calls.ONE_ELEMENT, 0), (calls.SAME_ELEMENTS, 1), (calls.PAIRED_ELEMENTS, 2)):
            if name in names:
                return [ref.wrapped(levels) for source in sources for ref in self._elements(source)]
        return []

    def _learn(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, value, self._refs(value))
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, value, self._refs(value))
            case ast.For(target=target, iter=source) | ast.comprehension(target=target, iter=source):
                self._assign(target, None, self._elements(source))
            case ast.withitem(context_expr=value, optional_vars=ast.expr() as target):
                self._assign(target, value, self._refs(value))
            case ast.Call(func=ast.Attribute(value=receiver, attr=method)) if method in calls.MUTATORS:
                spread = method in calls.CONSUMERS
                kept = [ref for part in node.args for ref in (self._elements(part) if spread else self._refs(part))]
                self._keep(receiver, kept)

    def _assign(self, target: ast.expr, value: ast.expr | None, refs: list[Ref]) -> None:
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
        for place in self._refs(holder):
            self._holds[place.root].update(ref.wrapped(len(place.path) + 1) for ref in kept)

    def _aliases(self, ref: Ref) -> set[Ref]:
        """Every way to name the object, from any variable."""
        found, stack = set(), [ref]
        while stack:
            ref = stack.pop()
            if ref not in found and not ref.wraps and len(ref.path) <= _LONGEST_PATH:
                found.add(ref)
                for held in self._holds.get(ref.root, ()):
                    for lookup in ref.path:
                        held = held.follow(lookup)
                    stack.append(held)
        return found

    def keepers(self, name: str, depth: int) -> set[str]:
        """The other variables that may come to hold this one's object, or a part less than `depth` levels down."""
        found: set[str] = set()
        while further := {
            holder
            for holder, refs in self._holds.items()
            if holder not in found and any(r.root in found or (r.root == name and len(r.path) < depth) for r in refs)
        }:
            found |= further
        return found - {name}

    def writes(self, node: ast.AST, inner: frozenset[str] = frozenset()) -> Iterator[Write]:
        """The changes that a statement or expression is known to make."""
        if isinstance(node, COMPREHENSIONS):
            inner |= {name for clause in node.generators for name in target_names(clause.target)}
        elif isinstance(node, DEFINITIONS):
            inner |= {part.id for part in ast.walk(node) if isinstance(part, ast.Name)} - usage(node).later
        for changed, site, applies in self._changes(node):
            for ref in self._refs(changed):
                for alias in self._aliases(ref):
                    if alias.root not in inner and any(map(applies, one_of_each_type(self.objects(alias)))):
                        yield Write(root=alias.root, path=alias.path, node=site, direct=alias == ref)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and self.is_outside(node.func.id):
            method = self._facts.value(node.func.id)  # `add = rows.append`
            if isinstance(method, BuiltinMethodType) and calls.changes_receiver(method.__name__, method.__self__):
                yield Write(root=node.func.id, path=(Lookup("attribute", "__self__"),), node=node, direct=True)
        for child in ast.iter_child_nodes(node):
            yield from self.writes(child, inner)

    def _changes(self, node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr, Any]]:
        """What may be changed, where, and a test of whether an object of a given type is."""
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield node.value, node, _always
        elif isinstance(node, ast.AugAssign):
            yield node.target, node.target, calls.changes_in_place
        elif isinstance(node, ast.Call):
            name, keywords = callee(node), {each.arg: each.value for each in node.keywords}
            if isinstance(node.func, ast.Attribute):
                in_place = getattr(keywords.get("inplace"), "value", "inplace" in keywords) is not False
                yield node.func.value, node, lambda obj: in_place or calls.changes_receiver(name, obj)
                if name == "set" and self._facts.in_threads:  # a cookie, say, which the other threads would send too
                    yield node.func.value, node, _is_changeable
                if getattr(node.func.value, "id", None) in self._inner_targets:  # each agent, in each step
                    yield node.func.value, node, lambda obj: changes_itself(type(obj), name)
            if not self.is_users_call(node) or self.values_of(node.func)[0] is UNKNOWN:
                changed = [value for keyword, value in keywords.items() if keyword in calls.CHANGES_KEYWORD]
                if name in calls.CHANGES_ARGUMENT:
                    changed += node.args[calls.CHANGES_ARGUMENT[name] :][:1]
                for argument in changed:
                    yield argument, node, _is_changeable

    def is_pure_call(self, call: ast.Call) -> bool:
        if isinstance(call.func, ast.Name):
            name = call.func.id
            return name.startswith("_pm_") or (
                name in calls.PURE_BUILTINS and name not in self._bound and name not in self._facts.variables
            )
        if not isinstance(call.func, ast.Attribute):
            return False
        receivers = one_of_each_type(self.values_of(call.func.value))
        if [getattr(obj, "__name__", None) for obj in receivers if isinstance(obj, ModuleType)] == ["math"]:
            return True
        return call.func.attr in calls.PURE_METHODS and not any(
            isinstance(obj, ModuleType) or is_users(type(obj)) or not calls.is_data(obj) for obj in receivers
        )

    def is_known_call(self, call: ast.Call) -> bool:
        """True if it changes nothing but what `writes` lists."""
        if self.is_pure_call(call):
            return True
        return isinstance(call.func, ast.Attribute) and all(
            calls.changes_receiver(call.func.attr, obj) and not is_users(type(obj)) and not is_estimator(obj)
            for obj in one_of_each_type(self.values_of(call.func.value))
        )

    def is_users_call(self, call: ast.Call) -> bool:
        """True if it may run the user's code, which might change anything that it is given."""
        if self.is_known_call(call):
            return False
        name = callee(call)
        if not isinstance(call.func, ast.Attribute):
            return name != "open" and any(map(_is_users_code, self.values_of(call.func)))  # IPython wraps that
        receivers = one_of_each_type(self.values_of(call.func.value))
        if name in calls.WRITES_FILE | calls.WRITES_RECEIVER and name not in calls.PATH_COMES_SECOND:
            receivers = [each for each in receivers if each is not UNKNOWN]
        return any(map(_is_users_code, receivers))


def _is_users_code(obj: Any) -> bool:
    if isinstance(obj, MethodType):
        obj = obj.__self__
    if isinstance(obj, ModuleType):
        return own_file(obj) is not None
    wrapper = isinstance(obj, functools.partial) or hasattr(obj, "__wrapped__")
    return obj is UNKNOWN or wrapper or is_users(obj if isinstance(obj, type | FunctionType) else type(obj))


def _always(_: object) -> bool:
    return True


def _is_changeable(obj: object) -> bool:
    return not is_value_type(type(obj)) and obj is not sys.stdout and obj is not sys.stderr
