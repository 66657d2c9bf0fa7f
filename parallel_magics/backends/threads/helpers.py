"""Finds what the user's functions do to shared variables, and rewrites those statements so that they keep their order.

Threads work on the real objects, and a call cannot be discarded. So this relies on the syntax, whereas workers are
checked as they run.
"""

import ast
import copy
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from parallel_magics.transfer.origin import code_of
from parallel_magics.transfer.recompiling import FunctionSource, source_of

MARK = "\0shared data"  # a placeholder constant, replaced by a `SharedUses` after compiling
_ADDING = frozenset({"append", "appendleft", "extend", "extendleft", "add", "update"})
CHANGING = _ADDING | {"clear", "discard", "insert", "pop", "popleft", "remove", "setdefault", "sort"}
_INDEXERS = ("loc", "iloc", "at", "iat")
_OPERATORS = {ast.Add: "iadd", ast.Sub: "isub", ast.Mult: "imul", ast.BitOr: "ior"}

Variable = tuple[str, str]  # "global", "local" or "attribute", and a name
Columns = dict[Variable, set[str | None]]  # the changed columns of each dataframe; None stands for any


class Helper:
    """One of the user's functions, with its syntax tree and the variables that it uses and changes."""

    def __init__(self, function: FunctionType, source: FunctionSource) -> None:
        self.function, self._source, code = function, source, code_of(function)
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._given = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars}
        self.added_to, self.changed, self.rebound, self.used = (set[Variable]() for _ in range(4))
        # What it changes in the way that one changes a dataframe, with the column if the code names a single one.
        self.stored_columns: set[tuple[Variable, str | None]] = set()
        for statement in source.body:
            self._read(statement)
            for owner, column in (change for node in ast.walk(statement) for change in _dataframe_changes(node)):
                if variable := self.variable(owner):
                    self.stored_columns.add((variable, column))

    @classmethod
    def of(cls, function: FunctionType) -> "Helper | None":
        """Return the `Helper` for a function, or None if its source is not available."""
        source = source_of(code := code_of(function), code.co_filename)
        return source and cls(function, source)

    def variable(self, node: ast.AST) -> Variable | None:
        """Return the variable that the node names, or None if it names none that could be shared."""
        if isinstance(node, ast.Attribute):
            return "attribute", node.attr
        if isinstance(node, ast.Name) and (node.id in self._given or node.id not in self._locals):
            return "local" if node.id in self._given else "global", node.id
        return None

    def addition(self, node: ast.AST) -> tuple[Any, list[tuple[str, list[Any]]]] | None:
        """Return the target and equivalent calls of a statement that only adds to or stores into a variable.

        For `d[k].append(x)` those are `d` and `[("__getitem__", [k]), ("append", [x])]`. Return None for other nodes.
        """
        target: Any
        match node:
            case ast.Expr(ast.Call(ast.Attribute(target, name), [value], [])) if name in _ADDING:
                calls = [(name, [value])]
            case ast.Assign([ast.Subscript(target, key)], value):
                calls = [("__setitem__", [key, value])]
            case ast.AugAssign(ast.Subscript(target, key), operation, value) if type(operation) in _OPERATORS:
                calls = [("sum", [key, ast.Constant(_OPERATORS[type(operation)]), value])]
            case ast.AugAssign(target, operation, value) if type(operation) in _OPERATORS:
                is_outside = (self.variable(target) or ("local",))[0] != "local"
                return (target, [(_OPERATORS[type(operation)], [value])]) if is_outside else None
            case _:
                return None
        match target:
            case ast.Subscript(target, key):
                calls.insert(0, ("__getitem__", [key]))
            case ast.Call(ast.Attribute(target, "setdefault"), [key, default], []):
                calls.insert(0, ("setdefault", [key, default]))
        is_plain = not any(isinstance(each, ast.Slice | ast.Starred) for _, some in calls for each in some)
        return (target, calls) if is_plain and self.variable(target) else None

    def _read(self, node: ast.AST) -> None:
        """Record which variables this node and its children add to, change, rebind or use."""
        parts: Any = ast.iter_child_nodes(node)
        if addition := self.addition(node):
            target, calls = addition
            self.added_to.add(self.variable(target))  # type: ignore[arg-type]
            parts = [*ast.iter_child_nodes(target), *(each for _, some in calls for each in some)]
        elif variable := self.variable(node):
            self.used.add(variable)
            if not isinstance(node.ctx, ast.Load) and variable[0] != "local":  # type: ignore[attr-defined]
                self.rebound.add(variable)
        match node:
            case ast.Attribute(owner, name) if name in CHANGING and (variable := self.variable(owner)):
                self.changed.add(variable)
            case ast.Subscript(owner, _, ast.Store() | ast.Del()) if variable := self.variable(owner):
                self.changed.add(variable)
        for part in parts:
            self._read(part)

    def rewritten(self, variables: set[Variable], rebound: set[Variable], columns: Columns) -> Any:
        """Return new code for the function, which uses `variables` through `SharedUses`.

        `rebound` names the variables that some function reassigns, and so must be looked up in the call's turn.
        """
        rewriter = _VariableRewriter(self, variables, rebound, columns)
        return self._source.compiled_with([rewriter.visit(each) for each in copy.deepcopy(self._source.body)])


def _cell_of(node: ast.AST) -> tuple[ast.expr, str | None] | None:
    """Return `frame` and the column's name, if it is a constant, for a node such as `frame.loc[row, "name"]`."""
    match node:
        case ast.Subscript(ast.Attribute(frame, "loc" | "at"), ast.Tuple([_, ast.Constant(str(column))])):
            return frame, column
        case ast.Subscript(ast.Attribute(frame, indexer)) if indexer in _INDEXERS:
            return frame, None
    return None


def _dataframe_changes(node: ast.AST) -> Iterator[tuple[ast.expr, str | None]]:
    """Yield what the node would change if that were a dataframe, with the column if only a named one changes."""
    match node:
        case ast.Subscript(owner, _, ast.Store() | ast.Del()):
            yield _cell_of(node) or (owner, None)
        case ast.Call(ast.Attribute(owner, name), _, named):
            if name in ("insert", "pop", "update") or any(each.arg == "inplace" for each in named):
                yield owner, None


def _call(method: str, *arguments: ast.expr) -> ast.Call:
    """Return the syntax for a call of this method of `SharedUses`."""
    return ast.Call(ast.Attribute(ast.Constant(MARK), method, ast.Load()), list(arguments), [])


class _VariableRewriter(ast.NodeTransformer):
    """Rewrites each use of a shared variable in one function to go through `SharedUses`."""

    def __init__(self, helper: Helper, variables: set[Variable], rebound: set[Variable], columns: Columns) -> None:
        self._helper, self._variables, self._rebound, self._columns = helper, variables, rebound, columns

    def _is_shared(self, node: ast.AST) -> bool:
        return self._helper.variable(node) in self._variables

    def _is_fixed(self, node: ast.AST) -> bool:
        """Return whether the node is a shared variable that is never rebound, and so may be looked up at any time."""
        return self._is_shared(node) and self._helper.variable(node) not in self._rebound

    def _is_dataframe(self, node: ast.AST) -> bool:
        """Return whether the node names a dataframe that some function changes in place."""
        return self._helper.variable(node) in self._columns and isinstance(node.ctx, ast.Load)  # type: ignore[attr-defined]

    def visit(self, node: Any) -> Any:
        return ast.copy_location(self._replacement(node) or self.generic_visit(node), node)

    def _replacement(self, node: Any) -> Any:
        """Return the node rewritten to go through `SharedUses`, or None if only its children may need that."""
        if (cell := _cell_of(node)) and self._is_dataframe(cell[0]) and cell[1] is not None:
            changed = self._columns[self._helper.variable(cell[0])]  # type: ignore[index]
            if changed.isdisjoint({None, cell[1]}):  # no call changes this column, so any may read it at once
                node.slice = self.visit(node.slice)
                return node
        if self._is_dataframe(node):
            return _call("dataframe", self.generic_visit(node))  # type: ignore[arg-type]
        if (addition := self._helper.addition(node)) and self._is_shared(addition[0]):
            return self._put_off(node, *addition)
        match node:
            case ast.Compare(_, [ast.In() | ast.NotIn()], [table]) if self._is_fixed(table):
                return ast.Compare(self.visit(node.left), node.ops, [_call("entries", self.generic_visit(table))])  # type: ignore[arg-type]
            case ast.Subscript(table, key, ast.Load()) | ast.Attribute(table, "get" as key) if self._is_fixed(table):
                is_state = isinstance(key, ast.Constant)  # a constant key holds state that one item leaves for the next
                node.value = _call("use" if is_state else "entries", self.generic_visit(table))  # type: ignore[arg-type]
                if isinstance(node, ast.Subscript):
                    node.slice = self.visit(key)
                return node
            case ast.Assign([ast.Name() as target], value) if self._is_shared(target):
                return ast.Assign([target], _call("in_turn", self.visit(value)))
            case ast.Name(_, ast.Load()) if self._is_fixed(node):
                return _call("use", node)
            case ast.Name(_, ast.Load()) if self._is_shared(node):
                return ast.BoolOp(ast.Or(), [_call("in_turn", ast.Constant(None)), node])
            case ast.Attribute(owner, name, context) if self._is_shared(node):
                return ast.Attribute(_call("owner", self.visit(owner)), name, context)
        return None

    def _put_off(self, node: ast.stmt, target: Any, calls: list[tuple[str, list[Any]]]) -> Any:
        """Return a statement that defers this addition until the call's turn, or None if it cannot be deferred."""
        if isinstance(node, ast.AugAssign) and node.target is target:
            owner = self.visit(target.value) if isinstance(target, ast.Attribute) else ast.Constant(None)
            name, (operation, [value]) = self._helper.variable(target)[1], calls[0]  # type: ignore[index]
            return ast.Expr(_call("total", owner, ast.Constant(name), ast.Constant(operation), self.visit(value)))
        if not self._is_fixed(target):
            return None
        chain = (ast.Tuple([ast.Constant(name), *map(self.visit, some)], ast.Load()) for name, some in calls)
        return ast.Expr(_call("edit", self.generic_visit(target), *chain))  # type: ignore[arg-type]


def helpers_of(functions: list[FunctionType]) -> Iterator[Helper]:
    """Yield a `Helper` for each function whose source is available."""
    return filter(None, map(Helper.of, functions))
