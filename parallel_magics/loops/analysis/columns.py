"""Handles a dataframe that a loop reads in some columns and writes in others: workers get a copy of those it reads."""

import ast
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from parallel_magics.loops.analysis.copying import replaced
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.slots import is_column
from parallel_magics.loops.analysis.usage import DEFINITIONS, Index, callee, index_of
from parallel_magics.transfer.kinds import loaded

_serial = itertools.count()
_MAKES_MASK = frozenset({"isin", "isna", "notna", "isnull", "notnull", "between", "eq", "contains", "startswith"})


@dataclass(kw_only=True)
class ReadColumns:
    """A copy of the columns that a loop reads, and what must be checked while it runs to keep that copy valid."""

    variable: str
    stand_in: str  # the copy's name in the loop's code
    frame: Any
    copy: Any
    may_be_written: bool  # a write whose column is known only at run time could hit a copied column
    may_grow: bool  # a write could add a row

    def is_stale(self) -> bool:
        """Return whether the loop has changed the dataframe so that the copy no longer matches it."""
        frame, copy = self.frame, self.copy
        if self.may_grow and len(frame) != len(copy):
            return True
        return self.may_be_written and not frame[copy.columns].equals(copy)


class _Use(NamedTuple):
    """One mention of the dataframe."""

    name: ast.Name
    column: ast.expr | None  # None if it needs only the index
    row: ast.expr | None = None
    statement: ast.stmt | None = None  # the statement that assigns to it, if this use is a write


def with_read_columns(
    body: list[ast.stmt], facts: Facts, variables: Collection[str], carried: Collection[str]
) -> tuple[list[ast.stmt], list[ReadColumns]]:
    """Return the body rewritten to read from copies of dataframe columns where it can, and those copies.

    The caller ensures that no function and no other variable reaches the objects of `variables`.
    """
    found, renamed, index = [], dict[ast.AST, ast.expr](), index_of(*body)
    varying = {*carried, *facts.first, *(name for name, nodes in index.binders.items() if nodes)}
    for name in sorted(variables):
        frame = facts.value(name)
        is_plain = type(frame) in loaded("pandas", "DataFrame") and len(frame) and _has_plain_labels(frame)
        if is_plain and (made := _Finder(index, facts, name, varying).find()):
            found.append(made[0])
            renamed |= {node: ast.Name(made[0].stand_in, ast.Load()) for node in made[1]}
    return replaced(body, renamed), found


def _has_plain_labels(frame: Any) -> bool:
    """Return whether the dataframe's column labels are unique, and neither axis is a MultiIndex."""
    return bool(frame.columns.is_unique and all(axis.nlevels == 1 for axis in frame.axes))


class _Finder:
    """Sorts the uses of one dataframe into reads and writes, to find the reads that a copy can serve."""

    def __init__(self, index: Index, facts: Facts, name: str, varying: Collection[str]) -> None:
        self._index, self._facts, self._name, self._frame = index, facts, name, facts.value(name)
        self._parents, self._varying = index.parents, varying

    def find(self) -> tuple[ReadColumns, list[ast.Name]] | None:
        """Return the copy and the mentions of the dataframe that can read from it, or None if there are none."""
        every = [self._use(node) for node in self._index.mentions[self._name]]
        uses = [use for use in every if use]
        writes = [use for use in uses if use.statement]
        if len(uses) < len(every) or not writes:
            return None
        written = {label for use in writes for label in self._labels(use.column) or ()}
        usable = set(self._frame.columns) - written
        labels = {use.name: self._labels(use.column) for use in uses if not use.statement}
        reads = {name: each for name, each in labels.items() if each is not None and usable.issuperset(each)}
        read = set().union(*reads.values())
        columns = [label for label in self._frame.columns if label in read]
        may_hit = [use for use in writes if self._may_name(use.column, columns)]
        may_grow = [use for use in writes if use.row and not self._selects(use.row)]
        if not set(may_grow).isdisjoint(may_hit):  # checking after each write of a single cell would cost too much
            return None
        stores = sorted({use.statement for use in may_hit + may_grow if use.statement}, key=lambda each: each.lineno)
        if any(self._index.is_inside(each, ast.For, ast.While) for each in stores):
            return None  # the copy is checked only between iterations
        early = [name for name in reads if all(self._precedes(name, each) for each in stores[:2])]
        if not early:
            return None
        return ReadColumns(
            variable=self._name,
            stand_in=f"_pm_columns{next(_serial)}_",
            frame=self._frame,
            copy=self._frame[columns].copy(),
            may_be_written=bool(may_hit),
            may_grow=bool(may_grow),
        ), early

    def _use(self, node: ast.Name) -> _Use | None:
        """Describe one mention of the dataframe, or return None if it is not a use that can be analysed."""
        parent = self._parents[node]
        row: ast.expr | None
        whole: ast.AST
        if self._index.is_inside(node, *DEFINITIONS):
            return None
        match parent, self._parents.get(parent):
            case ast.Subscript(value, column), _ if value is node and not isinstance(column, ast.Slice):
                whole, row = parent, None
            case ast.Attribute(_, "loc" | "at"), ast.Subscript(value, ast.Tuple([row, column])) if value is parent:
                whole = self._parents[parent]
            case (ast.Attribute(_, "index", ast.Load()), _) | (ast.Call(ast.Name("len")), _):
                return _Use(node, None)
            case ast.Attribute(_, word, ast.Load()), _ if is_column(self._frame, word):
                return _Use(node, ast.Constant(word))
            case _:
                return None
        context = getattr(whole, "ctx", None)
        if isinstance(context, ast.Del) or (not row and self._selects(column)):
            return None
        statement = next(each for each in self._index.ancestors(whole) if isinstance(each, ast.stmt))
        return _Use(name=node, column=column, row=row, statement=statement if isinstance(context, ast.Store) else None)

    def _labels(self, column: ast.expr | None) -> list[Any] | None:
        """Return the column labels that an expression names, or None if they are known only at run time."""
        if isinstance(column, ast.Name) and column.id not in self._varying:
            value = self._facts.value(column.id)
        elif isinstance(column, ast.List):
            value = [getattr(each, "value", None) for each in column.elts]
        else:
            value = column.value if isinstance(column, ast.Constant) else None if column else []
        labels = value if type(value) is list else [value]
        return labels if all(type(label) in (str, int) for label in labels) else None

    def _may_name(self, column: Any, columns: list[Any]) -> bool:
        """Return whether a column label that is computed at run time could be one of `columns`."""
        return self._labels(column) is None and any(re.fullmatch(_pattern(column), str(c), re.S) for c in columns)

    def _selects(self, row: ast.expr) -> bool:
        """Return whether a row key only selects existing rows, as a mask does. A new label would add a row."""
        if isinstance(row, ast.Name):
            stores = self._index.binders[row.id]
            assignment = self._parents.get(stores[0]) if len(stores) == 1 else None
            is_above = isinstance(assignment, ast.Assign) and (assignment.end_lineno or 0) < row.lineno
            return is_above and self._selects(assignment.value)  # type: ignore[union-attr]
        if isinstance(row, ast.BinOp):
            return isinstance(row.op, ast.BitAnd | ast.BitOr) and self._selects(row.left)
        if isinstance(row, ast.UnaryOp):
            return self._selects(row.operand)
        if isinstance(row, ast.Call):
            return callee(row) in _MAKES_MASK
        return isinstance(row, ast.Compare | ast.Slice) or getattr(row, "attr", "") == "index"

    def _precedes(self, read: ast.Name, write: ast.stmt) -> bool:
        """Return whether the read is on a line above the writing statement, or is a part of that statement."""
        return read.lineno < write.lineno or write in self._index.ancestors(read)


def _pattern(name: ast.expr) -> str:
    """Return a regular expression that matches every string that the expression may give."""
    match name:
        case ast.Constant(str(text)):
            return re.escape(text)
        case ast.JoinedStr(parts):
            return "".join(map(_pattern, parts))
        case ast.BinOp(left, ast.Add(), right):
            return _pattern(left) + _pattern(right)
    return ".*"
