"""Finds the reads of carried containers that the kernel can make when it sends an item."""

import ast
from collections import Counter, OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.loops.analysis.calls import CHANGES_ARGUMENT, CHANGES_KEYWORD
from parallel_magics.loops.analysis.carried import Carried
from parallel_magics.loops.analysis.copying import copied
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import UNKNOWN, Facts, is_bulk, is_dataframe, is_immutable
from parallel_magics.loops.analysis.usage import (
    COMPREHENSIONS,
    DEFINITIONS,
    callee,
    placed,
    target_names,
    usage,
    walk_scope,
)

_FAMILIES = {"loc": "label", "at": "label", "iloc": "position", "iat": "position"}
GIVEN = "_pm_slot_"
LABELS_AT, ROW_AT = "the labels at these positions", "the row at this position, and a column's label"
_KEY_SYNTAX = (
    *(ast.Constant, ast.Tuple, ast.Slice, ast.BinOp, ast.UnaryOp, ast.JoinedStr, ast.FormattedValue),
    *(ast.Attribute, ast.Subscript, ast.operator, ast.unaryop, ast.expr_context),
)


@dataclass
class Access:
    """One read or write of a container at a key."""

    container: str
    family: str  # how the key addresses the container
    key: ast.expr  # in terms of the loop's targets
    node: ast.expr
    writes: bool
    deep: bool = False  # it changes the object in the slot
    value: ast.expr | None = None  # the read, in terms of the loop's targets


@dataclass
class Slots:
    """The reads that the kernel makes as it sends an item, and the writes that they may have to wait for."""

    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    paths: list[Access] = field(default_factory=list)  # of files that the item writes, and an earlier one may too

    def texts(self) -> dict[str, str]:
        """What stands for each read in the worker's code, and the read itself."""
        return {f"_pm_unwrap({slot_name(n)})": ast.unparse(read.node) for n, read in enumerate(self.reads)}


def slot_name(number: int) -> str:
    return f"_pm_slot{number}"


def given_names(body: list[ast.stmt]) -> list[str]:
    """The values that this rest of a body is sent from its first stage."""
    return sorted(name for name in usage(*body).reads if name.startswith(GIVEN))


class _Replacer(ast.NodeTransformer):
    """Puts other expressions in place of given nodes."""

    def __init__(self, replacements: dict[Any, ast.expr]) -> None:
        self._replacements = replacements

    def visit(self, node: ast.AST) -> Any:
        key = node.id if isinstance(node, ast.Name) and node.id in self._replacements else id(node)
        if key in self._replacements:
            return ast.copy_location(copied(self._replacements[key]), node)
        return self.generic_visit(node)


def replaced(body: list[ast.stmt], replacements: list[tuple[ast.expr, ast.expr]]) -> list[ast.stmt]:
    """A copy of the body, with other expressions in place of some of its nodes."""
    copies: dict[int, Any] = {}
    module = copied(ast.Module(body, []), copies)
    module = _Replacer({id(copies[id(old)]): placed(new, old) for old, new in replacements}).visit(module)
    return list(ast.fix_missing_locations(module).body)


class SlotFinder:
    """Finds the slots of a loop's body."""

    def __init__(
        self, body: list[ast.stmt], facts: Facts, effects: Effects, carried: Carried, targets: Collection[str]
    ) -> None:
        self._body, self._facts, self._effects, self._carried = body, facts, effects, carried
        self._parents = {child: node for top in body for node in ast.walk(top) for child in ast.iter_child_nodes(node)}
        self._stores = Counter(name for top in body for node in ast.walk(top) for name in _bound_by(node))
        self._targets = {name for name in targets if not self._stores[name] and name not in carried.reasons}
        self._formulas: dict[str, tuple[ast.stmt, ast.expr]] = {}  # temporaries that follow from the item
        for statement in body:
            match statement:
                case ast.Assign([ast.Name(name)], value) if self._stores[name] == 1 and name not in targets:
                    if (formula := self._from_item(value, lists=False)) is not None:  # a list may change
                        self._formulas[name] = statement, formula

    def find(self, excluded: Collection[str]) -> Slots:
        slots = Slots()
        for name in self._carried.unshared(self._facts, excluded):
            value = self._facts.value(name)
            if self._effects.is_bound(name):
                continue
            if (type(value) in (dict, list, set, OrderedDict, Counter) or is_bulk(value)) and (
                accesses := self._accesses(name, by_label=False) or self._accesses(name, by_label=True)
            ):
                writes = [access for access in accesses if access.writes]
                reads = [a for a in accesses if not a.writes and not any(self._may_precede(w, a) for w in writes)]
                slots.reads += reads
                slots.writes += writes if reads else []
        return slots

    def _from_item(self, node: ast.expr, lists: bool = True) -> ast.expr | None:
        """The expression in terms of the targets, if nothing in the iteration can affect it."""
        formulas: dict[Any, ast.expr] = {}
        for part in ast.walk(node):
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
        result: ast.expr = _Replacer(formulas).visit(copied(node))
        return result

    def _ancestors(self, node: ast.AST) -> list[ast.AST]:
        found = [node]
        while found[-1] in self._parents:
            found.append(self._parents[found[-1]])
        return found

    def _accesses(self, name: str, by_label: bool) -> list[Access] | None:
        """Every use of the container, if each is of a slot whose key follows from the item.

        A dataframe may be addressed in several ways at once. With `by_label`, they are compared by their labels.
        """
        writes = self._carried.writes[name]
        if not all(write.direct for write in writes):
            return None
        if is_dataframe(self._facts.value(name)) and any(
            obj is UNKNOWN for write in writes for obj in self._effects.objects(write)
        ):
            return None  # it changes an object in a cell, which any other cell or row may hold too
        accesses = []
        for node in (node for top in self._body for node in ast.walk(top) if getattr(node, "id", None) == name):
            parent = self._parents[node]
            if isinstance(parent, ast.Call) and callee(parent) == "len":
                continue
            scopes = [each for each in self._ancestors(node) if isinstance(each, DEFINITIONS + COMPREHENSIONS)]
            family, key, whole = self._slot(node, name)
            if by_label:
                family, key, whole = self._by_label(self._facts.value(name), family, key, whole)
            if key is None or any(isinstance(scope, DEFINITIONS) for scope in scopes):
                return None
            inner = {each for scope in scopes for each in target_names(scope)}
            if inner & usage(key).reads or (formula := self._from_item(key)) is None:
                return None
            changes = [write for write in writes if _base_chain(write.node, whole)]
            deep = any(write.node is not whole or write.path[family != "plain" :] for write in changes)
            access = Access(container=name, family=family, key=formula, node=whole, writes=bool(changes), deep=deep)
            written = [
                part for part in ([key] if key in self._parents else getattr(key, "elts", ())) if part in self._parents
            ]
            inlined = [(part, self._from_item(part) or part) for part in written]
            access.value = replaced([ast.Expr(whole)], inlined)[0].value  # type: ignore[attr-defined]
            accesses.append(access)
        return accesses if by_label or len({access.family for access in accesses}) == 1 else None

    def _slot(self, node: ast.AST, name: str) -> tuple[str, ast.expr | None, Any]:
        """The family, key and whole expression of a use such as `d[k]`, `df.loc[k]`, `k in d` or `d.get(k)`."""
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
        """`df["x"][i]` and `df.x.iloc[i]` are cells, as `df.loc[i, "x"]` is."""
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
        """Whether the same iteration may write the slot before this read of it."""
        parts = zip(*(getattr(access.key, "elts", [access.key]) for access in (write, read)), strict=False)
        for one, other in parts:
            if all(isinstance(getattr(part, "value", 0), str) for part in (one, other)) and one.value != other.value:
                return False
        around_write, around_read = self._ancestors(write.node), self._ancestors(read.node)
        common = next((node for node in around_read if node in around_write), None)
        if any(
            isinstance(node, (ast.For, ast.While, *COMPREHENSIONS)) and node in around_write for node in around_read
        ):
            return True
        if isinstance(common, ast.Assign | ast.AugAssign) and common.value in around_read:
            return common.value in around_write
        return _position(write.node) < _position(read.node) or isinstance(common, ast.expr)


def is_column(dataframe: Any, word: str) -> bool:
    return is_dataframe(dataframe) and not hasattr(type(dataframe), word) and word in getattr(dataframe, "columns", ())


def _position(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    names = getattr(node, "asname", None), getattr(node, "name", None), getattr(node, "rest", None)
    return [name for name in names if isinstance(name, str)]


def _base_chain(node: ast.AST, base: ast.AST) -> bool:
    """Whether `node` is `base`, or stores into or calls on something that is reached from it."""
    if isinstance(node, ast.Call) and node is not base:
        changed: list[ast.expr] = [node.func] if isinstance(node.func, ast.Attribute) else []
        if callee(node) in CHANGES_ARGUMENT:
            changed += node.args
        changed += [keyword.value for keyword in node.keywords if keyword.arg in CHANGES_KEYWORD]
        return any(_base_chain(each, base) for each in changed)
    return node is base or (isinstance(node, ast.Attribute | ast.Subscript) and _base_chain(node.value, base))


def known_lengths(body: list[ast.stmt], facts: Facts, fixed: Collection[str]) -> list[tuple[ast.expr, ast.expr]]:
    """Constants for `len(rows)`, so that the workers need no second copy of the very items that they change."""
    found: list[tuple[ast.expr, ast.expr]] = []
    inner = {
        name
        for top in body
        for node in ast.walk(top)
        if isinstance(node, COMPREHENSIONS)
        for name in target_names(node)
    }
    uses = Counter(node.id for top in body for node in ast.walk(top) if isinstance(node, ast.Name))
    for name in sorted(set(fixed) - inner):
        value = facts.value(name)
        if facts.value("len") is len and (type(value) in (list, tuple, dict, set) or (is_bulk(value) and value.ndim)):
            lengths = [n for n in walk_scope(*body) if isinstance(n, ast.Call) and ast.unparse(n) == f"len({name})"]
            found += [(call, ast.Constant(len(value))) for call in lengths if len(lengths) == uses[name]]
    return found
