"""Which variables a piece of syntax reads and binds."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.transfer.names import EVALUATORS, names_in, words_of_code

CURRENT_AXES = "the current axes"  # read like a variable by what draws on them without naming pyplot
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


@dataclass
class Usage:
    """The variables that a piece of syntax reads, binds and deletes."""

    reads: set[str] = field(default_factory=set)  # unless the piece itself is sure to have bound them first
    binds: set[str] = field(default_factory=set)  # or deletes
    sure: set[str] = field(default_factory=set)  # bound whenever the piece completes
    deletes: set[str] = field(default_factory=set)
    later: set[str] = field(default_factory=set)  # read when a function or generator made here is used
    binds_later: set[str] = field(default_factory=set)  # by `global` in such a function


def usage(*nodes: ast.AST | None) -> Usage:
    visitor = _Visitor()
    visitor.all(nodes)
    return visitor.found


def sure_if_true(test: ast.expr) -> set[str]:
    """The names that `:=` has bound, once the test has passed."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return set().union(*map(sure_if_true, test.values))
    return usage(test).sure


def callee(call: ast.Call) -> str:
    """The last word of what is called: `append` for `rows.append(x)`."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _is_pandas_plot(call: ast.Call) -> bool:
    """`series.plot()`, `frame.plot.bar()` and their kin. Unlike `ax.plot(x)`, they are given no data."""
    words = {callee(call), getattr(getattr(call.func, "value", None), "attr", None)}
    if not isinstance(call.func, ast.Attribute) or words.isdisjoint(("plot", "hist", "boxplot")):
        return False
    return all(isinstance(each, ast.Constant) for each in call.args) and all(k.arg != "ax" for k in call.keywords)


def placed(node: Any, at: ast.AST) -> Any:
    """`node`, with all its parts at the place of `at`."""
    for part in ast.walk(node):
        ast.copy_location(part, at)
    return node


def target_names(target: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(target) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def bound_by(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """A name for each of these very nodes that binds or deletes one, as a pattern or an import does too."""
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield name
            case ast.ClassDef(name) | ast.ExceptHandler(name=str(name)):
                yield name
            case ast.MatchAs(name=str(name)) | ast.MatchStar(str(name)) | ast.MatchMapping(rest=str(name)):
                yield name
            case ast.alias(name, other):
                yield other or name.partition(".")[0]


def walk_scope(*nodes: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but not into functions and classes."""
    for node in nodes:
        yield node
        if not isinstance(node, DEFINITIONS):
            yield from walk_scope(*ast.iter_child_nodes(node))


def jumps(nodes: Iterable[ast.AST]) -> Iterator[ast.Break | ast.Continue]:
    """The `break` and `continue` statements that leave these statements."""
    for node in nodes:
        if isinstance(node, ast.Break | ast.Continue):
            yield node
        elif isinstance(node, ast.For | ast.While):
            yield from jumps(node.orelse)
        elif not isinstance(node, DEFINITIONS):
            yield from jumps(ast.iter_child_nodes(node))


class _Visitor(ast.NodeVisitor):
    """Collects a `Usage`, in the order of evaluation."""

    def __init__(self) -> None:
        self.found = Usage()
        self._inner: set[str] = set()  # the variables of the comprehensions that we are in

    def all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    def maybe(self, *nodes: ast.AST | None) -> None:
        sure = set(self.found.sure)
        self.all(nodes)
        self.found.sure &= sure

    def read(self, names: Iterable[str]) -> None:
        self.found.reads.update(name for name in names if name not in self._inner and name not in self.found.sure)

    def bind(self, name: str | None) -> None:
        if name:
            self.found.binds.add(name)
            self.found.sure.add(name)

    def delete(self, name: str) -> None:
        self.found.binds.add(name)
        self.found.deletes.add(name)
        self.found.sure.discard(name)

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Store):
            self.read([node.id])
        if isinstance(node.ctx, ast.Del):
            self.delete(node.id)
        elif isinstance(node.ctx, ast.Store) and node.id not in self._inner:
            self.bind(node.id)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self.read(words_of_code(node.value, evaluated=False))

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        if _is_pandas_plot(node):
            self.read([CURRENT_AXES])
        if callee(node) in EVALUATORS:
            for part in ast.walk(node):
                if isinstance(part, ast.Constant) and isinstance(part.value, str):
                    self.read(words_of_code(part.value, evaluated=True))

    def visit_Assign(self, node: ast.Assign) -> None:
        self.all([node.value, *node.targets])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.all([node.value, node.target])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self.read([node.target.id])
        self.all([node.value, node.target])

    def visit_Dict(self, node: ast.Dict) -> None:
        self.all(part for pair in zip(node.keys, node.values, strict=True) for part in pair)

    def visit_alias(self, node: ast.alias) -> None:
        self.bind(node.asname or node.name.partition(".")[0])

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self.visit(node.values[0])
        self.maybe(*node.values[1:])

    def visit_Compare(self, node: ast.Compare) -> None:
        self.all([node.left, node.comparators[0]])
        self.maybe(*node.comparators[1:])

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self.maybe(node.body)
        self.maybe(node.orelse)

    def visit_Assert(self, node: ast.Assert) -> None:
        self.visit(node.test)
        self.maybe(node.msg)

    def visit_If(self, node: ast.If | ast.While) -> None:
        self.visit(node.test)
        self.maybe(*node.body)
        self.maybe(*node.orelse)

    visit_While = visit_If

    def visit_For(self, node: ast.For) -> None:
        self.visit(node.iter)
        self.maybe(node.target, *node.body)
        self.maybe(*node.orelse)

    def visit_With(self, node: ast.With) -> None:
        self.all(node.items)
        self.maybe(*node.body)  # the manager may swallow an exception

    def visit_Try(self, node: ast.Try | ast.TryStar) -> None:
        self.maybe(*node.body, *node.orelse)
        self.all(node.handlers)
        self.maybe(*node.finalbody)

    visit_TryStar = visit_Try

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self.maybe(node.type, ast.Name(node.name, ast.Store()) if node.name else None, *node.body)
        if node.name:
            self.delete(node.name)

    def visit_match_case(self, node: ast.match_case) -> None:
        self.maybe(node.pattern, node.guard, *node.body)

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        self.generic_visit(node)
        self.bind(node.rest if isinstance(node, ast.MatchMapping) else node.name)

    visit_MatchStar = visit_MatchMapping = visit_MatchAs

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        self.visit(node.generators[0].iter)
        outer, sure = self._inner, set(self.found.sure)
        self._inner = outer | {name for clause in node.generators for name in target_names(clause.target)}
        for clause in node.generators:
            self.all([clause.iter if clause is not node.generators[0] else None, clause.target, *clause.ifs])
            self.found.sure.update(*map(sure_if_true, clause.ifs))
        self.all([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt])
        if isinstance(node, ast.GeneratorExp):
            self.found.later |= {part.id for part in ast.walk(node) if isinstance(part, ast.Name)} - self._inner
        self._inner = outer
        self.found.sure &= sure

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Lambda(self, node: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        statement = ast.Expr(node) if isinstance(node, ast.Lambda) else node
        names = names_in(compile(ast.fix_missing_locations(ast.Module([statement], [])), "", "exec"))
        name = getattr(node, "name", None)
        self.read(names.read - {name})
        self.found.later |= names.read - self._inner
        self.found.binds_later |= names.written
        self.bind(name)

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda
