"""Finds which variables a piece of syntax reads and binds, and provides ways to walk syntax trees.

Nothing here recurses into an expression, since a long sum is a tree as deep as it has terms.
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from parallel_magics.transfer.names import EVALUATORS, Names, names_in, words_of_code

CURRENT_AXES = "the current axes"  # a pseudo-variable, read by calls that plot without naming pyplot
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_BINDERS = (*DEFINITIONS[:3], ast.ExceptHandler, ast.MatchAs, ast.MatchStar)
_LEAVES, _WITHOUT_NODES = (ast.Name, ast.Constant), ("ctx", "id", "attr", "type_comment")

F = TypeVar("F", bound=Callable[..., Any])
_answers: ContextVar[dict[Any, Any] | None] = ContextVar("answers", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Cache the results of `remembered` functions inside this block. No node may be changed while it lasts."""
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


def remembered(function: F) -> F:
    """Cache a function for as long as a `remembering` block lasts. Callers must not change what it returns."""

    @functools.wraps(function)
    def answer(*arguments: Any) -> Any:
        if (answers := _answers.get()) is None:
            return function(*arguments)
        if (key := (function, arguments)) not in answers:
            answers[key] = function(*arguments)
        return answers[key]

    return cast(F, answer)


@functools.cache
def child_fields(kind: Any) -> tuple[str, ...]:
    """Return the fields in which a kind of node may hold other nodes, apart from a context such as `Load`."""
    return () if kind is ast.Constant else tuple(name for name in kind._fields if name not in _WITHOUT_NODES)


def children(node: ast.AST) -> list[ast.AST]:
    """Return the node's direct children, as `ast.iter_child_nodes` does, but faster and without contexts."""
    found: list[ast.AST] = []
    for name in child_fields(cast(Any, type(node))):
        if isinstance(value := getattr(node, name, None), ast.AST):
            found.append(value)
        elif type(value) is list:
            found += [each for each in value if isinstance(each, ast.AST)]
    return found


@remembered
def walk(*nodes: ast.AST) -> list[Any]:
    """Return what `ast.walk` gives for each of the nodes in turn, without contexts."""
    if len(nodes) != 1:
        return [part for node in nodes for part in walk(node)]
    found = list(nodes)
    for node in found:
        if type(node) not in _LEAVES:
            found += children(node)
    return found


def walk_scope(*nodes: ast.AST, skipped: tuple[type, ...] = DEFINITIONS) -> list[ast.AST]:
    """Return each node and then its descendants, without entering `skipped` nodes: by default, any definition."""
    return [part for node in nodes for part in _in_source_order(node, skipped)]


@remembered
def _in_source_order(root: ast.AST, skipped: tuple[type, ...]) -> list[ast.AST]:
    """Do the work of `walk_scope` for one node, which the planner asks about many times."""
    found, stack = [], [root]
    while stack:
        found.append(node := stack.pop())
        if type(node) not in _LEAVES and not isinstance(node, skipped):
            stack += reversed(children(node))
    return found


@remembered
def calls_in(*nodes: ast.AST) -> list[ast.Call]:
    return [node for node in walk(*nodes) if isinstance(node, ast.Call)]


def own_calls(*nodes: ast.AST) -> list[ast.Call]:
    """Return the calls in these nodes, except those inside a nested function or class.

    These are the calls that run with the statements themselves, and not at some later time.
    """
    return [node for node in walk_scope(*nodes) if isinstance(node, ast.Call)]


def jumps(nodes: Iterable[ast.AST]) -> Iterator[ast.Break | ast.Continue]:
    """Yield the `break` and `continue` statements that leave these statements, and not just an inner loop."""
    for node in walk_scope(*nodes, skipped=(*DEFINITIONS, ast.expr, ast.For, ast.While)):
        if isinstance(node, ast.Break | ast.Continue):
            yield node
        elif isinstance(node, ast.For | ast.While):
            yield from jumps(node.orelse)


def callee(call: ast.Call) -> str:
    """Return the last name of what is called: `append` for `rows.append(x)`."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def lookups(node: ast.expr) -> list[Any]:
    """Return the expression and each one that it is reached from: `a.b[0]()`, `a.b[0]`, `a.b` and `a`."""
    found = [node]
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        found.append(node := node.func if isinstance(node, ast.Call) else node.value)
    return found


def placed(node: Any, at: ast.AST) -> Any:
    """Give all parts of `node`, which must be new, the source position of `at`."""
    for part in ast.walk(node):
        ast.copy_location(part, at)
    return node


def reachable(names: Iterable[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    """Return the names, and all that the edges lead to from them.

    For example, given which variables are computed from which, this finds all that depend on the loop's item.
    """
    queue = list(found := set(names))
    for name in queue:
        queue += (further := set(edges.get(name, ())) - found)
        found |= further
    return found


def _name_bound_by(node: ast.AST) -> str | None:
    """Return the variable that this node itself binds or deletes, or None."""
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.name if isinstance(node, _BINDERS) else node.rest if isinstance(node, ast.MatchMapping) else None


def bound_by(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the variable that each of these nodes itself binds or deletes, including patterns and imports."""
    return filter(None, map(_name_bound_by, nodes))


