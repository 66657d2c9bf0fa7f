"""Finds reads like `cache[key]` that the kernel can make as it sends an item, so that the container can stay there.

A "slot" in this module is such an element of a container, whose key can be computed from the item alone.
"""

import ast
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.loops.analysis.carried import Carried
from parallel_magics.loops.analysis.copying import replaced, substituted
from parallel_magics.loops.analysis.effects import Effects, Write
from parallel_magics.loops.analysis.facts import UNKNOWN, Facts, is_bulk, is_dataframe, is_immutable
from parallel_magics.loops.analysis.usage import (
    COMPREHENSIONS,
    DEFINITIONS,
    Index,
    callee,
    lookups,
    target_names,
    usage,
    walk,
)

_FAMILIES = {"loc": "label", "at": "label", "iloc": "position", "iat": "position"}
GIVEN = "_pm_slot_"  # begins the name of a value that the prologue computes and sends with the item
# The values of `Access.family` for `df.iloc[i, j]` and `df["x"].iloc[i]`, when their keys are compared as labels.
LABELS_AT, ROW_AT = "the labels at these positions", "the row at this position, and a column's label"
_LARGEST_FORMULA = 500  # in nodes; a chain of temporaries can double a formula's size with each line
_MOST_PAIRS = 10_000  # of a read and a write of one container, since every pair is compared
_KEY_SYNTAX = (
    *(ast.Constant, ast.Tuple, ast.Slice, ast.BinOp, ast.UnaryOp, ast.JoinedStr, ast.FormattedValue),
    *(ast.Attribute, ast.Subscript, ast.operator, ast.unaryop),
)


@dataclass
class Access:
    """One read or write of a container at a key."""

    container: str
    family: str  # how the key addresses the container: "plain", "label", "position", "path", `LABELS_AT` or `ROW_AT`
    key: ast.expr  # in terms of the loop's targets
    node: ast.expr
    writes: bool
    deep: bool = False  # the write changes the element in place, instead of replacing it
    value: ast.expr | None = None  # the read, in terms of the loop's targets


@dataclass
class Slots:
    """The reads that the kernel makes as it sends an item, and the writes that they may have to wait for."""

    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    paths: list[Access] = field(default_factory=list)  # files that both this item and an earlier one may write

    def texts(self) -> dict[str, str]:
        """Map the text that replaces each read in the worker's code to the read as the user wrote it.

        The planner rewrites the body with the keys, and messages quote the values.
        """
        return {f"_pm_unwrap({slot_name(n)})": ast.unparse(read.node) for n, read in enumerate(self.reads)}


def slot_name(number: int) -> str:
    """Return the variable in which a worker gets the element that the kernel has read for it."""
    return f"_pm_slot{number}"


def given_names(body: list[ast.stmt]) -> list[str]:
    """Return the names of the values that this code receives from the prologue.

    They come with the item, so a path that is built from them is known before the iteration runs.
    """
    return sorted(name for name in usage(*body).reads if name.startswith(GIVEN))


class SlotFinder:
    """Finds the container elements that the kernel can read for an iteration before it sends the item."""

    def __init__(
        self, body: list[ast.stmt], facts: Facts, effects: Effects, carried: Carried, targets: Collection[str]
    ) -> None:
        self._body, self._facts, self._effects, self._carried = body, facts, effects, carried
        self._index, self._parents, self._all_targets = effects.index, effects.index.parents, targets
        self._targets = {name for name in targets if not self._index.binders[name] and name not in carried.reasons}
        self._formulas: dict[str, tuple[ast.stmt, ast.expr]] = {}  # temporaries computed from the item alone

    def _find_formulas(self) -> None:
        """Record each temporary that is assigned once, from the item alone, with its expression."""
        for statement in self._body:
            match statement:
                case ast.Assign([ast.Name(name)], value) if len(self._index.binders[name]) == 1:
                    formula = None if name in self._all_targets else self._from_item(value, lists=False)
                    if formula is not None and len(walk(formula)) <= _LARGEST_FORMULA:
                        self._formulas[name] = statement, formula

    def find(self, excluded: Collection[str]) -> Slots:
        """Return the reads that can be made in advance, and the writes to the same containers."""
        slots, names = Slots(), list(filter(self._has_slots, self._carried.unshared(self._facts, excluded)))
        if names:
            self._find_formulas()
        for name in names:
            accesses = self._accesses(name, by_label=False) or self._accesses(name, by_label=True) or []
            writes, reads = [each for each in accesses if each.writes], [each for each in accesses if not each.writes]
            if len(reads) * len(writes) <= _MOST_PAIRS:
                reads = [read for read in reads if not any(self._may_precede(write, read) for write in writes)]
                slots.reads += reads
                slots.writes += writes if reads else []
        return slots

    def _has_slots(self, name: str) -> bool:
        """Return whether the variable is a container from outside the loop whose elements can be read in advance."""
        value = self._facts.value(name)
        is_container = type(value) in (dict, list, set, OrderedDict, Counter) or is_bulk(value)
        return is_container and not self._effects.is_bound(name)

    def _from_item(self, node: ast.expr, lists: bool = True) -> ast.expr | None:
        """Return the expression in terms of the loop's targets, or None if the iteration can affect its value.

        With `lists` false a list display is refused too, since the iteration may change the list.
        """
        formulas = {}
        for part in walk(node):
            if isinstance(part, ast.Name):
                if part.id in self._formulas and _position(self._formulas[part.id][0]) < _position(part):
                    formulas[part.id] = self._formulas[part.id][1]
                elif part.id in self._targets:
                    if part is not node and not is_immutable(self._facts.value(part.id)):
                        return None
                elif self._effects.is_bound(part.id) or part.id in self._carried.reasons:
                    return None
            elif isinstance(part, ast.Call):
                if not self._effects.is_pure_call(part) or callee(part) in ("print", "id"):
                    return None
            elif not isinstance(part, _KEY_SYNTAX) and not (lists and isinstance(part, ast.List)):
                return None
        return substituted(node, formulas)

    def _accesses(self, name: str, by_label: bool) -> list[Access] | None:
        """Return every use of the container, or None unless each is of an element whose key follows from the item.

        A dataframe may be addressed in several ways at once. With `by_label`, those are compared by their labels.
        """
        writes = self._carried.writes[name]
        if not all(write.direct for write in writes):
            return None
        if is_dataframe(self._facts.value(name)) and any(
            obj is UNKNOWN for write in writes for obj in self._effects.objects(write)
        ):
            return None  # it changes an object in a cell, which any other cell or row may hold too
        accesses, writes_through = [], defaultdict[ast.AST, list[Write]](list)
        for write in writes:
            arguments = getattr(write.node, "args", [])  # any of them may be a view of the one that is changed
            for part in [write.node, *(arguments if write.changed in arguments else [write.changed])]:
                for each in lookups(part):
                    writes_through[each].append(write)
        for node in self._index.mentions[name]:
            parent = self._parents[node]
            if isinstance(parent, ast.Call) and callee(parent) == "len":
                continue
            scopes = [each for each in self._index.ancestors(node) if isinstance(each, DEFINITIONS + COMPREHENSIONS)]
            family, key, whole = self._slot(node, name)
            if by_label:
                family, key, whole = self._by_label(self._facts.value(name), family, key, whole)
            if key is None or any(isinstance(scope, DEFINITIONS) for scope in scopes):
                return None
            if usage(key).reads.intersection(target_names(*scopes)) or (formula := self._from_item(key)) is None:
                return None
            changes = writes_through[whole]
            deep = any(write.node is not whole or write.path[family != "plain" :] for write in changes)
            access = Access(container=name, family=family, key=formula, node=whole, writes=bool(changes), deep=deep)
            written = [key] if key in self._parents else getattr(key, "elts", [])
            [access.value] = replaced([whole], {part: self._from_item(part) or part for part in written})
            accesses.append(access)
        return accesses if by_label or len({access.family for access in accesses}) == 1 else None

    def _slot(self, node: ast.AST, name: str) -> tuple[str, ast.expr | None, Any]:
        """Return the `Access.family`, key and whole expression of a use like `d[k]`, `df.loc[k]` or `k in d`."""
        container, parent = self._facts.value(name), self._parents[node]
        outer = self._parents.get(parent)
        match parent, outer:
            case ast.Subscript(value, key), _ if value is node and not (
                isinstance(container, list) and (isinstance(key, ast.Slice) or isinstance(parent.ctx, ast.Del))
            ):
                return "plain", key, parent
            case ast.Attribute(_, word), ast.Subscript(value, key) if value is parent and word in _FAMILIES:
                if is_dataframe(container):
                    return _FAMILIES[word], key, outer
            case ast.Attribute(_, word, ast.Load()), _ if is_column(container, word):
                return "plain", ast.copy_location(ast.Constant(word), parent), parent
            case ast.Compare(key, [ast.In() | ast.NotIn()], [value]), _ if value is node:
                if isinstance(container, dict | set):
                    return "plain", key, parent
            case ast.Attribute(_, word), ast.Call(value, [key, *rest], []) if value is parent:
                constant = all(isinstance(each, ast.Constant) for each in rest)
                if isinstance(container, dict | set) and (
                    word in ("add", "setdefault") or (word == "get" and constant)
                ):
                    return "plain", key, outer
        return "", None, None

    def _by_label(
        self, dataframe: Any, family: str, key: ast.expr | None, whole: Any
    ) -> tuple[str, ast.expr | None, Any]:
        """Convert a result of `_slot` for a dataframe, so that `df["x"][i]` and `df.x.iloc[i]` count as single cells.

        They can then be compared with `df.loc[i, "x"]`.
        """
        if not (key and is_dataframe(dataframe) and dataframe.ndim == 2):
            return "", None, None
        if family != "plain":
            return LABELS_AT if family == "position" else family, key, whole
        if not (isinstance(key, ast.Constant) and isinstance(key.value, str) and dataframe.columns.is_unique):
            return "", None, None
        parent = self._parents.get(whole)
        match parent, parent and self._parents.get(parent):
            # Without integer labels, older pandas takes an integer in brackets for a position.
            case ast.Subscript(value, row, ast.Load()) as cell, _ if (
                value is whole and dataframe.index.dtype.kind in "iu"
            ):
                family = "label"
            case ast.Attribute(_, word), ast.Subscript(value, row, ast.Load()) as cell if (
                value is parent and word in _FAMILIES
            ):
                family = ROW_AT if _FAMILIES[word] == "position" else "label"
            case _:
                return "", None, None
        return family, ast.copy_location(ast.Tuple([row, key], ast.Load()), cell), cell

    def _may_precede(self, write: Access, read: Access) -> bool:
        """Return whether the same iteration may write the element before this read of it."""
        parts = zip(*(getattr(access.key, "elts", [access.key]) for access in (write, read)), strict=False)
        for one, other in parts:
            if all(isinstance(getattr(part, "value", 0), str) for part in (one, other)) and one.value != other.value:
                return False
        around_write, around_read = self._index.ancestors(write.node), self._index.ancestors(read.node)
        common = next((node for node in around_read if node in around_write), None)
        if any(
            isinstance(node, (ast.For, ast.While, *COMPREHENSIONS)) and node in around_write for node in around_read
        ):
            return True
        if isinstance(common, ast.Assign | ast.AugAssign) and common.value in around_read:
            return common.value in around_write
        return _position(write.node) < _position(read.node) or isinstance(common, ast.expr)


def is_column(dataframe: Any, word: str) -> bool:
    """Return whether the attribute `word` of a dataframe is one of its columns."""
    return is_dataframe(dataframe) and not hasattr(type(dataframe), word) and word in getattr(dataframe, "columns", ())


def _position(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def known_lengths(index: Index, facts: Facts, fixed: Collection[str]) -> dict[ast.AST, ast.expr]:
    """Return constants to replace `len(rows)`, for each variable of `fixed` that the body uses in no other way.

    Workers then need no second copy of the very items that they change.
    """
    found: dict[ast.AST, ast.expr] = {}
    for name in fixed if facts.value("len") is len else ():
        value, uses = facts.value(name), [index.parents[each] for each in index.mentions[name]]
        if type(value) in (list, tuple, dict, set) or (is_bulk(value) and value.ndim):
            lengths = (each for each in uses if isinstance(each, ast.Call) and not index.is_inside(each, *DEFINITIONS))
            if sum(ast.unparse(each) == f"len({name})" for each in lengths) == len(uses):
                found |= dict.fromkeys(uses, ast.Constant(len(value)))
    return found