def target_names(*targets: ast.AST) -> list[str]:
    """Return the variables that these targets bind: `a` and `b` for `a, (b, c.d)`."""
    return list(bound_by(walk(*targets)))


class Index:
    """An index of the nodes of some statements, for looking up parents and a variable's uses without another walk."""

    def __init__(self, *statements: ast.stmt) -> None:
        self.nodes, self.calls = walk(*statements), calls_in(*statements)
        self.parents: dict[ast.AST, Any] = {child: node for node in self.nodes for child in children(node)}
        self.mentions: defaultdict[str, list[ast.Name]] = defaultdict(list)
        self.binders: defaultdict[str, list[Any]] = defaultdict(list)  # in any scope
        for node in self.nodes:
            if isinstance(node, ast.Name):
                self.mentions[node.id].append(node)
            if name := _name_bound_by(node):
                self.binders[name].append(node)

    def ancestors(self, node: ast.AST) -> list[Any]:
        """Return the node and then its ancestors, innermost first."""
        found = [node]
        while found[-1] in self.parents:
            found.append(self.parents[found[-1]])
        return found

    def is_inside(self, node: ast.AST, *kinds: type) -> bool:
        """Return whether the node or one of its ancestors is of one of these kinds.

        For example, a variable that is mentioned inside a nested function may be read at any later time.
        """
        return any(isinstance(each, kinds) for each in self.ancestors(node))


@remembered
def index_of(*statements: ast.stmt) -> Index:
    """Return the `Index` of these statements, which is built only once while a loop is planned."""
    return Index(*statements)


@dataclass
class Usage:
    """The variables that a piece of syntax reads, binds and deletes."""

    reads: set[str] = field(default_factory=set)  # except those that it is sure to have bound first
    binds: set[str] = field(default_factory=set)  # includes those that it deletes
    sure: set[str] = field(default_factory=set)  # always bound once it has completed
    deletes: set[str] = field(default_factory=set)
    later: set[str] = field(default_factory=set)  # read when a function or generator made here is used
    binds_later: set[str] = field(default_factory=set)  # assigned with `global` in such a function


@remembered
def usage(*nodes: ast.AST | None) -> Usage:
    """Return the variables that these nodes read, bind and delete, when they are evaluated in order."""
    reader, stack = _UsageCollector(), [iter(nodes)]
    while stack:
        for node in stack[-1]:
            if isinstance(node, ast.Name):
                reader.name(node)
            elif node and node._fields:
                stack.append(reader.parts(node))
                break
        else:
            stack.pop()
    return reader.found


def sure_if_true(test: ast.expr) -> set[str]:
    """Return the names that `:=` is sure to have bound if the test is true.

    After `if (m := match(s)) and (n := m[1]):`, the branch can rely on both `m` and `n`.
    """
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return set().union(*map(sure_if_true, test.values))
    return usage(test).sure


def _is_pandas_plot(call: ast.Call) -> bool:
    """Return whether a call looks like `series.plot()` or `frame.plot.bar()`: unlike `ax.plot(x)`, it gets no data.

    Such a call draws on pyplot's current axes without naming them, so it counts as a read of `CURRENT_AXES`.
    """
    words = {callee(call), getattr(getattr(call.func, "value", None), "attr", None)}
    if not isinstance(call.func, ast.Attribute) or words.isdisjoint(("plot", "hist", "boxplot")):
        return False
    return all(isinstance(each, ast.Constant) for each in call.args) and all(k.arg != "ax" for k in call.keywords)


@remembered
def _globals_of(definition: Any) -> Names:
    """Return the outer variables that a function, lambda or class uses.

    A definition with `nonlocal` compiles only inside a function that has those variables, so it is wrapped in one.
    """
    statement = ast.Expr(definition) if isinstance(definition, ast.Lambda) else definition
    shared = {name for node in walk(definition) if isinstance(node, ast.Nonlocal) for name in node.names}
    module: Any = ast.Module([statement], [])
    if shared:
        module = ast.parse(f"def outer({', '.join(shared)}): pass")
        module.body[0].body = [statement]
    code = compile(ast.fix_missing_locations(module), "", "exec")
    names, cells = names_in(code), frozenset(code.co_consts[0].co_cellvars if shared else ())
    return names._replace(read=names.read | cells, written=names.written | (cells & shared))


class _UsageCollector:
    """Collects a `Usage`, in the order of evaluation."""

    def __init__(self) -> None:
        self.found = Usage()
        self._inner: set[str] = set()  # the variables of the comprehensions that we are in

    def _read(self, names: Iterable[str]) -> None:
        """Record reads of these variables, unless they are sure to be bound already or are a comprehension's own."""
        self.found.reads.update(name for name in names if name not in self._inner and name not in self.found.sure)

    def name(self, node: ast.Name) -> None:
        """Record the read, assignment or deletion that this mention of a variable makes."""
        if not isinstance(node.ctx, ast.Store):
            self._read([node.id])
        if not isinstance(node.ctx, ast.Load) and node.id not in self._inner:
            self._bind(node, deletes=isinstance(node.ctx, ast.Del))

    def _bind(self, node: ast.AST, deletes: bool = False) -> None:
        """Record that the node assigns or deletes its variable, if it has one."""
        if name := _name_bound_by(node):
            self.found.binds.add(name)
            (self.found.deletes if deletes else self.found.sure).add(name)
            if deletes:
                self.found.sure.discard(name)

    def _maybe(self, *nodes: ast.AST | None) -> Iterator[ast.AST | None]:
        """Yield nodes that may not run, and then drop what they bind from the variables that are sure to be bound."""
        sure = set(self.found.sure)
        yield from nodes
        self.found.sure &= sure

    def parts(self, node: ast.AST) -> Iterator[ast.AST | None]:
        """Record what the node itself does, and yield each of its children when Python would evaluate it."""
        match node:
            case ast.Constant(value):
                self._read(words_of_code(value, evaluated=False) if isinstance(value, str) else ())
            case ast.Call():
                yield from children(node)
                self._read([CURRENT_AXES] * _is_pandas_plot(node))
                for part in walk(node) if callee(node) in EVALUATORS else ():
                    if isinstance(part, ast.Constant) and isinstance(part.value, str):
                        self._read(words_of_code(part.value, evaluated=True))
            case ast.Assign(targets, value):
                yield from (value, *targets)
            case ast.AugAssign(target, _, value) | ast.NamedExpr(target, value):
                self._read([target.id] if isinstance(node, ast.AugAssign) and isinstance(target, ast.Name) else ())
                yield from (value, target)
            case ast.Dict(keys, values):
                yield from (part for pair in zip(keys, values, strict=True) for part in pair)
            case ast.BoolOp(_, [first, *rest]) | ast.Compare(_, _, [first, *rest]):
                yield from (getattr(node, "left", None), first)
                yield from self._maybe(*rest)
            case ast.IfExp(test) | ast.Assert(test):
                yield test
                for branch in children(node)[1:]:
                    yield from self._maybe(branch)
            case ast.If(test, body, orelse) | ast.While(test, body, orelse) | ast.For(_, test, body, orelse):
                yield test
                yield from self._maybe(getattr(node, "target", None), *body)
                yield from self._maybe(*orelse)
            case ast.With(items, body):
                yield from items
                yield from self._maybe(*body)  # the manager may swallow an exception
            case ast.Try() | ast.TryStar():
                yield from self._maybe(*node.body, *node.orelse)
                yield from node.handlers
                yield from self._maybe(*node.finalbody)
            case ast.ExceptHandler(kind, name, body):
                yield from self._maybe(kind, ast.Name(name, ast.Store()) if name else None, *body)
                self._bind(node, deletes=True)
            case ast.match_case():
                yield from self._maybe(*children(node))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                yield from self._comprehension(node)
            case ast.Lambda() | ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names = _globals_of(node)
                self._read(names.read - {_name_bound_by(node)})
                self.found.later |= names.read - self._inner
                self.found.binds_later |= names.written
                self._bind(node)
            case _:
                yield from children(node)
                self._bind(node)

    def _comprehension(self, node: Any) -> Iterator[ast.AST | None]:
        """Yield a comprehension's parts in the order of evaluation, keeping its own variables out of the `Usage`."""
        yield node.generators[0].iter
        outer, sure = self._inner, set(self.found.sure)
        self._inner = outer.union(target_names(*(clause.target for clause in node.generators)))
        for clause in node.generators:
            yield from (clause.iter if clause is not node.generators[0] else None, clause.target, *clause.ifs)
            self.found.sure.update(*map(sure_if_true, clause.ifs))
        yield from [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        if isinstance(node, ast.GeneratorExp):
            self.found.later |= {part.id for part in walk(node) if isinstance(part, ast.Name)} - self._inner
        self._inner = outer
        self.found.sure &= sure
